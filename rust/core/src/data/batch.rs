//! A batch's arrays, and how several batches are gathered at once.

use std::sync::{Mutex, Weak};

use smallvec::SmallVec;

use super::gather::STREAMS;
use super::{ExampleSet, Extra, VectorField};
use crate::Result;
use crate::runtime::memory::{self, Aligned};
use crate::runtime::parallel;

/// An extra of up to this size a row, such as a label or an id, is gathered with the embeddings,
/// where its cache misses cost least. A larger one waits until it is asked for.
const SMALL_EXTRA_BYTES: usize = 16;

/// The memory of one batch. No other batch shares it, so keeping a batch keeps only its own rows.
pub(super) struct BatchBuffer {
    rows: Vec<usize>,
    width: usize,
    embedding: Aligned<f32>,
    /// Quality, reward and weight, one whole column after another.
    scalars: Vec<f32>,
    index: Vec<i64>,
    /// For each extra, its size a row and its bytes. Both are 0 unless it is small.
    extras: Vec<(usize, Vec<u8>)>,
}

impl BatchBuffer {
    fn new(set: &ExampleSet, capacity: usize) -> Result<Self> {
        let (width, sizes) = (set.width(), set.extras().iter().map(|extra| extra.kind.row_bytes()));
        let sizes = sizes.map(|size| size.filter(|&size| size <= SMALL_EXTRA_BYTES).unwrap_or(0));
        Ok(Self {
            rows: memory::zeroed(capacity)?,
            width,
            embedding: Aligned::zeroed(capacity.saturating_mul(width))?,
            scalars: memory::zeroed(3 * capacity)?,
            index: memory::zeroed(capacity)?,
            extras: sizes
                .map(|size| Ok((size, memory::zeroed(capacity * size)?)))
                .collect::<Result<_>>()?,
        })
    }

    fn capacity(&self) -> usize {
        self.index.len()
    }

    /// Cuts the buffer into runs of at most `size` rows. `ahead` starts with the buffer's rows.
    fn cut<'a>(&'a mut self, ahead: &'a [usize], size: usize, runs: &mut Vec<Run<'a>>) {
        let (count, capacity, width) = (self.rows.len(), self.capacity(), self.width);
        let (mut embedding, mut index) = (&mut self.embedding[..], &mut self.index[..]);
        let mut scalars = &mut self.scalars[..];
        let mut scalars = [(); 3].map(|()| take(&mut scalars, capacity));
        let mut extras: SmallVec<[_; 4]> =
            self.extras.iter_mut().map(|(size, bytes)| (*size, &mut bytes[..])).collect();
        for start in (0..count).step_by(size) {
            let len = size.min(count - start);
            runs.push(Run {
                ahead: &ahead[start..],
                embedding: take(&mut embedding, len * width),
                scalars: scalars.each_mut().map(|column| take(column, len)),
                index: take(&mut index, len),
                extras: extras.iter_mut().map(|(size, bytes)| take(bytes, len * *size)).collect(),
            });
        }
    }
}

fn take<'a, T>(values: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    values.split_off_mut(..len).expect("the buffer has room for its rows")
}

/// Consecutive rows of one buffer, which one thread fills.
struct Run<'a> {
    /// The run's rows, and then those that follow it, to prefetch.
    ahead: &'a [usize],
    embedding: &'a mut [f32],
    scalars: [&'a mut [f32]; 3],
    index: &'a mut [i64],
    extras: SmallVec<[&'a mut [u8]; 4]>,
}

impl Run<'_> {
    fn fill(&mut self, set: &ExampleSet, keeps_weights: bool) {
        let rows = &self.ahead[..self.index.len()];
        let extras = set.extras().iter().zip(&mut self.extras);
        let small: SmallVec<[_; 4]> = extras.filter(|(_, bytes)| !bytes.is_empty()).collect();
        rows.iter().for_each(|&row| memory::prefetch(set.scalars(row)));
        small.iter().for_each(|(extra, _)| set.prefetch_extra(extra, rows));
        set.copy_rows(VectorField::Embedding, self.ahead, 0, set.width(), self.embedding);
        for (extra, bytes) in small {
            set.copy_extra(extra, rows, bytes.len() / rows.len(), bytes);
        }
        let [quality, reward, weight] = &mut self.scalars;
        for (at, &row) in rows.iter().enumerate() {
            let scalars = set.scalars(row);
            (quality[at], reward[at], self.index[at]) =
                (scalars.quality, scalars.get_reward(), row as i64);
            weight[at] = if keeps_weights { scalars.weight } else { 1.0 };
        }
    }
}

/// The buffers of dropped batches, to use again while they are still in cache. Nobody waits for its
/// lock, so a `fork` at any moment is safe.
pub(super) struct Spares {
    buffers: Mutex<Vec<BatchBuffer>>,
    limit: usize,
}

impl Spares {
    pub fn new(limit: usize) -> Self {
        Self { buffers: Mutex::default(), limit }
    }

    fn take(&self, rows: usize) -> Option<BatchBuffer> {
        self.buffers.try_lock().ok()?.pop().filter(|buffer| buffer.capacity() >= rows)
    }

    fn give(&self, buffer: BatchBuffer) {
        if let Ok(mut buffers) = self.buffers.try_lock()
            && buffers.len() < self.limit
        {
            buffers.push(buffer);
        }
    }
}

/// Some rows, gathered into memory of their own.
pub struct Batch {
    /// Empty only while the batch is dropped.
    buffer: Option<BatchBuffer>,
    spares: Weak<Spares>,
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let (Some(spares), Some(buffer)) = (self.spares.upgrade(), self.buffer.take()) {
            spares.give(buffer);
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
        let buffer = |&size: &usize| {
            let spare = stock.as_ref().and_then(|stock| stock.take(size));
            spare.map_or_else(|| BatchBuffer::new(set, size), Ok)
        };
        // Spares come back in the order of their batches. Keeping that order gives a thread the
        // buffers that its cache holds.
        let mut buffers = sizes.iter().rev().map(buffer).collect::<Result<Vec<_>>>()?;
        buffers.reverse();

        let task = ExampleSet::rows_per_task(set.width());
        let task = if set.width() < 64 { task / 2 } else { (task * 2).next_multiple_of(STREAMS) };
        let (mut runs, mut ahead) = (Vec::with_capacity(sizes.len() + rows.len() / task), rows);
        for (buffer, &size) in buffers.iter_mut().zip(sizes) {
            buffer.rows.clear();
            buffer.rows.extend_from_slice(&ahead[..size]);
            buffer.cut(ahead, task, &mut runs);
            ahead = &ahead[size..];
        }
        let runs_per_task = task * sizes.len() / rows.len().max(1);
        parallel::for_each_chunk(&mut runs, runs_per_task, |_, runs| {
            runs.iter_mut().for_each(|run| run.fill(set, keeps_weights));
        });
        drop(runs);
        let batch = |buffer| Self { buffer: Some(buffer), spares: spares.clone() };
        Ok(buffers.into_iter().map(batch).collect())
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
        let buffer = self.buffer.as_mut().expect("a batch has its buffer until it is dropped");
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
