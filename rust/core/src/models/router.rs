//! Which route an input should take, learnt from the routes that went well.

use super::linear::delegate_to_layer;
use super::{Input, Linear, Loss, Pass, Survey, Task, Trainable, Workspace, matrix};
use crate::data::{ExampleSet, NO_ROUTE};
use crate::error::ensure;
use crate::runtime::simd;
use crate::train::peers::{self, Shards};
use crate::{Poll, Result};

/// A linear softmax from features to route. A row's cross-entropy is weighted by weight × quality.
pub struct Router {
    /// Gives the logits.
    pub layer: Linear,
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
    /// The row-major `inputs × routes` weights, and the biases.
    pub fn weights_and_bias(&self) -> Result<(&[f32], &[f32])> {
        self.layer.check_trained()?;
        Ok(self.layer.weights_and_bias())
    }

    /// Each row's probability of each route.
    pub fn probabilities(&self, input: Input) -> Result<Vec<f32>> {
        self.layer.map(input, |logits| _ = softmax(logits, 1.0))
    }

    /// Each row's likeliest route, as a position in the routes.
    pub fn predict<'a>(&self, input: impl Into<Input<'a>>) -> Result<Vec<u32>> {
        self.layer.reduce(
            input.into(),
            #[inline(always)]
            |_, logits| matrix::argmax(logits) as u32,
        )
    }

    /// Makes a layer of zeros predict each route's share of the surveyed rows' weight × quality, as
    /// sampling weighs them.
    pub(crate) fn start_from_shares(&mut self, survey: &Survey, is_balanced: bool) {
        let masses = self.layer.routes.iter().map(|route| {
            let totals = &survey.routes[route];
            totals.weighted_quality
                / if is_balanced { totals.weight.max(f64::MIN_POSITIVE) } else { 1.0 }
        });
        let least = 1e-6 * masses.clone().fold(0.0, f64::max);
        let logs: Vec<_> = masses.map(|mass| mass.max(least).ln()).collect();
        // Centred, so that a route which is added later starts as an ordinary one.
        let mean = logs.iter().sum::<f64>() / logs.len() as f64;
        for (bias, log) in self.layer.weights.iter_mut().rev().zip(logs.iter().rev()) {
            *bias = (log - mean) as f32;
        }
    }

    /// The accuracy on `set`, and on the other `shards`' sets if there are any.
    pub fn evaluate(&self, set: &ExampleSet, shards: Shards, poll: Poll) -> Result<RouterMetrics> {
        let sums = self.layer.measure(set, poll, |scalars, own, logits| {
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

/// e^x for x ≤ 0, to 2e-7 relative. Unlike the library's, it vectorizes. It stops at e^−50 so that
/// no gradient is subnormal.
#[inline(always)]
fn exp(x: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = (x - power * LN_2[0]) - power * LN_2[1];
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 5040.0, |sum, factorial| sum * rest + 1.0 / factorial);
    if x < -50.0 { 0.0 } else { series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23) }
}

/// Replaces logits with `scale` × their probabilities. Returns the largest logit, and the log of the
/// sum of the exponentials relative to it.
pub(super) fn softmax(logits: &mut [f32], scale: f32) -> (f32, f32) {
    simd::dispatch(
        #[inline(always)]
        || {
            let largest = matrix::largest(logits);
            logits.iter_mut().for_each(|logit| *logit = exp(*logit - largest));
            let sum = simd::sum_by(logits, |x| x);
            let factor = scale / sum;
            logits.iter_mut().for_each(|value| *value *= factor);
            (largest, sum.ln())
        },
    )
}

impl Trainable for Router {
    delegate_to_layer!();

    fn adapt(&mut self, survey: &Survey) -> Result<()> {
        ensure!(!survey.routes.is_empty(), "a router learns routes, and no example has a route");
        ensure!(
            survey.totals(true).weighted_quality > 0.0,
            "weight × quality is 0 for every example that has a route"
        );
        self.layer.grow(survey, survey.routes.keys()).map(drop)
    }

    fn mean_weight(&self, survey: &Survey, uses_weights: bool) -> f64 {
        let totals = survey.totals(true);
        totals.weighted_quality / if uses_weights { totals.rows as f64 } else { totals.weight }
    }

    fn baseline_loss(&self, _: &Survey) -> f64 {
        (self.layer.routes.len() as f64).ln()
    }

    fn accumulate(
        &self,
        task: &Task,
        rows: &[usize],
        work: &mut Workspace,
        pass: Option<Pass>,
    ) -> Loss {
        self.layer.accumulate(task, rows, work, pass, |scalars, own, weight, logits| {
            let (weight, own_logit) = (weight * f64::from(scalars.quality), logits[own]);
            let (largest, log_sum) = softmax(logits, weight as f32);
            logits[own] -= weight as f32;
            Loss { sum: weight * f64::from(log_sum + (largest - own_logit)), weight }
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_close_to_the_librarys() {
        for x in (0..50_000).map(|step| step as f32 / -1000.0) {
            assert!((f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
        }
        assert_eq!(super::exp(-1e30), 0.0);
    }
}
