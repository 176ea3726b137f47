//! 8-bit moments, in blocks of 256 elements with three f32 scales each.
//!
//! The second moment is coded on a grid of f32 bit patterns, so nearly logarithmically, that spans
//! just the block's own range. The first is coded linearly after dividing by the second's root,
//! which brings huge and tiny gradients to one size.
//!
//! A moment often changes by less than one code in a step, and rounding to nearest would freeze it.
//! So rounding is dithered, by a fixed low-discrepancy sequence of position and step.

use super::kernel::Real;
use super::stage::{BLOCK, Stage};

/// Per block: the first moment's unit, the grid's origin, and the log2 of its spacing.
pub(super) type Scales = [f32; 3];

/// 2^125: leaves room to round up, and stands in for infinity and NaN.
const TOP: u32 = 252 << 23;
/// Adding this leaves a small number in the low 16 bits, with 8 of them after the point.
const FIXED_POINT: f32 = 49_152.0;

pub fn blocks(len: usize) -> usize {
    len.div_ceil(BLOCK)
}

/// A Weyl sequence in position and step: evenly spread over either, and cheap.
struct Dither {
    by_position: [u32; BLOCK],
    per_position: u32,
    per_step: u32,
}

impl Dither {
    const fn new(per_position: u32, per_step: u32) -> Self {
        let (mut by_position, mut i) = ([0; BLOCK], 0);
        while i < BLOCK {
            by_position[i] = per_position.wrapping_mul(i as u32);
            i += 1;
        }
        Self { by_position, per_position, per_step }
    }

    /// What to add to `by_position` in the block that starts at element `offset`.
    fn phase(&self, offset: usize, step: u64) -> u32 {
        self.per_position
            .wrapping_mul(offset as u32)
            .wrapping_add(self.per_step.wrapping_mul(step as u32))
    }
}

static FIRST_DITHER: Dither = Dither::new(0x91e1_0da5, 0x6a09_e667);
static SECOND_DITHER: Dither = Dither::new(0xc13f_a9a9, 0x9e37_79b9);

/// The root of a grid point, within 6%: halving the bits halves the exponent.
#[inline(always)]
fn rough_root(code: u32, origin: u32, shift: u32) -> f32 {
    f32::from_bits((code << (shift - 1)).wrapping_add((origin >> 1).wrapping_add(0x1fc0_0000)))
}

#[inline(always)]
pub(super) fn decode<'a, R: Real>(
    first: &[i8],
    second: &[u8],
    [unit, origin, spacing]: Scales,
    [first_stage, second_stage]: [&'a mut Stage; 2],
) -> (&'a mut [R], &'a mut [R]) {
    let (origin, shift) = (origin.to_bits(), (spacing as u32).clamp(1, 23));
    let (second, widen) = (&second[..first.len()], |value: f32| R::round_from(value.into()));
    Stage::unzip(
        first_stage,
        second_stage,
        first.len(),
        #[inline(always)]
        |i| {
            let code = u32::from(second[i]);
            let m = f32::from(first[i]) * unit * rough_root(code, origin, shift);
            let rise = code << (shift - 1);
            let v = if rise == 0 { 0 } else { origin.wrapping_add(rise << 1) };
            (widen(m), widen(f32::from_bits(v)))
        },
    )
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
    let bits_of = |value: &R| ((*value).into() as f32).to_bits();
    let (mut low, mut high) = (u32::MAX, 0);
    for bits in v.iter().map(bits_of) {
        // Zero has a code of its own, and wraps out of the way here.
        (low, high) = (low.min(bits.wrapping_sub(1)), high.max(bits));
    }
    // A root far below eps changes no update, so the grid need not reach it.
    let negligible = (eps / 1024.0).powi(2).max(2.0 * f32::MIN_POSITIVE).to_bits();
    let low = low.wrapping_add(1).max(negligible).min(TOP);
    let high = high.clamp(low, TOP);
    let coarse = (u32::BITS - ((high - low) >> 8).leading_zeros()).max(1);
    let shift = coarse + u32::from((high >> coarse) - (low >> coarse) > 253);
    let origin = ((low >> shift) - 1) << shift;

    let (mut code_stage, mut ratio_stage) = (Stage::new(), Stage::new());
    let phase = SECOND_DITHER.phase(offset, step);
    let (m, noise) = (&m[..v.len()], &SECOND_DITHER.by_position[..v.len()]);
    let (codes, ratios) = Stage::unzip(
        &mut code_stage,
        &mut ratio_stage,
        v.len(),
        #[inline(always)]
        |i| {
            let dithered =
                bits_of(&v[i]).min(high) + (noise[i].wrapping_add(phase) >> (32 - shift));
            let code = (dithered.max(origin) - origin) >> shift;
            (code as i32, m[i].into() as f32 / rough_root(code, origin, shift))
        },
    );
    // The clamps here and below change nothing, but let the compiler pack bytes in one instruction.
    second.iter_mut().zip(&*codes).for_each(|(byte, &code)| *byte = code.clamp(0, 255) as u8);

    if high == TOP {
        // An infinite second moment stops its element. Coded as finite, it needs no momentum to do so.
        ratios
            .iter_mut()
            .zip(v)
            .filter(|(_, v)| !f32::from_bits(bits_of(v)).is_finite())
            .for_each(|(ratio, _)| *ratio = 0.0);
    }
    let largest = f32::from_bits(
        ratios.iter().fold(0, |largest, ratio| ratio.abs().to_bits().max(largest)).min(TOP),
    );
    let (unit, per_unit) =
        if largest < 1e-30 { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) };
    let phase = FIRST_DITHER.phase(offset, step);
    for ((code, ratio), noise) in codes.iter_mut().zip(&*ratios).zip(&FIRST_DITHER.by_position) {
        let fixed = (ratio * per_unit + FIXED_POINT).to_bits().wrapping_sub(FIXED_POINT.to_bits());
        *code = fixed.wrapping_add(noise.wrapping_add(phase) >> 24) as i32 >> 8;
    }
    first.iter_mut().zip(&*codes).for_each(|(byte, &code)| *byte = code.clamp(-128, 127) as i8);
    [unit, f32::from_bits(origin), shift as f32]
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
