//! The layer under the router and the scorer: features in, one output per route.

use std::sync::Arc;

use super::input::check_outputs;
use super::matrix::{self, copied, multiply};
use super::workspace::add;
use super::{Input, Loss, MAX_WEIGHTS, Matrix, Moments, Pass, Routes, Survey, Task, Workspace};
use crate::data::{ExampleSet, Scalars, VectorField};
use crate::error::ensure;
use crate::runtime::memory::{self, Aligned};
use crate::runtime::simd;
use crate::{Poll, Result};

/// How much stands behind an output's weights, which decides how far new rows may move them.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Evidence {
    pub rows: f32,
    /// The ridge penalty that they were fitted with, or 0 if they were not.
    pub penalty: f32,
    /// The variance of the errors that such a fit left, or 0.
    pub noise: f32,
}

/// It takes its width and routes from the data that it is trained on, and starts from zeros.
pub struct Linear {
    pub(super) seed: u64,
    pub(super) features: VectorField,
    /// With none, there is one output.
    pub(super) routes: Routes,
    /// A row for each input, then one of biases. Empty until trained.
    pub(super) weights: Aligned<f32>,
    /// One for each output.
    pub(super) evidence: Vec<Evidence>,
    /// Of the inputs that steps were taken on, if known. Later steps are centred on these, so that
    /// a new route is told from the old ones even by rows that are all its own.
    pub(super) inputs: Option<Arc<Moments>>,
}

impl Linear {
    /// An untrained layer that reads `features`.
    pub fn new(seed: u64, features: VectorField) -> Result<Self> {
        ensure!(
            features != VectorField::Attention,
            "features must be \"embedding\" or \"activations\""
        );
        let (routes, weights) = (Routes::default(), Aligned::zeroed(0)?);
        Ok(Self { seed, features, routes, weights, evidence: Vec::new(), inputs: None })
    }

    pub(super) fn try_clone(&self) -> Result<Self> {
        let (routes, evidence) = (self.routes.clone(), self.evidence.clone());
        Ok(Self {
            routes,
            evidence,
            inputs: self.inputs.clone(),
            weights: copied(&self.weights)?,
            ..*self
        })
    }

    /// The rows behind its oldest output.
    pub(super) fn rows_seen(&self) -> f32 {
        self.evidence.iter().map(|evidence| evidence.rows).fold(0.0, f32::max)
    }

    /// Whether it has weights yet.
    pub fn is_trained(&self) -> bool {
        !self.weights.is_empty()
    }

    pub(super) fn check_trained(&self) -> Result<()> {
        ensure!(self.is_trained(), "the model has not been trained yet");
        Ok(())
    }

    /// The numbers of inputs and outputs.
    pub(super) fn shape(&self) -> (usize, usize) {
        let outputs = self.routes.len().max(1);
        ((self.weights.len() / outputs).saturating_sub(1), outputs)
    }

    /// The row-major `inputs × outputs` weights, and the biases.
    pub(super) fn weights_and_bias(&self) -> (&[f32], &[f32]) {
        self.weights.split_at(self.shape().0 * self.shape().1)
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix { values: self.weights_and_bias().0, width: self.shape().1 }
    }

