//! Row-major matrices over faer's product, and a map over blocks of rows for inference.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use faer::{Accum, MatMut, MatRef, Par};

use super::one_row;
use crate::data::{ExampleSet, VectorField};
use crate::error::{ensure, invalid};
use crate::records::check_finite;
use crate::runtime::{parallel, simd};
use crate::{Poll, Result};

/// Rows of `width` values, side by side.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> Matrix<'a> {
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
pub(super) fn multiply(out: MatMut<f32>, mode: Accum, a: MatRef<f32>, b: MatRef<f32>, scale: f32) {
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

/// Calls `forward(inputs, outputs)` on blocks of rows in parallel, and refuses results that are not
/// finite.
pub(super) fn map_rows(
    input: Matrix,
    (input_width, output_width): (usize, usize),
    forward: impl Fn(Matrix, &mut [f32]) + Sync,
) -> Result<Vec<f32>> {
    ensure!(
        input.width == input_width,
        "the input has {} values a row, but the model takes {input_width}",
        input.width
    );
    let is_small = input.values.len() * output_width < 1 << 19;
    let block = if is_small { input.rows() } else { input.rows().div_ceil(2).min(192) };
    let has_failed = AtomicBool::new(false);
    let len = input.rows().saturating_mul(output_width);
    let output = parallel::build(len, block * output_width, |index, output| {
        let values = &input.values[index * block * input_width..]
            [..output.len() / output_width * input_width];
        forward(Matrix { values, ..input }, output);
        // A NaN or infinite input always reaches the output, which is usually the smaller.
        if simd::first_not_finite(output).is_some() {
            has_failed.store(true, Relaxed);
        }
    })?;
    if has_failed.into_inner() {
        for (row, values) in input.values.chunks(input_width).enumerate() {
            check_finite("input", values).map_err(|error| error.within(format!("row {row}")))?;
        }
        return Err(invalid!("the input is so large that the result overflows f32"));
    }
    Ok(output)
}

/// Adds up `measure(first_row, inputs)` over blocks of the set's rows.
pub(super) fn measure_rows<const N: usize>(
    set: &ExampleSet,
    (field, width): (VectorField, usize),
    poll: Poll,
    measure: impl Fn(usize, Matrix) -> [f64; N] + Sync,
) -> Result<[f64; N]> {
    ensure!(!set.is_empty(), "there are no examples");
    check_width(field, set.common_width(field, 0..set.len())?, width)?;
    let in_place = set
        .embedding_matrix()
        .filter(|&(_, stride)| (field, stride) == (VectorField::Embedding, width));
    let block = |rows: std::ops::Range<usize>| {
        if let Some((values, _)) = in_place {
            let values = &values[rows.start * width..rows.end * width];
            return measure(rows.start, Matrix { values, width });
        }
        let (first, rows) = (rows.start, Vec::from_iter(rows));
        let mut values = vec![0.0; rows.len() * width];
        set.copy_rows(field, &rows, 0, width, &mut values);
        measure(first, Matrix { values: &values, width })
    };
    let mut totals = [0.0; N];
    set.scan(poll, block, |sums| {
        totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        Ok(())
    })?;
    ensure!(
        totals.iter().all(|total| total.is_finite()),
        "the data holds values that are not finite, or too large for f32"
    );
    Ok(totals)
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
