//! Rows for a model to answer, taken a block at a time from wherever they lie.

use std::ops::Range;
use std::sync::Mutex;

use crate::data::{ExampleSet, VectorField};
use crate::error::{ensure, invalid};
use crate::network::Matrix;
use crate::records::check_finite;
use crate::runtime::{memory, parallel, pool, simd};
use crate::{Error, Poll, Result};

/// Work of fewer multiplications than this is one block, which one thread does.
const SHARED_FROM: usize = 1 << 19;
const BLOCK_ROWS: usize = 192;
/// A block's outputs are at most this many, unless one row has more.
const BLOCK_VALUES: usize = 1 << 20;
/// Multiplications for each thread between two polls: a few hundredths of a second.
const ROUND_WORK: usize = 1 << 30;
/// Input values that are converted at once.
const PIECE_VALUES: usize = 1 << 20;

/// Where an [`Input`]'s rows come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// Memory that is read in place.
    Matrix(Matrix<'a>),
    /// One vector of each example.
    Set(&'a ExampleSet, VectorField),
    /// Gives the values of a run of rows. It is called on the caller's thread.
    Pieces(&'a (dyn Fn(Range<usize>) -> Result<Vec<f32>> + Sync)),
}

/// Rows of one width.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// Where they are.
    pub source: Source<'a>,
    /// How many there are.
    pub rows: usize,
    /// The number of values in each.
    pub width: usize,
    /// Called now and then during long work.
    pub poll: Poll<'a>,
}

impl<'a> From<Matrix<'a>> for Input<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        let source = Source::Matrix(matrix);
        Self { source, rows: matrix.rows(), width: matrix.width, poll: &|| Ok(()) }
    }
}

impl<'a> Input<'a> {
    /// The set's vectors, which must all have one length.
    pub fn of(set: &'a ExampleSet, field: VectorField, poll: Poll<'a>) -> Result<Self> {
        let width = set.common_width(field, 0..set.len())?;
        let source = match set.embedding_matrix() {
            Some((values, stride)) if (field, stride) == (VectorField::Embedding, width) => {
                Source::Matrix(Matrix { values, width })
            }
            _ => Source::Set(set, field),
        };
        Ok(Self { source, rows: set.len(), width, poll })
    }

    /// Has `work(first_row, block, answers)` fill in `answer_width` answers for each row, for a
    /// model of this `shape`.
    pub(super) fn map<T: bytemuck::Pod + Send>(
        &self,
        shape: (usize, usize),
        answer_width: usize,
        work: impl Fn(usize, Matrix, &mut [T]) -> Result<()> + Sync,
    ) -> Result<Vec<T>> {
        let mut answers = memory::zeroed(self.rows.saturating_mul(answer_width))?;
        let size = self.block_rows(shape.1) * answer_width;
        self.visit(shape, (&mut answers, size), work)?;
        Ok(answers)
    }

    /// Adds up `measure(first_row, block)` over the blocks of a set's rows, which may be none.
    pub(super) fn measure<const N: usize>(
        set: &ExampleSet,
        field: VectorField,
        shape: (usize, usize),
        poll: Poll,
        measure: impl Fn(usize, Matrix) -> Result<[f64; N]> + Sync,
    ) -> Result<[f64; N]> {
        if set.is_empty() {
            return Ok([0.0; N]);
        }
        let input = Input::of(set, field, poll)?;
        check_width(field, input.width, shape.0)?;
        let mut sums = vec![[0.0; N]; input.rows.div_ceil(input.block_rows(shape.1))];
        input.visit(shape, (&mut sums, 1), |first, block, sums| {
            measure(first, block).map(|measured| sums[0] = measured)
        })?;
        let totals: [f64; N] = std::array::from_fn(|at| sums.iter().map(|sums| sums[at]).sum());
        ensure!(
            totals.iter().all(|total| total.is_finite()),
            "the data holds values that are not finite, or too large for f32"
        );
        Ok(totals)
    }

    /// Depends on the shapes alone, so the thread count does not change the bits.
    fn block_rows(&self, outputs: usize) -> usize {
        let rows = match self.rows.saturating_mul(self.width * outputs) {
            ..SHARED_FROM => self.rows,
            _ => self.rows.div_ceil(2).min(BLOCK_ROWS),
        };
        rows.min(BLOCK_VALUES / outputs).max(1)
    }

    /// Calls `work` on each block of rows and its `size` results. The earliest error wins.
    fn visit<T: Send>(
        &self,
        (width, outputs): (usize, usize),
        (results, size): (&mut [T], usize),
        work: impl Fn(usize, Matrix, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let found = self.width;
        ensure!(found == width, "the input has {found} values a row, but the model takes {width}");
        let block = self.block_rows(outputs);
        let each_thread = match self.source {
            Source::Pieces(_) => 1,
            // Reading a value from disk takes as long as a few hundred multiplications.
            _ => (ROUND_WORK / (block * width * outputs.max(256))).max(1),
        };
        let blocks = (pool::num_threads() * each_thread).max(PIECE_VALUES / (block * width));
        for (round, results) in results.chunks_mut(blocks * size).enumerate() {
            if round > 0 {
                (self.poll)()?;
            }
            let first = round * blocks * block;
            let end = self.rows.min(first + blocks * block);
            let piece = match self.source {
                Source::Pieces(fetch) => fetch(first..end)?,
                _ => Vec::new(),
            };
            let answer = |rows: Range<usize>, results: &mut [T]| {
                let mut gathered;
                let values = match self.source {
                    Source::Matrix(matrix) => &matrix.values[rows.start * width..],
                    Source::Pieces(_) => &piece[(rows.start - first) * width..],
                    Source::Set(set, field) => {
                        gathered = memory::zeroed(rows.len() * width)?;
                        set.copy_rows(
                            field,
                            &Vec::from_iter(rows.clone()),
                            0,
                            width,
                            &mut gathered,
                        );
                        &gathered
                    }
                };
                work(rows.start, Matrix { values: &values[..rows.len() * width], width }, results)
            };
            let failure = Mutex::new(None::<(usize, Error)>);
            parallel::for_each_chunk(results, size, |index, results| {
                let start = first + index * block;
                if let Err(error) = answer(start..end.min(start + block), results) {
                    let mut failure = failure.lock().expect("held only to assign");
                    failure.take_if(|(other, _)| *other > index);
                    failure.get_or_insert((index, error));
                }
            });
            if let Some((_, error)) = failure.into_inner().expect("held only to assign") {
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Refuses outputs that are not finite. A NaN or infinite input always reaches them, and they are
/// usually fewer.
pub(super) fn check_outputs(first_row: usize, input: Matrix, outputs: &[f32]) -> Result<()> {
    let Some(at) = simd::first_not_finite(outputs) else { return Ok(()) };
    let row = at / (outputs.len() / input.rows());
    let overflow = invalid!("the input is so large that the result overflows f32");
    let cause = check_finite("input", &input.values[row * input.width..][..input.width]);
    Err(cause.err().unwrap_or(overflow).within(format!("row {}", first_row + row)))
}

pub(super) fn check_width(field: VectorField, found: usize, expected: usize) -> Result<()> {
    ensure!(
        found == expected,
        "the data's {} has {found} values, but the model takes {expected}",
        field.name()
    );
    Ok(())
}
