//! The buffers of a training step, and its division among threads.
//!
//! A step at batch 32 is too short to split each product. Instead each thread keeps a slice of the
//! input width, with the matching rows of the weights, and threads meet only to add up their partial
//! products. The slices depend on the shapes alone, so the thread count does not change the bits.

use std::ops::Range;

use faer::{Accum, MatMut, MatRef};

use super::matrix::{Matrix, multiply, view, view_mut};
use crate::Result;
use crate::data::{ExampleSet, VectorField};
use crate::runtime::memory::Aligned;
use crate::runtime::parallel::{self, Disjoint};
use crate::runtime::simd;

/// Below this many multiplications in a product, meetings cost more than a second thread saves.
const SLICE_FROM: usize = 150_000;
/// The least width of a slice, when there are more than two.
const SLICE_WIDTH: usize = 192;
const MAX_SLICES: usize = 16;
/// Up to this many slices each add up all the terms for themselves, which saves a meeting.
const FEW_SLICES: usize = 2;

/// A sum of weighted losses, and of their weights.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Loss {
    /// Each loss times its weight.
    pub sum: f64,
    /// The weights alone.
    pub weight: f64,
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.sum += other.sum;
        self.weight += other.weight;
    }
}

/// Where a gradient goes.
pub struct Pass<'a> {
    /// Laid out like the weights.
    pub gradient: &'a mut [f32],
    /// Multiplies the gradient of the summed loss.
    pub scale: f32,
    /// Whether to add to `gradient`, rather than replace it.
    pub adds: bool,
}

impl Pass<'_> {
    pub(super) fn mode(&self) -> Accum {
        if self.adds { Accum::Add } else { Accum::Replace }
    }
}

#[repr(align(128))]
pub(super) struct Slice {
    pub columns: Range<usize>,
    /// Rows × this slice's columns.
    pub input: Aligned<f32>,
    /// For a tokenizer: as large as `input`.
    pub residual: Aligned<f32>,
    /// Rows × hidden width: this slice's term of a product.
    pub partial: Aligned<f32>,
    pub loss: f64,
}

impl Slice {
    pub fn input(&self, rows: usize) -> MatRef<'_, f32> {
        view(&self.input[..rows * self.columns.len()], self.columns.len())
    }
}

/// What a step needs besides the weights and their gradient.
pub struct Workspace {
    pub(super) slices: Vec<Slice>,
    /// Rows × hidden width: the sum of the slices' terms.
    pub(super) hidden: Aligned<f32>,
    hidden_width: usize,
    /// With few slices: their last terms, and each one's own copy of the sum.
    terms: Vec<Aligned<f32>>,
    own_sums: Aligned<f32>,
    block_losses: Vec<Loss>,
}

impl Workspace {
    /// Larger batches go through in parts, which bounds memory and keeps the buffers in cache.
    pub const MAX_ROWS: usize = 256;

    /// For a model of this shape. The batch size decides only how the work is divided.
    pub fn new(
        (input_width, hidden_width): (usize, usize),
        has_residual: bool,
        batch_size: usize,
    ) -> Result<Self> {
        let rows = batch_size.min(Self::MAX_ROWS);
        let count = match rows * input_width * hidden_width.max(4) {
            ..SLICE_FROM => 1,
            _ => (input_width / SLICE_WIDTH / 2 * 2).clamp(2, MAX_SLICES),
        };
        let width = input_width.div_ceil(count).next_multiple_of(4);
        let slice = |start: usize| {
            Ok(Slice {
                columns: start..input_width.min(start + width),
                input: Aligned::zeroed(Self::MAX_ROWS * width)?,
                residual: Aligned::zeroed(usize::from(has_residual) * Self::MAX_ROWS * width)?,
                partial: Aligned::zeroed(Self::MAX_ROWS * hidden_width)?,
                loss: 0.0,
            })
        };
        let slices: Vec<_> = (0..input_width).step_by(width).map(slice).collect::<Result<_>>()?;
        let few = if slices.len() <= FEW_SLICES { slices.len() } else { 0 };
        Ok(Self {
            slices,
            hidden: Aligned::zeroed(Self::MAX_ROWS * hidden_width)?,
            hidden_width,
            terms: (0..few)
                .map(|_| Aligned::zeroed(Self::MAX_ROWS * hidden_width))
                .collect::<Result<_>>()?,
            own_sums: Aligned::zeroed(few * Self::MAX_ROWS * hidden_width)?,
            block_losses: Vec::new(),
        })
    }

