//! A short linear code for embeddings.

use std::sync::{LazyLock, OnceLock};

use faer::{Accum, MatRef};

use super::input::{check_outputs, check_width};
use super::{Input, MAX_WEIGHTS, Model, Routes, Survey, Task, Trainable};
use crate::data::random::{Purpose, Random};
use crate::data::{ExampleSet, VectorField};
use crate::error::ensure;
use crate::network::matrix::{self, multiply, view, view_mut};
use crate::network::{Label, Layer, Matrix, Network, Objective, Place, Targets};
use crate::records::MAX_WIDTH;
use crate::runtime::memory::{self, Aligned, copied};
use crate::runtime::peers::{self, Shards};
use crate::runtime::{parallel, simd};
use crate::{Poll, Result};

/// Part of what a seed means, so it must not change.
const WEIGHTS_PER_STREAM: usize = 8192;

/// A linear autoencoder with no bias. Its loss is the mean of (x·encoder·decoder − x)².
pub struct Tokenizer {
    seed: u64,
    input_dim: usize,
    embed_dim: usize,
    network: Network,
    /// For training. Row `i` holds row `i` of the encoder, then column `i` of the decoder: all that a
    /// thread needs for its slice of the input lies together.
    packed: OnceLock<Aligned<f32>>,
    /// For inference and files: the encoder and the decoder. Either form is made from the other when
    /// first needed.
    plain: OnceLock<[Aligned<f32>; 2]>,
}

/// A tokenizer's errors, as means over all values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReconstructionMetrics {
    /// The mean squared error.
    pub mse: f64,
    /// The mean absolute error.
    pub mae: f64,
    /// The input's power over `mse`, in decibels.
    pub snr_db: f64,
    /// The root of `mse`.
    pub rmse: f64,
}

impl Tokenizer {
    /// With normal weights of scale √(2 / (`input_dim` + `embed_dim`)).
    pub fn new(input_dim: usize, embed_dim: usize, seed: u64) -> Result<Self> {
        let model = Self::without_weights(input_dim, embed_dim, seed)?;
        let mut weights = Aligned::zeroed(2 * input_dim * embed_dim)?;
        let scale = (2.0 / (input_dim + embed_dim) as f64).sqrt();
        parallel::for_each_chunk(&mut weights, WEIGHTS_PER_STREAM, |stream, weights| {
            let mut random = Random::new(seed, Purpose::Weights, stream as u64);
            let pairs = weights.as_chunks_mut::<2>().0;
            pairs.fill_with(|| random.normals().map(|value| (value * scale) as f32));
        });
        Ok(Self { packed: weights.into(), ..model })
    }

    fn without_weights(input_dim: usize, embed_dim: usize, seed: u64) -> Result<Self> {
        for (name, size) in [("input_dim", input_dim), ("embed_dim", embed_dim)] {
            ensure!(
                (1..=MAX_WIDTH).contains(&size),
                "{name} must be from 1 to {MAX_WIDTH}, got {size}"
            );
        }
        let count = input_dim.saturating_mul(2 * embed_dim);
        ensure!(
            count <= MAX_WEIGHTS,
            "input_dim and embed_dim make {count} weights, over the limit of {MAX_WEIGHTS}"
        );
        let layer = |shape, offset, is_transposed| Layer {
            stride: 2 * embed_dim,
            ..Layer::new(shape, is_transposed, Place { array: 0, offset }, None)
        };
        let layers = vec![
            layer([input_dim, embed_dim], 0, false),
            layer([embed_dim, input_dim], embed_dim, true),
        ];
        let network = Network { first: Vec::new(), layers, objective: Objective::Squared };
        let (packed, plain) = (OnceLock::new(), OnceLock::new());
        Ok(Self { seed, input_dim, embed_dim, network, packed, plain })
    }

    /// From an `input_dim × embed_dim` encoder and an `embed_dim × input_dim` decoder.
    pub fn from_weights(encoder: Matrix, decoder: Matrix, seed: u64) -> Result<Self> {
        let (input_dim, embed_dim) = (encoder.rows(), encoder.width);
        let (rows, width) = (decoder.rows(), decoder.width);
        ensure!(
            (rows, width) == (embed_dim, input_dim),
            "an encoder of shape ({input_dim}, {embed_dim}) does not fit a decoder of shape ({rows}, {width})"
        );
        crate::records::check_finite("encoder", encoder.values)?;
        crate::records::check_finite("decoder", decoder.values)?;
        let model = Self::without_weights(input_dim, embed_dim, seed)?;
        Ok(Self { plain: [copied(encoder.values)?, copied(decoder.values)?].into(), ..model })
    }

    fn pack(&self) -> Result<Aligned<f32>> {
        let ([encoder, decoder], count) = (self.matrices()?, self.input_dim * self.embed_dim);
        let mut weights = Aligned::zeroed(2 * count)?;
        let (left, right) =
            view_mut(&mut weights, 2 * self.embed_dim).split_at_col_mut(self.embed_dim);
        matrix::copy(left, encoder.view());
        matrix::copy(right, decoder.view().transpose());
        Ok(weights)
    }

    /// Training works on a [`try_clone`](Self::try_clone), for which this allocates nothing.
    fn packed(&self) -> &[f32] {
        self.packed.get_or_init(|| self.pack().expect("memory for a second form of the weights"))
    }

