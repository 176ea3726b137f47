//! Learning one example at a time, with no learning rate to choose.
//!
//! A second set of weights, the scout, takes a bold step on each example: along the input's distance
//! from the running mean, and in units of the inputs' spread. It learns fast and is noisy. The model
//! is a running average of the scout, so it moves the less the more rows stand behind it. Both
//! predict each example before they learn from it. When the scout has long done better, the world
//! has changed, and the model forgets part of what it knew.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::layers::rearranged;
use super::{Layers, Model, Routes, Task};
use crate::Result;
use crate::error::ensure;
use crate::network::matrix::add;
use crate::network::{Label, Loss, Objective, one_row, softmax};
use crate::records::check_finite;
use crate::runtime::memory::{Aligned, copied};
use crate::runtime::simd;
use crate::storage::{Archive, Tensor};

/// The share of an example's error that the scout's step removes.
const STEP: f32 = 0.4;
/// A router's errors shrink as it grows sure, and its step grows to match, up to this.
const LARGEST_STEP: f32 = 8.0;
/// The least size of the bias's step, relative to the weights'.
const BIAS_STEP: f32 = 0.1;
/// Running means of the inputs, and of the errors, forget over this many examples.
const INPUT_MEMORY: f32 = 1000.0;
const ERROR_MEMORY: f32 = 100.0;
/// The model never rests on more rows than this, so that it never stops learning.
const MOST_ROWS: f32 = 1e6;
/// The scout's lead, in nats, that counts as a change, and the most that one example adds to it.
const ALARM: f32 = 10.0;
const LARGEST_GAIN: f32 = 2.0;
/// An example counts as at most this many typical ones, which keeps the step stable.
const LARGEST_WEIGHT: f32 = 2.5;

/// Running means over all examples.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Means {
    /// How many the centre and the variance rest on, those of training included.
    inputs: f32,
    /// Of an input's squared distance from the centre.
    variance: f32,
    weight: f64,
    square_weight: f64,
}

/// How one of a scorer's outputs has been doing. A router's outputs all share the first.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Watch {
    count: f32,
    square_error: f32,
    lead: f32,
}

pub(crate) struct Scout {
    /// The scout's weights less the model's.
    ahead: Aligned<f32>,
    centre: Vec<f32>,
    watches: Vec<Watch>,
    /// The routes that `ahead` and `watches` are laid out for.
    routes: Routes,
    pub means: Means,
}

/// One example's effect on a range of outputs.
struct Lesson<'a> {
    outputs: Range<usize>,
    input: &'a [f32],
    /// The slope of the scout's loss in each of those outputs.
    errors: &'a [f32],
    step: f32,
    /// By how many nats the scout did better than the model.
    gain: f32,
    weight: f32,
}

fn follow(mean: &mut f32, value: f32, count: f32) {
    *mean += (value - *mean) / count;
}

impl Scout {
    /// A scout that stands where the layer does.
    pub fn new(layer: &Layers) -> Result<Self> {
        let (mut centre, mut means) = (vec![0.0; layer.shape().0], Means::default());
        if let Some(inputs) = &layer.inputs {
            centre.clone_from(&inputs.mean);
            (means.inputs, means.variance) = (layer.rows_seen(), inputs.spread.powi(2) as f32);
        }
        let (ahead, routes) = (Aligned::zeroed(layer.weights.len())?, layer.routes.clone());
        Ok(Self { ahead, centre, watches: vec![Watch::default(); layer.shape().1], routes, means })
    }

    /// A copy, with room for any routes that the layer has gained.
    pub fn adapted(&self, layer: &Layers) -> Result<Self> {
        let (ahead, watches) = if self.routes.len() == layer.routes.len() {
            (copied(&self.ahead)?, self.watches.clone())
        } else {
            let before = Vec::from_iter(layer.routes.iter().map(|name| self.routes.position(name)));
            let watches = rearranged(&self.watches, 1, &before)?.to_vec();
            (rearranged(&self.ahead, self.centre.len() + 1, &before)?, watches)
        };
        Ok(Self {
            ahead,
            watches,
            centre: self.centre.clone(),
            routes: layer.routes.clone(),
            ..*self
        })
    }

