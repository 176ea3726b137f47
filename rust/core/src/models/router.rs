//! Which route an input should take, learnt from the routes that went well.

use super::layers::delegate_to_layers;
use super::{Beginning, Input, Layers, Model, Survey, Task, Trainable};
use crate::data::{ExampleSet, NO_ROUTE, Scalars, VectorField};
use crate::error::ensure;
use crate::network::{Label, Objective, Targets, matrix, softmax};
use crate::runtime::peers::{self, Shards};
use crate::{Poll, Result};

/// A softmax from features to route. A row's cross-entropy is weighted by weight × quality.
pub struct Router {
    /// They give the logits.
    pub(super) layers: Layers,
}

/// How well a router does on some examples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RouterMetrics {
    /// The share of `rows` whose route it finds.
    pub accuracy: f64,
    /// Rows that have a route.
    pub rows: usize,
    /// Those of them whose route the model does not know. They count as wrong.
    pub unseen: usize,
    /// Rows with no route, which are left out.
    pub skipped: usize,
}

impl Router {
    /// An untrained router that reads `features`, with hidden layers of these widths.
    pub fn new(seed: u64, features: VectorField, hidden: &[usize]) -> Result<Self> {
        Ok(Self { layers: Layers::new((seed, features), hidden, Objective::Softmax)? })
    }

    /// Each layer's row-major `inputs × outputs` weights, and its biases.
    pub fn weights_and_biases(&self) -> Result<Vec<[Vec<f32>; 2]>> {
        self.layers.unscaled()
    }

    /// Each row's probability of each route.
    pub fn probabilities(&self, input: Input) -> Result<Vec<f32>> {
        self.layers.map(input, |logits| _ = softmax(logits))
    }

    /// Each row's likeliest route, as a position in the routes.
    pub fn predict<'a>(&self, input: impl Into<Input<'a>>) -> Result<Vec<u32>> {
        self.layers.reduce(
            input.into(),
            #[inline(always)]
            |_, logits| matrix::argmax(logits) as u32,
        )
    }

    /// Makes a last layer of zeros predict each route's share of the surveyed rows' weight × quality, as
    /// sampling weighs them.
    fn start_from_shares(&mut self, survey: &Survey, is_balanced: bool) {
        let masses = self.layers.routes.iter().map(|route| {
            let totals = &survey.routes[route];
            totals.weighted_quality
                / if is_balanced { totals.weight.max(f64::MIN_POSITIVE) } else { 1.0 }
        });
        let least = 1e-6 * masses.clone().fold(0.0, f64::max);
        let logs: Vec<_> = masses.map(|mass| mass.max(least).ln()).collect();
        // Centred, so that a route which is added later starts as an ordinary one.
        let mean = logs.iter().sum::<f64>() / logs.len() as f64;
        for (bias, log) in self.layers.weights.iter_mut().rev().zip(logs.iter().rev()) {
            *bias = (log - mean) as f32;
        }
    }

    /// The accuracy on `set`, and on the other `shards`' sets if there are any.
    pub fn evaluate(&self, set: &ExampleSet, shards: Shards, poll: Poll) -> Result<RouterMetrics> {
        let sums = self.layers.measure(set, poll, |scalars, own, logits| {
            [true, scalars.route != NO_ROUTE, own.is_some(), own == Some(matrix::argmax(logits))]
                .map(f64::from)
        });
        let [all, rows, known, right] = peers::total(shards, sums)?;
        ensure!(all > 0.0, "there are no examples");
        ensure!(rows > 0.0, "no example has a route to compare with");
        Ok(RouterMetrics {
            accuracy: right / rows,
            rows: rows as usize,
            unseen: (rows - known) as usize,
            skipped: (all - rows) as usize,
        })
    }
}

impl Trainable for Router {
    delegate_to_layers!();

    fn kind(&self) -> &'static str {
        "router"
    }

    fn try_clone(&self) -> Result<Model> {
        Ok(Model::Router(Self { layers: self.layers.try_clone()? }))
    }

    fn adapt(&mut self, survey: &Survey) -> Result<()> {
        ensure!(!survey.routes.is_empty(), "a router learns routes, and no example has a route");
        ensure!(
            survey.totals(true).weighted_quality > 0.0,
            "weight × quality is 0 for every example that has a route"
        );
        self.layers.grow(survey, survey.routes.keys()).map(drop)
    }

    fn mean_weight(&self, survey: &Survey, uses_weights: bool) -> f64 {
        let totals = survey.totals(true);
        totals.weighted_quality / if uses_weights { totals.rows as f64 } else { totals.weight }
    }

    fn baseline_loss(&self, _: &Survey) -> f64 {
        (self.layers.routes.len() as f64).ln()
    }

    fn begin(&mut self, run: &Beginning) -> Result<()> {
        if run.is_new && run.is_searched {
            self.start_from_shares(run.survey, run.is_balanced);
        }
        self.layers.begin(run, true)
    }

    fn count_rows(&mut self, survey: &Survey) {
        let rows = survey.totals(true).rows;
        self.layers.count_rows(|_| Some(rows));
    }

    fn targets(&self) -> Targets<'static> {
        Targets::Class(0.0)
    }

    fn label(&self, task: &Task, row: usize) -> Label {
        self.layers.label(task, row, |scalars, _| (1.0, self.own_weight(scalars)))
    }

    fn loss_factors(&self) -> [f64; 2] {
        [1.0; 2]
    }

    fn own_weight(&self, scalars: &Scalars) -> f64 {
        scalars.quality.into()
    }

    fn mass(&self, survey: &Survey) -> (usize, f64) {
        match survey.totals(true) {
            // Rows with no route are counted, so that `adapt` gets to refuse them.
            totals if totals.rows == 0 => (survey.unrouted.rows, survey.unrouted.weight),
            totals => (totals.rows, totals.weighted_quality),
        }
    }
}
