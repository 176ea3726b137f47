//! How a step is divided among threads.
//!
//! There are two ways. Threads can take their own rows, and then every weight crosses between their
//! cores at every step. Or they can take their own *slice* of the units of every second level, with
//! the weights on both sides of it, as in Megatron-LM (Shoeybi et al., 2019). Then only the slices'
//! terms of the levels in between cross. The way that moves less is taken, and further threads
//! divide each slice's rows. Slices change the order of additions, so they depend on shapes alone.

use std::ops::Range;

use super::grid::lane_count;
use super::{Network, Objective};
use crate::runtime::lanes::MAX_LEN;
use crate::runtime::pool;

/// The multiplications of a forward pass that are worth a thread of their own.
const THREAD_WORK: usize = 150_000;
/// The rule takes as long for a weight as a forward pass of this many rows does.
const RULE_ROWS: usize = 8;
/// The multiplications in a share of the gradient, and the most shares.
const SHARE_WORK: usize = 1 << 20;
const MAX_SHARES: usize = 64;
/// Each slice adds up all the slices' terms, so n slices need n² times this many units to pay.
const SLICE_UNITS: usize = 64;
/// The values in a page of memory, past which no prefetcher reads ahead.
const PREFETCHED: usize = 1024;
/// The values that a pass holds for the rows that it takes at once, if those are within `ROWS`.
const CACHED_VALUES: usize = 1 << 17;
const ROWS: Range<usize> = 256..2048;

#[derive(Clone, Copy)]
pub(super) struct Division {
    /// The most rows that a pass takes at once.
    pub rows: usize,
    pub slices: usize,
    /// The first level that is sliced, 0 or 1.
    first_sliced: usize,
    /// The parts of each slice's gradient.
    pub shares: usize,
    /// The most threads that a pass is worth.
    threads: usize,
}

/// Part `index` of `count` nearly equal parts of `0..len`, cut at multiples of `unit`.
pub(super) fn part(len: usize, unit: usize, index: usize, count: usize) -> Range<usize> {
    let cut =
        |at| if at == count { len } else { len.min((len * at / count + unit / 2) / unit * unit) };
    cut(index)..cut(index + 1)
}

impl Division {
    /// Sparse inputs and passes that only go forward are never sliced.
    pub fn new(network: &Network, batch_size: usize, is_sparse: bool, trains: bool) -> Self {
        let levels = usize::from(is_sparse)..=network.layers.len();
        let values: usize = levels.map(|level| network.width(level)).sum();
        let parts = batch_size.div_ceil((CACHED_VALUES / values).clamp(ROWS.start, ROWS.end));
        let rows = batch_size.div_ceil(parts.max(1)).max(1).next_multiple_of(MAX_LEN);
        // A narrow side costs as much as a whole vector in the gradient.
        let sizes = network.layers.iter().map(|layer| layer.shape[0] * layer.shape[1].max(8));
        let work = sizes.sum::<usize>().saturating_mul(rows + RULE_ROWS);
        let threads = (work / THREAD_WORK).max(1);
        let mut division = Self { rows, slices: 1, first_sliced: 0, shares: 1, threads };
        if threads > 1 && trains && !is_sparse {
            let ways = [0, 1].into_iter().filter_map(|first| division.sliced(network, first));
            division = ways.fold(division, |best, other| {
                if other.crossing(network) < best.crossing(network) { other } else { best }
            });
        }
        let shares = (work / SHARE_WORK).clamp(threads.min(2), MAX_SHARES);
        Self { shares: ((1 << shares.ilog2()) / division.slices).max(1), ..division }
    }

    fn sliced(self, network: &Network, first_sliced: usize) -> Option<Self> {
        let last = network.layers.len();
        let narrowest = (first_sliced..=last).step_by(2).map(|at| network.width(at)).min()?;
        let splits_softmax = network.objective == Objective::Softmax && last % 2 == first_sliced;
        let slices = 1 << (narrowest / SLICE_UNITS).isqrt().min(self.threads).clamp(2, 16).ilog2();
        (narrowest >= 2 * MAX_LEN && !splits_softmax).then_some(Self {
            slices,
            first_sliced,
            ..self
        })
    }

    /// About how many values one of two cores fetches from the other in a step.
    fn crossing(&self, network: &Network) -> usize {
        let last = network.layers.len();
        if self.slices > 1 {
            // Inputs are gathered twice, outputs cross once, and other levels cross both ways.
            let whole = (0..=last).filter(|&level| !self.is_sliced(level));
            let times = |level| if level == 0 || level == last { 1 } else { 2 };
            // Two cores that share rows of weights prefetch each other's parts of them.
            let shared = (0..last).filter(|&at| self.cuts_rows(network, at));
            let shared = shared
                .map(|at| network.layers[at].shape)
                .map(|[ins, outs]| (ins * outs).min(ins.min(outs) * PREFETCHED));
            return whole
                .map(|level| times(level) * network.width(level) * self.rows)
                .chain(shared)
                .sum();
        }
        if self.rows <= MAX_LEN {
            return usize::MAX;
        }
        let layers = network.layers.iter().map(|layer| layer.shape);
        layers.map(|[ins, outs]| ins * outs + (ins + 2 * outs) * self.rows / 4).sum()
    }

    /// Whether the slices each have a part of every row of a layer's weights.
    fn cuts_rows(&self, network: &Network, at: usize) -> bool {
        network
            .layers
            .get(at)
            .is_some_and(|layer| self.is_sliced(at + usize::from(!layer.is_transposed)))
    }

    pub fn is_sliced(&self, level: usize) -> bool {
        self.slices > 1 && level % 2 == self.first_sliced
    }

    /// Whether each slice makes only a term of the level's values or errors.
    pub fn is_summed(&self, level: usize) -> bool {
        self.slices > 1 && !self.is_sliced(level)
    }

    /// Whether a slice speaks for its units of a level, of which others may have copies.
    pub fn owns(&self, slice: usize, level: usize) -> bool {
        slice == 0 || self.is_sliced(level)
    }

    /// A slice's units of a level.
    pub fn units(&self, network: &Network, slice: usize, level: usize) -> Range<usize> {
        if !self.is_sliced(level) {
            return 0..network.width(level);
        }
        // A cut through rows of weights leaves them in whole cache lines.
        let cuts_rows =
            self.cuts_rows(network, level) || level > 0 && self.cuts_rows(network, level - 1);
        part(network.width(level), if cuts_rows { MAX_LEN } else { 2 }, slice, self.slices)
    }

    /// The groups that so many rows make, and into how many blocks each slice divides them.
    pub fn blocks(&self, rows: usize) -> (usize, usize) {
        let groups = rows.div_ceil(lane_count());
        let threads = (self.threads * rows).div_ceil(self.rows).min(pool::num_threads());
        (groups, (threads / self.slices).clamp(1, groups.max(1)))
    }
}
