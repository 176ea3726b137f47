//! The three models: their forward passes and gradients. [`crate::train`] has the loop.

mod frame;
mod input;
mod kizzasi;
mod linear;
mod matrix;
mod moments;
mod one_row;
mod ridge;
mod router;
mod routes;
mod saved;
mod scorer;
mod scout;
mod survey;
mod tiles;
mod tokenizer;
mod workspace;

pub(crate) use frame::Frame;
pub use input::{Input, Source};
pub use linear::Linear;
pub use matrix::Matrix;
pub(crate) use matrix::copied;
use moments::Moments;
pub(crate) use ridge::MAX_SIZE as MAX_RIDGE_SIZE;
pub use router::{Router, RouterMetrics};
pub use routes::Routes;
pub(crate) use saved::Description;
pub use scorer::{Scorer, ScorerMetrics};
pub(crate) use scout::{Means, Scout};
pub use survey::Survey;
pub use tokenizer::{ReconstructionMetrics, Tokenizer};
pub use workspace::{Loss, Pass, Workspace};

use crate::data::{ExampleSet, Scalars, VectorField};
use crate::train::peers::Shards;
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

/// Rows to learn from or validate on, with what the loss needs to know about them.
#[derive(Clone)]
pub struct Task {
    /// The rows.
    pub set: ExampleSet,
    /// The model's output for each of the set's route codes.
    pub outputs: Vec<Option<usize>>,
    /// False when sampling has already applied the rows' weights.
    pub uses_weights: bool,
    /// Brings the mean of the rows' weights in the loss to 1.
    pub weight_scale: f64,
    /// A further factor for each of the set's route codes, if not empty.
    pub route_scales: Vec<f64>,
}

impl Task {
    /// The rows of `set` that `model` can use, whose mean weight in the loss is `mean_weight`.
    pub fn new(model: &Model, set: &ExampleSet, uses_weights: bool, mean_weight: f64) -> Self {
        let is_usable = |&row: &usize| model.routes().is_empty() || set.route(row).is_some();
        let set = if (0..set.len()).all(|row| is_usable(&row)) {
            set.clone()
        } else {
            set.view((0..set.len()).filter(is_usable).collect())
        };
        Self {
            outputs: model.routes().outputs_for(&set),
            set,
            uses_weights,
            weight_scale: 1.0 / mean_weight,
            route_scales: Vec::new(),
        }
    }

    /// The same task on these of its rows.
    pub fn part(&self, rows: Vec<usize>) -> Self {
        Self { set: self.set.view(rows), ..self.clone() }
    }

    #[inline]
    fn weight(&self, scalars: &Scalars) -> f64 {
        let own = if self.uses_weights { scalars.weight.into() } else { 1.0 };
        own * self.weight_scale * self.route_scales.get(scalars.route as usize).unwrap_or(&1.0)
    }
}

/// What the training loop needs of a model.
pub trait Trainable: Sync {
    /// Seeds the initial weights and the order of batches.
    fn seed(&self) -> u64;

    /// The vector that the model reads.
    fn features(&self) -> VectorField;

    /// The routes that it has outputs for. If there are any, it cannot use a row that has none.
    fn routes(&self) -> &Routes;

    /// The widths of the input and of the first product.
    fn shape(&self) -> (usize, usize);

    /// All that training changes.
    fn weights(&self) -> &[f32];

    /// The same, for training to change.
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
    /// A copy that is ready to be trained, or an error if there is no memory for one.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(match self {
            Self::Tokenizer(model) => Self::Tokenizer(model.try_clone()?),
            Self::Router(model) => Self::Router(Router { layer: model.layer.try_clone()? }),
            Self::Scorer(model) => Self::Scorer(Scorer {
                layer: model.layer.try_clone()?,
                offsets: model.offsets.clone(),
                unit: model.unit,
            }),
        })
    }

    /// The buffers for its steps on batches of this size.
    pub fn workspace(&self, batch_size: usize) -> Result<Workspace> {
        Workspace::new(self.shape(), self.layer().is_none(), batch_size)
    }

    /// The number of the task's rows, and the sums of their weights in the loss and of their squares.
    pub(crate) fn weight_sums(&self, task: &Task) -> [f64; 3] {
        (0..task.set.len()).map(|row| task.set.scalars(row)).fold([0.0; 3], |sums, scalars| {
            let weight = task.weight(scalars) * self.own_weight(scalars);
            [sums[0] + 1.0, sums[1] + weight, sums[2] + weight * weight]
        })
    }

    /// The model's own factor on a row's weight.
    fn own_weight(&self, scalars: &Scalars) -> f64 {
        if matches!(self, Self::Router(_)) { scalars.quality.into() } else { 1.0 }
    }

    /// The layer of a router or a scorer.
    pub fn layer(&self) -> Option<&Linear> {
        match self {
            Self::Tokenizer(_) => None,
            Self::Router(Router { layer }) | Self::Scorer(Scorer { layer, .. }) => Some(layer),
        }
    }

    fn layer_mut(&mut self) -> Option<&mut Linear> {
        match self {
            Self::Tokenizer(_) => None,
            Self::Router(Router { layer }) | Self::Scorer(Scorer { layer, .. }) => Some(layer),
        }
    }

    /// Adds this shard's and the others' inputs, so many in all, to those that a layer knows of.
    pub(crate) fn note_inputs(
        &mut self,
        (set, rows): (&ExampleSet, usize),
        shards: Shards,
        poll: Poll,
    ) -> Result<()> {
        let Some(layer) = self.layer_mut() else { return Ok(()) };
        let new = Moments::of(set, (layer.features, layer.shape().0), |_| 1.0, shards, poll)?;
        let share = rows as f64 / (rows as f64 + f64::from(layer.rows_seen()));
        let all = layer.inputs.as_ref().map(|old| old.merged(&new, share)).unwrap_or(new);
        layer.inputs = Some(all.into());
        Ok(())
    }

    /// Records that steps on the surveyed rows have gone into the weights.
    pub(crate) fn count_rows(&mut self, survey: &Survey) {
        let shared = matches!(self, Self::Router(_)).then(|| survey.totals(true).rows);
        let Some(Linear { evidence, routes, .. }) = self.layer_mut() else { return };
        for (output, evidence) in evidence.iter_mut().enumerate() {
            let own =
                routes.get(output).map_or(Some(&survey.unrouted), |name| survey.routes.get(name));
            if let Some(rows) = shared.or(own.map(|totals| totals.rows)) {
                *evidence =
                    linear::Evidence { rows: evidence.rows + rows as f32, ..Default::default() };
            }
        }
    }

    /// "tokenizer", "router" or "scorer".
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
