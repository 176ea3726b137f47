//! The matrix Z of a regression: its rows centred, scaled to unit size, and times √weight.

use std::collections::HashSet;

use faer::{Accum, MatRef};
use twox_hash::XxHash3_64;

use crate::data::{ExampleSet, VectorField};
use crate::models::Moments;
use crate::network::matrix::{multiply, view_mut};
use crate::runtime::{memory, parallel, simd};
use crate::{Poll, Result};

/// Products over this many terms are added up in f32, and their sums in f64.
const DEPTH: usize = 256;
/// Rows of a Gram matrix that one task makes.
const STRIP: usize = 32;
/// Rows of Z that one task makes.
const RUN: usize = 32;
/// Rows whose cosine is above this count as the same.
const SAME_COSINE: f64 = 0.98;

pub(super) struct Design<'a> {
    pub set: &'a ExampleSet,
    pub field: VectorField,
    pub moments: &'a Moments,
    /// The root of each row's weight.
    pub roots: &'a [f64],
}

impl Design<'_> {
    /// Calls `visit(first_row, block)` on Z, `size` rows at a time.
    pub fn for_each_block(
        &self,
        size: usize,
        poll: Poll,
        mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let Moments { mean, spread } = self.moments;
        let mut block = memory::zeroed(size.min(self.set.len()) * mean.len())?;
        for first in (0..self.set.len()).step_by(size) {
            poll()?;
            let block = &mut block[..size.min(self.set.len() - first) * mean.len()];
            parallel::for_each_chunk(block, RUN * mean.len(), |run, rows| {
                for (row, out) in (first + run * RUN..).zip(rows.chunks_exact_mut(mean.len())) {
                    let (values, scale) =
                        (self.set.vector(self.field, row), self.roots[row] / spread);
                    simd::dispatch(
                        #[inline(always)]
                        || {
                            for ((out, value), mean) in out.iter_mut().zip(values).zip(mean) {
                                *out = (value - mean) * scale as f32;
                            }
                        },
                    );
                }
            });
            visit(first, block)?;
        }
        Ok(())
    }

    /// How many rows are copies of an earlier one.
    pub fn copies(&self) -> usize {
        let hash =
            |row| XxHash3_64::oneshot(bytemuck::cast_slice(self.set.vector(self.field, row)));
        self.set.len() - HashSet::<u64>::from_iter((0..self.set.len()).map(hash)).len()
    }
}

/// How many rows are all but copies of an earlier one, from the lower triangle of their Gram matrix.
pub(super) fn near_copies(gram: &[f64], size: usize) -> usize {
    let lengths = Vec::from_iter(gram.iter().step_by(size + 1).map(|square| square.sqrt()));
    let is_copy = |&row: &usize| {
        let mut earlier = gram[row * size..][..row].iter().zip(&lengths);
        earlier.any(|(product, length)| *product > SAME_COSINE * lengths[row] * length)
    };
    (0..size).filter(is_copy).count()
}

/// Adds the lower triangle of `factor`ᵀ·`factor` to `gram`, and a little of the upper one.
pub(super) fn add_gram(gram: &mut [f64], factor: MatRef<f32>, poll: Poll) -> Result<()> {
    let size = factor.ncols();
    let mut strips: Vec<_> = gram.chunks_mut(STRIP * size).enumerate().collect();
    // Long and short strips in turn, so that each thread's run of them is equal work.
    let last = strips.len() - 1;
    strips.sort_by_key(|&(at, _)| at.min(last - at));
    for start in (0..factor.nrows()).step_by(DEPTH) {
        poll()?;
        let part = factor.subrows(start, DEPTH.min(factor.nrows() - start));
        parallel::for_each_mut(&mut strips, |_, (at, strip)| {
            let (first, rows) = (*at * STRIP, strip.len() / size);
            let (left, end) = (part.subcols(first, rows).transpose(), first + rows);
            let terms = &mut vec![0.0; rows * end];
            multiply(view_mut(terms, end), Accum::Replace, left, part.subcols(0, end), 1.0);
            simd::dispatch(
                #[inline(always)]
                || {
                    for (sums, terms) in strip.chunks_exact_mut(size).zip(terms.chunks_exact(end)) {
                        sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += f64::from(term));
                    }
                },
            );
        });
    }
    Ok(())
}

/// Adds `block`ᵀ·`factors` to `sums`.
pub(super) fn add_rows(sums: &mut [f64], block: &[f32], factors: &[f64]) {
    simd::dispatch(
        #[inline(always)]
        || {
            for (row, factor) in block.chunks_exact(sums.len()).zip(factors) {
                sums.iter_mut()
                    .zip(row)
                    .for_each(|(sum, &value)| *sum += factor * f64::from(value));
            }
        },
    );
}
