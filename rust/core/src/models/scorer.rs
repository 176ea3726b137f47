//! The reward that each route would earn on an input.

use super::linear::delegate_to_layer;
use super::survey::Totals;
use super::{Input, Linear, Loss, Pass, Routes, Survey, Task, Trainable, Workspace};
use crate::data::{ExampleSet, NO_ROUTE};
use crate::error::{ensure, invalid};
use crate::runtime::memory;
use crate::train::peers::{self, Shards};
use crate::{Poll, Result};

/// A linear prediction of reward, with one output per route if the data has routes.
///
/// AdamW moves a weight by about the learning rate in a step, whatever the rewards' units. So the
/// layer predicts a reward's distance from its route's mean, in units that make that of ordinary size.
pub struct Scorer {
    /// Gives the distances from the offsets.
    pub layer: Linear,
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
    /// A scorer on an untrained layer.
    pub fn new(layer: Linear) -> Self {
        Self { layer, offsets: Vec::new(), unit: 1.0 }
    }

    /// The weights and biases in the rewards' own units.
    pub fn weights_and_bias(&self) -> Result<(Vec<f32>, Vec<f32>)> {
        self.layer.check_trained()?;
        let (weights, bias) = self.layer.weights_and_bias();
        let mut bias = bias.to_vec();
        self.to_rewards(&mut bias);
        let mut scaled = Vec::new();
        memory::reserve(&mut scaled, weights.len())?;
        scaled.extend(weights.iter().map(|weight| weight * self.unit));
        Ok((scaled, bias))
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
        self.layer.map(input, |outputs| self.to_rewards(outputs))
    }

    /// Each row's predicted reward on its own route, or on the only one given.
    pub fn predict_for(&self, input: Input, routes: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        let (given, rows) = (routes.len(), input.rows);
        self.known_routes()?;
        ensure!(given == 1 || given == rows, "there are {given} routes for {rows} rows");
        let own =
            routes.iter().map(|route| self.output(route.as_ref())).collect::<Result<Vec<_>>>()?;
        self.layer.reduce(input, |row, outputs| {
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
        self.layer.reduce(
            input,
            #[inline(always)]
            |_, outputs| {
                self.to_rewards(outputs);
                let Some(costs) = costs else { return super::matrix::argmax(outputs) as u32 };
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
        self.layer.routes.position(route).ok_or_else(unknown)
    }

    fn known_routes(&self) -> Result<&Routes> {
        self.layer.check_trained()?;
        ensure!(!self.layer.routes.is_empty(), "the scorer was trained on examples with no route");
        Ok(&self.layer.routes)
    }

    /// The error on `set`, and on the other `shards`' sets if there are any.
    pub fn evaluate(&self, set: &ExampleSet, shards: Shards, poll: Poll) -> Result<ScorerMetrics> {
        // Measuring from one of the rewards keeps the variance exact when they are all alike.
        let ours = (!set.is_empty()).then(|| f64::from(set.scalars(0).get_reward()));
        let origin = peers::exchange(shards, ours)?.into_iter().flatten().next();
        let origin = origin.ok_or_else(|| invalid!("there are no examples"))?;
        let sums = self.layer.measure(set, poll, |scalars, own, outputs| {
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
    delegate_to_layer!();

    fn adapt(&mut self, survey: &Survey) -> Result<()> {
        let has_routes = !survey.routes.is_empty();
        let totals = survey.totals(has_routes);
        ensure!(totals.weight > 0.0, "every weight is 0, so there is nothing to learn from");
        if self.layer.is_trained() {
            let (before, now) = if has_routes { ("without", "has") } else { ("with", "has no") };
            ensure!(
                has_routes != self.layer.routes.is_empty(),
                "the scorer was trained {before} routes, and this data {now} routes"
            );
        } else if variance(&totals) > 1e-12 * mean(&totals).powi(2) {
            let deviation = variance(&totals).sqrt();
            self.unit = ((deviation / deviation.clamp(0.1, 1.0)) as f32).max(1e-30);
        }
        // A route seen only with weight 0 gets no output: nothing is known of its rewards.
        let routes =
            survey.routes.iter().filter(|(_, totals)| totals.weight > 0.0).map(|(route, _)| route);
        let Some(before) = self.layer.grow(survey, routes)? else { return Ok(()) };
        let fresh = |at: usize| {
            mean(self.layer.routes.get(at).map_or(&totals, |route| &survey.routes[route])) as f32
        };
        self.offsets = before
            .iter()
            .enumerate()
            .map(|(at, old)| old.map_or_else(|| fresh(at), |old| self.offsets[old]))
            .collect();
        Ok(())
    }

    fn mean_weight(&self, survey: &Survey, uses_weights: bool) -> f64 {
        let totals = survey.totals(!self.layer.routes.is_empty());
        if uses_weights { totals.weight / totals.rows as f64 } else { 1.0 }
    }

    fn baseline_loss(&self, survey: &Survey) -> f64 {
        let totals = survey.totals(!self.layer.routes.is_empty());
        (totals.weighted_square_reward / totals.weight).max(f64::from(self.unit).powi(2))
    }

    fn accumulate(
        &self,
        task: &Task,
        rows: &[usize],
        work: &mut Workspace,
        pass: Option<Pass>,
    ) -> Loss {
        self.layer.accumulate(task, rows, work, pass, |scalars, own, weight, outputs| {
            let error =
                f64::from(outputs[own] - (scalars.get_reward() - self.offsets[own]) / self.unit);
            outputs.fill(0.0);
            outputs[own] = (2.0 * weight * error) as f32;
            Loss { sum: weight * (error * f64::from(self.unit)).powi(2), weight }
        })
    }
}
