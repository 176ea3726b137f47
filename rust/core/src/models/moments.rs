//! Where a set's features lie, and how far they spread.

use crate::data::{ExampleSet, VectorField};
use crate::runtime::peers::{self, Shards};
use crate::runtime::simd;
use crate::{Poll, Result};

#[derive(Clone)]
pub(super) struct Moments {
    pub mean: Vec<f32>,
    /// The root of a row's mean squared distance from the mean, or 0 if the rows are all alike.
    pub spread: f64,
}

impl Moments {
    /// Of these rows and `other`'s together, where `other`'s are this share of them all.
    pub fn merged(&self, other: &Self, share: f64) -> Self {
        let gaps = self.mean.iter().zip(&other.mean).map(|(ours, theirs)| f64::from(theirs - ours));
        let between = share * (1.0 - share) * gaps.clone().map(|gap| gap * gap).sum::<f64>();
        let within = (1.0 - share) * self.spread.powi(2) + share * other.spread.powi(2);
        Self {
            mean: self
                .mean
                .iter()
                .zip(gaps)
                .map(|(ours, gap)| ours + (share * gap) as f32)
                .collect(),
            spread: (within + between).sqrt(),
        }
    }

    /// Each column's mean, and the factor that gives it a variance of 1 over the rows of all shards.
    /// The factor of a column that does not vary is 1.
    pub fn scaling(
        &self,
        set: &ExampleSet,
        field: VectorField,
        shards: Shards,
        poll: Poll,
    ) -> Result<Vec<[f32; 2]>> {
        let width = self.mean.len();
        let add_row = |row, sums: &mut [f64]| {
            sums[width] += 1.0;
            for ((sum, &value), &mean) in
                sums.iter_mut().zip(set.vector(field, row)).zip(&self.mean)
            {
                *sum += (f64::from(value) - f64::from(mean)).powi(2);
            }
        };
        let squares = sum_rows(set, width + 1, add_row, shards, poll)?;
        let factors = squares.iter().map(|square| (squares[width] / square).sqrt() as f32);
        let factors = factors.map(|factor| if factor.is_finite() { factor } else { 1.0 });
        Ok(self.mean.iter().zip(factors).map(|(&mean, factor)| [mean, factor]).collect())
    }

    /// Of the rows of all shards, each counting as much as `weight(row)`.
    pub fn of(
        set: &ExampleSet,
        (field, width): (VectorField, usize),
        weight: impl Fn(usize) -> f64 + Sync,
        shards: Shards,
        poll: Poll,
    ) -> Result<Self> {
        // The sums of the values, then those of their squares, then that of the weights.
        let add_row = |row, part: &mut [f64]| {
            let (sums, rest) = part.split_at_mut(width);
            let (values, weight) = (set.vector(field, row), weight(row));
            rest[width] += weight;
            simd::dispatch(
                #[inline(always)]
                || {
                    for ((sum, square), &value) in sums.iter_mut().zip(&mut *rest).zip(values) {
                        *sum += weight * f64::from(value);
                        *square += weight * f64::from(value) * f64::from(value);
                    }
                },
            );
        };
        let totals = sum_rows(set, 2 * width + 1, add_row, shards, poll)?;
        let means: Vec<_> = totals.iter().map(|total| total / totals[2 * width]).collect();
        let (mean, squares) = (&means[..width], &means[width..2 * width]);
        let variance =
            mean.iter().zip(squares).map(|(mean, square)| square - mean * mean).sum::<f64>();
        // Anything smaller is rounding.
        let varies = variance > (1e-13 * squares.iter().sum::<f64>()).max(1e-60);
        Ok(Self {
            mean: mean.iter().map(|&mean| mean as f32).collect(),
            spread: if varies { variance.sqrt() } else { 0.0 },
        })
    }
}

/// `len` sums over the rows of all shards, to which `add_row(row, sums)` adds.
fn sum_rows(
    set: &ExampleSet,
    len: usize,
    add_row: impl Fn(usize, &mut [f64]) + Sync,
    shards: Shards,
    poll: Poll,
) -> Result<Vec<f64>> {
    let mut totals = vec![0.0; len];
    let add_up = |rows: std::ops::Range<usize>| {
        let mut part = vec![0.0; len];
        rows.for_each(|row| add_row(row, &mut part));
        part
    };
    let scanned = set.scan(poll, add_up, |part| {
        totals.iter_mut().zip(part).for_each(|(total, sum)| *total += sum);
        Ok(())
    });
    peers::total(shards, scanned.map(|()| totals))
}
