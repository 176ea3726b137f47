//! Between half-precision values and the f32 that they are updated in.
//!
//! bfloat16 converts by bit operations, which the kernel does as it goes. float16 needs instructions
//! that the compiler will not find by itself, so it converts a block at a time.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Dtype;
use super::kernel::{Input, Real};
use super::stage::Stage;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Bf16(u16);

impl<R: Real> Input<R> for Bf16 {
    #[inline(always)]
    fn get(self) -> R {
        R::round_from(f32::from_bits(u32::from(self.0) << 16).into())
    }
}

impl Bf16 {
    /// Ties go to even. `half`'s conversion takes twice as long. A NaN must be quiet, as results are.
    #[inline(always)]
    pub fn nearest(value: f32) -> Self {
        let bits = value.to_bits();
        let carry = if value.is_nan() { 0 } else { 0x7fff + (bits >> 16 & 1) };
        Self((bits.wrapping_add(carry) >> 16) as u16)
    }

    /// A value over half a unit in the last place from its master was set by someone else, and wins.
    #[inline(always)]
    pub fn or_master(self, master: f32) -> f32 {
        let own: f32 = self.get();
        let gap = master.to_bits().wrapping_sub(own.to_bits()).wrapping_add(0x8000);
        if gap > 0x1_0000 { own } else { master }
    }
}

#[inline(always)]
pub(super) fn widen<'a>(dtype: Dtype, halves: &[u16], stage: &'a mut Stage) -> &'a [f32] {
    if dtype == Dtype::Bf16 {
        return stage.collect(halves.iter().map(|&half| Bf16(half).get()));
    }
    let wide = stage.collect(halves.iter().map(|_| 0.0));
    let done = f16c::widen(halves, wide);
    if done < halves.len() {
        bytemuck::cast_slice::<u16, f16>(&halves[done..]).convert_to_f32_slice(&mut wide[done..]);
    }
    wide
}

#[inline(always)]
pub(super) fn narrow_f16(wide: &[f32], halves: &mut [u16]) {
    let done = f16c::narrow(wide, halves);
    if done < halves.len() {
        bytemuck::cast_slice_mut::<u16, f16>(&mut halves[done..])
            .convert_from_f32_slice(&wide[done..]);
    }
}

/// Where a float16 parameter is no longer its master rounded, someone else has set it, and it wins.
#[inline(always)]
pub(super) fn follow_f16(halves: &[u16], master: &mut [f32]) {
    let (mut narrow_stage, mut wide_stage) = (Stage::new(), Stage::new());
    let expected = narrow_stage.collect(halves.iter().map(|_| 0));
    narrow_f16(master, expected);
    if expected != halves {
        let actual = widen(Dtype::F16, halves, &mut wide_stage);
        for i in (0..halves.len()).filter(|&i| expected[i] != halves[i]) {
            master[i] = actual[i];
        }
    }
}

/// `half` makes a call for each eight values, which doubles the step's time. These convert as many
/// values as they can, and say how many.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    #[target_feature(enable = "f16c")]
    fn widen_eights(halves: &[[u16; 8]], wide: &mut [[f32; 8]]) -> usize {
        for (wide, &halves) in wide.iter_mut().zip(halves) {
            *wide = cast(_mm256_cvtph_ps(cast(halves)));
        }
        8 * halves.len()
    }

    #[target_feature(enable = "f16c")]
    fn narrow_eights(wide: &[[f32; 8]], halves: &mut [[u16; 8]]) -> usize {
        for (halves, &wide) in halves.iter_mut().zip(wide) {
            *halves = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(wide)));
        }
        8 * wide.len()
    }

    pub fn widen(halves: &[u16], wide: &mut [f32]) -> usize {
        if !is_x86_feature_detected!("f16c") {
            return 0;
        }
        // SAFETY: the CPU has the feature.
        unsafe { widen_eights(halves.as_chunks().0, wide.as_chunks_mut().0) }
    }

    pub fn narrow(wide: &[f32], halves: &mut [u16]) -> usize {
        if !is_x86_feature_detected!("f16c") {
            return 0;
        }
        // SAFETY: the CPU has the feature.
        unsafe { narrow_eights(wide.as_chunks().0, halves.as_chunks_mut().0) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod f16c {
    pub fn widen(_: &[u16], _: &mut [f32]) -> usize {
        0
    }

    pub fn narrow(_: &[f32], _: &mut [u16]) -> usize {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::Bf16;

    #[test]
    fn bfloat16_rounds_as_the_library_does() {
        for high in 0..=0xffff {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                let value =
                    if value.is_nan() { f32::from_bits(value.to_bits() | 1 << 22) } else { value };
                assert_eq!(Bf16::nearest(value).0, half::bf16::from_f32(value).to_bits());
            }
        }
    }
}
