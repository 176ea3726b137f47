//! The one training loop, for every model, on one process or many.

mod checkpoint;
mod peers;
mod progress;
mod run;
mod setup;

pub use checkpoint::CHECKPOINT_FILE;
pub use peers::Peers;
pub use progress::History;
pub use run::train;

use std::path::Path;

use crate::Result;
use crate::adamw::Schedule;
use crate::data::{ExampleSet, Sampling};
use crate::models::Model;
use crate::records::{BatchConfig, TrainingConfig};

/// What to train on, and how.
#[derive(Clone)]
pub struct Request<'a> {
    pub data: &'a ExampleSet,
    pub validation: Option<&'a ExampleSet>,
    pub config: TrainingConfig,
    /// If given, it decides the batch size, epochs, order and early stopping.
    pub batching: Option<BatchConfig>,
    pub sampling: Sampling,
    pub schedule: Schedule,
    pub max_grad_norm: Option<f64>,
    /// A folder to save to, and to resume from if it holds this same run.
    pub checkpoint: Option<&'a Path>,
    /// [`Outcome::origin`] of the call that last trained this model.
    pub origin: Option<String>,
    pub peers: Option<&'a dyn Peers>,
    /// Whether each peer has its own part of the data, and not all of it.
    pub is_sharded: bool,
}

impl<'a> Request<'a> {
    pub fn new(data: &'a ExampleSet, config: TrainingConfig) -> Self {
        Self {
            data,
            validation: None,
            config,
            batching: None,
            sampling: Sampling::Uniform,
            schedule: Schedule::default(),
            max_grad_norm: None,
            checkpoint: None,
            origin: None,
            peers: None,
            is_sharded: false,
        }
    }
}

/// Watches a run. An error from any method ends it at a whole step, with a checkpoint.
pub trait Observer: Sync {
    /// Called often.
    fn poll(&self) -> Result<()> {
        Ok(())
    }

    /// Called after every step.
    fn on_step(&self, _done: u64, _total: u64, _history: &History) -> Result<()> {
        self.poll()
    }

    /// Returns whether to go on.
    fn on_epoch(&self, _model: &Model, _history: &History) -> Result<bool> {
        Ok(true)
    }
}

impl Observer for () {}

pub struct Outcome {
    pub history: Result<History>,
    /// Names the weights that a checkpointed run began from, so that a model which was interrupted
    /// in memory is still recognized as belonging to it.
    pub origin: Option<String>,
}
