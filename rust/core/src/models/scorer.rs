//! The reward that each route would earn on an input.

use super::layers::delegate_to_layers;
use super::survey::Totals;
use super::{Beginning, Input, Layers, Model, Routes, Survey, Task, Trainable, ridge};
use crate::data::{ExampleSet, NO_ROUTE, VectorField};
use crate::error::{ensure, invalid};
use crate::network::{Label, Objective, Targets, matrix};
use crate::runtime::peers::{self, Shards};
use crate::{Poll, Result};

/// A prediction of reward, with one output per route if the data has routes.
///
/// AdamW moves a weight by about the learning rate in a step, whatever the rewards' units. So the
/// network predicts a reward's distance from its route's mean, in units that make that of ordinary size.
pub struct Scorer {
    /// They give the distances from the offsets.
    pub(super) layers: Layers,
    /// Each output's mean reward.
    pub(super) offsets: Vec<f32>,
    /// 1 when the rewards' standard deviation is from 0.1 to 1.
    pub(super) unit: f32,
}

/// How well a scorer does on some examples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScorerMetrics {
    /// The mean squared error.
    pub mse: f64,
    /// The share of the rewards' variance that it explains.
    pub r2: f64,
    /// Rows that were scored.
    pub rows: usize,
    /// Rows left out because the model does not know their route.
    pub unseen: usize,
    /// Rows left out because they have none.
    pub skipped: usize,
}

fn mean(totals: &Totals) -> f64 {
    totals.weighted_reward / totals.weight
}

fn variance(totals: &Totals) -> f64 {
    (totals.weighted_square_reward / totals.weight - mean(totals).powi(2)).max(0.0)
}

impl Scorer {
    /// An untrained scorer that reads `features`, with hidden layers of these widths.
    pub fn new(seed: u64, features: VectorField, hidden: &[usize]) -> Result<Self> {
        let layers = Layers::new((seed, features), hidden, Objective::Squared)?;
        Ok(Self { layers, offsets: Vec::new(), unit: 1.0 })
    }

    /// Each layer's row-major `inputs × outputs` weights and its biases, which give the rewards in
    /// their own units.
    pub fn weights_and_biases(&self) -> Result<Vec<[Vec<f32>; 2]>> {
        let mut layers = self.layers.unscaled()?;
        let [weights, bias] = layers.last_mut().expect("it is trained");
        weights.iter_mut().for_each(|weight| *weight *= self.unit);
        self.to_rewards(bias);
        Ok(layers)
    }

    #[inline(always)]
    fn to_rewards(&self, outputs: &mut [f32]) {
        outputs
            .iter_mut()
            .zip(&self.offsets)
            .for_each(|(output, offset)| *output = offset + self.unit * *output);
    }

    /// Each row's predicted reward on each output.
    pub fn predict(&self, input: Input) -> Result<Vec<f32>> {
        self.layers.map(input, |outputs| self.to_rewards(outputs))
    }

    /// Each row's predicted reward on its own route, or on the only one given.
    pub fn predict_for(&self, input: Input, routes: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        let (given, rows) = (routes.len(), input.rows);
        self.known_routes()?;
        ensure!(given == 1 || given == rows, "there are {given} routes for {rows} rows");
        let own =
            routes.iter().map(|route| self.output(route.as_ref())).collect::<Result<Vec<_>>>()?;
        self.layers.reduce(input, |row, outputs| {
            let at = own[row.min(given - 1)];
            self.offsets[at] + self.unit * outputs[at]
        })
    }

    /// Each output's cost, from every route's name and cost. An infinite cost rules a route out.
    pub fn costs(&self, named: &[(impl AsRef<str>, f64)]) -> Result<Vec<f64>> {
        let routes = self.known_routes()?;
        let mut costs = vec![f64::NAN; routes.len()];
        for (route, cost) in named {
            let route = route.as_ref();
            let own = &mut costs[self.output(route).map_err(|error| error.within("costs"))?];
            ensure!(own.is_nan(), "costs names route {route:?} twice");
            ensure!(*cost > f64::NEG_INFINITY, "the cost of route {route:?} is {cost}");
            *own = *cost;
        }
        if let Some(at) = costs.iter().position(|cost| cost.is_nan()) {
            return Err(invalid!(
                "costs has no cost for route {:?}; give every route one",
                routes[at]
            ));
        }
        ensure!(costs.iter().any(|cost| cost.is_finite()), "every route's cost is infinite");
        Ok(costs)
    }

    /// Each row's route of highest predicted reward, less its cost if there are
    /// [`costs`](Self::costs), as a position in the routes.
    pub fn best_route(&self, input: Input, costs: Option<&[f64]>) -> Result<Vec<u32>> {
        self.known_routes()?;
        self.layers.reduce(
            input,
            #[inline(always)]
            |_, outputs| {
                self.to_rewards(outputs);
                let Some(costs) = costs else { return matrix::argmax(outputs) as u32 };
                // In f64, where a large cost does not round the rewards away.
                let gains =
                    outputs.iter().zip(costs).map(|(&reward, cost)| f64::from(reward) - cost);
                let better =
                    |best: (u32, f64), next: (u32, f64)| if next.1 > best.1 { next } else { best };
                (0..).zip(gains).fold((0, f64::NEG_INFINITY), better).0
            },
        )
    }

    fn output(&self, route: &str) -> Result<usize> {
        let unknown = || invalid!("the scorer was not trained on route {route:?}");
        self.layers.routes.position(route).ok_or_else(unknown)
    }

