//! The checkpoint files of the kizzasi-tokenizer crate.
//!
//! Numbers are little-endian u32, and each byte string follows its length. First comes the JSON
//! metadata; then, to the end, tensors: name, rank, dimensions, and row-major f32 data.

use std::collections::HashMap;
use std::path::Path;
use std::time::SystemTime;

use serde::Deserialize;

use super::{Tokenizer, Trainable};
use crate::Result;
use crate::error::{ensure, invalid};
use crate::network::Matrix;
use crate::storage::Replacement;

const MODEL_TYPE: &str = "TrainableContinuousTokenizer";

#[derive(Deserialize)]
struct Metadata {
    model_type: String,
    input_dim: usize,
    embed_dim: usize,
}

/// In a safetensors file this byte is the high half of a length, so 0.
pub(super) fn is_its_format(bytes: &[u8]) -> bool {
    bytes.get(4) == Some(&b'{')
}

/// Lengths are only ever used to cut the input, so a false one allocates nothing.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0
            .split_off(..len)
            .ok_or_else(|| invalid!("the kizzasi checkpoint is truncated or damaged"))
    }

    fn number(&mut self) -> Result<usize> {
        Ok(bytemuck::pod_read_unaligned::<u32>(self.take(4)?) as usize)
    }

    fn counted(&mut self, item_size: usize) -> Result<&'a [u8]> {
        let count = self.number()?;
        self.take(count.saturating_mul(item_size))
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Tokenizer> {
    let mut reader = Reader(bytes);
    let Metadata { model_type, input_dim, embed_dim } = serde_json::from_slice(reader.counted(1)?)
        .map_err(|error| invalid!("the kizzasi checkpoint's metadata is damaged: {error}"))?;
    ensure!(model_type == MODEL_TYPE, "the checkpoint holds a {model_type:?}, not a {MODEL_TYPE}");
    let mut tensors = HashMap::new();
    while !reader.0.is_empty() {
        let (name, shape, data) = (reader.counted(1)?, reader.counted(4)?, reader.counted(1)?);
        ensure!(
            tensors.insert(name, (shape, data)).is_none(),
            "the checkpoint holds a tensor twice"
        );
    }
    let tensor = |name: &str, expected: [usize; 2]| {
        let &(shape, data) =
            tensors.get(name.as_bytes()).ok_or_else(|| invalid!("the checkpoint has no {name}"))?;
        let shape = shape.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size) as usize);
        let size = expected[0].saturating_mul(expected[1]).saturating_mul(4);
        ensure!(
            shape.eq(expected) && data.len() == size,
            "the {name} does not have the shape {expected:?} that the metadata gives"
        );
        Ok(bytemuck::pod_collect_to_vec::<u8, f32>(data))
    };
    let encoder = Matrix { values: &tensor("encoder", [input_dim, embed_dim])?, width: embed_dim };
    let decoder = Matrix { values: &tensor("decoder", [embed_dim, input_dim])?, width: input_dim };
    Tokenizer::from_weights(encoder, decoder, 0)
}

impl Tokenizer {
    /// Writes a file that `TrainableContinuousTokenizer::load_checkpoint` opens.
    pub fn export_kizzasi(&self, path: &Path) -> Result<()> {
        let ((input_dim, embed_dim), [encoder, decoder]) = (self.shape(), self.matrices()?);
        let now = humantime::format_rfc3339(SystemTime::now()).to_string();
        let metadata = serde_json::json!({
            "version": {"major": 1, "minor": 0, "patch": 0},
            "model_type": MODEL_TYPE,
            "created_at": now,
            "modified_at": now,
            "input_dim": input_dim,
            "embed_dim": embed_dim,
            "training_config": null,
            "metrics": null,
            "custom": {},
        });
        let (metadata, mut bytes) = (metadata.to_string(), Vec::new());
        crate::runtime::memory::reserve(
            &mut bytes,
            metadata.len() + 8 * encoder.values.len() + 100,
        )?;
        // `MAX_WEIGHTS` keeps every length within u32.
        let mut put = |count: usize, items: &[u8]| {
            bytes.extend((count as u32).to_le_bytes());
            bytes.extend(items);
        };
        put(metadata.len(), metadata.as_bytes());
        for (name, shape, values) in [
            ("encoder", [input_dim, embed_dim], encoder.values),
            ("decoder", [embed_dim, input_dim], decoder.values),
        ] {
            put(name.len(), name.as_bytes());
            put(shape.len(), bytemuck::bytes_of(&shape.map(|size| size as u32)));
            put(values.len() * 4, bytemuck::cast_slice(values));
        }
        Replacement::write(path, [&bytes[..]])
    }
}
