//! A batch's arrays, and how several batches are gathered at once.

use std::sync::{Mutex, Weak};

use smallvec::SmallVec;

use super::gather::STREAMS;
use super::{ExampleSet, Extra, VectorField};
use crate::Result;
use crate::runtime::memory::{self, Aligned};
use crate::runtime::parallel::{self, Disjoint};

/// An extra of up to this size a row, such as a label or an id, is gathered with the embeddings,
/// where its cache misses cost least. A larger one waits until it is asked for.
const SMALL_EXTRA_BYTES: usize = 16;

/// The memory of one batch. No other batch shares it, so keeping a batch keeps only its own rows.
pub(super) struct BatchBuffer {
    rows: Vec<usize>,
    width: usize,
    embedding: Aligned<f32>,
    /// Quality, reward and weight, one whole column after another.
    scalars: Aligned<f32>,
    index: Aligned<i64>,
    /// For each extra, its size a row and its bytes. Both are 0 unless it is small.
    extras: Vec<(usize, Aligned<u8>)>,
}

impl BatchBuffer {
    fn new(set: &ExampleSet, capacity: usize) -> Result<Box<Self>> {
        let (width, sizes) = (set.width(), set.extras().iter().map(|extra| extra.kind.row_bytes()));
        let sizes = sizes.map(|size| size.filter(|&size| size <= SMALL_EXTRA_BYTES).unwrap_or(0));
        Ok(Box::new(Self {
            rows: memory::zeroed(capacity)?,
            width,
            embedding: Aligned::zeroed(capacity.saturating_mul(width))?,
            scalars: Aligned::zeroed(3 * capacity)?,
            index: Aligned::zeroed(capacity)?,
            extras: sizes
                .map(|size| Ok((size, Aligned::zeroed(capacity * size)?)))
                .collect::<Result<_>>()?,
        }))
    }

    fn capacity(&self) -> usize {
        self.index.len()
    }
}

/// Asks for values that another core has just written, and that are too few for the hardware to notice.
fn prefetch_start<T>(values: &[T]) {
    let lines = (0..size_of_val(values)).step_by(memory::CACHE_LINE).take(16);
    lines.for_each(|offset| memory::prefetch(values.as_ptr().wrapping_byte_add(offset)));
}

/// A buffer that several threads fill, each its own rows.
struct SharedBuffer<'a> {
    /// The buffer's rows, and then those that follow it, to prefetch.
    ahead: &'a [usize],
    len: usize,
    capacity: usize,
    embedding: Disjoint<'a, f32>,
    scalars: Disjoint<'a, f32>,
    index: Disjoint<'a, i64>,
    small_extras: SmallVec<[(&'a Extra, usize, Disjoint<'a, u8>); 2]>,
}

impl<'a> SharedBuffer<'a> {
    fn new(buffer: &'a mut BatchBuffer, set: &'a ExampleSet, ahead: &'a [usize]) -> Self {
        let (len, capacity) = (buffer.rows.len(), buffer.capacity());
        let small = set.extras().iter().zip(&mut buffer.extras).filter(|(_, (size, _))| *size > 0);
        Self {
            ahead,
            len,
            capacity,
            embedding: Disjoint::new(&mut buffer.embedding),
            scalars: Disjoint::new(&mut buffer.scalars),
            index: Disjoint::new(&mut buffer.index),
            small_extras: small
                .map(|(extra, (size, bytes))| (extra, *size, Disjoint::new(bytes)))
                .collect(),
        }
    }

    /// Fills the `count` rows from `start` on, as far as the buffer has them.
    ///
    /// # Safety
    /// No other call on this buffer may have any of these rows.
    unsafe fn fill(&self, set: &ExampleSet, start: usize, count: usize, keeps_weights: bool) {
        let (width, len) = (set.width(), count.min(self.len.saturating_sub(start)));
        if len == 0 {
            return;
        }
        let (ahead, rows) = (&self.ahead[start..], &self.ahead[start..][..len]);
        // SAFETY: these rows of each column are this call's alone.
        let (embedding, [quality, reward, weight], index) = unsafe {
            let columns = [0, 1, 2].map(|at| self.scalars.slice(at * self.capacity + start, len));
            (
                self.embedding.slice(start * width, len * width),
                columns,
                self.index.slice(start, len),
            )
        };
        rows.iter().for_each(|&row| memory::prefetch(set.scalars(row)));
        self.small_extras.iter().for_each(|(extra, ..)| set.prefetch_extra(extra, rows));
        set.copy_rows(VectorField::Embedding, ahead, 0, width, embedding);
        for (extra, size, bytes) in &self.small_extras {
            // SAFETY: these rows of the extra are this call's alone.
            set.copy_extra(extra, rows, *size, unsafe { bytes.slice(start * size, len * size) });
        }
        for (at, &row) in rows.iter().enumerate() {
            let scalars = set.scalars(row);
            (quality[at], reward[at], index[at]) =
                (scalars.quality, scalars.get_reward(), row as i64);
            weight[at] = if keeps_weights { scalars.weight } else { 1.0 };
        }
    }
}

