//! The layers under the router and the scorer: features in, one output per route.

use std::borrow::Cow;
use std::sync::Arc;

use super::input::{check_outputs, check_width};
use super::{Beginning, Input, MAX_WEIGHTS, Moments, Routes, Survey, Task};
use crate::data::random::{Purpose, Random};
use crate::data::{ExampleSet, Scalars, VectorField};
use crate::error::ensure;
use crate::network::matrix::{self, view_mut};
use crate::network::{Activation, Label, Layer, Matrix, Network, Objective, Place, Transform};
use crate::records::MAX_WIDTH;
use crate::runtime::memory::{self, Aligned, copied};
use crate::runtime::simd;
use crate::{Poll, Result};

/// The most hidden layers that a model may have.
const MAX_HIDDEN: usize = 64;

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

/// Any hidden layers, with ReLU, and then a last layer that starts from zeros. They take their
/// width and routes from the data that they are trained on.
pub struct Layers {
    pub(super) seed: u64,
    pub(super) features: VectorField,
    pub(super) hidden: Arc<[usize]>,
    /// With none, there is one output.
    pub(super) routes: Routes,
    /// It has no layers until it is trained.
    pub(super) network: Arc<Network>,
    /// Layer by layer: the weights, then the biases. The last has a row for each input.
    pub(super) weights: Aligned<f32>,
    /// One for each output.
    pub(super) evidence: Vec<Evidence>,
    /// Of the inputs that steps were taken on, if known. Later steps are centred on these, so that
    /// a new route is told from the old ones even by rows that are all its own.
    pub(super) inputs: Option<Arc<Moments>>,
}

impl Layers {
    /// Untrained layers that read `features`.
    pub(super) fn new(
        (seed, features): (u64, VectorField),
        hidden: &[usize],
        objective: Objective,
    ) -> Result<Self> {
        ensure!(
            features != VectorField::Attention,
            "features must be \"embedding\" or \"activations\""
        );
        let depth = hidden.len();
        ensure!(depth <= MAX_HIDDEN, "hidden has {depth} layers, over the limit of {MAX_HIDDEN}");
        for width in hidden {
            ensure!(
                (1..=MAX_WIDTH).contains(width),
                "each width in hidden must be from 1 to {MAX_WIDTH}, got {width}"
            );
        }
        Ok(Self {
            seed,
            features,
            hidden: hidden.into(),
            routes: Routes::default(),
            network: Network { first: Vec::new(), layers: Vec::new(), objective }.into(),
            weights: Aligned::zeroed(0)?,
            evidence: Vec::new(),
            inputs: None,
        })
    }

