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
//! - One spike would stretch the grid, and so coarsen its whole block, for tens of thousands of steps.
//!   Full moments stall its element for as long. So that element is set aside: it has the last code
//!   and no momentum, and the grid spans only the others.
//! - AMSGrad's maximum would keep the highest point of the rounding noise. It is a whole f32, so its
//!   low bits hold more bits of the second moment, which leaves almost no noise.

use super::dither::Dither;
use super::format::MomentFormat;
use crate::adamw::rule::Pair;
use crate::adamw::stage::BLOCK;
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
const OCTAVE: u32 = 1 << 23;
/// A spike lies this far above the rest of its block. Below that, a block's other values travel
/// within 7% of their due over 5,000 steps.
const SPIKE_GAP: u32 = 16 * OCTAVE;
/// 2¹⁰, from a gradient of about 1,000. A smaller leap may be a rare row's ordinary first gradient.
const LEAST_SPIKE: u32 = (127 + 10) * OCTAVE;
/// How often elements that were set aside return. With β2 = 0.999, that is about how long full
/// moments take to forget a gradient 10⁸ times the usual.
const STALL_STEPS: u64 = 1 << 15;
/// How many of the low bits of AMSGrad's maximum belong to the second moment. Both are then exact
/// to 2⁻¹¹ on the coarsest grid.
const LENT_BITS: u32 = 12;
const LENT: u32 = (1 << LENT_BITS) - 1;
/// Noise has not built up in this many steps, so they keep the bits that the stored samples have.
const STEPS_WITHOUT_LENDING: u64 = 3;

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
    /// Whether the last code marks the elements that are set aside. The word holds this in the
    /// origin's lowest bit, so a reader that does not know of it still gets sound moments.
    has_spikes: bool,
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

#[inline(always)]
fn single_bits<R: Real>(value: R) -> u32 {
    (value.into() as f32).to_bits()
}

