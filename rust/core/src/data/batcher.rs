//! Gathers a [`Sampler`]'s batches into arrays, and keeps a position that can be saved.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use serde::{Deserialize, Serialize};

use super::gather::STREAMS;
use super::{Batching, ExampleSet, Sampler, Share, VectorField};
use crate::error::{ensure, invalid};
use crate::runtime::memory::{self, Aligned};
use crate::runtime::parallel::{self, Disjoint};
use crate::{Poll, Result};

/// Small batches are gathered several at a time, so that threads and prefetching pay. A batch that
/// is kept holds on to its whole slab, hence the limit on the count.
const SLAB_BYTES: usize = 768 << 10;
const SLAB_BATCHES: usize = 32;
const STATE_VERSION: u64 = 1;

/// A position in the sequence of batches, and what that sequence depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatcherState {
    pub version: u64,
    pub epoch: u64,
    /// How many of the epoch's batches have been handed out.
    pub batch: usize,
    pub data: String,
    #[serde(flatten)]
    pub batching: Batching,
}

#[derive(Default)]
struct Cursor {
    epoch: u64,
    batch: usize,
    /// Whether an [`Epoch`] has been started at this position.
    is_started: bool,
    /// Only the latest [`Epoch`] moves the cursor.
    latest: u64,
}

/// The arrays of some consecutive batches.
struct Slab {
    embedding: Aligned<f32>,
    /// Quality, reward and weight, one whole column after another.
    scalars: Aligned<f32>,
    index: Vec<i64>,
}

pub struct Batcher {
    set: ExampleSet,
    sampler: Sampler,
    fingerprint: OnceLock<String>,
    cursor: Mutex<Cursor>,
    /// Recent slabs. One that no batch refers to any more is used again, while it is still in cache.
    slabs: Mutex<Vec<Arc<Slab>>>,
}

impl Batcher {
    pub fn new(
        set: ExampleSet,
        batching: Batching,
        rank: usize,
        world_size: usize,
    ) -> Result<Arc<Self>> {
        let sampler = Sampler::new(&set, batching, Share::Dealt { rank, world_size })?;
        Ok(Arc::new(Self {
            set,
            sampler,
            fingerprint: OnceLock::new(),
            cursor: Mutex::default(),
            slabs: Mutex::default(),
        }))
    }

    pub fn set(&self) -> &ExampleSet {
        &self.set
    }

    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    fn cursor(&self) -> MutexGuard<'_, Cursor> {
        self.cursor.lock().expect("held only to assign")
    }

    /// The next epoch, or the rest of a restored one.
    pub fn next_epoch(self: &Arc<Self>) -> Result<Epoch> {
        let mut cursor = self.cursor();
        if cursor.is_started {
            (cursor.epoch, cursor.batch) = (cursor.epoch.wrapping_add(1), 0);
        }
        cursor.is_started = true;
        cursor.latest += 1;
        let Cursor { epoch, batch, latest, .. } = *cursor;
        drop(cursor);
        let mut order = Vec::new();
        self.sampler.order(epoch, &mut order)?;
        Ok(Epoch {
            batcher: Arc::clone(self),
            id: latest,
            order: Arc::new(order),
            next: batch,
            gathered: None,
        })
    }

    pub fn state(&self, poll: Poll) -> Result<BatcherState> {
        let data = match self.fingerprint.get() {
            Some(known) => known.clone(),
            None => self.set.fingerprint(poll)?,
        };
        let data = self.fingerprint.get_or_init(|| data).clone();
        let Cursor { epoch, batch, .. } = *self.cursor();
        Ok(BatcherState {
            version: STATE_VERSION,
            epoch,
            batch,
            data,
            batching: self.sampler.batching,
        })
    }

    /// Moves to a position, given as a [`BatcherState`]'s JSON, that was saved on the same data and
    /// settings. Ranks may differ, since they share one order.
    pub fn restore(&self, json: &str, poll: Poll) -> Result<()> {
        let unreadable = |error| invalid!("not a batcher's state: {error}");
        let saved: serde_json::Value = serde_json::from_str(json).map_err(unreadable)?;
        let ours = serde_json::to_value(self.state(poll)?).expect("plain data serializes");
        if let Some(difference) = crate::storage::difference(&saved, &ours, &["epoch", "batch"]) {
            return Err(invalid!(
                "the saved position does not belong to these batches: {difference}"
            ));
        }
        let BatcherState { epoch, batch, .. } =
            serde_json::from_value(saved).map_err(unreadable)?;
        ensure!(
            batch <= self.sampler.batches(),
            "the saved batch, {batch}, is past the end of an epoch"
        );
        let mut cursor = self.cursor();
        *cursor = Cursor { epoch, batch, is_started: false, latest: cursor.latest + 1 };
        Ok(())
    }

    fn free_slab(&self, rows: usize) -> Result<Arc<Slab>> {
        let mut slabs = self.slabs.lock().expect("held only to move slabs");
        let is_free =
            |slab: &mut Arc<Slab>| Arc::get_mut(slab).is_some_and(|slab| slab.index.len() >= rows);
        if let Some(at) = slabs.iter_mut().rposition(is_free) {
            return Ok(slabs.remove(at));
        }
        if slabs.len() > 2 {
            slabs.remove(0);
        }
        let embedding = Aligned::zeroed(rows.saturating_mul(self.set.width()))?;
        Ok(Arc::new(Slab {
            embedding,
            scalars: Aligned::zeroed(3 * rows)?,
            index: memory::zeroed(rows)?,
        }))
    }

    fn gather(&self, rows: &[usize]) -> Result<Arc<Slab>> {
        let mut shared = self.free_slab(rows.len())?;
        let slab = Arc::get_mut(&mut shared).expect("no batch refers to a free slab");
        let (set, width, capacity) = (&self.set, self.set.width(), slab.index.len());
        let (embedding, scalars, index) = (
            Disjoint::new(&mut slab.embedding),
            Disjoint::new(&mut slab.scalars),
            Disjoint::new(&mut slab.index),
        );
        let (task, keeps_weights) =
            (ExampleSet::rows_per_task(width), !self.sampler.applies_weights());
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
        self.slabs.lock().expect("held only to move slabs").push(Arc::clone(&shared));
        Ok(shared)
    }
}

