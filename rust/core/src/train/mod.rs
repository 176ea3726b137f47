//! The one training loop, for every model, on one process or many.

mod call;
mod checkpoint;
mod choose;
mod course;
mod learner;
mod meeting;
mod pace;
mod progress;
mod run;
mod search;
mod setup;
mod step;

pub use call::{train, trained};
pub use checkpoint::CHECKPOINT_FILE;
pub use learner::Learner;
pub use progress::{Chosen, History};

use std::path::Path;

use crate::Result;
use crate::adamw::Schedule;
use crate::data::{ExampleSet, Sampling};
use crate::models::Model;
use crate::records::{BatchConfig, TrainingConfig};
use crate::runtime::peers::{Peers, Shards};

/// The settings that a router or a scorer decides for itself, in place of the request's.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Choose {
    /// How far to fit. The other two need this one.
    pub num_epochs: bool,
    /// The size of each epoch's steps.
    pub learning_rate: bool,
    /// The number of rows in a step.
    pub batch_size: bool,
}

/// What to train on, and how.
#[derive(Clone)]
pub struct Request<'a> {
    /// The rows to learn from.
    pub data: &'a ExampleSet,
    /// Rows to measure after each epoch.
    pub validation: Option<&'a ExampleSet>,
    /// The optimizer's settings, the epochs and the batch size.
    pub config: TrainingConfig,
    /// The order and early stopping. A batch size or epochs that it gives override `config`'s.
    pub batching: Option<BatchConfig>,
    /// What the model decides.
    pub choose: Choose,
    /// How an epoch's rows are drawn.
    pub sampling: Sampling,
    /// A factor on the learning rate. A decay with no end of its own ends with the run.
    pub schedule: Schedule,
    /// The gradient is scaled down to this norm.
    pub max_grad_norm: Option<f64>,
    /// A folder to save to, and to resume from if it holds this same run.
    pub checkpoint: Option<&'a Path>,
    /// [`Outcome::origin`] of the call that last trained this model.
    pub origin: Option<String>,
    /// The processes that share the run.
    pub peers: Option<&'a dyn Peers>,
    /// Whether each peer has its own part of the data, and not all of it.
    pub is_sharded: bool,
}

impl<'a> Request<'a> {
    /// A plain run in this process.
    pub fn new(data: &'a ExampleSet, config: TrainingConfig) -> Self {
        Self {
            data,
            validation: None,
            config,
            batching: None,
            choose: Choose::default(),
            sampling: Sampling::Uniform,
            schedule: Schedule::default(),
            max_grad_norm: None,
            checkpoint: None,
            origin: None,
            peers: None,
            is_sharded: false,
        }
    }

    /// Refuses settings that no data would make right.
    pub fn check(&self, model: &Model) -> Result<()> {
        setup::settings(model, self).map(drop)
    }

    fn shards(&self) -> Shards<'a> {
        self.peers.filter(|_| self.is_sharded)
    }

    /// This process's rank, and the world size.
    fn place(&self) -> (usize, usize) {
        self.peers.map_or((0, 1), |peers| (peers.rank(), peers.world_size()))
    }
}

/// Watches a run. An error from any method ends it at a whole step, with a checkpoint.
pub trait Observer: Sync {
    /// Called often.
    fn poll(&self) -> Result<()> {
        Ok(())
    }

    /// Called after every step. `total` is 0 while the number of epochs is being chosen.
    fn on_step(&self, _done: u64, _total: u64, _history: &History) -> Result<()> {
        self.poll()
    }

    /// Called after every epoch on all the rows. Returns whether to go on.
    fn on_epoch(&self, _model: &Model, _history: &History) -> Result<bool> {
        Ok(true)
    }
}

impl Observer for () {}

/// How a run ended.
pub struct Outcome {
    /// Its course, or why it did not finish.
    pub history: Result<History>,
    /// Names the weights that a checkpointed run began from, so that a model which was interrupted
    /// in memory is still recognized as belonging to it.
    pub origin: Option<String>,
}
