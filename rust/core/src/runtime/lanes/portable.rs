//! Lanes as plain arrays: the definition of each operation, and the kernel of the other machines.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Lanes, MAX_LEN, OnLanes, Real, Singles, Tiles};

#[derive(Clone, Copy)]
pub struct Portable<R, const N: usize>(pub [R; N]);

#[inline(never)]
pub(super) fn with_baseline<R: Real, W: OnLanes<R>>(work: W) -> W::Output {
    work.run::<Portable<R, 8>>()
}

impl<R: Real, const N: usize> Portable<R, N> {
    #[inline(always)]
    fn zip(self, other: Self, combine: impl Fn(R, R) -> R) -> Self {
        Self(from_fn(|lane| combine(self.0[lane], other.0[lane])))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<R: Real, const N: usize> $name for Portable<R, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, R::$method)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

#[rustfmt::skip]
impl<R: Real, const N: usize> Lanes for Portable<R, N> {
    type Real = R;
    type Singles = Portable<f32, N>;
    const LEN: usize = N;

    #[inline(always)]
    fn splat(value: R) -> Self { Self([value; N]) }
    #[inline(always)]
    unsafe fn load(from: *const R) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { from.cast::<[R; N]>().read() })
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut R) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[R; N]>().write(self.0) }
    }
    #[inline(always)]
    fn sqrt(self) -> Self { self.zip(self, |x, _| x.sqrt()) }
    #[inline(always)]
    fn abs(self) -> Self { self.zip(self, |x, _| x.abs()) }
    #[inline(always)]
    fn at_most(self, limit: Self) -> Self { self.zip(limit, |x, limit| if x < limit { x } else { limit }) }
    #[inline(always)]
    fn at_least(self, limit: Self) -> Self { self.zip(limit, |x, limit| if x > limit { x } else { limit }) }
    #[inline(always)]
    fn zero_below(self, key: Self, limit: Self) -> Self {
        Self(from_fn(|i| if key.0[i] < limit.0[i] { R::zero() } else { self.0[i] }))
    }
    #[inline(always)]
    fn if_equal(self, a: Self, b: Self, otherwise: Self) -> Self {
        Self(from_fn(|i| if a.0[i] == b.0[i] { self.0[i] } else { otherwise.0[i] }))
    }
    #[inline(always)]
    fn to_singles(self) -> Self::Singles { Portable(from_fn(|i| self.0[i].into() as f32)) }
    #[inline(always)]
    fn from_singles(singles: Self::Singles) -> Self {
        Self(from_fn(|i| R::round_from(singles.0[i].into())))
    }
}

impl<const N: usize> Portable<f32, N> {
    #[inline(always)]
    fn zip_bits(self, other: Self, combine: impl Fn(u32, u32) -> u32) -> Self {
        self.zip(other, |a, b| f32::from_bits(combine(a.to_bits(), b.to_bits())))
    }

    #[inline(always)]
    fn to_f16(self) -> [f16; N] {
        let mut halves = [f16::ZERO; N];
        halves.convert_from_f32_slice(&self.0);
        halves
    }

    #[inline(always)]
    fn from_f16(halves: [f16; N]) -> Self {
        let mut values = [0.0; N];
        halves.convert_to_f32_slice(&mut values);
        Self(values)
    }
}

#[rustfmt::skip]
impl<const N: usize> Singles for Portable<f32, N> {
    #[inline(always)]
    fn from_bits(bits: u32) -> Self { Self::splat(f32::from_bits(bits)) }
    #[inline(always)]
    fn and(self, other: Self) -> Self { self.zip_bits(other, |a, b| a & b) }
    #[inline(always)]
    fn or(self, other: Self) -> Self { self.zip_bits(other, |a, b| a | b) }
    #[inline(always)]
    fn add_bits(self, other: Self) -> Self { self.zip_bits(other, u32::wrapping_add) }
    #[inline(always)]
    fn sub_bits(self, other: Self) -> Self { self.zip_bits(other, u32::wrapping_sub) }
    #[inline(always)]
    fn min_bits(self, other: Self) -> Self { self.zip_bits(other, u32::min) }
    #[inline(always)]
    fn max_bits(self, other: Self) -> Self { self.zip_bits(other, u32::max) }
    #[inline(always)]
    fn max_signed(self, other: Self) -> Self { self.zip_bits(other, |a, b| (a as i32).max(b as i32) as u32) }
    #[inline(always)]
    fn shift_left(self, count: u32) -> Self { self.zip_bits(self, |a, _| a << count) }
    #[inline(always)]
    fn shift_right(self, count: u32) -> Self { self.zip_bits(self, |a, _| a >> count) }
    #[inline(always)]
    fn zero_with(self, key: Self) -> Self { self.zip_bits(key, |a, key| if key == 0 { 0 } else { a }) }
    #[inline(always)]
    fn if_bits_at_most(self, key: Self, limit: Self, otherwise: Self) -> Self {
        Self(from_fn(|i| if key.0[i].to_bits() <= limit.0[i].to_bits() { self.0[i] } else { otherwise.0[i] }))
    }
    #[inline(always)]
    unsafe fn load_high(from: *const u16) -> Self {
        // SAFETY: the caller's promise.
        Self(from_fn(|i| f32::from_bits(u32::from(unsafe { from.add(i).read() }) << 16)))
    }
    #[inline(always)]
    unsafe fn store_high(self, to: *mut u16) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[u16; N]>().write(from_fn(|i| (self.0[i].to_bits() >> 16) as u16)) }
    }
    #[inline(always)]
    unsafe fn load_i16(from: *const i16) -> Self {
        // SAFETY: the caller's promise.
        Self(from_fn(|i| f32::from_bits(unsafe { from.add(i).read() } as u32)))
    }
    #[inline(always)]
    unsafe fn store_i16(self, to: *mut i16) {
        let narrow = |i: usize| (self.0[i].to_bits() as i32).clamp(-0x8000, 0x7fff) as i16;
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[i16; N]>().write(from_fn(narrow)) }
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller's promise; `f16` is a transparent `u16`.
        Self::from_f16(unsafe { from.cast::<[f16; N]>().read() })
    }
    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        // SAFETY: as for `load_f16`.
        unsafe { to.cast::<[f16; N]>().write(self.to_f16()) }
    }
    #[inline(always)]
    fn nearest_f16(self) -> Self { Self::from_f16(self.to_f16()) }
}

#[rustfmt::skip]
impl<const N: usize> Tiles for Portable<f32, N> {
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 16 } else { 8 };

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        if cfg!(target_arch = "aarch64") {
            Self(from_fn(|i| self.0[i].mul_add(factor.0[i], term.0[i])))
        } else {
            self * factor + term
        }
    }
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: `from` points to `count` values.
        Self(from_fn(|i| if i < count { unsafe { from.add(i).read() } } else { 0.0 }))
    }
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: `to` points to `count` values, and we hold at least as many.
        unsafe { to.copy_from_nonoverlapping(self.0.as_ptr(), count) }
    }
    #[inline(always)]
    unsafe fn load_f64(from: *const f64, count: usize) -> Self {
        // SAFETY: `from` points to `count` values.
        Self(from_fn(|i| if i < count { unsafe { from.add(i).read() as f32 } } else { 0.0 }))
    }
    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LEN]) {
        let rows = *square;
        (0..N).for_each(|column| square[column] = Self(from_fn(|row| rows[row].0[column])));
    }
}
