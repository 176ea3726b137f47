//! A model as an [`Archive`].

use serde::{Deserialize, Serialize};

use super::linear::Evidence;
use super::{Linear, Matrix, Model, Moments, Router, Routes, Scorer, Tokenizer, kizzasi};
use crate::Result;
use crate::data::VectorField;
use crate::error::ensure;
use crate::records::check_finite;
use crate::runtime::memory::Aligned;
use crate::storage::{Archive, Format, Tensor};

const CENTRE: &str = "centre";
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
    fn of(layer: &Linear) -> Self {
        Self {
            seed: layer.seed,
            features: layer.features,
            input_dim: layer.shape().0,
            routes: layer.routes.to_vec(),
            spread: layer.inputs.as_ref().map(|inputs| inputs.spread),
        }
    }

    fn restore(self, archive: &Archive) -> Result<Linear> {
        let mut layer = Linear::new(self.seed, self.features)?;
        if self.input_dim > 0 {
            let outputs = self.routes.len().max(1);
            let weights = archive.floats("weights", &[self.input_dim, outputs])?;
            layer.weights = Aligned::zeroed(weights.len() + outputs)?;
            layer.weights[..weights.len()].copy_from_slice(&weights);
            layer.weights[weights.len()..].copy_from_slice(&archive.floats("bias", &[outputs])?);
            check_finite("weights", &layer.weights)?;
            layer.routes = Routes::new(self.routes)?;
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
        Ok(layer)
    }
}

impl Model {
    pub(crate) fn description(&self) -> Description {
        let (input_dim, embed_dim) = self.shape();
        match self {
            Self::Tokenizer(_) => {
                Description::Tokenizer { seed: self.seed(), input_dim, embed_dim }
            }
            Self::Router(model) => Description::Router { layer: Layer::of(&model.layer) },
            Self::Scorer(model) => {
                Description::Scorer { layer: Layer::of(&model.layer), unit: model.unit }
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
        let mut put = |name: &str, tensor| archive.tensors.insert(name.into(), tensor);
        let (inputs, outputs) = self.shape();
        match self {
            Self::Tokenizer(model) => {
                let [encoder, decoder] = model.matrices()?;
                put("encoder", Tensor::borrowed(&[inputs, outputs], encoder.values));
                put("decoder", Tensor::borrowed(&[outputs, inputs], decoder.values));
            }
            Self::Router(Router { layer }) | Self::Scorer(Scorer { layer, .. })
                if layer.is_trained() =>
            {
                let (weights, bias) = layer.weights_and_bias();
                put("weights", Tensor::borrowed(&[inputs, outputs], weights));
                put("bias", Tensor::borrowed(&[outputs], bias));
                put(
                    EVIDENCE,
                    Tensor::borrowed(&[outputs, 3], bytemuck::cast_slice(&layer.evidence)),
                );
                if let Some(moments) = &layer.inputs {
                    put(CENTRE, Tensor::borrowed(&[inputs], &moments.mean));
                }
                if let Self::Scorer(model) = self {
                    put("offsets", Tensor::borrowed(&[outputs], &model.offsets));
                }
            }
            _ => {}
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
                Self::Router(Router { layer: layer.restore(archive)? })
            }
            Description::Scorer { layer, unit } => {
                ensure!(unit > 0.0 && unit.is_finite(), "the scorer's unit is {unit}");
                let layer = layer.restore(archive)?;
                let offsets = if layer.is_trained() {
                    archive.floats("offsets", &[layer.shape().1])?.into()
                } else {
                    Vec::new()
                };
                check_finite("offsets", &offsets)?;
                Self::Scorer(Scorer { layer, offsets, unit })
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
