//! The three models: their forward passes and gradients. [`crate::train`] has the loop.

mod kizzasi;
mod linear;
mod matrix;
mod one_row;
mod router;
mod saved;
mod scorer;
mod survey;
mod tokenizer;
mod workspace;

pub use linear::Linear;
pub use matrix::Matrix;
pub use router::{Router, RouterMetrics};
pub(crate) use saved::Description;
pub use scorer::{Scorer, ScorerMetrics};
pub use survey::Survey;
pub use tokenizer::{ReconstructionMetrics, Tokenizer};
pub use workspace::{Loss, Pass, Workspace};

use crate::Result;
use crate::data::{ExampleSet, VectorField};

/// The most weights that a model may have.
pub const MAX_WEIGHTS: usize = 1 << 30;

#[derive(Clone)]
pub enum Model {
    Tokenizer(Tokenizer),
    Router(Router),
    Scorer(Scorer),
}

/// Rows to learn from or validate on, with what the loss needs to know about them.
pub struct Task {
    pub set: ExampleSet,
    /// The model's output for each of the set's route codes.
    pub outputs: Vec<Option<usize>>,
    /// False when sampling has already applied the rows' weights.
    pub uses_weights: bool,
    /// Brings the mean of the rows' weights in the loss to 1.
    pub weight_scale: f64,
}

/// What the training loop needs of a model.
pub trait Trainable: Sync {
    /// Seeds the initial weights and the order of batches.
    fn seed(&self) -> u64;

    /// The vector that the model reads.
    fn features(&self) -> VectorField;

    /// The routes that it has outputs for. If there are any, it cannot use a row that has none.
    fn routes(&self) -> &[String];

    /// The widths of the input and of the first product.
    fn shape(&self) -> (usize, usize);

    fn weights(&self) -> &[f32];

    fn weights_mut(&mut self) -> &mut [f32];

    /// Gets ready for the surveyed data, or refuses it.
    fn adapt(&mut self, survey: &Survey) -> Result<()>;

    /// The mean weight in the loss of the rows that it can use.
    fn mean_weight(&self, survey: &Survey, uses_weights: bool) -> f64;

    /// The size of the loss for a model that knows nothing.
    fn baseline_loss(&self, survey: &Survey) -> f64;

    /// Whether an epoch's loss is the plain mean of its batches' losses, and not of its rows'.
    fn averages_batches(&self) -> bool {
        false
    }

    /// The loss on at most [`Workspace::MAX_ROWS`] rows, and its gradient if the pass asks.
    fn accumulate(
        &self,
        task: &Task,
        rows: &[usize],
        work: &mut Workspace,
        pass: Option<Pass>,
    ) -> Loss;
}

impl Model {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Tokenizer(_) => "tokenizer",
            Self::Router(_) => "router",
            Self::Scorer(_) => "scorer",
        }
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

/// For each of the set's route codes, its place in `routes`, which are sorted.
pub fn outputs_for(routes: &[String], set: &ExampleSet) -> Vec<Option<usize>> {
    set.annotations()
        .routes
        .iter()
        .map(|name| routes.binary_search_by(|route| route.as_str().cmp(name)).ok())
        .collect()
}
