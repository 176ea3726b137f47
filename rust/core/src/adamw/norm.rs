//! The sum of a gradient's squares, which gives its norm and shows NaN and infinity.

use std::ops::Range;

use super::elements;
use super::stage::{BLOCK, blocks};
use super::view::{Dtype, View};
use crate::runtime::lanes::Real;
use crate::runtime::simd;

/// For at most a piece. The same bits for any layout.
///
/// # Safety
/// The view must be live, of a floating-point type, and `range` must lie within it.
pub(super) unsafe fn sum_of_squares(view: &View, range: &Range<usize>) -> f64 {
    // SAFETY: the caller's promise; each type is read as its arithmetic type.
    unsafe {
        match view.dtype {
            Dtype::F64 => view.read::<f64, _>(range, sum_piece),
            _ => view.read::<f32, _>(range, sum_piece),
        }
    }
}

fn sum_piece<R: Real>(values: &[R]) -> f64 {
    simd::dispatch(
        #[inline(always)]
        || {
            let sum: f64 = simd::sum_by(values, |x| x * x).into();
            if (1e-25..f64::INFINITY).contains(&sum) {
                sum
            } else if values.iter().fold(true, |all, x| all & x.is_zero()) {
                0.0
            } else {
                // Squares left the range of f32.
                values.iter().map(|&x| x.into() * x.into()).sum()
            }
        },
    )
}

/// The number and value of the first element that is NaN or infinite.
///
/// # Safety
/// The view must be live.
pub(super) unsafe fn first_not_finite(view: &View) -> Option<(usize, f64)> {
    // SAFETY: the caller's promise.
    let numbered = |range: Range<usize>| range.clone().zip(unsafe { elements::get(view, &range) });
    blocks(0..view.len, BLOCK).flat_map(numbered).find(|(_, value)| !value.is_finite())
}
