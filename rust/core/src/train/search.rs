//! Finds from held-out rows how many epochs to train for.

use serde::{Deserialize, Serialize};

use super::Choose;
use crate::adamw::{Decay, Options};
use crate::records::BatchConfig;

pub(super) const MOST_EPOCHS: usize = 100;
/// A fold runs at least until the rising learning rate is near its height.
const LEAST_EPOCHS: usize = 12;
/// It then ends when this many epochs together have gained less than `LEAST_GAIN` of the loss.
const PATIENCE: usize = 4;
/// The loss of hidden layers is noisier, and may pause. This is scikit-learn's `n_iter_no_change`.
const HIDDEN_PATIENCE: usize = 10;
const LEAST_GAIN: f64 = 0.001;
/// The gain on the held-out rows, in nats, that is more than chance. Folds learn from each other's
/// rows, so noise alone reaches z² where a normal value reaches z: this is passed once in 250 times.
const SIGNIFICANT: f64 = 7.0;
/// A handful of rows cannot gain that much. Losing this share of their loss is as good as they can do.
const DECISIVE: f64 = 0.7;
/// The earliest epoch that lacks only this share of the best one's gain, or so many nats, is taken.
/// Which of such epochs is lowest is chance, and the earlier fit is the safer one.
const SLACK: f64 = 0.0015;
const SLACK_NATS: f64 = 1.5;
/// For new routes, and rows too few to hold any out. The learning rate is still low, so the fit stays cautious.
const BLIND: Verdict = Verdict { epochs: 6, damping: 1.0 };
/// For rows that teach nothing. It breaks ties, and hardly changes a prediction.
const TOKEN: Verdict = Verdict { epochs: 1, damping: 1.0 / 64.0 };

/// A log loss at which a row's own route is usually the likeliest.
const JUST_ENOUGH: f64 = 0.5;

/// How the model stands to the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Start {
    /// It has no weights yet for some of their routes.
    #[default]
    Untrained,
    /// It has weights for them all.
    Trained,
    /// It is a router, and they lack most of its routes. Rows held out from them cannot show what
    /// a surer fit would cost those routes.
    OneSided,
}

/// The folds that have been run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Search {
    start: Start,
    pub folds: usize,
    pub rows: usize,
    /// How many nats a fall of 1 in their mean loss is worth.
    nats: f64,
    /// The mean loss on those rows before training, and then after each epoch.
    pub losses: Vec<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub epochs: usize,
    /// A factor on the learning rate.
    pub damping: f64,
}

/// Chooses what the request leaves to a model with hidden layers of these widths.
///
/// The rate falls linearly to zero, which Defazio et al. (2023) find the best of the usual schedules.
/// Its start shrinks with the depth and the root of the width. Over 14 real and generated sets, the best of the
/// rates 0.001, 0.003 and 0.01 was the last for 32 and 256 units, the second for 64 + 64 and the
/// first for 512 + 512.
pub(super) fn suit_hidden_layers(
    widths: &[usize],
    choose: Choose,
    options: &mut Options,
    batches: &mut BatchConfig,
) {
    if choose.learning_rate {
        let units = widths.iter().sum::<usize>() * widths.len().pow(2);
        options.settings.learning_rate = (0.1 / (units as f64).sqrt()).min(0.01);
        if options.schedule.decay == Decay::Constant {
            options.schedule.decay = Decay::Linear;
        }
    }
    if choose.batch_size {
        batches.batch_size = batches.batch_size.min(256);
    }
}

fn lowest(losses: &[f64]) -> f64 {
    losses.iter().copied().fold(f64::INFINITY, f64::min)
}

/// Whether a fold with these losses after its epochs has gone far enough.
pub(super) fn is_long_enough(losses: &[f64], is_linear: bool) -> bool {
    let patience = if is_linear { PATIENCE } else { HIDDEN_PATIENCE };
    let (earlier, latest) = losses.split_at(losses.len().saturating_sub(patience));
    losses.len() >= MOST_EPOCHS
        || losses.len() >= LEAST_EPOCHS && lowest(latest) >= (1.0 - LEAST_GAIN) * lowest(earlier)
}

impl Search {
    pub fn new(start: Start) -> Self {
        Self { start, ..Self::default() }
    }

    /// Adds a fold's losses, from before training on. A curve that ended sooner keeps its last.
    pub fn add(&mut self, losses: &[f64], rows: usize, nats: f64) {
        let at =
            |curve: &[f64], epoch: usize| curve.get(epoch).or(curve.last()).map_or(0.0, |&x| x);
        let share = rows as f64 / (self.rows + rows).max(1) as f64;
        self.losses = (0..losses.len().max(self.losses.len()))
            .map(|epoch| (1.0 - share) * at(&self.losses, epoch) + share * at(losses, epoch))
            .collect();
        (self.folds, self.rows, self.nats) = (self.folds + 1, self.rows + rows, self.nats + nats);
    }

    pub fn verdict(&self) -> Verdict {
        let (Some(start), best) = (self.losses.first(), lowest(&self.losses)) else {
            return if self.start == Start::Untrained { BLIND } else { TOKEN };
        };
        let slack = f64::max(SLACK * (start - best), SLACK_NATS / self.nats);
        let is_real = start - best > f64::min(SIGNIFICANT / self.nats, DECISIVE * start);
        let enough =
            f64::max(best + slack, if self.start == Start::OneSided { JUST_ENOUGH } else { 0.0 });
        match self.losses.iter().skip(1).position(|&loss| loss <= enough) {
            Some(before) if is_real => Verdict { epochs: before + 1, damping: 1.0 },
            _ => TOKEN,
        }
    }
}
