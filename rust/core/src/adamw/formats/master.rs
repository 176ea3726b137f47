//! Half-precision parameters, and the f32 master value in which their small updates add up.

use std::marker::PhantomData;

use super::format::ValueFormat;
use crate::runtime::lanes::{Lanes, Singles};

/// A 16-bit floating-point type. Callers of the unsafe methods promise `S::LEN` values.
pub trait Half: Copy {
    /// The smallest normal value, if f32 goes on to have finer steps below it.
    const SUBNORMAL_BELOW: Option<f32>;

    unsafe fn load<S: Singles>(from: *const u16) -> S;

    /// Rounds to nearest.
    unsafe fn store<S: Singles>(values: S, to: *mut u16);

    /// Ties go to even.
    fn nearest<S: Singles>(values: S) -> S;

    /// A parameter that is not its master rounded was set by someone else, and wins. So does an
    /// infinite one, whose difference is NaN.
    #[inline(always)]
    fn master_or_own<S: Singles, const RESIDUAL: bool>(master: S, own: S) -> S {
        master.if_equal(Self::nearest(master) - own, S::splat(0.0), own)
    }
}

#[derive(Clone, Copy)]
pub struct Bf16;

impl Bf16 {
    /// The low half of the result is left over. A NaN must be quiet, as results are.
    #[inline(always)]
    fn carried<S: Singles>(values: S) -> S {
        let odd = values.shift_right(16).and(S::from_bits(1));
        values.add_bits(S::from_bits(0x7fff)).add_bits(odd).if_equal(values, values, values)
    }
}

impl Half for Bf16 {
    const SUBNORMAL_BELOW: Option<f32> = None;

    #[inline(always)]
    unsafe fn load<S: Singles>(from: *const u16) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load_high(from) }
    }

    #[inline(always)]
    unsafe fn store<S: Singles>(values: S, to: *mut u16) {
        // SAFETY: the caller's promise.
        unsafe { Self::carried(values).store_high(to) }
    }

    #[inline(always)]
    fn nearest<S: Singles>(values: S) -> S {
        Self::carried(values).and(S::from_bits(0xffff_0000))
    }

    /// The same in fewer operations, from the bits.
    #[inline(always)]
    fn master_or_own<S: Singles, const RESIDUAL: bool>(master: S, own: S) -> S {
        let bits = S::from_bits;
        if RESIDUAL {
            // Any residual rounds back to a value that is finite and not zero.
            let size = own.add_bits(own).sub_bits(bits(1));
            master.if_bits_at_most(size, bits(0xfeff_0000), own)
        } else {
            master.if_bits_at_most(master.sub_bits(own).add_bits(bits(0x8000)), bits(0x1_0000), own)
        }
    }
}

#[derive(Clone, Copy)]
pub struct F16;

impl Half for F16 {
    const SUBNORMAL_BELOW: Option<f32> = Some(1.0 / 16384.0);

    #[inline(always)]
    unsafe fn load<S: Singles>(from: *const u16) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load_f16(from) }
    }

    #[inline(always)]
    unsafe fn store<S: Singles>(values: S, to: *mut u16) {
        // SAFETY: the caller's promise.
        unsafe { values.store_f16(to) }
    }

    #[inline(always)]
    fn nearest<S: Singles>(values: S) -> S {
        values.nearest_f16()
    }
}

/// With `RESIDUAL`, only the master's distance from the parameter is kept, in 16 bits.
#[derive(Clone, Copy)]
pub struct Mastered<H, const RESIDUAL: bool> {
    param: *mut u16,
    master: *mut u8,
    half: PhantomData<H>,
}

/// Moves values away from zero by the smallest normal one, so that subnormals are no more f32 steps
/// apart than 16 bits can count.
#[inline(always)]
fn lift<H: Half, S: Singles>(sign_of: S) -> Option<S> {
    Some(sign_of.and(S::splat(-0.0)).or(S::splat(H::SUBNORMAL_BELOW?)))
}

/// How many f32 steps `master` lies from its rounded value.
#[inline(always)]
pub fn residual<H: Half, S: Singles>(master: S) -> S {
    let own = H::nearest(master);
    match lift::<H, S>(own) {
        Some(lift) => (master + lift).sub_bits(own + lift),
        // Just short of a tie, which might not round back to a value that the user writes later.
        None => master.sub_bits(own).max_signed(S::from_bits(-0x7fff_i32 as u32)),
    }
}

impl<H: Half, const RESIDUAL: bool> ValueFormat for Mastered<H, RESIDUAL> {
    type Real = f32;
    const IS_HALF: bool = true;

    #[inline(always)]
    fn new(param: *mut u8, master: *mut u8) -> Self {
        Self { param: param.cast(), master, half: PhantomData }
    }

    #[inline(always)]
    unsafe fn gradient<V: Lanes<Real = f32>>(from: *const u8, is_half: bool, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            if is_half {
                V::from_singles(H::load(from.cast::<u16>().add(at)))
            } else {
                V::load(from.cast::<f32>().add(at))
            }
        }
    }

    #[inline(always)]
    unsafe fn load<V: Lanes<Real = f32>>(&self, at: usize) -> V {
        // SAFETY: the caller's promise.
        let own: V::Singles = unsafe { H::load(self.param.add(at)) };
        let master = if RESIDUAL {
            // SAFETY: the caller's promise.
            let steps = unsafe { Singles::load_i16(self.master.cast::<i16>().add(at)) };
            match lift::<H, _>(own) {
                Some(lift) => (own + lift).add_bits(steps) - lift,
                None => own.add_bits(steps),
            }
        } else {
            // SAFETY: the caller's promise.
            unsafe { Lanes::load(self.master.cast::<f32>().add(at)) }
        };
        V::from_singles(H::master_or_own::<_, RESIDUAL>(master, own))
    }

    #[inline(always)]
    unsafe fn store<V: Lanes<Real = f32>>(&self, at: usize, values: V) {
        let master = values.to_singles();
        // SAFETY: the caller's promise.
        unsafe {
            H::store(master, self.param.add(at));
            if RESIDUAL {
                residual::<H, _>(master).store_i16(self.master.cast::<i16>().add(at));
            } else {
                master.store(self.master.cast::<f32>().add(at));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Bf16, Half};
    use crate::runtime::lanes::Portable;

    #[test]
    fn bfloat16_rounds_as_the_library_does() {
        for high in 0..=0xffff {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                let value =
                    if value.is_nan() { f32::from_bits(value.to_bits() | 1 << 22) } else { value };
                let expected = u32::from(half::bf16::from_f32(value).to_bits()) << 16;
                assert_eq!(Bf16::nearest(Portable([value])).0[0].to_bits(), expected);
            }
        }
    }
}
