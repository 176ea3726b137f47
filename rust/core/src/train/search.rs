//! Finds from held-out rows how many epochs to train for.

use serde::{Deserialize, Serialize};

pub(super) const MOST_EPOCHS: usize = 100;
/// A fold runs at least until the rising learning rate is near its height.
const LEAST_EPOCHS: usize = 12;
/// It then ends when this many epochs together have gained less than `LEAST_GAIN` of the loss.
const PATIENCE: usize = 4;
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
