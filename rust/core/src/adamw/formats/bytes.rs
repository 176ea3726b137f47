//! 8-bit moments: both in one 16-bit word, with one 32-bit grid for each block.
//!
//! From the top, a word holds the first moment's sign, 8 bits of the second moment, and 7 bits of the
//! first moment's size. Coding takes only additions, shifts and masks on f32 bit patterns, which
//! are nearly logarithms.
//!
//! - The second moment is a point on its block's grid, which spans just the block's own range. Code
//!   0 is exactly zero.
//! - The first moment's size is coded relative to the second's root, so that huge and tiny gradients
//!   can share a block. A floor, the same multiple of that root throughout the block, is added to it,
//!   and the code is how far the sum's bits lie above the floor's. That is linear near zero.

use super::dither::Dither;
use super::format::MomentFormat;
use crate::adamw::rule::Pair;
use crate::runtime::lanes::{Lanes, Real, Singles};

const SIGN: u32 = 1 << 31;
const SECOND_FIELD: u32 = 0xff << 23;
/// One code of the first moment is 2¹⁸ in a bit pattern, so that 127 of them span nearly four octaves.
const FIRST_SPACING: u32 = 18;
const FIRST_FIELD: u32 = 0x7f << FIRST_SPACING;
/// How far above its floor's bits the largest first moment is put, which leaves room for the sum.
const REACH: i32 = 15 << 21;
/// The floor at level 0 is about 2⁻²⁶ √v, and each of the 64 levels is half an octave higher.
const LOWEST_FLOOR: u32 = 0x1fc0_0000 - (26 << 23);
/// 2¹²⁵: leaves room to round up, and stands in for infinity and NaN.
const TOP: u32 = 252 << 23;
/// The origin then ends in ten zeros, which leaves its word room for the rest of the grid.
const FINEST: u32 = 10;

/// Neighbours get dither that is evenly spread, with a period that divides every width of lanes.
static STRATA: [u32; 24] = {
    let (mut strata, mut lane) = ([0; 24], 0);
    while lane < 24 {
        strata[lane] = (lane as u32).reverse_bits() & 0xe000_0000;
        lane += 1;
    }
    strata
};

/// Code `n` of the second moment stands for the bit pattern `origin + (n << spacing)`.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    origin: u32,
    spacing: u32,
    /// Of the first moment's floor.
    level: u32,
}

/// What a block's grid must reach, as bit patterns.
#[derive(Clone, Copy)]
struct Extent {
    /// The smallest second moment that is not zero, or zero if there is none.
    low: u32,
    high: u32,
    /// The largest m²/v.
    ratio: i32,
}

impl Extent {
    #[inline(always)]
    fn of<R: Real>(moments: &Pair<&mut [R]>, negligible: u32) -> Self {
        let (mut low, mut high, mut ratio) = (u32::MAX, 0, 0);
        for (&first, &second) in moments.first.iter().zip(&*moments.second) {
            let (first, second) =
                ((first.into() as f32).to_bits(), (second.into() as f32).to_bits());
            // Zero has a code of its own, and wraps out of the way here.
            (low, high) = (low.min(second.wrapping_sub(1)), high.max(second));
            ratio = ratio.max((first << 1).wrapping_sub(second.max(negligible)) as i32);
        }
        Self { low: low.wrapping_add(1), high, ratio }
    }
}

impl Grid {
    /// The finest one that has codes for the whole extent, with zero below and room above.
    #[inline(always)]
    fn spanning(extent: Extent, negligible: u32) -> Self {
        let low = extent.low.max(negligible).min(TOP);
        let high = extent.high.clamp(low, TOP);
        let coarse = (u32::BITS - ((high - low) >> 8).leading_zeros()).max(FINEST);
        let spacing = (coarse + u32::from((high >> coarse) - (low >> coarse) > 253)).min(23);
        // Rounding can lower a second moment by one code, and its root by half as much.
        let above_lowest = extent.ratio / 2 + (1 << spacing >> 1) - REACH - LOWEST_FLOOR as i32;
        let level = ((above_lowest >> 22) + 1).clamp(0, 63) as u32;
        Self { origin: ((low >> spacing) - 1) << spacing, spacing, level }
    }

    #[inline(always)]
    fn to_word(self) -> u32 {
        self.origin | self.level << 4 | (self.spacing - FINEST)
    }

    #[inline(always)]
    fn from_word(word: u32) -> Self {
        Self {
            origin: word & !0 << FINEST,
            spacing: (FINEST + (word & 15)).min(23),
            level: word >> 4 & 63,
        }
    }