    fn known_routes(&self) -> Result<&Routes> {
        self.layers.check_trained()?;
        ensure!(!self.layers.routes.is_empty(), "the scorer was trained on examples with no route");
        Ok(&self.layers.routes)
    }

    /// The error on `set`, and on the other `shards`' sets if there are any.
    pub fn evaluate(&self, set: &ExampleSet, shards: Shards, poll: Poll) -> Result<ScorerMetrics> {
        // Measuring from one of the rewards keeps the variance exact when they are all alike.
        let ours = (!set.is_empty()).then(|| f64::from(set.scalars(0).get_reward()));
        let origin = peers::exchange(shards, ours)?.into_iter().flatten().next();
        let origin = origin.ok_or_else(|| invalid!("there are no examples"))?;
        let sums = self.layers.measure(set, poll, |scalars, own, outputs| {
            let Some(own) = own else {
                let has_route = scalars.route != NO_ROUTE;
                return [0.0, f64::from(has_route), f64::from(!has_route), 0.0, 0.0, 0.0];
            };
            let reward = f64::from(scalars.get_reward());
            let error = f64::from(self.offsets[own] + self.unit * outputs[own]) - reward;
            [1.0, 0.0, 0.0, error * error, reward - origin, (reward - origin).powi(2)]
        });
        let [rows, unseen, skipped, error, sum, squares] = peers::total(shards, sums)?;
        ensure!(rows > 0.0, "no example has a route that the scorer was trained on");
        let spread = squares - sum * sum / rows;
        let r2 = if spread > 0.0 { 1.0 - error / spread } else { f64::from(error == 0.0) };
        let (mse, rows, unseen) = (error / rows, rows as usize, unseen as usize);
        Ok(ScorerMetrics { mse, r2, rows, unseen, skipped: skipped as usize })
    }
}

impl Trainable for Scorer {
    delegate_to_layers!();

    fn kind(&self) -> &'static str {
        "scorer"
    }

    fn try_clone(&self) -> Result<Model> {
        let (layers, offsets) = (self.layers.try_clone()?, self.offsets.clone());
        Ok(Model::Scorer(Self { layers, offsets, unit: self.unit }))
    }

    fn adapt(&mut self, survey: &Survey) -> Result<()> {
        let has_routes = !survey.routes.is_empty();
        let totals = survey.totals(has_routes);
        ensure!(totals.weight > 0.0, "every weight is 0, so there is nothing to learn from");
        if self.layers.is_trained() {
            let (before, now) = if has_routes { ("without", "has") } else { ("with", "has no") };
            ensure!(
                has_routes != self.layers.routes.is_empty(),
                "the scorer was trained {before} routes, and this data {now} routes"
            );
        } else if variance(&totals) > 1e-12 * mean(&totals).powi(2) {
            let deviation = variance(&totals).sqrt();
            self.unit = ((deviation / deviation.clamp(0.1, 1.0)) as f32).max(1e-30);
        }
        // A route seen only with weight 0 gets no output: nothing is known of its rewards.
        let routes =
            survey.routes.iter().filter(|(_, totals)| totals.weight > 0.0).map(|(route, _)| route);
        let Some(before) = self.layers.grow(survey, routes)? else { return Ok(()) };
        let fresh = |at: usize| {
            mean(self.layers.routes.get(at).map_or(&totals, |route| &survey.routes[route])) as f32
        };
        self.offsets = before
            .iter()
            .enumerate()
            .map(|(at, old)| old.map_or_else(|| fresh(at), |old| self.offsets[old]))
            .collect();
        Ok(())
    }

    fn mean_weight(&self, survey: &Survey, uses_weights: bool) -> f64 {
        let totals = survey.totals(!self.layers.routes.is_empty());
        if uses_weights { totals.weight / totals.rows as f64 } else { 1.0 }
    }

    fn baseline_loss(&self, survey: &Survey) -> f64 {
        let totals = survey.totals(!self.layers.routes.is_empty());
        (totals.weighted_square_reward / totals.weight).max(f64::from(self.unit).powi(2))
    }

    fn begin(&mut self, run: &Beginning) -> Result<()> {
        self.layers.begin(run, run.is_searched)
    }

    fn count_rows(&mut self, survey: &Survey) {
        self.layers.count_rows(|route| {
            Some(route.map_or(Some(&survey.unrouted), |name| survey.routes.get(name))?.rows)
        });
    }

    fn targets(&self) -> Targets<'static> {
        Targets::OneOutput
    }

    fn label(&self, task: &Task, row: usize) -> Label {
        self.layers.label(task, row, |scalars, output| {
            ((scalars.get_reward() - self.offsets[output]) / self.unit, 1.0)
        })
    }

    fn loss_factors(&self) -> [f64; 2] {
        [2.0, 2.0 * f64::from(self.unit).powi(2)]
    }

    fn mass(&self, survey: &Survey) -> (usize, f64) {
        let totals = survey.totals(!survey.routes.is_empty());
        (totals.rows, totals.weight)
    }

    fn can_solve(&self, survey: &Survey, is_sharded: bool) -> bool {
        let most_rows = survey.routes.values().map(|totals| totals.rows).max();
        let has_few_rows = most_rows.unwrap_or(survey.unrouted.rows) <= ridge::MAX_SIZE;
        self.linear().is_some()
            && (self.shape().0 <= ridge::MAX_SIZE || has_few_rows && !is_sharded)
    }

    fn solve(&mut self, task: &Task, shards: Shards, poll: Poll) -> Result<Vec<f64>> {
        self.fit_ridge(task, shards, poll)
    }
}