    pub(super) fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            hidden: self.hidden.clone(),
            routes: self.routes.clone(),
            network: self.network.clone(),
            weights: copied(&self.weights)?,
            evidence: self.evidence.clone(),
            inputs: self.inputs.clone(),
            ..*self
        })
    }

    /// Lays the network out for these numbers of inputs and outputs, and returns its size.
    pub(super) fn lay_out(&mut self, inputs: usize, outputs: usize) -> Result<usize> {
        let widths = [&[inputs], &*self.hidden, &[outputs]].concat();
        let (mut layers, mut end) = (Vec::new(), 0_usize);
        for (at, pair) in widths.windows(2).enumerate() {
            let bias = end.saturating_add(pair[0].saturating_mul(pair[1]));
            let [weights, bias] = [end, bias].map(|offset| Place { array: 0, offset });
            let relu = (at < self.hidden.len()).then_some(Transform::Activation(Activation::Relu));
            let (then, is_transposed) =
                (Vec::from_iter(relu), Layer::is_best_transposed(at, widths.len() - 1));
            layers.push(Layer {
                then,
                ..Layer::new([pair[0], pair[1]], is_transposed, weights, Some(bias))
            });
            end = bias.offset.saturating_add(pair[1]);
        }
        ensure!(
            end <= MAX_WEIGHTS,
            "{inputs} inputs, hidden widths of {:?} and {outputs} routes make {end} weights, over \
             the limit of {MAX_WEIGHTS}",
            self.hidden
        );
        Arc::make_mut(&mut self.network).layers = layers;
        Ok(end)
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
        (self.network.layers.first().map_or(0, |first| first.shape[0]), self.routes.len().max(1))
    }

    /// The number of inputs, and the multiplications for each.
    fn cost(&self) -> (usize, usize) {
        (self.shape().0, self.weights.len() / (self.shape().0 + 1))
    }

    /// A layer's weights, with a row for each input, and its biases.
    pub(super) fn weights_and_bias(&self, layer: &Layer) -> Result<(Cow<'_, [f32]>, &[f32])> {
        let [inputs, outputs] = layer.shape;
        let (own, rest) = self.weights[layer.weights.offset..].split_at(inputs * outputs);
        let mut weights = Cow::Borrowed(own);
        if layer.is_transposed {
            weights = memory::zeroed(own.len())?.into();
            matrix::copy(view_mut(weights.to_mut(), outputs), layer.view(&self.weights));
        }
        Ok((weights, &rest[..outputs]))
    }

    /// Each input's shift and factor, if they are standardized.
    pub(super) fn scaling(&self) -> Option<&[[f32; 2]]> {
        match self.network.first.first() {
            Some(Transform::Standardize(columns)) => Some(columns),
            _ => None,
        }
    }

    pub(super) fn standardize(&mut self, columns: &[[f32; 2]]) {
        Arc::make_mut(&mut self.network).first = vec![Transform::Standardize(columns.into())];
    }

    /// Copies of each layer's weights and biases, for inputs as they are given.
    pub(super) fn unscaled(&self) -> Result<Vec<[Vec<f32>; 2]>> {
        self.check_trained()?;
        let copy = |layer| {
            let (weights, bias) = self.weights_and_bias(layer)?;
            let mut copy = memory::zeroed(weights.len())?;
            copy.copy_from_slice(&weights);
            Ok([copy, bias.to_vec()])
        };
        let mut layers = self.network.layers.iter().map(copy).collect::<Result<Vec<_>>>()?;
        let [weights, bias] = &mut layers[0];
        for (row, [shift, factor]) in
            weights.chunks_mut(bias.len()).zip(self.scaling().unwrap_or(&[]))
        {
            for (weight, bias) in row.iter_mut().zip(&mut *bias) {
                *weight *= factor;
                *bias -= *weight * shift;
            }
        }
        Ok(layers)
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
            check_width(self.features, width, self.shape().0)?;
            if routes.clone().all(|route| self.routes.position(route).is_some()) {
                return Ok(None);
            }
        }
        let all = self.routes.with(routes.cloned())?;
        let before: Vec<_> = match all.is_empty() {
            true => vec![None],
            false => all.iter().map(|route| self.routes.position(route)).collect(),
        };
        let mut weights = Aligned::zeroed(self.lay_out(width, before.len())?)?;
        let (last, hidden) = self.network.layers.split_last().expect("laid out above");
        let (front, back) = weights.split_at_mut(last.weights.offset);
        if self.is_trained() {
            let (old_front, old_back) = self.weights.split_at(front.len());
            front.copy_from_slice(old_front);
            back.copy_from_slice(&rearranged(old_back, last.shape[0] + 1, &before)?);
        } else {
            hidden.iter().zip(0..).for_each(|(layer, at)| initialize(front, layer, self.seed, at));
        }
        self.weights = weights;
        self.evidence = rearranged(&self.evidence, 1, &before)?.to_vec();
        self.routes = all;
        Ok(Some(before))
    }

    /// Standardizes a new model's inputs if it has hidden layers. A linear one adds this run's inputs
    /// to those that it knows of, if its steps `need_centre`.
    pub(super) fn begin(&mut self, run: &Beginning, need_centre: bool) -> Result<()> {
        let (is_linear, columns) = (self.hidden.is_empty(), (self.features, self.shape().0));
        if if is_linear { !need_centre } else { !run.is_new } {
            return Ok(());
        }
        let new = Moments::of(run.set, columns, |_| 1.0, run.shards, run.poll)?;
        if is_linear {
            let rows = run.survey.totals(false).rows as f64;
            let share = rows / (rows + f64::from(self.rows_seen()));
            let all = self.inputs.as_ref().map(|old| old.merged(&new, share)).unwrap_or(new);
            self.inputs = Some(all.into());
        } else {
            self.standardize(&new.scaling(run.set, self.features, run.shards, run.poll)?);
        }
        Ok(())
    }

    /// Adds to each output's evidence the number of `rows` for its route, if there are any.
    pub(super) fn count_rows(&mut self, rows: impl Fn(Option<&String>) -> Option<usize>) {
        for (output, evidence) in self.evidence.iter_mut().enumerate() {
            if let Some(rows) = rows(self.routes.get(output)) {
                *evidence = Evidence { rows: evidence.rows + rows as f32, ..Default::default() };
            }
        }
    }

    /// Fills in the outputs for a block of rows, of which the first has this number.
    pub(super) fn forward(
        &self,
        first_row: usize,
        input: Matrix,
        outputs: &mut [f32],
    ) -> Result<()> {
        if !self.hidden.is_empty() {
            // ReLU can hide an infinite input from the outputs.
            check_outputs(first_row, input, input.values)?;
        }
        self.network.apply(&[&self.weights], input, outputs)?;
        check_outputs(first_row, input, outputs)
    }

    /// The outputs for each row of `input`, after `finish` has been applied to them.
    pub(super) fn map(&self, input: Input, finish: impl Fn(&mut [f32]) + Sync) -> Result<Vec<f32>> {
        self.check_trained()?;
        let count = self.shape().1;
        input.map(self.cost(), count, |first, block, outputs| {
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
        input.map(self.cost(), 1, |first, block, answers| {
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
        Input::measure(set, self.features, self.cost(), poll, |first, input| {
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

    /// A row's label, with the value and the factor on its weight that `own(scalars, output)` gives.
    #[inline]
    pub(super) fn label(
        &self,
        task: &Task,
        row: usize,
        own: impl Fn(&Scalars, usize) -> (f32, f64),
    ) -> Label {
        let scalars = task.set.scalars(row);
        self.output_of(&task.outputs, scalars).map_or(Label::default(), |output| {
            let (value, factor) = own(scalars, output);
            Label { output: output as u32, value, weight: (task.weight(scalars) * factor) as f32 }
        })
    }
}

/// Normal weights of variance 1 / inputs (LeCun et al., 1998).
fn initialize(weights: &mut [f32], layer: &Layer, seed: u64, stream: u64) {
    let mut random = Random::new(seed, Purpose::Weights, stream);
    let scale = (1.0 / layer.shape[0] as f64).sqrt();
    for pair in weights[layer.weights.offset..][..layer.shape[0] * layer.shape[1]].chunks_mut(2) {
        pair.iter_mut().zip(random.normals()).for_each(|(weight, x)| *weight = (x * scale) as f32);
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

/// The parts of `Trainable` that only look at the layers.
macro_rules! delegate_to_layers {
    () => {
        fn seed(&self) -> u64 {
            self.layers.seed
        }

        fn features(&self) -> $crate::data::VectorField {
            self.layers.features
        }

        fn routes(&self) -> &$crate::models::Routes {
            &self.layers.routes
        }

        fn shape(&self) -> (usize, usize) {
            self.layers.shape()
        }

        fn hidden(&self) -> &[usize] {
            &self.layers.hidden
        }

        fn network(&self) -> &$crate::network::Network {
            &self.layers.network
        }

        fn chooses_settings(&self) -> bool {
            true
        }

        fn linear(&self) -> Option<&$crate::models::Layers> {
            self.layers.hidden.is_empty().then_some(&self.layers)
        }

        fn linear_mut(&mut self) -> Option<&mut $crate::models::Layers> {
            self.layers.hidden.is_empty().then_some(&mut self.layers)
        }

        fn weights(&self) -> &[f32] {
            &self.layers.weights
        }

        fn weights_mut(&mut self) -> &mut [f32] {
            &mut self.layers.weights
        }
    };
}

pub(super) use delegate_to_layers;
