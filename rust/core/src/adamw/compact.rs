//! 8-bit moments, in blocks of 256 elements with three f32 scales each.
//!
//! The second moment is coded on a grid of f32 bit patterns, so nearly logarithmically, that spans
//! just the block's own range. The first is coded linearly after dividing by the second's root
//! (to a power of two), which brings huge and tiny gradients to one size.
//!
//! A moment often changes by less than one code in a step, and rounding to nearest would freeze it.
//! So rounding is dithered, by a fixed low-discrepancy sequence of position and step.

use super::kernel::Real;
use super::view::{BLOCK, Stage};

/// Per block: the first moment's unit, the grid's origin, and the log2 of its spacing.
pub(super) type Scales = [f32; 3];

/// 2^125: leaves room to round up, and stands in for infinity and NaN.
const TOP: u32 = 252 << 23;
const HALF_EXPONENT: u32 = 0x3f80_0000;
/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

pub fn blocks(len: usize) -> usize {
    len.div_ceil(BLOCK)
}

#[inline(always)]
fn dither(position: u32, step: u64, [per_position, per_step]: [u32; 2]) -> u32 {
    position.wrapping_mul(per_position).wrapping_add((step as u32).wrapping_mul(per_step))
}

#[inline(always)]
pub(super) fn decode<'a, R: Real>(
    first: &[i8],
    second: &[u8],
    [unit, origin, spacing]: Scales,
    [first_stage, second_stage]: [&'a mut Stage; 2],
) -> (&'a mut [R], &'a mut [R]) {
    let (origin, shift) = (origin.to_bits(), (spacing as u32).min(23));
    let second = &second[..first.len()];
    let m = first_stage.fill(first.len(), |_| R::zero());
    let v = second_stage.fill(first.len(), |_| R::zero());
    for i in 0..first.len() {
        let code = u32::from(second[i]);
        let bits = if code == 0 { 0 } else { origin.wrapping_add(code << shift) };
        let root = f32::from_bits(((bits >> 1) & HALF_EXPONENT) + 0x2000_0000);
        m[i] = R::round_from((f32::from(first[i]) * unit * root).into());
        v[i] = R::round_from(f32::from_bits(bits).into());
    }
    (m, v)
}

/// Codes one block, whose first element is number `offset` of its tensor.
#[inline(always)]
pub(super) fn encode<R: Real>(
    (m, v): (&[R], &[R]),
    (first, second): (&mut [i8], &mut [u8]),
    offset: usize,
    step: u64,
    eps: f32,
) -> Scales {
    let len = m.len();
    let (v, first, second) = (&v[..len], &mut first[..len], &mut second[..len]);
    let bits_of = |value: R| (value.into() as f32).to_bits();
    let (mut low, mut high) = (u32::MAX, 0);
    for &value in v {
        // Zero has a code of its own, and wraps out of the way here.
        low = low.min(bits_of(value).wrapping_sub(1));
        high = high.max(bits_of(value));
    }
    // A root far below eps changes no update, so the grid need not reach it.
    let negligible = (eps / 256.0).powi(2).max(f32::MIN_POSITIVE).to_bits();
    let low = low.wrapping_add(1).max(negligible).min(TOP);
    let high = high.clamp(low, TOP);
    let coarse = (u32::BITS - ((high - low) >> 8).leading_zeros()).max(1);
    let shift = coarse + u32::from((high >> coarse) - (low >> coarse) > 253);
    let origin = ((low >> shift) - 1) << shift;

    let mut stage = Stage::new();
    let mut largest = 0;
    let ratios = stage.fill(
        len,
        #[inline(always)]
        |i| {
            let noise =
                dither((offset + i) as u32, step, [0xc13f_a9a9, 0x9e37_79b9]) >> (32 - shift);
            let above = bits_of(v[i]).max(low).min(high) + noise - origin;
            let code = if bits_of(v[i]) == 0 { 0 } else { above >> shift };
            let bits = if code == 0 { 0 } else { origin + (code << shift) };
            second[i] = code as u8;
            let ratio =
                m[i].into() as f32 * f32::from_bits(0x5f00_0000 - ((bits >> 1) & HALF_EXPONENT));
            largest = ratio.abs().to_bits().max(largest);
            ratio
        },
    );
    let largest = f32::from_bits(largest.min(TOP));
    if largest < 1e-30 {
        first.fill(0);
        return [0.0, f32::from_bits(origin), shift as f32];
    }
    let per_unit = 126.5 / largest;
    for i in 0..len {
        let noise = dither((offset + i) as u32, step, [0x91e1_0da5, 0x6a09_e667]) as i32 as f32;
        first[i] = (ratios[i] * per_unit + noise * 0.5_f32.powi(32) + ROUNDER).to_bits() as i8;
    }
    [largest / 126.5, f32::from_bits(origin), shift as f32]
}

/// Whole moments from their codes and scales.
pub fn expand(first: &[i8], second: &[u8], scales: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let (mut m, mut v) = (Vec::with_capacity(first.len()), Vec::with_capacity(first.len()));
    for ((first, second), scales) in
        first.chunks(BLOCK).zip(second.chunks(BLOCK)).zip(scales.as_chunks().0)
    {
        let stages = [&mut Stage::new(), &mut Stage::new()];
        let block = decode::<f32>(first, second, *scales, stages);
        m.extend_from_slice(block.0);
        v.extend_from_slice(block.1);
    }
    (m, v)
}

/// Codes and scales from whole moments.
pub fn compress(m: &[f32], v: &[f32]) -> (Vec<i8>, Vec<u8>, Vec<f32>) {
    let (mut first, mut second, mut scales) = (vec![0; m.len()], vec![0; m.len()], Vec::new());
    let codes = first.chunks_mut(BLOCK).zip(second.chunks_mut(BLOCK));
    for (index, (moments, codes)) in m.chunks(BLOCK).zip(v.chunks(BLOCK)).zip(codes).enumerate() {
        scales.extend(encode(moments, codes, index * BLOCK, 0, 0.0));
    }
    (first, second, scales)
}
