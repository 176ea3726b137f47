//! A model as an [`Archive`].

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::layers::Evidence;
use super::{Layers, Model, Moments, Router, Routes, Scorer, Tokenizer, kizzasi};
use crate::Result;
use crate::data::VectorField;
use crate::error::ensure;
use crate::network::matrix::{self, Matrix, view, view_mut};
use crate::records::check_finite;
use crate::runtime::memory::Aligned;
use crate::storage::{Archive, Format, Tensor};

const CENTRE: &str = "centre";
const SCALING: &str = "scaling";
const EVIDENCE: &str = "evidence";
/// What is assumed of a version 1 file, which does not say.
const UNKNOWN_EVIDENCE: Evidence = Evidence { rows: 1000.0, penalty: 0.0, noise: 0.0 };

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layer {
    seed: u64,
    features: VectorField,
    /// 0 before training.
    input_dim: usize,
    routes: Vec<String>,
    /// Of the inputs, whose mean is a tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    spread: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    hidden: Vec<usize>,
}

/// All of a model but its tensors.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Description {
    Tokenizer { seed: u64, input_dim: usize, embed_dim: usize },
    Router { layer: Layer },
    Scorer { layer: Layer, unit: f32 },
}

/// The part of the content that model files and checkpoints share.
#[derive(Serialize, Deserialize)]
struct Content {
    model: Description,
}

impl Layer {
    fn of(layer: &Layers) -> Self {
        Self {
            seed: layer.seed,
            features: layer.features,
            input_dim: layer.shape().0,
            routes: layer.routes.to_vec(),
            spread: layer.inputs.as_ref().map(|inputs| inputs.spread),
            hidden: layer.hidden.to_vec(),
        }
    }

    /// Fills in a model's untrained layers.
    fn restore(self, layer: &mut Layers, archive: &Archive) -> Result<()> {
        if self.input_dim > 0 {
            let outputs = self.routes.len().max(1);
            let count = layer.lay_out(self.input_dim, outputs)?;
            let mut parts = Vec::new();
            for (at, one) in layer.network.layers.iter().enumerate() {
                let [weights, bias] = tensor_names(at, self.hidden.len());
                parts.push(archive.floats(&weights, &one.shape)?);
                parts.push(archive.floats(&bias, &one.shape[1..])?);
            }
            layer.weights = Aligned::zeroed(count)?;
            for (one, [weights, bias]) in layer.network.layers.iter().zip(parts.as_chunks().0) {
                let (ours, rest) = layer.weights[one.weights.offset..].split_at_mut(weights.len());
                match one.is_transposed {
                    true => matrix::copy(
                        view_mut(ours, one.stride),
                        view(weights, bias.len()).transpose(),
                    ),
                    false => ours.copy_from_slice(weights),
                }
                rest[..bias.len()].copy_from_slice(bias);
            }
            check_finite("weights", &layer.weights)?;
            layer.routes = Routes::new(self.routes)?;
            if archive.tensors.contains_key(SCALING) {
                let columns = archive.floats(SCALING, &[self.input_dim, 2])?;
                check_finite(SCALING, &columns)?;
                layer.standardize(columns.as_chunks().0);
            }
            if let Some(spread) = self.spread {
                let mean = archive.floats(CENTRE, &[self.input_dim])?.into_owned();
                check_finite(CENTRE, &mean)?;
                ensure!(spread >= 0.0, "the inputs' spread is {spread}");
                layer.inputs = Some(Moments { mean, spread }.into());
            }
            layer.evidence = vec![UNKNOWN_EVIDENCE; outputs];
            if archive.tensors.contains_key(EVIDENCE) {
                let values = archive.floats(EVIDENCE, &[outputs, 3])?;
                let is_valid = values.iter().all(|value| (0.0..=f32::MAX).contains(value));
                ensure!(is_valid, "{EVIDENCE} is negative or not finite");
                layer.evidence.copy_from_slice(bytemuck::cast_slice(&values));
            }
        }
        Ok(())
    }
}

/// The names of a layer's weights and biases, in a model with so many hidden layers.
fn tensor_names(layer: usize, hidden: usize) -> [String; 2] {
    ["weights", "bias"]
        .map(|name| if layer < hidden { format!("hidden.{layer}.{name}") } else { name.into() })
}

impl Layers {
    fn store<'a>(&'a self, mut put: impl FnMut(&str, &[usize], Cow<'a, [f32]>)) -> Result<()> {
        for (at, layer) in self.network.layers.iter().enumerate() {
            let (names, (weights, bias)) =
                (tensor_names(at, self.hidden.len()), self.weights_and_bias(layer)?);
            put(&names[0], &layer.shape, weights);
            put(&names[1], &[bias.len()], bias.into());
        }
        if self.is_trained() {
            put(EVIDENCE, &[self.evidence.len(), 3], bytemuck::cast_slice(&self.evidence).into());
        }
        if let Some(moments) = &self.inputs {
            put(CENTRE, &[moments.mean.len()], (&moments.mean).into());
        }
        if let Some(columns) = self.scaling() {
            put(SCALING, &[columns.len(), 2], columns.as_flattened().into());
        }
        Ok(())
    }
}