    /// Adds outputs for those of `routes` that are new. If there are any, returns where each output
    /// was before.
    pub(super) fn grow<'a>(
        &mut self,
        survey: &Survey,
        routes: impl Iterator<Item = &'a String> + Clone,
    ) -> Result<Option<Vec<Option<usize>>>> {
        let width = survey.width.unwrap_or(0);
        ensure!(width > 0, "the data's {} is empty", self.features.name());
        if self.is_trained() {
            matrix::check_width(self.features, width, self.shape().0)?;
            if routes.clone().all(|route| self.routes.position(route).is_some()) {
                return Ok(None);
            }
        }
        let all = self.routes.with(routes.cloned())?;
        let before: Vec<_> = match all.is_empty() {
            true => vec![None],
            false => all.iter().map(|route| self.routes.position(route)).collect(),
        };
        let count = (width + 1).saturating_mul(before.len());
        ensure!(
            count <= MAX_WEIGHTS,
            "{} routes make {count} weights, over the limit of {MAX_WEIGHTS}",
            all.len()
        );
        self.weights = rearranged(&self.weights, width + 1, &before)?;
        self.evidence = rearranged(&self.evidence, 1, &before)?.to_vec();
        self.routes = all;
        Ok(Some(before))
    }

    /// Fills in the outputs for a block of rows, of which the first has this number.
    pub(super) fn forward(
        &self,
        first_row: usize,
        input: Matrix,
        outputs: &mut [f32],
    ) -> Result<()> {
        let bias = self.weights_and_bias().1;
        matrix::apply(outputs, input, self.matrix());
        simd::dispatch(
            #[inline(always)]
            || outputs.chunks_exact_mut(bias.len()).for_each(|row| add(row, bias)),
        );
        check_outputs(first_row, input, outputs)
    }

    /// The outputs for each row of `input`, after `finish` has been applied to them.
    pub(super) fn map(&self, input: Input, finish: impl Fn(&mut [f32]) + Sync) -> Result<Vec<f32>> {
        self.check_trained()?;
        let count = self.shape().1;
        input.map(self.shape(), count, |first, block, outputs| {
            self.forward(first, block, outputs)?;
            outputs.chunks_exact_mut(count).for_each(&finish);
            Ok(())
        })
    }

    /// `answer(row, outputs)` for each row of `input`. Only a block's outputs exist at once.
    pub(super) fn reduce<T: bytemuck::Pod + Send>(
        &self,
        input: Input,
        answer: impl Fn(usize, &mut [f32]) -> T + Sync,
    ) -> Result<Vec<T>> {
        self.check_trained()?;
        let count = self.shape().1;
        input.map(self.shape(), 1, |first, block, answers| {
            let mut outputs = memory::zeroed(answers.len() * count)?;
            self.forward(first, block, &mut outputs)?;
            simd::dispatch(
                #[inline(always)]
                || {
                    for (at, outputs) in outputs.chunks_exact_mut(count).enumerate() {
                        answers[at] = answer(first + at, outputs);
                    }
                },
            );
            Ok(())
        })
    }

    /// Adds up `measure(scalars, output_of_its_route, outputs)` over the set's rows.
    pub(super) fn measure<const N: usize>(
        &self,
        set: &ExampleSet,
        poll: Poll,
        measure: impl Fn(&Scalars, Option<usize>, &[f32]) -> [f64; N] + Sync,
    ) -> Result<[f64; N]> {
        self.check_trained()?;
        let (count, outputs_of) = (self.shape().1, self.routes.outputs_for(set));
        Input::measure(set, self.features, self.shape(), poll, |first, input| {
            let (mut outputs, mut totals) = (memory::zeroed(input.rows() * count)?, [0.0; N]);
            self.forward(first, input, &mut outputs)?;
            for (row, outputs) in (first..).zip(outputs.chunks_exact(count)) {
                let terms = measure(
                    set.scalars(row),
                    self.output_of(&outputs_of, set.scalars(row)),
                    outputs,
                );
                totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
            }
            Ok(totals)
        })
    }

    pub(super) fn output_of(&self, outputs: &[Option<usize>], scalars: &Scalars) -> Option<usize> {
        if self.routes.is_empty() { Some(0) } else { *outputs.get(scalars.route as usize)? }
    }

    /// `loss(scalars, output_of_its_route, weight, outputs)` returns a row's weighted loss and its
    /// final weight, and replaces the outputs with that loss's gradient.
    pub(super) fn accumulate(
        &self,
        task: &Task,
        rows: &[usize],
        work: &mut Workspace,
        pass: Option<Pass>,
        loss: impl Fn(&Scalars, usize, f64, &mut [f32]) -> Loss + Sync,
    ) -> Loss {
        let bias = self.weights_and_bias().1;
        work.project(&task.set, self.features, rows, self.matrix().view());
        let total = work.combine(rows.len(), |first, block| {
            let mut total = Loss::default();
            for (&row, outputs) in rows[first..].iter().zip(block.chunks_exact_mut(bias.len())) {
                let scalars = task.set.scalars(row);
                let weight = task.weight(scalars);
                add(outputs, bias);
                match self.output_of(&task.outputs, scalars) {
                    Some(own) if weight > 0.0 => total += loss(scalars, own, weight, outputs),
                    _ => outputs.fill(0.0),
                }
            }
            total
        });
        if let Some(pass) = pass {
            let (mode, scale, last) = (pass.mode(), pass.scale, self.shape().0);
            let (gradient, bias_gradient) = pass.gradient.split_at_mut(last * bias.len());
            work.for_each_slice(
                rows.len(),
                Some(gradient),
                bias.len(),
                |slice, errors, gradient| {
                    multiply(
                        gradient.expect("passed above"),
                        mode,
                        slice.input(rows.len()).transpose(),
                        errors.view(),
                        scale,
                    );
                },
            );
            if !pass.adds {
                bias_gradient.fill(0.0);
            }
            for errors in work.hidden.chunks_exact(bias.len()).take(rows.len()) {
                bias_gradient.iter_mut().zip(errors).for_each(|(sum, error)| *sum += scale * error);
            }
        }
        total
    }
}

/// A matrix of `rows` rows whose column `i` is column `before[i]` of `values`, or else zeros.
pub(super) fn rearranged<T: bytemuck::Pod>(
    values: &[T],
    rows: usize,
    before: &[Option<usize>],
) -> Result<Aligned<T>> {
    let mut moved = Aligned::zeroed(rows * before.len())?;
    for (new, old) in
        moved.chunks_mut(before.len()).zip(values.chunks((values.len() / rows).max(1)))
    {
        for (value, at) in new.iter_mut().zip(before) {
            *value = at.map_or(*value, |at| old[at]);
        }
    }
    Ok(moved)
}

/// The parts of `Trainable` that only look at the layer.
macro_rules! delegate_to_layer {
    () => {
        fn seed(&self) -> u64 {
            self.layer.seed
        }

        fn features(&self) -> $crate::data::VectorField {
            self.layer.features
        }

        fn routes(&self) -> &$crate::models::Routes {
            &self.layer.routes
        }

        fn shape(&self) -> (usize, usize) {
            self.layer.shape()
        }

        fn weights(&self) -> &[f32] {
            &self.layer.weights
        }

        fn weights_mut(&mut self) -> &mut [f32] {
            &mut self.layer.weights
        }
    };
}

pub(super) use delegate_to_layer;
