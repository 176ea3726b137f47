//! The sum of a gradient's squares, which gives its norm and shows NaN and infinity.

use std::ops::Range;

use super::kernel::Real;
use super::stage::{BLOCK, Stage, blocks};
use super::{Dtype, View};
use crate::runtime::simd;

/// The most elements that [`sum_of_squares`] takes at once.
pub(super) const PIECE: usize = 16 * BLOCK;

/// The same bits for any layout.
///
/// # Safety
/// The view must be live, of a floating-point type, and `range` must lie within it.
pub(super) unsafe fn sum_of_squares(view: &View, range: Range<usize>) -> f64 {
    // SAFETY: the caller's promise.
    unsafe {
        if view.dtype == Dtype::F64 {
            simd::dispatch(
                #[inline(always)]
                || sum_as::<f64>(view, range),
            )
        } else {
            simd::dispatch(
                #[inline(always)]
                || sum_as::<f32>(view, range),
            )
        }
    }
}

/// # Safety
/// As for `sum_of_squares`, and `R` must be the view's arithmetic type.
#[inline(always)]
unsafe fn sum_as<R: Real>(view: &View, range: Range<usize>) -> f64 {
    let mut stages = [Stage::new(), Stage::new()];
    if view.is_direct() {
        // SAFETY: the caller's promise.
        return sum_piece(unsafe { view.read::<R>(&range, &mut stages) });
    }
    let mut piece = smallvec::SmallVec::<[R; PIECE]>::new();
    for block in blocks(range, BLOCK) {
        // SAFETY: the caller's promise, one block at a time.
        piece.extend_from_slice(unsafe { view.read(&block, &mut stages) });
    }
    sum_piece(&piece)
}

#[inline(always)]
fn sum_piece<R: Real>(values: &[R]) -> f64 {
    let sum: f64 = simd::sum_by(values, |x| x * x).into();
    if (1e-25..f64::INFINITY).contains(&sum) {
        sum
    } else if values.iter().fold(true, |all, x| all & x.is_zero()) {
        0.0
    } else {
        // Squares left the range of f32.
        values.iter().map(|&x| x.into() * x.into()).sum()
    }
}

/// The number and value of the first element that is NaN or infinite.
///
/// # Safety
/// The view must be live and of a floating-point type.
pub(super) unsafe fn first_not_finite(view: &View) -> Option<(usize, f64)> {
    let stages = &mut [Stage::new(), Stage::new()];
    let values = (0..view.len).map(|at| {
        // SAFETY: the caller's promise; each type is read as its arithmetic type.
        unsafe {
            match view.dtype {
                Dtype::F64 => view.read::<f64>(&(at..at + 1), stages)[0],
                _ => view.read::<f32>(&(at..at + 1), stages)[0].into(),
            }
        }
    });
    values.enumerate().find(|(_, value)| !value.is_finite())
}
