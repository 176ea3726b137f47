//! Gathers a [`Sampler`]'s batches into arrays.

use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::{Batch, Spares};
use super::{Batching, ExampleSet, Sampler, Share};
use crate::Result;

/// Small batches are gathered in groups, so that threads and prefetching pay. A group stays in cache.
const GROUP_BYTES: usize = 768 << 10;
const GROUP_BATCHES: usize = 32;

/// Gives any epoch of one set.
pub struct Batcher {
    set: ExampleSet,
    sampler: Sampler,
    /// How many batches are gathered at once.
    group: usize,
    spares: Arc<Spares>,
}

impl Batcher {
    /// For a process that has this share of each batch.
    pub fn new(set: ExampleSet, batching: Batching, share: Share) -> Result<Arc<Self>> {
        let sampler = Sampler::new(&set, batching, share)?;
        let bytes = sampler.span(0..1).len().max(1) * set.width() * size_of::<f32>();
        let group = (GROUP_BYTES / bytes).clamp(1, GROUP_BATCHES);
        let spares = Arc::new(Spares::new(group));
        Ok(Arc::new(Self { set, sampler, group, spares }))
    }

    /// The examples.
    pub fn set(&self) -> &ExampleSet {
        &self.set
    }

    /// What decides the order.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The batches of epoch `number`, without its `skipped` first ones.
    pub fn epoch(self: &Arc<Self>, number: u64, skipped: usize) -> Result<Epoch> {
        let mut order = Vec::new();
        self.sampler.order(number, &mut order)?;
        Ok(Epoch { batcher: Arc::clone(self), order, next: skipped, ready: Default::default() })
    }
}

/// One pass over the data.
pub struct Epoch {
    batcher: Arc<Batcher>,
    order: Vec<usize>,
    /// The first batch that has not been gathered.
    next: usize,
    ready: std::vec::IntoIter<Batch>,
}

impl Epoch {
    /// Whether the next batch takes long enough for its caller to let other threads run meanwhile.
    pub fn is_next_long(&self) -> bool {
        self.ready.len() == 0
            && self.batcher.sampler.span(0..1).len() * self.batcher.set.width() >= 1 << 12
    }

    /// The next batch, or none at the epoch's end.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let Batcher { set, sampler, group, spares } = &*self.batcher;
        if self.ready.len() == 0 && self.next < sampler.batches() {
            let batches = self.next..sampler.batches().min(self.next + group);
            let sizes: SmallVec<[_; GROUP_BATCHES]> =
                batches.clone().map(|batch| sampler.span(batch..batch + 1).len()).collect();
            let (rows, spares) = (&self.order[sampler.span(batches)], Arc::downgrade(spares));
            self.ready =
                Batch::gather(set, rows, &sizes, !sampler.applies_weights(), &spares)?.into_iter();
            self.next += sizes.len();
        }
        self.ready.as_slice().get(1).inspect(|later| later.prefetch());
        Ok(self.ready.next())
    }
}
