//! A short linear code for embeddings.

use std::sync::{LazyLock, OnceLock};

use faer::{Accum, MatRef};

use super::input::check_outputs;
use super::matrix::{self, copied, multiply, view, view_mut};
use super::workspace::Slice;
use super::{Input, Loss, MAX_WEIGHTS, Matrix, Pass, Routes, Survey, Task, Trainable, Workspace};
use crate::data::random::{Purpose, Random};
use crate::data::{ExampleSet, VectorField};
use crate::error::ensure;
use crate::records::MAX_WIDTH;
use crate::runtime::memory::{self, Aligned};
use crate::runtime::{parallel, simd};
use crate::train::peers::{self, Shards};
use crate::{Poll, Result};

/// Part of what a seed means, so it must not change.
const WEIGHTS_PER_STREAM: usize = 8192;

/// A linear autoencoder with no bias. Its loss is the mean of (x·encoder·decoder − x)².
pub struct Tokenizer {
    seed: u64,
    input_dim: usize,
    embed_dim: usize,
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
        Ok(Self { seed, input_dim, embed_dim, packed: OnceLock::new(), plain: OnceLock::new() })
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

    /// A copy in the form for training.
    pub(super) fn try_clone(&self) -> Result<Self> {
        let packed = self.packed.get().map_or_else(|| self.pack(), |weights| copied(weights))?;
        Ok(Self { packed: packed.into(), plain: OnceLock::new(), ..*self })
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
        matrix::check_width(self.features(), survey.width.unwrap_or(0), self.shape().0)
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

    fn accumulate(
        &self,
        task: &Task,
        rows: &[usize],
        work: &mut Workspace,
        mut pass: Option<Pass>,
    ) -> Loss {
        let ((encoder, decoder), (width, embed_dim), count) =
            (self.halves(), self.shape(), rows.len());
        // The residual is x − x·E·D, so the gradient's sign is minus.
        let (mode, scale) = pass
            .as_ref()
            .map_or((Accum::Replace, 0.0), |pass| (pass.mode(), -2.0 * pass.scale / width as f32));
        work.project(&task.set, self.features(), rows, encoder);
        let gradient = pass.as_mut().map(|pass| &mut *pass.gradient);
        work.sum_for_each_slice(count, gradient, 2 * embed_dim, |slice, codes, gradient| {
            let Slice { columns, input, residual, partial, loss } = slice;
            let (residual, decoder) = (
                &mut residual[..count * columns.len()],
                decoder.subrows(columns.start, columns.len()),
            );
            // The residual is kept transposed, so that every product runs along contiguous rows.
            let (input, turned) = (&input[..residual.len()], &mut partial[..count * embed_dim]);
            matrix::transpose(residual, Matrix { values: input, width: columns.len() });
            matrix::transpose(turned, codes);
            multiply(view_mut(residual, count), Accum::Add, decoder, view(turned, count), -1.0);
            *loss = simd::dispatch(
                #[inline(always)]
                || simd::sum_by(residual, |x| x * x),
            )
            .into();
            if let Some(gradient) = gradient {
                let residual = view(residual, count).transpose();
                multiply(
                    view_mut(&mut partial[..count * embed_dim], embed_dim),
                    Accum::Replace,
                    residual,
                    decoder,
                    1.0,
                );
                multiply(
                    gradient.subcols_mut(embed_dim, embed_dim),
                    mode,
                    residual.transpose(),
                    codes.view(),
                    scale,
                );
            }
        });
        let sum = work.slices.iter().map(|slice| slice.loss).sum::<f64>() / width as f64;
        if let Some(pass) = pass {
            work.sum_for_each_slice(
                count,
                Some(pass.gradient),
                2 * embed_dim,
                |slice, code_errors, gradient| {
                    let gradient = gradient.expect("passed above").subcols_mut(0, embed_dim);
                    multiply(
                        gradient,
                        mode,
                        slice.input(count).transpose(),
                        code_errors.view(),
                        scale,
                    );
                },
            );
        }
        Loss { sum, weight: count as f64 }
    }
}
