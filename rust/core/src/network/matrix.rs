//! Row-major matrices and their product.

use faer::{Accum, MatMut, MatRef, Par};

use super::one_row;
use super::product::{Base, Factors, Product, Strided};
use crate::runtime::simd::{self, Level};

/// From this many values in the right-hand matrix on, it has left the cache and faer is faster.
const PACKED_FROM: usize = 1 << 17;
/// With fewer columns most of a vector would be wasted, and faer is faster too.
const NARROWEST: usize = 8;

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

    pub(crate) fn view(&self) -> MatRef<'a, f32> {
        view(self.values, self.width)
    }
}

pub(crate) fn view(values: &[f32], width: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(values, values.len() / width, width)
}

pub(crate) fn view_mut(values: &mut [f32], width: usize) -> MatMut<'_, f32> {
    let rows = values.len() / width;
    MatMut::from_row_major_slice_mut(values, rows, width)
}

/// `out = scale·a·b`, or `out += scale·a·b`. Always on one thread: callers split their work by shape
/// alone, which keeps the thread count out of the result.
pub(crate) fn multiply(out: MatMut<f32>, mode: Accum, a: MatRef<f32>, b: MatRef<f32>, scale: f32) {
    let (rows, depth, columns) = (a.nrows(), a.ncols(), b.ncols());
    assert!((out.nrows(), out.ncols(), b.nrows()) == (rows, columns, depth));
    // Only these levels can load part of a vector at full speed.
    if matches!(simd::level(), Level::Avx2 | Level::Avx512)
        && (out.col_stride(), b.col_stride()) == (1, 1)
        && columns >= NARROWEST
        && (1..PACKED_FROM).contains(&(depth * columns))
    {
        let product = Product {
            shape: [rows, depth, columns],
            left: Factors::plain(a.as_ptr(), a.row_stride(), a.col_stride()),
            right: Strided::plain(b.as_ptr().cast_mut(), b.row_stride()),
            out: Strided::plain(out.as_ptr_mut(), out.row_stride()),
            base: if mode == Accum::Add { Base::Out } else { Base::Zero },
            scale,
        };
        // SAFETY: the three views have these shapes and strides, and `out` is borrowed mutably.
        return unsafe { product.run() };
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
pub(crate) fn copy(mut out: MatMut<f32>, source: MatRef<f32>) {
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
pub(crate) fn apply(out: &mut [f32], input: Matrix, weights: Matrix) {
    if input.rows() == 1 {
        return one_row::multiply(out, input.values, weights.values);
    }
    multiply(view_mut(out, weights.width), Accum::Replace, input.view(), weights.view(), 1.0);
}

/// The position of the first of the largest values.
#[inline(always)]
pub(crate) fn argmax(values: &[f32]) -> usize {
    let largest = largest(values);
    values.iter().position(|&value| value == largest).unwrap_or(0)
}

#[inline(always)]
pub(crate) fn largest(values: &[f32]) -> f32 {
    // As integers of the same order, the reduction vectorizes. The map is its own inverse.
    let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let top = values.iter().fold(i32::MIN, |top, value| top.max(flip(value.to_bits() as i32)));
    f32::from_bits(flip(top) as u32)
}

#[inline(always)]
pub(crate) fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

#[cfg(test)]
mod tests {
    use faer::{Accum, Mat};

    /// Small whole numbers, so that every order of addition gives the same result.
    #[test]
    fn every_shape_of_tile_gives_faers_product() {
        let values = |rows, columns| {
            Mat::from_fn(columns, rows, |i, j| ((i * 7 + j * 13 + rows) % 11) as f32 - 5.0)
        };
        for (rows, columns) in (1..20).flat_map(|rows| (1..180).map(move |width| (rows, width))) {
            let depth = if columns % 50 == 0 { 600 } else { 9 };
            let (a, b) = (values(depth, rows), values(depth, columns));
            let (product, before) = (&a * b.transpose(), values(rows, columns));
            let mut ours = before.clone();
            super::multiply(ours.transpose_mut(), Accum::Add, a.as_ref(), b.transpose(), -1.0);
            assert!(ours.transpose() == before.transpose() - product, "{rows} × {columns}");
        }
    }
}