/// One pass over the data.
pub struct Epoch {
    batcher: Arc<Batcher>,
    id: u64,
    order: Arc<Vec<usize>>,
    next: usize,
    /// The current slab, and the batches in it.
    gathered: Option<(Arc<Slab>, Range<usize>)>,
}

impl Epoch {
    /// Whether the next batch takes long enough for its caller to let other threads run meanwhile.
    pub fn is_next_long(&self) -> bool {
        !self.is_ready()
            && self.batcher.sampler.span(0..1).len() * self.batcher.set.width() >= 1 << 12
    }

    fn is_ready(&self) -> bool {
        self.gathered.as_ref().is_some_and(|(_, batches)| batches.contains(&self.next))
    }

    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let (batcher, sampler) = (&*self.batcher, &self.batcher.sampler);
        let is_over = self.next >= sampler.batches();
        if !self.is_ready() {
            self.gathered = None;
            if !is_over {
                let bytes =
                    sampler.span(0..1).len().max(1) * batcher.set.width() * size_of::<f32>();
                let count = (SLAB_BYTES / bytes).clamp(1, SLAB_BATCHES);
                let batches = self.next..sampler.batches().min(self.next + count);
                self.gathered =
                    Some((batcher.gather(&self.order[sampler.span(batches.clone())])?, batches));
            }
        }
        let mut cursor = batcher.cursor();
        if cursor.latest == self.id && is_over {
            *cursor = Cursor {
                epoch: cursor.epoch.wrapping_add(1),
                batch: 0,
                is_started: false,
                latest: self.id + 1,
            };
        } else if cursor.latest == self.id {
            cursor.batch = self.next + 1;
        }
        let Some((slab, batches)) = &self.gathered else { return Ok(None) };
        let span = sampler.span(self.next..self.next + 1);
        self.next += 1;
        let first = span.start - sampler.span(batches.clone()).start;
        Ok(Some(Batch {
            batcher: Arc::clone(&self.batcher),
            order: Arc::clone(&self.order),
            span,
            slab: Arc::clone(slab),
            first,
        }))
    }
}

/// Some rows, gathered. Their arrays are not touched again while the batch or a clone lives.
#[derive(Clone)]
pub struct Batch {
    batcher: Arc<Batcher>,
    order: Arc<Vec<usize>>,
    span: Range<usize>,
    slab: Arc<Slab>,
    /// The batch's first row in the slab.
    first: usize,
}

impl Batch {
    pub fn set(&self) -> &ExampleSet {
        &self.batcher.set
    }

    /// The batch's rows in [`set`](Self::set).
    pub fn rows(&self) -> &[usize] {
        &self.order[self.span.clone()]
    }

    pub fn embedding(&self) -> &[f32] {
        let width = self.set().width();
        &self.slab.embedding[self.first * width..][..self.span.len() * width]
    }

    fn scalars(&self, column: usize) -> &[f32] {
        &self.slab.scalars[column * self.slab.index.len() + self.first..][..self.span.len()]
    }

    pub fn quality(&self) -> &[f32] {
        self.scalars(0)
    }

    pub fn reward(&self) -> &[f32] {
        self.scalars(1)
    }

    pub fn weight(&self) -> &[f32] {
        self.scalars(2)
    }

    pub fn index(&self) -> &[i64] {
        &self.slab.index[self.first..][..self.span.len()]
    }
}
