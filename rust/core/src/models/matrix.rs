//! Row-major matrices and their product.

use faer::{Accum, MatMut, MatRef, Par};

use super::{one_row, tiles};
use crate::Result;
use crate::data::VectorField;
use crate::error::ensure;
use crate::runtime::memory::Aligned;

/// From this many values in the right-hand matrix on, it has left the cache and faer is faster.
const PACKED_FROM: usize = 1 << 17;

/// Rows of `width` values, side by side.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// The first row, then the second, and so on.
    pub values: &'a [f32],
    /// The number of values in a row.
    pub width: usize,
}

impl<'a> Matrix<'a> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.values.len().checked_div(self.width).unwrap_or(0)
    }

    pub(super) fn view(&self) -> MatRef<'a, f32> {
        view(self.values, self.width)
    }
}

pub(super) fn view(values: &[f32], width: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / width, width)
}

pub(super) fn view_mut(values: &mut [f32], width: usize) -> MatMut<'_, f32> {
    let rows = values.len() / width;
    MatMut::from_row_major_slice_mut(values, rows, width)
}

/// `out = scale·a·b`, or `out += scale·a·b`. Always on one thread: callers split their work by shape
/// alone, which keeps the thread count out of the result.
pub(super) fn multiply(
    mut out: MatMut<f32>,
    mode: Accum,
    a: MatRef<f32>,
    b: MatRef<f32>,
    scale: f32,
) {
    if b.nrows() * b.ncols() < PACKED_FROM && tiles::multiply(out.as_mut(), mode, a, b, scale) {
        return;
    }
    // faer is fastest when the output's columns are contiguous.
    faer::linalg::matmul::matmul(
        out.transpose_mut(),
        mode,
        b.transpose(),
        a.transpose(),
        scale,
        Par::Seq,
    );
}

/// Copies in strips, so that a transposed `source` stays in cache.
pub(super) fn copy(mut out: MatMut<f32>, source: MatRef<f32>) {
    let strip = if source.col_stride() == 1 { source.ncols() } else { 16 };
    for start in (0..source.ncols()).step_by(strip) {
        let width = strip.min(source.ncols() - start);
        out.as_mut()
            .subcols_mut(start, width)
            .transpose_mut()
            .copy_from(source.subcols(start, width).transpose());
    }
}

/// `out = input·weights`, for inference.
pub(super) fn apply(out: &mut [f32], input: Matrix, weights: Matrix) {
    if input.rows() == 1 {
        return one_row::multiply(out, input.values, weights.values);
    }
    multiply(view_mut(out, weights.width), Accum::Replace, input.view(), weights.view(), 1.0);
}

/// A copy, or an error if there is no memory for one.
pub(crate) fn copied(values: &[f32]) -> Result<Aligned<f32>> {
    let mut copy = Aligned::zeroed(values.len())?;
    copy.copy_from_slice(values);
    Ok(copy)
}

/// Fills `out` with the transpose of `source`.
pub(super) fn transpose(out: &mut [f32], source: Matrix) {
    let (rows, width) = (source.rows(), source.width);
    assert_eq!(out.len(), rows * width);
    let whole = if cfg!(target_arch = "x86_64") { (rows / 4 * 4, width / 4 * 4) } else { (0, 0) };
    #[cfg(target_arch = "x86_64")]
    for column in (0..whole.1).step_by(4) {
        for row in (0..whole.0).step_by(4) {
            // SAFETY: SSE is part of the baseline, and the 4 × 4 block lies within both matrices.
            unsafe {
                use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
                let from = source.values.as_ptr().add(row * width + column);
                let [mut a, mut b, mut c, mut d] =
                    [0, 1, 2, 3].map(|at| _mm_loadu_ps(from.add(at * width)));
                _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
                for (at, values) in [a, b, c, d].into_iter().enumerate() {
                    _mm_storeu_ps(out.as_mut_ptr().add((column + at) * rows + row), values);
                }
            }
        }
    }
    for row in 0..rows {
        for column in if row < whole.0 { whole.1 } else { 0 }..width {
            out[column * rows + row] = source.values[row * width + column];
        }
    }
}

pub(super) fn check_width(field: VectorField, found: usize, expected: usize) -> Result<()> {
    ensure!(
        found == expected,
        "the data's {} has {found} values, but the model takes {expected}",
        field.name()
    );
    Ok(())
}

/// The position of the first of the largest values.
#[inline(always)]
pub(super) fn argmax(values: &[f32]) -> usize {
    let largest = largest(values);
    values.iter().position(|&value| value == largest).unwrap_or(0)
}

#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    // As integers of the same order, the reduction vectorizes. The map is its own inverse.
    let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let top = values.iter().fold(i32::MIN, |top, value| top.max(flip(value.to_bits() as i32)));
    f32::from_bits(flip(top) as u32)
}
