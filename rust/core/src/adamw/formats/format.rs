//! What the loop asks of a format.

use super::dither::Dither;
use crate::adamw::rule::Pair;
use crate::runtime::lanes::{Lanes, Real};

/// The two moments of a run of values, in a pair of arrays.
///
/// Every method's caller promises that the arrays are live, are its own, and reach the block or the
/// positions that it names.
pub trait MomentFormat: Copy {
    /// What the values of one block share.
    type Scale: Copy + Default;
    /// Whether a subnormal moment would come back from memory as one.
    const HAS_SUBNORMALS: bool = true;

    fn new(arrays: [*mut u8; 2], dither: Dither, eps: f32) -> Self;

    /// The arrays, if they hold the moments just as they are computed.
    #[inline(always)]
    fn in_place<R: Real>(&self) -> Option<Pair<*mut R>> {
        None
    }

    /// The scale that a block was stored with.
    #[inline(always)]
    unsafe fn scale(&self, _block: usize) -> Self::Scale {
        Self::Scale::default()
    }

    /// Chooses and records the scale for a block's new moments, and brings them within its reach.
    /// The arrays still hold the block's old moments and scale.
    #[inline(always)]
    unsafe fn rescale<R: Real>(&self, _block: usize, _moments: Pair<&mut [R]>) -> Self::Scale {
        Self::Scale::default()
    }

    unsafe fn load<V: Lanes>(&self, scale: &Self::Scale, at: usize) -> Pair<V>;

    unsafe fn store<V: Lanes>(&self, scale: &Self::Scale, at: usize, moments: Pair<V>);

    /// With AMSGrad, what to store for a second moment and for its maximum. A coarse format may move
    /// the moment's low bits into the maximum.
    #[inline(always)]
    fn split<V: Lanes>(&self, _: &Self::Scale, _at: usize, second: V, peak: V) -> (V, V) {
        (second, peak)
    }

    /// The second moment that [`split`](Self::split) was given.
    #[inline(always)]
    fn joined<V: Lanes>(&self, _: &Self::Scale, second: V, _peak: V) -> V {
        second
    }
}

/// A run of a parameter's values. Callers promise the same as for [`MomentFormat`].
pub trait ValueFormat: Copy {
    type Real: Real;
    const IS_HALF: bool;

    /// `master` is null where the format has no second array.
    fn new(param: *mut u8, master: *mut u8) -> Self;

    /// A gradient, which has the parameter's own type if `is_half` and otherwise `Real`.
    unsafe fn gradient<V: Lanes<Real = Self::Real>>(from: *const u8, is_half: bool, at: usize)
    -> V;

    unsafe fn load<V: Lanes<Real = Self::Real>>(&self, at: usize) -> V;

    unsafe fn store<V: Lanes<Real = Self::Real>>(&self, at: usize, values: V);
}
