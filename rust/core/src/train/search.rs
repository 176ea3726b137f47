//! Finds from held-out rows how many epochs to train for.

use serde::{Deserialize, Serialize};

pub(super) const MOST_EPOCHS: usize = 100;
/// A fold runs at least until the rising learning rate is near its height.
const LEAST_EPOCHS: usize = 12;
/// It then ends when this many epochs together have gained less than `LEAST_GAIN` of the loss.
const PATIENCE: usize = 4;
const LEAST_GAIN: f64 = 0.001;
/// The earliest epoch that lacks only this share of the best one's gain is taken. The loss is flat
/// there, so which epoch is lowest is chance, and the earlier fit is the safer one.
const SLACK: f64 = 0.0015;
/// The fraction of the loss that training gains, times the rows, must be this to be more than chance.
const SIGNIFICANT: f64 = 2.0;
/// For rows too few to hold any out. The learning rate is still low, so the fit stays cautious.
const BLIND: Verdict = Verdict { epochs: 4, damping: 1.0 };
/// For rows that teach nothing. It breaks ties, and hardly changes a prediction.
const TOKEN: Verdict = Verdict { epochs: 1, damping: 1.0 / 64.0 };

/// The folds that have been run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Search {
    pub folds: usize,
    pub rows: usize,
    /// The mean loss on those rows before training, and then after each epoch.
    pub losses: Vec<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub epochs: usize,
    /// A factor on the learning rate.
    pub damping: f64,
}

fn lowest(losses: &[f64]) -> f64 {
    losses.iter().copied().fold(f64::INFINITY, f64::min)
}

/// Whether a fold with these losses after its epochs has gone far enough.
pub(super) fn is_long_enough(losses: &[f64]) -> bool {
    let (earlier, latest) = losses.split_at(losses.len().saturating_sub(PATIENCE));
    losses.len() >= MOST_EPOCHS
        || losses.len() >= LEAST_EPOCHS && lowest(latest) >= (1.0 - LEAST_GAIN) * lowest(earlier)
}

impl Search {
    /// Adds a fold's losses, from before training on. A curve that ended sooner keeps its last.
    pub fn add(&mut self, losses: &[f64], rows: usize) {
        let at =
            |curve: &[f64], epoch: usize| curve.get(epoch).or(curve.last()).map_or(0.0, |&x| x);
        let share = rows as f64 / (self.rows + rows).max(1) as f64;
        self.losses = (0..losses.len().max(self.losses.len()))
            .map(|epoch| (1.0 - share) * at(&self.losses, epoch) + share * at(losses, epoch))
            .collect();
        (self.folds, self.rows) = (self.folds + 1, self.rows + rows);
    }

    pub fn verdict(&self) -> Verdict {
        let (Some(start), best) = (self.losses.first(), lowest(&self.losses)) else { return BLIND };
        match self.losses.iter().position(|&loss| loss <= best + SLACK * (start - best)) {
            Some(epochs) if (start - best) * self.rows as f64 > SIGNIFICANT * start => {
                Verdict { epochs, damping: 1.0 }
            }
            _ => TOKEN,
        }
    }
}
