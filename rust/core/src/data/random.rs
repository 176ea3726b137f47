//! Seeded draws. They are written out here because the order for a seed must never change, and
//! `rand` reserves the right to change its shuffles and distributions.

use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{Rng, SeedableRng};
use twox_hash::XxHash3_64;

/// Keeps the uses of one seed independent.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Order = 1,
    Split = 2,
    Weights = 3,
}

pub(crate) struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new(seed: u64, purpose: Purpose, epoch: u64) -> Self {
        let key = XxHash3_64::oneshot(bytemuck::bytes_of(&[seed, purpose as u64, epoch]));
        Self(Xoshiro256PlusPlus::seed_from_u64(key))
    }

    /// A number below `bound`, and an independent fraction of 2^64. The bias is under bound / 2^64.
    #[inline]
    fn below(&mut self, bound: usize) -> (usize, u64) {
        let product = u128::from(self.0.next_u64()) * bound as u128;
        ((product >> 64) as usize, product as u64)
    }

    /// Moves `count` of the values, chosen and ordered at random, to the front.
    pub fn choose<'a>(&mut self, values: &'a mut [usize], count: usize) -> &'a [usize] {
        for at in 0..count {
            values.swap(at, at + self.below(values.len() - at).0);
        }
        &values[..count]
    }

    /// Two standard normal values, by Marsaglia's polar method.
    pub fn normals(&mut self) -> [f64; 2] {
        loop {
            let point = [(); 2].map(|()| self.0.next_u64() as i64 as f64 / (1_u64 << 63) as f64);
            let square = point[0] * point[0] + point[1] * point[1];
            if square > 0.0 && square < 1.0 {
                let factor = (-2.0 * square.ln() / square).sqrt();
                return point.map(|value| value * factor);
            }
        }
    }
}

struct Column {
    /// The chance, out of 2^64, of the first of the two rows.
    threshold: u64,
    rows: [usize; 2],
}

/// Walker's alias table: a weighted draw in constant time.
pub(super) struct AliasTable(Vec<Column>);

impl AliasTable {
    /// Rows of weight 0 are left out, so that rounding cannot draw them. None if that leaves no row.
    pub fn new(weights: impl Iterator<Item = (usize, f64)>) -> Option<Self> {
        let (mut columns, mut heights): (Vec<_>, Vec<_>) = weights
            .filter(|&(_, weight)| weight > 0.0)
            .map(|(row, weight)| (Column { threshold: u64::MAX, rows: [row; 2] }, weight))
            .unzip();
        let scale = heights.len() as f64 / heights.iter().sum::<f64>();
        heights.iter_mut().for_each(|height| *height *= scale);
        let (mut short, mut tall): (Vec<_>, Vec<_>) =
            (0..heights.len()).partition(|&at| heights[at] < 1.0);
        while let (Some(low), Some(&high)) = (short.pop(), tall.last()) {
            columns[low].threshold = (heights[low] * u64::MAX as f64) as u64;
            columns[low].rows[1] = columns[high].rows[0];
            heights[high] -= 1.0 - heights[low];
            if heights[high] < 1.0 {
                short.extend(tall.pop());
            }
        }
        (!columns.is_empty()).then_some(Self(columns))
    }

    #[inline]
    pub fn draw(&self, random: &mut Random) -> usize {
        let (at, fraction) = random.below(self.0.len());
        self.0[at].rows[usize::from(fraction >= self.0[at].threshold)]
    }
}
