use super::linear::delegate_to_layer;
use super::survey::Totals;
use super::{Linear, Loss, Matrix, Pass, Survey, Task, Trainable, Workspace};
use crate::data::{ExampleSet, NO_ROUTE};
use crate::error::{ensure, invalid};
use crate::{Poll, Result};

/// A linear prediction of reward, with one output per route if the data has routes.
///
/// AdamW moves a weight by about the learning rate in a step, whatever the rewards' units. So the
/// layer predicts a reward's distance from its route's mean, in units that make that of ordinary size.
#[derive(Clone)]
pub struct Scorer {
    pub layer: Linear,
    /// Each output's mean reward.
    pub(super) offsets: Vec<f32>,
    /// 1 when the rewards' standard deviation is from 0.1 to 1.
    pub(super) unit: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScorerMetrics {
    pub mse: f64,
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
    pub fn new(layer: Linear) -> Self {
        Self { layer, offsets: Vec::new(), unit: 1.0 }
    }

    /// The weights and biases in the rewards' own units.
    pub fn weights_and_bias(&self) -> Result<(Vec<f32>, Vec<f32>)> {
        self.layer.check_trained()?;
        let (weights, bias) = self.layer.weights_and_bias();
        let mut bias = bias.to_vec();
        self.to_rewards(&mut bias);
        Ok((weights.iter().map(|weight| weight * self.unit).collect(), bias))
    }

    fn to_rewards(&self, outputs: &mut [f32]) {
        outputs
            .iter_mut()
            .zip(&self.offsets)
            .for_each(|(output, offset)| *output = offset + self.unit * *output);
    }

    /// Each row's predicted reward on each output.
    pub fn predict(&self, input: Matrix) -> Result<Vec<f32>> {
        self.layer.map(input, |outputs| self.to_rewards(outputs))
    }

    /// Each row's predicted reward on its own route, or on the only one given.
    pub fn predict_for(&self, input: Matrix, routes: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        let (all, known, rows) = (self.predict(input)?, self.known_routes()?, input.rows());
        ensure!(
            routes.len() == 1 || routes.len() == rows,
            "there are {} routes for {rows} rows",
            routes.len()
        );
        let output = |name: &str| {
            let unknown = |_| invalid!("the scorer was not trained on route {name:?}");
            known.binary_search_by(|route| route.as_str().cmp(name)).map_err(unknown)
        };
        let outputs =
            routes.iter().map(|route| output(route.as_ref())).collect::<Result<Vec<_>>>()?;
        Ok(all
            .chunks_exact(known.len())
            .zip(outputs.iter().cycle())
            .map(|(row, &at)| row[at])
            .collect())
    }

    /// Each row's route of highest predicted reward, as a position in the routes.
    pub fn best_route(&self, input: Matrix) -> Result<Vec<usize>> {
        self.known_routes()?;
        Ok(self.layer.best(&self.predict(input)?))
    }

    fn known_routes(&self) -> Result<&[String]> {
        self.layer.check_trained()?;
        ensure!(!self.layer.routes.is_empty(), "the scorer was trained on examples with no route");
        Ok(&self.layer.routes)
    }

    pub fn evaluate(&self, set: &ExampleSet, poll: Poll) -> Result<ScorerMetrics> {
        // Measuring from one of the rewards keeps the variance exact when they are all alike.
        let origin = if set.is_empty() { 0.0 } else { f64::from(set.scalars(0).get_reward()) };
        let [rows, unseen, error, sum, squares] =
            self.layer.measure(set, poll, |scalars, own, outputs| {
                let Some(own) = own else {
                    return [0.0, f64::from(scalars.route != NO_ROUTE), 0.0, 0.0, 0.0];
                };
                let reward = f64::from(scalars.get_reward());
                let error = f64::from(self.offsets[own] + self.unit * outputs[own]) - reward;
                [1.0, 0.0, error * error, reward - origin, (reward - origin).powi(2)]
            })?;
        ensure!(rows > 0.0, "no example has a route that the scorer was trained on");
        let spread = squares - sum * sum / rows;
        let r2 = if spread > 0.0 { 1.0 - error / spread } else { f64::from(error == 0.0) };
        let (mse, rows, unseen) = (error / rows, rows as usize, unseen as usize);
        Ok(ScorerMetrics { mse, r2, rows, unseen, skipped: set.len() - rows - unseen })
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
        let before = self.layer.grow(survey, routes)?;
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