    /// Gathers the rows, and has each slice multiply its part of them by its rows of `weights`.
    pub(super) fn project(
        &mut self,
        set: &ExampleSet,
        field: VectorField,
        rows: &[usize],
        weights: MatRef<f32>,
    ) {
        let hidden_width = self.hidden_width;
        parallel::for_each_mut(&mut self.slices, |_, Slice { columns, input, partial, .. }| {
            let input = &mut input[..rows.len() * columns.len()];
            set.copy_rows(field, rows, columns.start, columns.len(), input);
            let partial = view_mut(&mut partial[..rows.len() * hidden_width], hidden_width);
            multiply(
                partial,
                Accum::Replace,
                view(input, columns.len()),
                weights.subrows(columns.start, columns.len()),
                1.0,
            );
        });
    }

    /// Adds the slices' terms into `hidden`, and calls `finish(first_row, block)` on each block of it.
    pub(super) fn combine(
        &mut self,
        rows: usize,
        finish: impl Fn(usize, &mut [f32]) -> Loss + Sync,
    ) -> Loss {
        let (slices, width) = (&self.slices, self.hidden_width);
        let block = if slices.len() == 1 { rows.max(1) } else { rows.div_ceil(2).clamp(1, 32) };
        self.block_losses.resize(rows.div_ceil(block), Loss::default());
        let hidden = Disjoint::new(&mut self.hidden);
        parallel::for_each_mut(&mut self.block_losses, |index, loss| {
            let (start, len) = (index * block * width, block.min(rows - index * block) * width);
            // SAFETY: each task takes its own rows.
            let sums = unsafe { hidden.slice(start, len) };
            add_up(sums, slices.iter().map(|slice| &slice.partial[start..]));
            *loss = finish(index * block, sums);
        });
        let mut total = Loss::default();
        self.block_losses.iter().for_each(|&loss| total += loss);
        total
    }

    /// Calls `work(slice, hidden, gradient_rows)` for each slice, where the gradient's rows, if there
    /// is a gradient, are `stride` wide.
    pub(super) fn for_each_slice(
        &mut self,
        rows: usize,
        gradient: Option<&mut [f32]>,
        stride: usize,
        work: impl SliceWork,
    ) {
        let width = self.hidden_width;
        let hidden = Matrix { values: &self.hidden[..rows * width], width };
        visit(&mut self.slices, gradient, stride, |_, slice, gradient| {
            work(slice, hidden, gradient)
        });
    }

    /// [`for_each_slice`](Self::for_each_slice) on the plain sum of the slices' terms.
    pub(super) fn sum_for_each_slice(
        &mut self,
        rows: usize,
        gradient: Option<&mut [f32]>,
        stride: usize,
        work: impl SliceWork,
    ) {
        if self.terms.is_empty() {
            self.combine(rows, |_, _| Loss::default());
            return self.for_each_slice(rows, gradient, stride, work);
        }
        for (slice, term) in self.slices.iter_mut().zip(&mut self.terms) {
            std::mem::swap(&mut slice.partial, term);
        }
        let (terms, width) = (&self.terms, self.hidden_width);
        let own_sums = Disjoint::new(&mut self.own_sums);
        visit(&mut self.slices, gradient, stride, |index, slice, gradient| {
            if let [only] = &terms[..] {
                return work(slice, Matrix { values: &only[..rows * width], width }, gradient);
            }
            // SAFETY: each slice takes its own part.
            let sums = unsafe { own_sums.slice(index * Self::MAX_ROWS * width, rows * width) };
            add_up(sums, terms.iter().map(|term| &**term));
            work(slice, Matrix { values: sums, width }, gradient);
        });
    }
}

pub(super) trait SliceWork: Fn(&mut Slice, Matrix, Option<MatMut<f32>>) + Sync {}

impl<F: Fn(&mut Slice, Matrix, Option<MatMut<f32>>) + Sync> SliceWork for F {}

fn visit(
    slices: &mut [Slice],
    gradient: Option<&mut [f32]>,
    stride: usize,
    work: impl Fn(usize, &mut Slice, Option<MatMut<f32>>) + Sync,
) {
    let gradient = gradient.map(Disjoint::new);
    parallel::for_each_mut(slices, |index, slice| {
        let (start, len) = (slice.columns.start * stride, slice.columns.len() * stride);
        // SAFETY: slices share no column, so no row of the gradient.
        let own_rows = gradient
            .as_ref()
            .map(|gradient| view_mut(unsafe { gradient.slice(start, len) }, stride));
        work(index, slice, own_rows);
    });
}

/// Sets `sums` to the sum of `terms`, in their order. A term may be longer.
fn add_up<'a>(sums: &mut [f32], mut terms: impl Iterator<Item = &'a [f32]>) {
    let first = terms.next().expect("there is a slice");
    let Some(second) = terms.next() else { return sums.copy_from_slice(&first[..sums.len()]) };
    simd::dispatch(
        #[inline(always)]
        || {
            for ((sum, a), b) in sums.iter_mut().zip(first).zip(second) {
                *sum = a + b;
            }
            for term in terms {
                add(sums, term);
            }
        },
    );
}

#[inline(always)]
pub(super) fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