    /// Learns from one of the task's rows, and returns the model's loss on it beforehand.
    pub fn learn(&mut self, model: &mut Model, task: &Task, row: usize) -> Loss {
        let (scalars, input) = (task.set.scalars(row), task.set.vector(model.features(), row));
        let layer = model.linear().expect("a scout is for a linear model");
        let Some(own) = layer.output_of(&task.outputs, scalars) else { return Loss::default() };
        let weight = f64::from(scalars.weight) * model.own_weight(scalars);
        if weight == 0.0 {
            return Loss::default();
        }
        let relative = self.observe(input, weight);
        let (Label { value, .. }, [_, factor]) = (model.label(task, row), model.loss_factors());
        let layer = model.linear_mut().expect("as above");
        let loss = match layer.network.objective {
            Objective::Softmax => self.learn_route(layer, input, own, relative).into(),
            _ => 0.5 * f64::from(self.learn_reward(layer, input, (own, value), relative)).powi(2),
        };
        Loss { sum: weight * loss * factor, weight }
    }

    /// Updates the running means, and returns the weight relative to a typical one.
    fn observe(&mut self, input: &[f32], weight: f64) -> f32 {
        let means = &mut self.means;
        means.inputs = INPUT_MEMORY.min(means.inputs + 1.0);
        let share = 1.0 / means.inputs;
        self.centre
            .iter_mut()
            .zip(input)
            .for_each(|(mean, value)| *mean += share * (value - *mean));
        means.weight += (weight - means.weight) * f64::from(share);
        means.square_weight += (weight * weight - means.square_weight) * f64::from(share);
        LARGEST_WEIGHT.min((weight * means.weight / means.square_weight) as f32)
    }

    fn learn_reward(
        &mut self,
        layer: &mut Layers,
        input: &[f32],
        (own, target): (usize, f32),
        weight: f32,
    ) -> f32 {
        let stride = layer.shape().1;
        let [error, ahead] = [&layer.weights, &self.ahead].map(|weights| {
            let (mut sums, column) = ([0.0; 4], &weights[own..]);
            for (at, values) in input.chunks(4).enumerate() {
                for (lane, value) in values.iter().enumerate() {
                    sums[lane] += value * column[(4 * at + lane) * stride];
                }
            }
            sums.iter().sum::<f32>() + column[input.len() * stride]
        });
        let (error, watch) = (error - target, &mut self.watches[own]);
        watch.count = ERROR_MEMORY.min(watch.count + 1.0);
        follow(&mut watch.square_error, error * error, watch.count);
        let gain = -ahead * (error + ahead / 2.0) / watch.square_error.max(f32::MIN_POSITIVE);
        let errors = &[error + ahead];
        self.apply(
            layer,
            Lesson { outputs: own..own + 1, input, errors, step: STEP, gain, weight },
        );
        error
    }

    fn learn_route(&mut self, layer: &mut Layers, input: &[f32], own: usize, weight: f32) -> f32 {
        let count = layer.shape().1;
        let [mut ours, mut errors] = [&layer.weights, &self.ahead].map(|weights| {
            let (mut logits, (weights, bias)) =
                (vec![0.0; count], weights.split_at(input.len() * count));
            one_row::multiply(&mut logits, input, weights);
            add(&mut logits, bias);
            logits
        });
        add(&mut errors, &ours);
        let [loss, scouts] = [&mut ours, &mut errors].map(|logits| {
            let own_logit = logits[own];
            let (largest, log_sum) = softmax(logits);
            log_sum + (largest - own_logit)
        });
        errors[own] -= 1.0;
        let watch = &mut self.watches[0];
        watch.count = ERROR_MEMORY.min(watch.count + 1.0);
        follow(&mut watch.square_error, simd::sum_by(&errors, |x| x * x), watch.count);
        let (step, gain) = (LARGEST_STEP.min(STEP / watch.square_error), loss - scouts);
        self.apply(layer, Lesson { outputs: 0..count, input, errors: &errors, step, gain, weight });
        loss
    }

