//! What gives a network meaning: the three models, their closed-form fits and their files.

mod frame;
mod input;
mod kizzasi;
mod layers;
mod moments;
mod ridge;
mod router;
mod routes;
mod saved;
mod scorer;
mod scout;
mod survey;
mod task;
mod tokenizer;

pub(crate) use frame::Frame;
pub use input::{Input, Source};
pub use layers::Layers;
use moments::Moments;
pub use router::{Router, RouterMetrics};
pub use routes::Routes;
pub(crate) use saved::Description;
pub use scorer::{Scorer, ScorerMetrics};
pub(crate) use scout::{Means, Scout};
pub use survey::Survey;
pub use task::Task;
pub use tokenizer::{ReconstructionMetrics, Tokenizer};

use crate::data::{ExampleSet, Scalars, VectorField};
use crate::error::invalid;
use crate::network::{Label, Network, Targets};
use crate::runtime::peers::Shards;
use crate::{Poll, Result};

/// The most weights that a model may have.
pub const MAX_WEIGHTS: usize = 1 << 30;

/// Any of the three models.
pub enum Model {
    /// A linear autoencoder.
    Tokenizer(Tokenizer),
    /// A classifier of routes.
    Router(Router),
    /// A regression of rewards.
    Scorer(Scorer),
}

/// What a model is told before a run takes its first step.
pub struct Beginning<'a> {
    /// This process's training rows.
    pub set: &'a ExampleSet,
    /// Of all the shards' rows.
    pub survey: &'a Survey,
    /// The processes that have the others.
    pub shards: Shards<'a>,
    /// Whether the model had no weights before it was adapted to them.
    pub is_new: bool,
    /// Whether held-out rows will decide the run's length.
    pub is_searched: bool,
    /// Whether each route is drawn equally often.
    pub is_balanced: bool,
    /// Called during long work.
    pub poll: Poll<'a>,
}

/// What the training loop needs of a model: its network, its labels, and what else it can do.
pub trait Trainable: Sync {
    /// "tokenizer", "router" or "scorer".
    fn kind(&self) -> &'static str;

    /// A copy that is ready to be trained, or an error if there is no memory for one.
    fn try_clone(&self) -> Result<Model>;

    /// Seeds the initial weights and the order of batches.
    fn seed(&self) -> u64;

    /// The vector that the model reads.
    fn features(&self) -> VectorField;

    /// The routes that it has outputs for. If there are any, it cannot use a row that has none.
    fn routes(&self) -> &Routes;

    /// The widths of what its user gives it, and of what the user gets back.
    fn shape(&self) -> (usize, usize);

    /// The widths of the layers between those.
    fn hidden(&self) -> &[usize] {
        &[]
    }

    /// Its layers, over the one array of [`weights`](Self::weights). It has none until it has a width.
    fn network(&self) -> &Network;

    /// All that training changes.
    fn weights(&self) -> &[f32];

    /// The same, for training to change.
    fn weights_mut(&mut self) -> &mut [f32];

    /// Gets ready for the surveyed data, or refuses it.
    fn adapt(&mut self, survey: &Survey) -> Result<()>;

    /// Takes note of a run's rows, once it has been adapted to them.
    fn begin(&mut self, _: &Beginning) -> Result<()> {
        Ok(())
    }

    /// Records that steps on the surveyed rows have gone into the weights.
    fn count_rows(&mut self, _: &Survey) {}

    /// What its outputs should be.
    fn targets(&self) -> Targets<'static>;

    /// The label of one of the task's rows. It weighs nothing if the model cannot use the row.
    fn label(&self, task: &Task, row: usize) -> Label;

    /// The factors that turn the network's loss into the one that is minimized, and into the one
    /// that is reported.
    fn loss_factors(&self) -> [f64; 2];

    /// Its own factor on a row's weight.
    fn own_weight(&self, _: &Scalars) -> f64 {
        1.0
    }

    /// The number of rows that an update would use, and the sum of their weights in the loss.
    fn mass(&self, survey: &Survey) -> (usize, f64);

    /// The mean weight in the loss of the rows that it can use.
    fn mean_weight(&self, survey: &Survey, uses_weights: bool) -> f64;

    /// The size of the loss for a model that knows nothing.
    fn baseline_loss(&self, survey: &Survey) -> f64;

    /// Whether an epoch's loss is the plain mean of its batches' losses, and not of its rows'.
    fn averages_batches(&self) -> bool {
        false
    }

    /// Whether it may be left to choose its settings. If not, it has the usual ones by default.
    fn chooses_settings(&self) -> bool {
        false
    }

    /// Its one layer, if its outputs are linear in its weights. Then it can size its own steps.
    fn linear(&self) -> Option<&Layers> {
        None
    }

    /// The same, to be changed.
    fn linear_mut(&mut self) -> Option<&mut Layers> {
        None
    }

    /// Whether it can [`solve`](Self::solve) for the surveyed rows.
    fn can_solve(&self, _: &Survey, _is_sharded: bool) -> bool {
        false
    }

    /// Fits the task's rows with no steps, and returns the penalty that each output stands under.
    fn solve(&mut self, _: &Task, _: Shards, _: Poll) -> Result<Vec<f64>> {
        Err(invalid!("a {} cannot be solved for", self.kind()))
    }
}

impl std::ops::Deref for Model {
    type Target = dyn Trainable;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Tokenizer(model) => model,
            Self::Router(model) => model,
            Self::Scorer(model) => model,
        }
    }
}

impl std::ops::DerefMut for Model {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Tokenizer(model) => model,
            Self::Router(model) => model,
            Self::Scorer(model) => model,
        }
    }
}