    /// Halving the bits takes a rough root. The floor is cut to a whole number of codes, so that
    /// every power of two above it is a code, which keeps dithered rounding free of bias.
    #[inline(always)]
    fn floor<S: Singles>(&self, second: S) -> S {
        let factor = S::from_bits(LOWEST_FLOOR + (self.level << 22));
        second.shift_right(1).add_bits(factor).and(S::from_bits(!0 << FIRST_SPACING))
    }
}

#[derive(Clone, Copy)]
pub struct ByteMoments {
    codes: *mut u16,
    grids: *mut u32,
    dither: Dither,
    /// The bits of a second moment whose root is so far below eps that it changes no update.
    negligible: u32,
}

/// The top `bits` bits of each lane's dither.
#[inline(always)]
fn noise<S: Singles>(phase: u32, at: usize, bits: u32) -> S {
    // SAFETY: the table reaches 16 lanes past any place in its period.
    let strata = unsafe { S::load(STRATA.as_ptr().add(at % 8).cast()) };
    strata.add_bits(S::from_bits(phase)).shift_right(32 - bits)
}

impl MomentFormat for ByteMoments {
    type Scale = Grid;
    const HAS_SUBNORMALS: bool = false;

    #[inline(always)]
    fn new([codes, grids]: [*mut u8; 2], dither: Dither, eps: f32) -> Self {
        let negligible = (eps / 1024.0).powi(2).max(2.0 * f32::MIN_POSITIVE).to_bits();
        Self { codes: codes.cast(), grids: grids.cast(), dither, negligible }
    }

    #[inline(always)]
    unsafe fn scale(&self, block: usize) -> Grid {
        // SAFETY: the caller's promise.
        Grid::from_word(unsafe { self.grids.add(block).read() })
    }

    #[inline(always)]
    unsafe fn rescale<R: Real>(&self, block: usize, moments: Pair<&mut [R]>) -> Grid {
        let mut extent = Extent::of(&moments, self.negligible);
        if extent.high > TOP {
            extent = tamed(moments, self.negligible);
        }
        let grid = Grid::spanning(extent, self.negligible);
        // SAFETY: the caller's promise.
        unsafe { self.grids.add(block).write(grid.to_word()) };
        grid
    }

    #[inline(always)]
    unsafe fn load<V: Lanes>(&self, grid: &Grid, at: usize) -> Pair<V> {
        let bits = V::Singles::from_bits;
        // SAFETY: the caller's promise.
        let word = unsafe { V::Singles::load_high(self.codes.add(at)) };
        let code = word.and(bits(SECOND_FIELD));
        let second = code.shift_right(23 - grid.spacing).add_bits(bits(grid.origin));
        let floor = grid.floor(second);
        let size = word.shift_left(FIRST_SPACING - 16).and(bits(FIRST_FIELD));
        let first = (floor.add_bits(size) - floor).or(word.and(bits(SIGN)));
        Pair { first: V::from_singles(first), second: V::from_singles(second.zero_with(code)) }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes>(&self, grid: &Grid, at: usize, moments: Pair<V>) {
        let bits = V::Singles::from_bits;
        let (first, second) = (moments.first.to_singles(), moments.second.to_singles());
        let second = second
            .add_bits(noise(self.dither.second, at, grid.spacing))
            .and(bits(!0 << grid.spacing))
            .max_bits(bits(grid.origin));
        let code = second.sub_bits(bits(grid.origin)).shift_left(23 - grid.spacing);
        let floor = grid.floor(second);
        let size = (first.abs() + floor)
            .sub_bits(floor)
            .add_bits(noise(self.dither.first, at, FIRST_SPACING))
            .min_bits(bits(FIRST_FIELD));
        let word = first.and(bits(SIGN)).or(code).or(size.shift_right(FIRST_SPACING - 16));
        // SAFETY: the caller's promise.
        unsafe { word.store_high(self.codes.add(at)) };
    }
}

/// An infinite second moment stops its element. Coded as finite, it needs no momentum to do so.
#[cold]
fn tamed<R: Real>(moments: Pair<&mut [R]>, negligible: u32) -> Extent {
    let top = R::round_from(f32::from_bits(TOP).into());
    for (first, second) in moments.first.iter_mut().zip(&mut *moments.second) {
        if !second.is_finite() {
            *first = *first / *second;
        }
        *second = second.abs().min(top);
    }
    Extent::of(&moments, negligible)
}
