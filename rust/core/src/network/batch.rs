//! The rows of a step, and how they are gathered from wherever they lie.

use std::ops::Range;

use super::Csr;
use super::grid::{from_array, store_turned, unrolled};
use crate::runtime::lanes::{MAX_LEN, Tiles};
use crate::runtime::memory;

/// Values of either precision, which are rounded to f32 as they are read.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Numbers<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
}

/// A matrix in any order.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    /// From its first value to its last.
    pub values: Numbers<'a>,
    /// The distances between adjacent rows, and between adjacent columns.
    pub strides: [usize; 2],
}

/// Rows that have every value.
#[derive(Clone, Copy)]
pub enum Dense<'a> {
    /// They lie in one matrix.
    Table(Table<'a>),
    /// Each lies wherever it does.
    Vectors(&'a dyn Vectors),
}

/// Rows that are looked up one by one.
pub trait Vectors: Sync {
    /// The row with this number.
    fn get(&self, row: usize) -> &[f32];
}

/// What the first layer reads.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Inputs<'a> {
    Dense(Dense<'a>),
    Sparse(Csr<'a>),
}

/// What a row's outputs should be.
#[derive(Clone, Copy)]
pub enum Targets<'a> {
    /// 1 at its label's output and 0 elsewhere, with this share then spread evenly over them all.
    Class(f32),
    /// Its label's value at its label's output. The other outputs have no loss.
    OneOutput,
    /// Its row of this.
    Table(Table<'a>),
    /// Its own inputs.
    Inputs,
}

/// What the loss knows of a row. [`Targets`] says which of the first two it uses.
#[derive(Clone, Copy, Default)]
pub struct Label {
    /// The number of an output.
    pub output: u32,
    /// That output's target.
    pub value: f32,
    /// Multiplies the row's loss.
    pub weight: f32,
}

/// Some rows, with all that a pass needs to know of them.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// The numbers by which the next three know the rows.
    pub rows: &'a [usize],
    /// What goes in.
    pub inputs: Inputs<'a>,
    /// What should come out.
    pub targets: Targets<'a>,
    /// Fills in the labels of some rows.
    pub labels: &'a (dyn Fn(&[usize], &mut [Label]) + Sync),
    /// Multiplies the gradient of the summed loss.
    pub scale: f32,
    /// The most that a cross-entropy counts as in the reported loss.
    pub ceiling: f32,
    /// Seeds dropout. With none there is no dropout.
    pub seed: Option<u64>,
    /// Whether the workspace has just made its outputs, so that the gradient can go on from them.
    pub has_outputs: bool,
}

impl<'a> Batch<'a> {
    /// With nothing to learn from.
    pub fn new(rows: &'a [usize], inputs: Inputs<'a>) -> Self {
        Self {
            rows,
            inputs,
            targets: Targets::Class(0.0),
            labels: &|_, labels| labels.fill(Label { weight: 1.0, ..Label::default() }),
            scale: 1.0,
            ceiling: f32::INFINITY,
            seed: None,
            has_outputs: false,
        }
    }
}

trait Number: Copy {
    fn rounded(self) -> f32;

    /// # Safety
    /// `from` must point to `count` values, which are at most `V::LEN`.
    unsafe fn load<V: Tiles>(from: *const Self, count: usize) -> V;
}

impl Number for f32 {
    #[inline(always)]
    fn rounded(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<V: Tiles>(from: *const f32, count: usize) -> V {
        // SAFETY: `from` points to `count` values.
        unsafe { V::load_first(from, count) }
    }
}

impl Number for f64 {
    #[inline(always)]
    fn rounded(self) -> f32 {
        self as f32
    }

    #[inline(always)]
    unsafe fn load<V: Tiles>(from: *const f64, count: usize) -> V {
        // SAFETY: `from` points to `count` values.
        unsafe { V::load_f64(from, count) }
    }
}

impl<'a> Dense<'a> {
    /// Rows whose values lie side by side, and whose starts are `stride` apart.
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self::Table(Table { values: Numbers::F32(values), strides: [stride, 1] })
    }

    /// Fills `out`, which is padded to whole squares, with a vector for each of `columns`, whose lanes are the first of `rows`. The
    /// last row fills any lanes left over, and the rows after them are prefetched.
    #[inline(always)]
    pub(super) fn gather<V: Tiles>(&self, rows: &[usize], columns: Range<usize>, out: &mut [V]) {
        match *self {
            Self::Vectors(vectors) => gather(|row| vectors.get(row), 1, rows, columns, out),
            Self::Table(Table { values, strides: [down, across] }) => match values {
                Numbers::F32(all) => gather(|row| &all[row * down..], across, rows, columns, out),
                Numbers::F64(all) => gather(|row| &all[row * down..], across, rows, columns, out),
            },
        }
    }
}

#[inline(always)]
fn gather<'a, V: Tiles, T: Number + 'a>(
    vector: impl Fn(usize) -> &'a [T],
    stride: usize,
    rows: &[usize],
    columns: Range<usize>,
    out: &mut [V],
) {
    let (width, span) = (columns.len(), columns.start * stride..(columns.end - 1) * stride + 1);
    let mut starts = [std::ptr::null(); 2 * MAX_LEN];
    for (at, start) in starts[..2 * V::LEN].iter_mut().enumerate() {
        *start = vector(rows[at.min(rows.len() - 1)])[span.clone()].as_ptr();
    }
    let (starts, later) = starts.split_at(V::LEN);
    if stride != 1 {
        for (column, out) in out[..width].iter_mut().enumerate() {
            let mut values = [0.0; MAX_LEN];
            for lane in 0..V::LEN {
                // SAFETY: each start is of a slice that spans the columns.
                values[lane] = unsafe { *starts[lane].add(column * stride) }.rounded();
                if column == 0 || stride * size_of::<T>() >= memory::CACHE_LINE {
                    memory::prefetch(later[lane].wrapping_add(column * stride));
                }
            }
            *out = from_array(&values);
        }
        return;
    }
    macro_rules! square {
        ($first:expr, $count:expr) => {{
            let mut square = [V::splat(0.0); MAX_LEN];
            unrolled!(lane < V::LEN => {
                // SAFETY: each start is of a slice of `width` values, within which these lie.
                square[lane] = unsafe { T::load(starts[lane].add($first), $count) };
                for line in (0..V::LEN * size_of::<T>()).step_by(memory::CACHE_LINE) {
                    memory::prefetch(later[lane].wrapping_add($first).wrapping_byte_add(line));
                }
            });
            store_turned(square, &mut out[$first..]);
        }};
    }
    let whole = width / V::LEN * V::LEN;
    for first in (0..whole).step_by(V::LEN) {
        square!(first, V::LEN);
    }
    if whole < width {
        square!(whole, width - whole);
    }
}