    /// The encoder, and the decoder transposed.
    fn halves(&self) -> (MatRef<'_, f32>, MatRef<'_, f32>) {
        view(self.packed(), 2 * self.embed_dim).split_at_col(self.embed_dim)
    }

    /// The `input_dim × embed_dim` encoder and the `embed_dim × input_dim` decoder.
    pub fn matrices(&self) -> Result<[Matrix<'_>; 2]> {
        let unpack = |half: MatRef<f32>| {
            let mut values = Aligned::zeroed(self.input_dim * self.embed_dim)?;
            matrix::copy(view_mut(&mut values, half.ncols()), half);
            Ok(values)
        };
        let [encoder, decoder] = match self.plain.get() {
            Some(plain) => plain,
            None => {
                let plain = [unpack(self.halves().0)?, unpack(self.halves().1.transpose())?];
                self.plain.get_or_init(|| plain)
            }
        };
        Ok([
            Matrix { values: encoder, width: self.embed_dim },
            Matrix { values: decoder, width: self.input_dim },
        ])
    }

    /// Each row's code.
    pub fn encode(&self, input: Input) -> Result<Vec<f32>> {
        transform(input, self.matrices()?[0])
    }

    /// Each code's row.
    pub fn decode(&self, codes: Input) -> Result<Vec<f32>> {
        transform(codes, self.matrices()?[1])
    }

    /// The errors on `set`, and on the other `shards`' sets if there are any.
    pub fn evaluate(
        &self,
        set: &ExampleSet,
        shards: Shards,
        poll: Poll,
    ) -> Result<ReconstructionMetrics> {
        let ([encoder, decoder], (width, embed_dim)) = (self.matrices()?, self.shape());
        let sums = Input::measure(set, self.features(), self.shape(), poll, |_, input| {
            let mut codes = memory::zeroed(input.rows() * embed_dim)?;
            matrix::apply(&mut codes, input, encoder);
            let mut errors = copied(input.values)?;
            let codes = view(&codes, embed_dim);
            multiply(view_mut(&mut errors, width), Accum::Add, codes, decoder.view(), -1.0);
            Ok(simd::dispatch(
                #[inline(always)]
                || {
                    [
                        errors.len() as f64,
                        simd::sum_by(&errors, |x| x * x).into(),
                        simd::sum_by(&errors, f32::abs).into(),
                        simd::sum_by(input.values, |x| x * x).into(),
                    ]
                },
            ))
        });
        let [values, sums @ ..] = peers::total(shards, sums)?;
        ensure!(values > 0.0, "there are no examples");
        let [mse, mae, power] = sums.map(|sum| sum / values);
        let snr_db = if mse > 0.0 { 10.0 * (power / mse).log10() } else { f64::INFINITY };
        Ok(ReconstructionMetrics { mse, mae, snr_db, rmse: mse.sqrt() })
    }
}

fn transform(input: Input, weights: Matrix) -> Result<Vec<f32>> {
    input.map((weights.rows(), weights.width), weights.width, |first, block, output| {
        matrix::apply(output, block, weights);
        check_outputs(first, block, output)
    })
}

impl Trainable for Tokenizer {
    fn kind(&self) -> &'static str {
        "tokenizer"
    }

    fn try_clone(&self) -> Result<Model> {
        let packed =
            self.packed.get().map_or_else(|| self.pack(), |weights| copied(weights))?.into();
        let (network, plain) = (self.network.clone(), OnceLock::new());
        Ok(Model::Tokenizer(Self { network, packed, plain, ..*self }))
    }

    fn network(&self) -> &Network {
        &self.network
    }

    fn seed(&self) -> u64 {
        self.seed
    }

    fn features(&self) -> VectorField {
        VectorField::Embedding
    }

    fn routes(&self) -> &Routes {
        static NONE: LazyLock<Routes> = LazyLock::new(Routes::default);
        &NONE
    }

    fn shape(&self) -> (usize, usize) {
        (self.input_dim, self.embed_dim)
    }

    fn weights(&self) -> &[f32] {
        self.packed()
    }

    fn weights_mut(&mut self) -> &mut [f32] {
        self.packed();
        self.plain.take();
        self.packed.get_mut().expect("made above")
    }

    fn adapt(&mut self, survey: &Survey) -> Result<()> {
        check_width(self.features(), survey.width.unwrap_or(0), self.shape().0)
    }

    fn mean_weight(&self, _: &Survey, _: bool) -> f64 {
        1.0
    }

    fn baseline_loss(&self, survey: &Survey) -> f64 {
        survey.energy / (survey.totals(false).rows * self.shape().0) as f64
    }

    fn averages_batches(&self) -> bool {
        true
    }

    fn targets(&self) -> Targets<'static> {
        Targets::Inputs
    }

    fn label(&self, _: &Task, _: usize) -> Label {
        Label { weight: 1.0, ..Label::default() }
    }

    fn loss_factors(&self) -> [f64; 2] {
        [2.0 / self.input_dim as f64; 2]
    }

    fn mass(&self, survey: &Survey) -> (usize, f64) {
        let rows = survey.totals(false).rows;
        (rows, rows as f64)
    }
}
