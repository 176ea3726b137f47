//! The gathered arrays of some consecutive batches, and one batch's part of them.

use std::ops::Range;
use std::sync::Arc;

use super::gather::STREAMS;
use super::{ExampleSet, VectorField};
use crate::Result;
use crate::runtime::memory::{self, Aligned};
use crate::runtime::parallel::{self, Disjoint};

pub(super) struct Slab {
    embedding: Aligned<f32>,
    /// `embedding`, taken while it was ours alone. Batches read and write only through this.
    start: *mut f32,
    /// Quality, reward and weight, one whole column after another.
    scalars: Aligned<f32>,
    index: Vec<i64>,
    width: usize,
}

// SAFETY: `start` points into the slab's own memory, and each batch touches only its own rows of it.
unsafe impl Send for Slab {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slab {}

impl Slab {
    pub fn new(rows: usize, width: usize) -> Result<Self> {
        Ok(Self {
            embedding: Aligned::zeroed(rows.saturating_mul(width))?,
            start: std::ptr::dangling_mut(),
            scalars: Aligned::zeroed(3 * rows)?,
            index: memory::zeroed(rows)?,
            width,
        })
    }

    pub fn capacity(&self) -> usize {
        self.index.len()
    }

    pub fn fill(&mut self, set: &ExampleSet, rows: &[usize], keeps_weights: bool) {
        let (width, capacity) = (self.width, self.capacity());
        let (embedding, scalars, index) = (
            Disjoint::new(&mut self.embedding),
            Disjoint::new(&mut self.scalars),
            Disjoint::new(&mut self.index),
        );
        let task = ExampleSet::rows_per_task(width);
        let task = if width < 64 { task / 2 } else { (task * 2).next_multiple_of(STREAMS) };
        parallel::for_each(rows.len().div_ceil(task), |number| {
            let start = number * task;
            let (rows, len) = (&rows[start..], task.min(rows.len() - start));
            // SAFETY: each task takes its own rows of each column.
            let (embedding, [quality, reward, weight], index) = unsafe {
                let columns = [0, 1, 2].map(|column| scalars.slice(column * capacity + start, len));
                (embedding.slice(start * width, len * width), columns, index.slice(start, len))
            };
            rows[..len].iter().for_each(|&row| memory::prefetch(set.scalars(row)));
            set.copy_rows(VectorField::Embedding, rows, 0, width, embedding);
            for (at, &row) in rows[..len].iter().enumerate() {
                let scalars = set.scalars(row);
                (quality[at], reward[at], index[at]) =
                    (scalars.quality, scalars.get_reward(), row as i64);
                weight[at] = if keeps_weights { scalars.weight } else { 1.0 };
            }
        });
        self.start = self.embedding.as_mut_ptr();
    }
}

/// Some rows, gathered. While the batch lives, their embeddings are its own to read or change.
pub struct Batch {
    order: Arc<Vec<usize>>,
    span: Range<usize>,
    slab: Arc<Slab>,
    /// The batch's first row in the slab.
    first: usize,
}

impl Batch {
    /// # Safety
    /// The slab must have been filled with these rows from `first` on, and no other batch may
    /// have any of that part of it.
    pub(super) unsafe fn new(
        order: Arc<Vec<usize>>,
        span: Range<usize>,
        slab: Arc<Slab>,
        first: usize,
    ) -> Self {
        Self { order, span, slab, first }
    }

    /// These rows, which must exist, as one batch.
    pub fn of(set: &ExampleSet, rows: Vec<usize>) -> Result<Self> {
        let mut slab = Slab::new(rows.len(), set.width())?;
        slab.fill(set, &rows, true);
        Ok(Self { span: 0..rows.len(), order: Arc::new(rows), slab: Arc::new(slab), first: 0 })
    }

    /// The batch's rows in its set.
    pub fn rows(&self) -> &[usize] {
        &self.order[self.span.clone()]
    }

    fn own_part(&self) -> *mut [f32] {
        let width = self.slab.width;
        let start = self.slab.start.wrapping_add(self.first * width);
        std::ptr::slice_from_raw_parts_mut(start, self.span.len() * width)
    }

    /// The rows' embeddings, end to end.
    pub fn embedding(&self) -> &[f32] {
        // SAFETY: the slab holds these rows, and only this batch can reach them.
        unsafe { &*self.own_part() }
    }

    /// The rows' embeddings, to change. They do not move when the batch does.
    pub fn embedding_mut(&mut self) -> &mut [f32] {
        // SAFETY: as for `embedding`, and the batch is borrowed exclusively.
        unsafe { &mut *self.own_part() }
    }

    fn scalars(&self, column: usize) -> &[f32] {
        &self.slab.scalars[column * self.slab.capacity() + self.first..][..self.span.len()]
    }

    /// Each row's quality.
    pub fn quality(&self) -> &[f32] {
        self.scalars(0)
    }

    /// Each row's reward, or else its quality.
    pub fn reward(&self) -> &[f32] {
        self.scalars(1)
    }

    /// Each row's weight, or 1 if the sampling has applied the weights.
    pub fn weight(&self) -> &[f32] {
        self.scalars(2)
    }

    /// [`rows`](Self::rows), as a host's integers.
    pub fn index(&self) -> &[i64] {
        &self.slab.index[self.first..][..self.span.len()]
    }
}