    /// Steps the scout, and moves the model toward it.
    fn apply(&mut self, layer: &mut Layers, lesson: Lesson) {
        let Lesson { outputs, input, errors, step, gain, weight } = lesson;
        let watch = &mut self.watches[outputs.start];
        watch.lead = (watch.lead + LARGEST_GAIN.min(weight * gain)).max(0.0);
        let has_changed = watch.lead > ALARM;
        if has_changed {
            watch.lead = 0.0;
        }
        let pulls = Vec::from_iter(layer.evidence[outputs.clone()].iter_mut().map(|evidence| {
            evidence.rows =
                MOST_ROWS.min(evidence.rows + weight) / if has_changed { 4.0 } else { 1.0 };
            // Twice a plain mean's share, so that the scout's poor early weights fade.
            let share = 2.0 * weight / (evidence.rows + weight);
            share.clamp(if has_changed { 0.5 } else { 0.0 }, 1.0)
        }));
        let bias_step = BIAS_STEP.max(1.0 / watch.count) * step.min(1.0) * weight;
        let Self { ahead, centre, means, .. } = self;
        simd::dispatch(
            #[inline(always)]
            || {
                let mut moves = Vec::with_capacity(input.len() + 1);
                moves.extend(input.iter().zip(&*centre).map(|(value, mean)| value - mean));
                let (square, mut along) = (simd::sum_by(&moves, |x| x * x), [0.0]);
                follow(&mut means.variance, square, means.inputs);
                let factor = step * weight / square.max(means.variance).max(1e-30);
                one_row::multiply(&mut along, &moves, centre);
                moves.iter_mut().for_each(|value| *value *= factor);
                // The weights' step must leave the output at the centre alone.
                moves.push(bias_step - factor * along[0]);

                let stride = layer.shape().1;
                let rows =
                    layer.weights.chunks_exact_mut(stride).zip(ahead.chunks_exact_mut(stride));
                let learn = |weight: &mut f32, ahead: &mut f32, change: f32, pull: f32| {
                    // Without this a weight that no input moves would fade into slow subnormals.
                    let gap = if ahead.abs() < 1e-30 { 0.0 } else { *ahead } - change;
                    (*weight, *ahead) = (*weight + pull * gap, gap - pull * gap);
                };
                for ((weights, ahead), size) in rows.zip(moves) {
                    if let [error] = errors {
                        learn(
                            &mut weights[outputs.start],
                            &mut ahead[outputs.start],
                            size * error,
                            pulls[0],
                        );
                        continue;
                    }
                    for (((weight, ahead), error), &pull) in
                        weights.iter_mut().zip(ahead).zip(errors).zip(&pulls)
                    {
                        learn(weight, ahead, size * error, pull);
                    }
                }
            },
        );
    }

    fn tensors(&self) -> [(&'static str, &[f32]); 3] {
        let watches = bytemuck::cast_slice(&self.watches);
        [("scout.ahead", &self.ahead), ("scout.centre", &self.centre), ("scout.watches", watches)]
    }

    /// Whether the last examples have left every number finite, given that the model's are.
    pub fn is_sound(&self) -> bool {
        self.means.variance.is_finite()
            && self.watches.iter().all(|watch| watch.square_error.is_finite())
    }

    /// Adds all but the [`means`](Self::means) to `archive`.
    pub fn store<'a>(&'a self, archive: &mut Archive<'a>) {
        for (name, values) in self.tensors() {
            archive.tensors.insert(name.into(), Tensor::borrowed(&[values.len()], values));
        }
    }

    /// The inverse of [`store`](Self::store).
    pub fn restore(layer: &Layers, means: Means, archive: &Archive) -> Result<Self> {
        let mut scout = Self { means, ..Self::new(layer)? };
        let [ahead, centre, watches] = scout.tensors().map(|(name, values)| {
            let saved = archive.floats(name, &[values.len()])?;
            check_finite(name, &saved).map(|()| saved)
        });
        scout.ahead.copy_from_slice(&ahead?);
        scout.centre.copy_from_slice(&centre?);
        scout.watches.copy_from_slice(bytemuck::cast_slice(&watches?));
        ensure!(layer.is_trained() && means.inputs >= 0.0, "the state of its updates is damaged");
        Ok(scout)
    }
}
