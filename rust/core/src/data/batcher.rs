//! Gathers a [`Sampler`]'s batches into arrays, and keeps a position that can be saved.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use serde::{Deserialize, Serialize};

use super::slab::{Batch, Slab};
use super::{Batching, ExampleSet, Sampler, Share};
use crate::error::{ensure, invalid};
use crate::{Poll, Result};

/// Small batches are gathered several at a time, so that threads and prefetching pay. A batch that
/// is kept holds on to its whole slab, hence the limit on the count.
const SLAB_BYTES: usize = 768 << 10;
const SLAB_BATCHES: usize = 32;
const STATE_VERSION: u64 = 1;

/// A position in the sequence of batches, and what that sequence depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatcherState {
    /// The format of this record.
    pub version: u64,
    /// The epoch, from 0.
    pub epoch: u64,
    /// How many of the epoch's batches have been handed out.
    pub batch: usize,
    /// The set's fingerprint.
    pub data: String,
    /// The settings.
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

/// Gives epoch after epoch of one set.
pub struct Batcher {
    set: ExampleSet,
    sampler: Sampler,
    fingerprint: OnceLock<String>,
    cursor: Mutex<Cursor>,
    /// Recent slabs. One that no batch refers to any more is used again, while it is still in cache.
    slabs: Mutex<Vec<Arc<Slab>>>,
}

impl Batcher {
    /// For one of `world_size` processes that deal out each batch.
    pub fn new(
        set: ExampleSet,
        batching: Batching,
        rank: usize,
        world_size: usize,
    ) -> Result<Arc<Self>> {
        Self::sharing(set, batching, Share::Dealt { rank, world_size })
    }

    /// For a process that has this share of each batch.
    pub fn sharing(set: ExampleSet, batching: Batching, share: Share) -> Result<Arc<Self>> {
        let sampler = Sampler::new(&set, batching, share)?;
        Ok(Arc::new(Self {
            set,
            sampler,
            fingerprint: OnceLock::new(),
            cursor: Mutex::default(),
            slabs: Mutex::default(),
        }))
    }

    /// The examples.
    pub fn set(&self) -> &ExampleSet {
        &self.set
    }

    /// What decides the order.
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

    /// The epoch, and how many of its batches have been handed out.
    pub fn position(&self) -> (u64, usize) {
        let cursor = self.cursor();
        (cursor.epoch, cursor.batch)
    }

    /// Makes the next [`Epoch`] start at this position.
    pub fn seek(&self, epoch: u64, batch: usize) -> Result<()> {
        ensure!(
            batch <= self.sampler.batches(),
            "the saved batch, {batch}, is past the end of an epoch"
        );
        let mut cursor = self.cursor();
        *cursor = Cursor { epoch, batch, is_started: false, latest: cursor.latest + 1 };
        Ok(())
    }

    /// The position, with what it depends on. The first call reads the whole set.
    pub fn state(&self, poll: Poll) -> Result<BatcherState> {
        let data = match self.fingerprint.get() {
            Some(known) => known.clone(),
            None => self.set.fingerprint(poll)?,
        };
        let data = self.fingerprint.get_or_init(|| data).clone();
        let (epoch, batch) = self.position();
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
        self.seek(epoch, batch)
    }

    fn free_slab(&self, rows: usize) -> Result<Arc<Slab>> {
        let mut slabs = self.slabs.lock().expect("held only to move slabs");
        let is_free =
            |slab: &mut Arc<Slab>| Arc::get_mut(slab).is_some_and(|slab| slab.capacity() >= rows);
        if let Some(at) = slabs.iter_mut().rposition(is_free) {
            return Ok(slabs.remove(at));
        }
        if slabs.len() > 2 {
            slabs.remove(0);
        }
        Slab::new(&self.set, rows).map(Arc::new)
    }

    fn gather(&self, rows: &[usize]) -> Result<Arc<Slab>> {
        let mut shared = self.free_slab(rows.len())?;
        let slab = Arc::get_mut(&mut shared).expect("no batch refers to a free slab");
        slab.fill(&self.set, rows, !self.sampler.applies_weights());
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

    /// The next batch, or none at the epoch's end.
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
        let order = Arc::clone(&self.order);
        // SAFETY: `next` has moved on, so no other batch gets these rows of the slab.
        Ok(Some(unsafe { Batch::new(order, span, Arc::clone(slab), first) }))
    }
}