impl Model {
    pub(crate) fn description(&self) -> Description {
        let (input_dim, embed_dim) = self.shape();
        match self {
            Self::Tokenizer(_) => {
                Description::Tokenizer { seed: self.seed(), input_dim, embed_dim }
            }
            Self::Router(model) => Description::Router { layer: Layer::of(&model.layers) },
            Self::Scorer(model) => {
                Description::Scorer { layer: Layer::of(&model.layers), unit: model.unit }
            }
        }
    }

    /// A hash of all that version 1 knew of a model, so that its checkpoints still match.
    pub(crate) fn checksum(&self) -> Result<String> {
        let (mut model, mut tensors) = (self.description(), self.try_archive()?.tensors);
        if let Description::Router { layer } | Description::Scorer { layer, .. } = &mut model {
            layer.spread = None;
        }
        tensors.retain(|name, _| name != EVIDENCE && name != CENTRE);
        Ok(Archive { tensors, ..Archive::new(Format::Model, &Content { model }) }.checksum())
    }

    /// As [`try_archive`](Self::try_archive), but panics if memory has run out.
    pub fn archive(&self) -> Archive<'_> {
        self.try_archive().expect("memory for a second form of the weights")
    }

    /// The content of a model file.
    pub fn try_archive(&self) -> Result<Archive<'_>> {
        let mut archive = Archive::new(Format::Model, &Content { model: self.description() });
        let mut put = |name: &str, shape: &[usize], values| {
            archive.tensors.insert(name.into(), Tensor::floats(shape, values));
        };
        let (inputs, outputs) = self.shape();
        match self {
            Self::Tokenizer(model) => {
                let [encoder, decoder] = model.matrices()?;
                put("encoder", &[inputs, outputs], encoder.values.into());
                put("decoder", &[outputs, inputs], decoder.values.into());
            }
            Self::Router(model) => model.layers.store(put)?,
            Self::Scorer(model) => {
                if model.layers.is_trained() {
                    put("offsets", &[outputs], (&model.offsets).into());
                }
                model.layers.store(put)?;
            }
        }
        Ok(archive)
    }

    /// The model of a model file, or the latest one of a checkpoint.
    pub fn from_archive(archive: &Archive) -> Result<Self> {
        if archive.format != Format::Checkpoint {
            archive.expect(Format::Model)?;
        }
        Ok(match archive.content::<Content>()?.model {
            Description::Tokenizer { seed, input_dim, embed_dim } => {
                let encoder = Matrix {
                    values: &archive.floats("encoder", &[input_dim, embed_dim])?,
                    width: embed_dim,
                };
                let decoder = Matrix {
                    values: &archive.floats("decoder", &[embed_dim, input_dim])?,
                    width: input_dim,
                };
                Self::Tokenizer(Tokenizer::from_weights(encoder, decoder, seed)?)
            }
            Description::Router { layer } => {
                ensure!(
                    layer.input_dim == 0 || !layer.routes.is_empty(),
                    "the router has no routes"
                );
                let mut model = Router::new(layer.seed, layer.features, &layer.hidden)?;
                layer.restore(&mut model.layers, archive)?;
                Self::Router(model)
            }
            Description::Scorer { layer, unit } => {
                ensure!(unit > 0.0 && unit.is_finite(), "the scorer's unit is {unit}");
                let mut model = Scorer::new(layer.seed, layer.features, &layer.hidden)?;
                layer.restore(&mut model.layers, archive)?;
                if model.layers.is_trained() {
                    model.offsets = archive.floats("offsets", &[model.layers.shape().1])?.into();
                }
                check_finite("offsets", &model.offsets)?;
                Self::Scorer(Scorer { unit, ..model })
            }
        })
    }

    /// Reads a model file, a checkpoint, or a kizzasi-tokenizer checkpoint.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::with_archive(bytes).map(|(model, _)| model)
    }

    /// As [`from_bytes`](Self::from_bytes), with the archive if the file is one.
    pub(crate) fn with_archive(bytes: &[u8]) -> Result<(Self, Option<Archive<'_>>)> {
        if kizzasi::is_its_format(bytes) {
            return Ok((Self::Tokenizer(kizzasi::parse(bytes)?), None));
        }
        let archive = Archive::from_bytes(bytes)?;
        Ok((Self::from_archive(&archive)?, Some(archive)))
    }
}
