//! The layer under the router and the scorer: features in, one output per route.

use super::matrix::{self, multiply};
use super::workspace::add;
use super::{Loss, MAX_WEIGHTS, Matrix, Pass, Survey, Task, Workspace};
use crate::data::{ExampleSet, Scalars, VectorField};
use crate::error::ensure;
use crate::runtime::memory::Aligned;
use crate::runtime::simd;
use crate::{Poll, Result};

/// It takes its width and routes from the data that it is trained on, and starts from zeros.
#[derive(Clone)]
pub struct Linear {
    pub(super) seed: u64,
    pub(super) features: VectorField,
    /// Sorted. With none, there is one output.
    pub(super) routes: Vec<String>,
    /// A row for each input, then one of biases. Empty until trained.
    pub(super) weights: Aligned<f32>,
}

impl Linear {
    pub fn new(seed: u64, features: VectorField) -> Result<Self> {
        ensure!(
            features != VectorField::Attention,
            "features must be \"embedding\" or \"activations\""
        );
        Ok(Self { seed, features, routes: Vec::new(), weights: Aligned::zeroed(0)? })
    }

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

    /// Adds outputs for those of `routes` that are new. Returns where each output was before.
    pub(super) fn grow<'a>(
        &mut self,
        survey: &Survey,
        routes: impl Iterator<Item = &'a String>,
    ) -> Result<Vec<Option<usize>>> {
        let width = survey.width.unwrap_or(0);
        ensure!(width > 0, "the data's {} is empty", self.features.name());
        if self.is_trained() {
            matrix::check_width(self.features, width, self.shape().0)?;
        }
        let mut all: Vec<String> = routes.cloned().chain(self.routes.iter().cloned()).collect();
        all.sort_unstable();
        all.dedup();
        let before: Vec<_> = match all.is_empty() {
            true => vec![self.is_trained().then_some(0)],
            false => all.iter().map(|route| self.routes.binary_search(route).ok()).collect(),
        };
        let count = (width + 1).saturating_mul(before.len());
        ensure!(
            count <= MAX_WEIGHTS,
            "{} routes make {count} weights, over the limit of {MAX_WEIGHTS}",
            all.len()
        );
        let mut weights = Aligned::zeroed(count)?;
        for (new, old) in weights.chunks_mut(before.len()).zip(self.weights.chunks(self.shape().1))
        {
            new.iter_mut()
                .zip(&before)
                .for_each(|(weight, at)| *weight = at.map_or(0.0, |at| old[at]));
        }
        (self.routes, self.weights) = (all, weights);
        Ok(before)
    }

    fn forward(&self, input: Matrix, outputs: &mut [f32]) {
        let bias = self.weights_and_bias().1;
        matrix::apply(outputs, input, self.matrix());
        outputs.chunks_exact_mut(bias.len()).for_each(|row| add(row, bias));
    }

    /// The outputs for each row of `input`, after `finish` has been applied to them.
    pub(super) fn map(
        &self,
        input: Matrix,
        finish: impl Fn(&mut [f32]) + Sync,
    ) -> Result<Vec<f32>> {
        self.check_trained()?;
        matrix::map_rows(input, self.shape(), |input, outputs| {
            self.forward(input, outputs);
            if simd::first_not_finite(outputs).is_none() {
                outputs.chunks_exact_mut(self.shape().1).for_each(&finish);
            }
        })
    }

    /// The position of the largest of each row of outputs.
    pub(super) fn best(&self, outputs: &[f32]) -> Vec<usize> {
        simd::dispatch(
            #[inline(always)]
            || {
                let mut best = Vec::with_capacity(outputs.len() / self.shape().1);
                for row in outputs.chunks_exact(self.shape().1) {
                    best.push(matrix::argmax(row));
                }
                best
            },
        )
    }

    /// Adds up `measure(scalars, output_of_its_route, outputs)` over the set's rows.
    pub(super) fn measure<const N: usize>(
        &self,
        set: &ExampleSet,
        poll: Poll,
        measure: impl Fn(&Scalars, Option<usize>, &[f32]) -> [f64; N] + Sync,
    ) -> Result<[f64; N]> {
        self.check_trained()?;
        let ((width, count), outputs_of) = (self.shape(), super::outputs_for(&self.routes, set));
        matrix::measure_rows(set, (self.features, width), poll, |first, input| {
            let (mut outputs, mut totals) = (vec![0.0; input.rows() * count], [0.0; N]);
            self.forward(input, &mut outputs);
            if simd::first_not_finite(&outputs).is_some() {
                return [f64::NAN; N];
            }
            for (row, outputs) in (first..).zip(outputs.chunks_exact(count)) {
                let terms = measure(
                    set.scalars(row),
                    self.output_of(&outputs_of, set.scalars(row)),
                    outputs,
                );
                totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
            }
            totals
        })
    }

    fn output_of(&self, outputs: &[Option<usize>], scalars: &Scalars) -> Option<usize> {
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
                let weight =
                    task.weight_scale * if task.uses_weights { scalars.weight.into() } else { 1.0 };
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
                        errors,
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

/// The parts of `Trainable` that only look at the layer.
macro_rules! delegate_to_layer {
    () => {
        fn seed(&self) -> u64 {
            self.layer.seed
        }

        fn features(&self) -> $crate::data::VectorField {
            self.layer.features
        }

        fn routes(&self) -> &[String] {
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
