//! How far a run has come, and when it should stop.

use serde::{Deserialize, Serialize};

use crate::network::Loss;
use crate::records::BatchConfig;

/// What a model decided for itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "method", rename_all = "snake_case")]
pub enum Chosen {
    /// A scorer was fitted directly.
    Ridge {
        /// The weight of each output's squared weights, against the sum of its squared errors.
        penalty: Vec<f64>,
    },
    /// The epochs were chosen from rows that were held out, if there were enough.
    HeldOut {
        /// On all the rows.
        num_epochs: usize,
        /// That of the last epoch.
        learning_rate: f64,
        /// Rows in a step.
        batch_size: usize,
        /// How many rows were held out, over all folds.
        held_out_rows: usize,
        /// Their loss before training, and then after each epoch.
        held_out_loss: Vec<f64>,
    },
}

/// The course of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// One value an epoch.
    pub loss: Vec<f64>,
    /// One value an epoch, if there is validation data.
    pub validation_loss: Vec<f64>,
    /// The epoch, counted from 1, of the lowest validation loss or, with none, training loss. It is
    /// 0 if early stopping went back to the starting weights.
    pub best_epoch: Option<usize>,
    /// Whether early stopping or the observer ended the run.
    pub stopped_early: bool,
    /// Rows left out because they have no route.
    pub skipped: usize,
    /// What the model decided, if anything.
    #[serde(default)]
    pub chosen: Option<Chosen>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub history: History,
    /// Batches done in the present epoch, and their loss.
    pub batch: usize,
    pub running: Loss,
    /// The loss of the last epoch that improved by enough, and the epochs since.
    mark: Option<f64>,
    stale_epochs: usize,
}

impl Progress {
    /// At the start of a run that leaves out so many rows.
    pub fn new(skipped: usize) -> Self {
        Self { history: History { skipped, ..History::default() }, ..Self::default() }
    }

    pub fn epochs(&self) -> usize {
        self.history.loss.len()
    }

    /// Closes the epoch, and returns whether it is the best so far.
    pub fn end_epoch(&mut self, validation_loss: Option<f64>, config: &BatchConfig) -> bool {
        let Loss { sum, weight } = std::mem::take(&mut self.running);
        self.batch = 0;
        let history = &mut self.history;
        // Sampling can draw an epoch of rows that all weigh nothing. It changes nothing either.
        let loss =
            if weight > 0.0 { sum / weight } else { history.loss.last().copied().unwrap_or(0.0) };
        history.loss.push(loss);
        history.validation_loss.extend(validation_loss);

        let watched =
            if validation_loss.is_some() { &history.validation_loss } else { &history.loss };
        let latest = validation_loss.unwrap_or(loss);
        let best = history.best_epoch.and_then(|epoch| watched.get(epoch.wrapping_sub(1)));
        let is_best = best.is_none_or(|&best| latest < best);
        if is_best {
            history.best_epoch = Some(watched.len());
        }
        // Relative, because losses come in any size: an embedding's squared error is near 1e-4.
        if self
            .mark
            .is_none_or(|mark| latest < mark * (1.0 - f64::from(config.min_quality_improvement)))
        {
            (self.mark, self.stale_epochs) = (Some(latest), 0);
        } else {
            self.stale_epochs = self.stale_epochs.saturating_add(1);
            history.stopped_early = config
                .early_stopping_patience
                .is_some_and(|patience| self.stale_epochs >= patience);
        }
        is_best
    }
}