/// The buffers of dropped batches, to use again while they are still in cache. A buffer keeps its
/// place in the group, and so its thread. A place has two, since a loop still holds one batch when it
/// asks for the next. Nobody waits for a lock, so a `fork` at any moment is safe.
pub(super) struct Spares(Vec<Mutex<[Option<Box<BatchBuffer>>; 2]>>);

impl Spares {
    pub fn new(places: usize) -> Self {
        Self((0..places).map(|_| Mutex::default()).collect())
    }

    fn take(&self, place: usize) -> Option<Box<BatchBuffer>> {
        self.0[place].try_lock().ok()?.iter_mut().find_map(Option::take)
    }

    fn give(&self, place: usize, buffer: Box<BatchBuffer>) {
        if let Ok(mut pair) = self.0[place].try_lock() {
            *pair = [Some(buffer), pair.iter_mut().find_map(Option::take)];
        }
    }
}

/// Some rows, gathered into memory of their own.
pub struct Batch {
    /// Empty only while the batch is dropped.
    buffer: Option<Box<BatchBuffer>>,
    spares: Weak<Spares>,
    /// The batch's number among those that were gathered with it.
    place: usize,
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let (Some(spares), Some(buffer)) = (self.spares.upgrade(), self.buffer.take()) {
            spares.give(self.place, buffer);
        }
    }
}

impl Batch {
    /// These rows, which must exist, as one batch.
    pub fn of(set: &ExampleSet, rows: &[usize]) -> Result<Self> {
        Ok(Self::gather(set, rows, &[rows.len()], true, &Weak::new())?.remove(0))
    }

    /// Divides `rows` into batches of these sizes, and fills them all in one parallel pass.
    pub(super) fn gather(
        set: &ExampleSet,
        rows: &[usize],
        sizes: &[usize],
        keeps_weights: bool,
        spares: &Weak<Spares>,
    ) -> Result<Vec<Self>> {
        let stock = spares.upgrade();
        let (mut batches, mut start) = (Vec::with_capacity(sizes.len()), 0);
        for (place, &size) in sizes.iter().enumerate() {
            let spare = stock.as_ref().and_then(|stock| stock.take(place));
            let spare = spare.filter(|buffer| buffer.capacity() >= size);
            let mut buffer = spare.map_or_else(|| BatchBuffer::new(set, size), Ok)?;
            buffer.rows.clear();
            buffer.rows.extend_from_slice(&rows[start..][..size]);
            batches.push(Self { buffer: Some(buffer), spares: spares.clone(), place });
            start += size;
        }
        let mut ahead = rows;
        let shared = Vec::from_iter(batches.iter_mut().map(|batch| {
            let shared = SharedBuffer::new(batch.buffer_mut(), set, ahead);
            ahead = &ahead[shared.len..];
            shared
        }));

        // A task is a part of one large batch, or several small ones.
        let task = ExampleSet::rows_per_task(set.width());
        let task = if set.width() < 64 { task / 2 } else { (task * 2).next_multiple_of(STREAMS) };
        let size = sizes.iter().copied().fold(1, usize::max);
        let (parts, together) = (size.div_ceil(task), (task / size).max(1));
        parallel::for_each(shared.len().div_ceil(together) * parts, |number| {
            let buffers = &shared[number / parts * together..];
            prefetch_start(buffers);
            for buffer in buffers.iter().take(together) {
                // SAFETY: each pair of a buffer and a part belongs to one task number.
                unsafe { buffer.fill(set, number % parts * task, task, keeps_weights) };
            }
        });
        drop(shared);
        Ok(batches)
    }

    /// Asks for the start of each small column.
    pub(super) fn prefetch(&self) {
        let BatchBuffer { scalars, index, extras, .. } = self.buffer();
        prefetch_start(scalars);
        prefetch_start(index);
        extras.iter().for_each(|(_, bytes)| prefetch_start(bytes));
    }

    fn buffer_mut(&mut self) -> &mut BatchBuffer {
        self.buffer.as_mut().expect("a batch has its buffer until it is dropped")
    }

    fn buffer(&self) -> &BatchBuffer {
        self.buffer.as_ref().expect("a batch has its buffer until it is dropped")
    }

    /// The batch's rows in its set.
    pub fn rows(&self) -> &[usize] {
        &self.buffer().rows
    }

    /// The rows' embeddings, end to end.
    pub fn embedding(&self) -> &[f32] {
        let buffer = self.buffer();
        &buffer.embedding[..buffer.rows.len() * buffer.width]
    }

    /// The rows' embeddings, to change. They do not move when the batch does.
    pub fn embedding_mut(&mut self) -> &mut [f32] {
        let buffer = self.buffer_mut();
        &mut buffer.embedding[..buffer.rows.len() * buffer.width]
    }

    fn scalars(&self, column: usize) -> &[f32] {
        let buffer = self.buffer();
        &buffer.scalars[column * buffer.capacity()..][..buffer.rows.len()]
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
        match &self.buffer().extras[at.expect("one of the set's extras")] {
            (0, _) => set.gather_extra(extra, self.rows(), out),
            (_, bytes) => out.copy_from_slice(&bytes[..out.len()]),
        }
    }

    /// [`rows`](Self::rows), as a host's integers.
    pub fn index(&self) -> &[i64] {
        &self.buffer().index[..self.rows().len()]
    }
}
