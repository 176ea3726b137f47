//! Sparse inputs, and the first layer's products with them.

use std::ops::Range;

use super::Numbers;
use super::grid::{Grid, store_turned};
use super::product::Strided;
use crate::Result;
use crate::error::{ensure, invalid};
use crate::runtime::lanes::{MAX_LEN, Tiles};
use crate::runtime::memory;

/// Positions of either size.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Indices<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

/// A matrix in compressed sparse rows. A row's columns may come in any order, and repeat.
#[derive(Clone, Copy)]
pub struct Csr<'a> {
    /// Where each row's entries start, and where the last one's end.
    pub starts: Indices<'a>,
    /// Each entry's column.
    pub columns: Indices<'a>,
    /// Each entry's value.
    pub values: Numbers<'a>,
}

impl Indices<'_> {
    #[inline(always)]
    fn get(&self, at: usize) -> Option<usize> {
        match self {
            Self::I32(all) => usize::try_from(*all.get(at)?).ok(),
            Self::I64(all) => usize::try_from(*all.get(at)?).ok(),
        }
    }
}

impl Csr<'_> {
    #[inline(always)]
    fn entry(&self, at: usize, width: usize) -> Option<(u32, f32)> {
        let value = match self.values {
            Numbers::F32(all) => *all.get(at)?,
            Numbers::F64(all) => *all.get(at)? as f32,
        };
        Some((self.columns.get(at).filter(|&column| column < width)? as u32, value))
    }
}

/// The entries of a batch, listed line by line. Each has its position along the line, and its value.
#[derive(Default)]
pub(super) struct Lines {
    starts: Vec<usize>,
    entries: Vec<(u32, f32)>,
}

impl Lines {
    /// Lists these rows of a matrix of this width.
    pub fn gather(&mut self, matrix: &Csr, rows: &[usize], width: usize) -> Result<()> {
        ensure!(u32::try_from(width).is_ok(), "a sparse matrix may have at most 2³² − 1 columns");
        self.entries.clear();
        self.starts.clear();
        self.starts.push(0);
        for &row in rows {
            let damaged = || invalid!("row {row} of the sparse matrix has an index out of range");
            let span = matrix.starts.get(row).zip(matrix.starts.get(row + 1));
            let (start, end) = span.filter(|(start, end)| start <= end).ok_or_else(damaged)?;
            memory::reserve(&mut self.entries, end - start)?;
            for at in start..end {
                self.entries.push(matrix.entry(at, width).ok_or_else(damaged)?);
            }
            self.starts.push(self.entries.len());
        }
        Ok(())
    }

    /// Lists the columns of `rows`, by a counting sort.
    pub fn transpose(&mut self, rows: &Self, width: usize) -> Result<()> {
        self.starts.clear();
        self.entries.clear();
        memory::reserve(&mut self.starts, width + 2)?;
        memory::reserve(&mut self.entries, rows.entries.len())?;
        self.starts.resize(width + 2, 0);
        self.entries.resize(rows.entries.len(), (0, 0.0));
        rows.entries.iter().for_each(|&(column, _)| self.starts[column as usize + 2] += 1);
        let mut total = 0;
        for start in &mut self.starts {
            total += *start;
            *start = total;
        }
        for row in 0..rows.starts.len() - 1 {
            for &(column, value) in rows.line(row) {
                let next = &mut self.starts[column as usize + 1];
                self.entries[*next] = (row as u32, value);
                *next += 1;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn line(&self, at: usize) -> &[(u32, f32)] {
        &self.entries[self.starts[at]..self.starts[at + 1]]
    }

    /// `sum` plus a line times `count` columns of a matrix, whose rows are `stride` apart.
    ///
    /// # Safety
    /// The matrix must have those columns, and a row for each position along a line.
    #[inline(always)]
    unsafe fn times<V: Tiles>(
        &self,
        at: usize,
        (matrix, stride): (*const f32, usize),
        count: usize,
        mut sum: V,
    ) -> V {
        for &(position, value) in self.line(at) {
            // SAFETY: `gather` and `transpose` keep positions within the line.
            let terms = unsafe { V::load_first(matrix.add(position as usize * stride), count) };
            sum = V::splat(value).mul_add(terms, sum);
        }
        sum
    }

    /// Fills `out`, which is padded to whole squares, with these rows times the weights.
    ///
    /// # Safety
    /// There must be `outputs` biases if any, and as many weights for each column of the batch.
    #[inline(always)]
    pub unsafe fn forward<V: Tiles>(
        &self,
        rows: Range<usize>,
        (weights, stride): (*const f32, usize),
        (bias, outputs): (Option<*const f32>, usize),
        out: &mut [V],
    ) {
        for first in (0..outputs).step_by(V::LEN) {
            let (count, mut square) = (V::LEN.min(outputs - first), [V::splat(0.0); MAX_LEN]);
            // SAFETY: `count` outputs exist from `first` on.
            unsafe {
                let mut base = V::splat(0.0);
                if let Some(bias) = bias {
                    base = V::load_first(bias.add(first), count);
                }
                for (row, sum) in rows.clone().zip(&mut square) {
                    *sum = self.times(row, (weights.add(first), stride), count, base);
                }
            }
            store_turned(square, &mut out[first..]);
        }
    }

    /// Sets `out` to these lines times some `columns` of the turned `errors`, or adds that to it.
    ///
    /// # Safety
    /// `out` must have that shape and be ours alone, and nothing may write `errors` meanwhile.
    #[inline(always)]
    pub unsafe fn gradient<V: Tiles>(
        &self,
        lines: Range<usize>,
        (errors, columns): (&Grid, Range<usize>),
        out: Strided,
        adds: bool,
    ) {
        let errors = errors.columns(columns.start / V::LEN, 0);
        for (row, line) in lines.enumerate().filter(|&(_, at)| !adds || !self.line(at).is_empty()) {
            for vector in 0..columns.len().div_ceil(V::LEN) {
                let (to, count) =
                    (out.at(row, vector), V::LEN.min(columns.len() - vector * V::LEN));
                // SAFETY: `to` has `count` values, and the grid a whole vector for each row.
                unsafe {
                    let base = if adds { V::load_first(to, count) } else { V::splat(0.0) };
                    let sum = self.times(line, (errors.at(0, vector), V::LEN), V::LEN, base);
                    if count == V::LEN { sum.store(to) } else { sum.store_first(to, count) }
                }
            }
        }
    }
}
