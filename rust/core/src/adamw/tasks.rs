//! Cuts the work on many tensors into tasks for threads.

use std::ops::Range;

use super::stage::{BLOCK, PIECE, blocks};
use crate::runtime::parallel;

/// Below this many elements, handing work to another thread costs more than it saves.
pub(super) const PARALLEL_FROM: usize = 4 * PIECE;

/// Tensors laid end to end, each padded to whole blocks, and cut into tasks of equal size. The cuts
/// depend on the lengths alone, so sums over tasks have the same bits at any thread count.
#[derive(Default)]
pub(super) struct Tasks {
    /// Each tensor's padded start, and its length.
    tensors: Vec<(usize, usize)>,
    total: usize,
    sums: Vec<f64>,
}

impl Tasks {
    pub fn cut(&mut self, lengths: impl Iterator<Item = usize>) {
        self.tensors.clear();
        self.total = 0;
        for len in lengths {
            self.tensors.push((self.total, len));
            self.total += len.next_multiple_of(BLOCK);
        }
    }

    fn size(&self) -> usize {
        if self.total < PARALLEL_FROM {
            PARALLEL_FROM
        } else {
            (self.total / 64).next_multiple_of(PIECE).min(16 * PIECE)
        }
    }

    fn count(&self) -> usize {
        self.total.div_ceil(self.size())
    }

    /// The tensors in a task, and which of their elements.
    fn parts(&self, task: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (from, to) = (task * self.size(), (task + 1) * self.size());
        let first = self.tensors.partition_point(|&(start, _)| start <= from) - 1;
        (first..)
            .zip(self.tensors[first..].iter().take_while(move |tensor| tensor.0 < to))
            .map(move |(index, &(start, len))| {
                (index, from.saturating_sub(start)..len.min(to - start))
            })
            .filter(|(_, range)| !range.is_empty())
    }

    /// Calls `work(tensor, range)` so that it sees each element once. Ranges start on a block.
    pub fn for_each(&self, work: impl Fn(usize, Range<usize>) + Sync) {
        parallel::for_each(self.count(), |task| {
            self.parts(task).for_each(|(index, range)| work(index, range));
        });
    }

    /// Adds up `term(tensor, range)` over ranges of at most a piece, in a fixed order.
    pub fn sum(&mut self, term: impl Fn(usize, &Range<usize>) -> f64 + Sync) -> f64 {
        let mut sums = std::mem::take(&mut self.sums);
        sums.resize(self.count(), 0.0);
        parallel::for_each_mut(&mut sums, |task, sum| {
            let mut total = 0.0;
            for (index, range) in self.parts(task) {
                blocks(range, PIECE).for_each(|piece| total += term(index, &piece));
            }
            *sum = total;
        });
        self.sums = sums;
        self.sums.iter().fold(0.0, |total, sum| total + sum)
    }
}