impl Extent {
    #[inline(always)]
    fn of<R: Real>(moments: &Pair<&mut [R]>, negligible: u32) -> Self {
        let (mut low, mut high, mut ratio) = (u32::MAX, 0, 0);
        for (&first, &second) in moments.first.iter().zip(&*moments.second) {
            let (first, second) = (single_bits(first), single_bits(second));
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
    fn spanning(extent: Extent, negligible: u32, has_spikes: bool) -> Self {
        let (finest, codes) = if has_spikes { (FINEST + 1, 252) } else { (FINEST, 253) };
        let low = extent.low.max(negligible).min(TOP);
        let high = extent.high.clamp(low, TOP);
        let coarse = (u32::BITS - ((high - low) >> 8).leading_zeros()).max(finest);
        let spacing = (coarse + u32::from((high >> coarse) - (low >> coarse) > codes)).min(23);
        // Rounding can lower a second moment by one code, and its root by half as much.
        let above_lowest = extent.ratio / 2 + (1 << spacing >> 1) - REACH - LOWEST_FLOOR as i32;
        let level = ((above_lowest >> 22) + 1).clamp(0, 63) as u32;
        Self { origin: ((low >> spacing) - 1) << spacing, spacing, level, has_spikes }
    }

    #[inline(always)]
    fn to_word(self) -> u32 {
        self.origin
            | u32::from(self.has_spikes) << FINEST
            | self.level << 4
            | (self.spacing - FINEST)
    }

    #[inline(always)]
    fn from_word(word: u32) -> Self {
        let spacing = (FINEST + (word & 15)).min(23);
        let origin = word & !0 << spacing;
        Self { origin, spacing, level: word >> 4 & 63, has_spikes: (word ^ origin) >> FINEST != 0 }
    }

    /// What the last code stands for, if that is finite.
    #[inline(always)]
    fn last(self) -> u32 {
        self.origin.saturating_add(255 << self.spacing).min(TOP)
    }

    /// The largest second moment that may follow this grid's without being a spike.
    #[inline(always)]
    fn ceiling(self) -> u32 {
        (self.last() + SPIKE_GAP).clamp(LEAST_SPIKE, TOP)
    }

    /// The place, in a second moment, of the lowest bit that AMSGrad's maximum holds.
    #[inline(always)]
    fn lent_spacing(self) -> u32 {
        self.spacing.max(LENT_BITS + 1) - LENT_BITS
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
        let extent = Extent::of(&moments, self.negligible);
        // SAFETY: the caller names a block that both arrays reach.
        unsafe {
            let old = self.scale(block);
            let grid = if old.has_spikes || extent.high > old.ceiling() {
                self.set_spikes_aside(block, moments)
            } else {
                Grid::spanning(extent, self.negligible, false)
            };
            self.grids.add(block).write(grid.to_word());
            grid
        }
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

    #[inline(always)]
    fn split<V: Lanes>(&self, grid: &Grid, at: usize, second: V, peak: V) -> (V, V) {
        if self.dither.count <= STEPS_WITHOUT_LENDING {
            return (second, peak);
        }
        let (bits, spacing) = (V::Singles::from_bits, grid.lent_spacing());
        let fine = second.to_singles().add_bits(noise(self.dither.second, at, spacing));
        // This is the nearest point of the grid, which `store` leaves as it is.
        let coarse = fine.add_bits(bits(1 << grid.spacing >> 1)).and(bits(!0 << grid.spacing));
        let rest = fine.sub_bits(coarse).shift_right(spacing).and(bits(LENT));
        let peak = peak.to_singles().min_bits(bits(TOP)).and(bits(!LENT)).or(rest);
        (V::from_singles(coarse), V::from_singles(peak))
    }

    #[inline(always)]
    fn joined<V: Lanes>(&self, grid: &Grid, second: V, peak: V) -> V {
        if self.dither.count <= STEPS_WITHOUT_LENDING {
            return second;
        }
        let (bits, coarse, peak) = (V::Singles::from_bits, second.to_singles(), peak.to_singles());
        let half = bits(1 << (LENT_BITS - 1));
        let rest = peak.add_bits(half).and(bits(LENT)).sub_bits(half);
        let fine = coarse.add_bits(rest.shift_left(grid.lent_spacing())).zero_with(coarse);
        // A maximum that was loaded from another format has low bits of its own. They err by at most
        // half a code, and must not raise it.
        V::from_singles(fine.min_bits(peak.or(bits(LENT)).max_bits(coarse)))
    }
}

impl ByteMoments {
    /// The word of an old grid after which only an overflow counts as a spike.
    pub const ANY_SIZE: u32 = TOP;

    /// The grid for a block that may hold spikes, whose moments it changes to fit.
    ///
    /// # Safety
    /// The arrays must reach the block, and hold its old grid and, if that has spikes, its old codes.
    #[cold]
    unsafe fn set_spikes_aside<R: Real>(self, block: usize, moments: Pair<&mut [R]>) -> Grid {
        // SAFETY: the grids reach the block.
        let old = unsafe { self.scale(block) };
        let sizes = moments.second.iter().map(|&second| single_bits(second));
        let limit = match sizes.filter(|&size| size <= old.ceiling()).max() {
            Some(usual) if usual > self.negligible => (usual + SPIKE_GAP).clamp(old.ceiling(), TOP),
            // With nothing else in the block, there is nothing to protect.
            _ => TOP,
        };
        let is_stalled = old.has_spikes && !self.dither.count.is_multiple_of(STALL_STEPS);
        // For each element that is set aside, the m/√v with which it takes this step.
        let mut updates = [None; BLOCK];
        for (at, (first, second)) in moments.first.iter_mut().zip(&mut *moments.second).enumerate()
        {
            // SAFETY: the old grid has spikes, so the codes hold each element of the block.
            let word = || u32::from(unsafe { self.codes.add(block * BLOCK + at).read() }) << 16;
            let was_aside = is_stalled && word() & SECOND_FIELD == SECOND_FIELD;
            updates[at] = match single_bits(*second) {
                size if was_aside && size <= old.last() + 2 * OCTAVE => Some(R::zero()),
                // A second large gradient shows that such is the element's scale.
                size if size <= if was_aside { TOP } else { limit } => continue,
                _ => Some(*first / second.sqrt()),
            };
            (*first, *second) = (R::zero(), R::zero());
        }
        let has_spikes = updates.iter().any(Option::is_some);
        let grid =
            Grid::spanning(Extent::of(&moments, self.negligible), self.negligible, has_spikes);
        let last = R::round_from(f32::from_bits(grid.last()).into());
        for ((first, second), update) in moments.first.iter_mut().zip(moments.second).zip(updates) {
            if let Some(update) = update {
                (*first, *second) = (update * last.sqrt(), last);
            }
        }
        grid
    }
}
