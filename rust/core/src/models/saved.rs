//! A model as an [`Archive`].

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Linear, Matrix, Model, Router, Scorer, Tokenizer, kizzasi};
use crate::Result;
use crate::data::VectorField;
use crate::error::ensure;
use crate::records::check_finite;
use crate::storage::{self, Archive, Format, Tensor};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layer {
    seed: u64,
    features: VectorField,
    /// 0 before training.
    input_dim: usize,
    routes: Vec<String>,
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
            routes: layer.routes.clone(),
        }
    }

    fn restore(self, archive: &Archive) -> Result<Linear> {
        let mut layer = Linear::new(self.seed, self.features)?;
        ensure!(self.routes.is_sorted_by(|a, b| a < b), "the routes are not sorted and distinct");
        if self.input_dim > 0 {
            let outputs = self.routes.len().max(1);
            let weights = [
                archive.floats("weights", &[self.input_dim, outputs])?,
                archive.floats("bias", &[outputs])?,
            ]
            .concat();
            check_finite("weights", &weights)?;
            (layer.routes, layer.weights) = (self.routes, weights[..].into());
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

    pub fn archive(&self) -> Archive<'_> {
        let mut archive = Archive::new(Format::Model, &Content { model: self.description() });
        let mut put = |name: &str, tensor| archive.tensors.insert(name.into(), tensor);
        let (inputs, outputs) = self.shape();
        match self {
            Self::Tokenizer(model) => {
                put("encoder", Tensor::borrowed(&[inputs, outputs], model.encoder().values));
                put("decoder", Tensor::borrowed(&[outputs, inputs], model.decoder().values));
            }
            Self::Router(Router { layer }) | Self::Scorer(Scorer { layer, .. })
                if layer.is_trained() =>
            {
                let (weights, bias) = layer.weights_and_bias();
                put("weights", Tensor::borrowed(&[inputs, outputs], weights));
                put("bias", Tensor::borrowed(&[outputs], bias));
                if let Self::Scorer(model) = self {
                    put("offsets", Tensor::borrowed(&[outputs], &model.offsets));
                }
            }
            _ => {}
        }
        archive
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
        if kizzasi::is_its_format(bytes) {
            return kizzasi::parse(bytes).map(Self::Tokenizer);
        }
        Self::from_archive(&Archive::from_bytes(bytes)?)
    }

    /// As [`from_bytes`](Self::from_bytes). `path` may also be a checkpoint folder.
    pub fn load(path: &Path) -> Result<Self> {
        let checkpoint = path.join(crate::train::CHECKPOINT_FILE);
        storage::parse_file(if path.is_dir() { &checkpoint } else { path }, Self::from_bytes)
    }
}
