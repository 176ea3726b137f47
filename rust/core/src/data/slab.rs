//! The gathered arrays of some consecutive batches, and one batch's part of them.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::gather::STREAMS;
use super::{ExampleSet, Extra, VectorField};
use crate::Result;
use crate::runtime::memory::{self, Aligned};
use crate::runtime::parallel::{self, Disjoint};

/// An extra of up to this size a row, such as a label or an id, is gathered with the embeddings,
/// where its cache misses cost least. A larger one waits until it is asked for.
const SMALL_EXTRA_BYTES: usize = 16;

pub(super) struct Slab {
    embedding: Aligned<f32>,
    /// `embedding`, taken while it was ours alone. Batches read and write only through this.
    start: *mut f32,
    /// Quality, reward and weight, one whole column after another.
    scalars: Aligned<f32>,
    index: Vec<i64>,
    width: usize,
    /// For each extra, its size a row and its bytes. Both are 0 unless it is small.
    extras: Vec<(usize, Vec<u8>)>,
}

// SAFETY: `start` points into the slab's own memory, and each batch touches only its own rows of it.
unsafe impl Send for Slab {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slab {}

impl Slab {
    pub fn new(set: &ExampleSet, rows: usize) -> Result<Self> {
        let (width, sizes) = (set.width(), set.extras().iter().map(|extra| extra.kind.row_bytes()));
        let sizes = sizes.map(|size| size.filter(|&size| size <= SMALL_EXTRA_BYTES).unwrap_or(0));
        Ok(Self {
            embedding: Aligned::zeroed(rows.saturating_mul(width))?,
            start: std::ptr::dangling_mut(),
            scalars: Aligned::zeroed(3 * rows)?,
            index: memory::zeroed(rows)?,
            width,
            extras: sizes
                .map(|size| Ok((size, memory::zeroed(rows * size)?)))
                .collect::<Result<_>>()?,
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
        let small = set.extras().iter().zip(&mut self.extras).filter(|(_, (size, _))| *size > 0);
        let small: SmallVec<[_; 4]> =
            small.map(|(extra, (size, bytes))| (extra, *size, Disjoint::new(bytes))).collect();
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
            small.iter().for_each(|(extra, ..)| set.prefetch_extra(extra, &rows[..len]));
            set.copy_rows(VectorField::Embedding, rows, 0, width, embedding);
            for (extra, size, bytes) in &small {
                // SAFETY: as above.
                set.copy_extra(extra, rows, *size, unsafe {
                    bytes.slice(start * size, len * size)
                });
            }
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
        let mut slab = Slab::new(set, rows.len())?;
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

    /// Fills `out` with the rows' values of one of the extras of `set`, the batch's own.
    pub fn copy_extra(&self, set: &ExampleSet, extra: &Extra, out: &mut [u8]) {
        let at = set.extras().iter().position(|each| std::ptr::eq(each, extra));
        match &self.slab.extras[at.expect("one of the set's extras")] {
            (0, _) => set.gather_extra(extra, self.rows(), out),
            (size, bytes) => out.copy_from_slice(&bytes[self.first * size..][..out.len()]),
        }
    }

    /// [`rows`](Self::rows), as a host's integers.
    pub fn index(&self) -> &[i64] {
        &self.slab.index[self.first..][..self.span.len()]
    }
}
