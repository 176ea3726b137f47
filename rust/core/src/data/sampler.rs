//! Which rows make up each batch: a pure function of the data, the settings and the epoch.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::ExampleSet;
use super::random::{AliasTable, Purpose, Random};
use crate::Result;
use crate::error::{choice, ensure, invalid};
use crate::records::BatchConfig;
use crate::runtime::memory;

choice! {
    /// How an epoch's rows are drawn.
    Sampling for "sampling" {
        /// Each row once.
        Uniform = "uniform",
        /// With replacement, in proportion to weight.
        Weighted = "weighted",
        /// With replacement: each route equally, and its rows in proportion to weight.
        Balanced = "balanced",
    }
}

/// What decides the one-process sequence of batches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batching {
    /// The rows in a batch, over all processes.
    pub batch_size: usize,
    /// Whether uniform sampling takes the rows in a random order.
    pub shuffle: bool,
    /// Whether a short last batch is left out.
    pub drop_last: bool,
    /// How rows are drawn.
    pub sampling: Sampling,
    /// What the order follows from, with the epoch.
    pub seed: u64,
}

impl Batching {
    /// The config's batch settings, with these.
    pub fn new(config: &BatchConfig, sampling: Sampling, seed: u64) -> Self {
        let &BatchConfig { batch_size, shuffle, drop_last, .. } = config;
        Self { batch_size, shuffle, drop_last, sampling, seed }
    }
}

/// One process's part of each batch.
#[derive(Clone, Copy, Debug)]
pub enum Share {
    /// Every process has all the data, and they take the rows of the order in turn.
    Dealt {
        /// This process's number, from 0.
        rank: usize,
        /// How many processes there are.
        world_size: usize,
    },
    /// As `Dealt`, with equal parts: the batch size is a multiple of `world_size`, and the last
    /// batch is filled up to one with the epoch's first rows.
    Even {
        /// This process's number, from 0.
        rank: usize,
        /// How many processes there are.
        world_size: usize,
    },
    /// This process has some of `total_rows` to itself, and gives that fraction of each batch.
    Shard {
        /// The rows of all processes together.
        total_rows: usize,
    },
}

impl Share {
    /// The share of a process that works alone.
    pub const ALL: Self = Self::Dealt { rank: 0, world_size: 1 };
}

/// The order of one process's rows in each epoch, and where its batches lie in that order.
pub struct Sampler {
    /// The settings.
    pub batching: Batching,
    share: Share,
    rows: usize,
    table: Option<AliasTable>,
}

impl Sampler {
    /// Refuses settings that could not give a batch of this set.
    pub fn new(set: &ExampleSet, batching: Batching, share: Share) -> Result<Self> {
        ensure!(batching.batch_size > 0, "batch_size must be at least 1, got 0");
        match share {
            Share::Dealt { rank, world_size } | Share::Even { rank, world_size } => {
                ensure!(rank < world_size, "rank ({rank}) must be below world_size ({world_size})");
            }
            Share::Shard { .. } => {
                ensure!(
                    batching.sampling == Sampling::Uniform,
                    "sharded data can only be sampled uniformly"
                );
            }
        }
        let mut sampler = Self { batching, share, rows: set.len(), table: None };
        ensure!(sampler.total_rows() > 0, "there are no examples");
        let weight = |row: usize| f64::from(set.scalars(row).weight);
        let table = match batching.sampling {
            Sampling::Uniform => return Ok(sampler),
            Sampling::Weighted => AliasTable::new((0..set.len()).map(|row| (row, weight(row)))),
            Sampling::Balanced => {
                let has_routes = (0..set.len()).any(|row| set.route(row).is_some());
                ensure!(has_routes, "balanced sampling needs routes, and no example has one");
                AliasTable::new(set.rows_by_route().into_iter().flat_map(|rows| {
                    let total =
                        rows.iter().map(|&row| weight(row)).sum::<f64>().max(f64::MIN_POSITIVE);
                    rows.into_iter().map(move |row| (row, weight(row) / total))
                }))
            }
        };
        sampler.table =
            Some(table.ok_or_else(|| invalid!("every weight is 0, so no example can be drawn"))?);
        Ok(sampler)
    }

    fn total_rows(&self) -> usize {
        if let Share::Shard { total_rows } = self.share { total_rows } else { self.rows }
    }

    /// Whether the draw has used the rows' weights, so that nothing else should.
    pub fn applies_weights(&self) -> bool {
        self.table.is_some()
    }

    /// The number of batches in an epoch, the same for every process.
    pub fn batches(&self) -> usize {
        let (rows, size) = (self.total_rows(), self.batching.batch_size);
        if self.batching.drop_last { rows / size } else { rows.div_ceil(size) }
    }

    /// Replaces `order` with this process's rows for `epoch`.
    pub fn order(&self, epoch: u64, order: &mut Vec<usize>) -> Result<()> {
        let mut random = Random::new(self.batching.seed, Purpose::Order, epoch);
        order.clear();
        memory::reserve(order, self.rows)?;
        match &self.table {
            Some(table) => order.extend((0..self.rows).map(|_| table.draw(&mut random))),
            None => order.extend(0..self.rows),
        }
        if self.table.is_none() && self.batching.shuffle {
            random.choose(order, self.rows);
        }
        if let Share::Even { world_size, .. } = self.share {
            self.fill_last_batch(order, world_size)?;
        }
        if let Share::Dealt { rank, world_size: world_size @ 2.. }
        | Share::Even { rank, world_size: world_size @ 2.. } = self.share
        {
            let mut positions = 0..;
            order.retain(|_| positions.next().is_some_and(|at: usize| at % world_size == rank));
        }
        Ok(())
    }

    /// Arranges a last batch that needs filling so that, when the processes' parts are joined in
    /// order of rank, the repeated rows come last. That is where accelerate drops them.
    fn fill_last_batch(&self, order: &mut Vec<usize>, world_size: usize) -> Result<()> {
        let repeats = self.rows.next_multiple_of(world_size) - self.rows;
        if repeats > 0 {
            let start = self.rows - self.rows % self.batching.batch_size;
            let last = Vec::from_iter((start..self.rows + repeats).map(|at| order[at % self.rows]));
            let part = last.len() / world_size;
            memory::reserve_exact(order, repeats)?;
            order.truncate(start);
            order.extend((0..last.len()).map(|at| last[at % world_size * part + at / world_size]));
        }
        Ok(())
    }

    /// The number of rows, over all processes, in the batches before `batch`.
    pub fn rows_before(&self, batch: usize) -> usize {
        batch.saturating_mul(self.batching.batch_size).min(self.total_rows())
    }

    /// Where these batches lie in this process's [`order`](Self::order). It may have no row of them.
    pub fn span(&self, batches: Range<usize>) -> Range<usize> {
        let ours_before = |batch| match (self.rows_before(batch), self.share) {
            (rows, Share::Dealt { world_size: 1, .. } | Share::Even { world_size: 1, .. }) => rows,
            (rows, Share::Even { world_size, .. }) => rows.div_ceil(world_size),
            (rows, Share::Dealt { rank, world_size }) => {
                rows.saturating_sub(rank).div_ceil(world_size)
            }
            (rows, Share::Shard { total_rows }) => {
                (rows as u128 * self.rows as u128 / total_rows as u128) as usize
            }
        };
        ours_before(batches.start)..ours_before(batches.end)
    }
}
