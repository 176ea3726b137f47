//! A safetensors file with a format name, a version and a checksum.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hasher;
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use twox_hash::XxHash3_64;

use super::Replacement;
use crate::Result;
use crate::error::{choice, ensure, invalid};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are stored as they lie in memory");

/// One key, because safetensors writes several in a random order.
const KEY: &str = "ferrostep";

choice! {
    /// What an archive holds.
    Format for "format" {
        /// A model's weights, and the state of its updates.
        Model = "model",
        /// A training run's whole state.
        Checkpoint = "checkpoint",
        /// An optimizer's state.
        Optimizer = "optimizer",
    }
}

impl Format {
    /// The version that this release writes.
    pub fn version(self) -> u64 {
        match self {
            Self::Model | Self::Checkpoint => 3,
            Self::Optimizer => 2,
        }
    }

    /// Refuses a version that this release cannot read.
    pub fn check_version(self, version: u64) -> Result<()> {
        ensure!(
            (1..=self.version()).contains(&version),
            "{} format version {version} is not one that this release reads (up to {}); \
             a newer ferrostep may",
            self.name(),
            self.version()
        );
        Ok(())
    }
}

/// An array in an archive.
#[derive(Clone)]
pub struct Tensor<'a> {
    /// The type of its values.
    pub dtype: Dtype,
    /// Its size along each axis.
    pub shape: Vec<usize>,
    /// Its values, row-major and little-endian.
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> Tensor<'a> {
    /// From a safetensors type name, such as `F32`, and bytes that must fit the shape.
    pub fn from_parts(dtype: &str, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let dtype = serde_json::from_value(dtype.into())
            .map_err(|_| invalid!("its type, {dtype}, is not supported"))?;
        TensorView::new(dtype, shape.into(), bytes).map_err(|error| invalid!("{error}"))?;
        Ok(Self { dtype, shape: shape.into(), bytes: bytes.into() })
    }

    /// Over f32 values that must fit the shape.
    pub fn borrowed(shape: &[usize], values: &'a [f32]) -> Self {
        Self { dtype: Dtype::F32, shape: shape.into(), bytes: bytemuck::cast_slice(values).into() }
    }

    /// The same, for values that may have been made for it.
    pub fn floats(shape: &[usize], values: Cow<'a, [f32]>) -> Self {
        match values {
            Cow::Borrowed(values) => Self::borrowed(shape, values),
            Cow::Owned(values) => Self {
                bytes: bytemuck::cast_slice(&values).to_vec().into(),
                ..Self::borrowed(shape, &[])
            },
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: Format,
    version: u64,
    checksum: String,
    content: Box<RawValue>,
}

/// A description in JSON and named tensors.
pub struct Archive<'a> {
    /// What it holds.
    pub format: Format,
    /// JSON text.
    pub content: String,
    /// By name.
    pub tensors: BTreeMap<String, Tensor<'a>>,
}

impl<'a> Archive<'a> {
    /// With this description, and no tensor yet.
    pub fn new(format: Format, content: &impl Serialize) -> Self {
        let content = serde_json::to_string(content).expect("plain data serializes");
        Self { format, content, tensors: BTreeMap::new() }
    }

    /// The description, parsed.
    pub fn content<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.content)
            .map_err(|error| invalid!("damaged {} description: {error}", self.format.name()))
    }

    /// Refuses an archive of another format.
    pub fn expect(&self, format: Format) -> Result<()> {
        let (found, wanted) = (self.format.name(), format.name());
        ensure!(self.format == format, "this is a ferrostep {found} file, not a {wanted} file");
        Ok(())
    }

    /// The bytes of a tensor that must have this type and shape.
    pub fn tensor(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<&[u8]> {
        let tensor = self.tensors.get(name).ok_or_else(|| invalid!("{name} is missing"))?;
        ensure!(
            tensor.dtype == dtype && tensor.shape == shape,
            "{name} is {} {:?}, expected {dtype} {shape:?}",
            tensor.dtype,
            tensor.shape
        );
        Ok(&tensor.bytes)
    }

    /// The values of an f32 tensor that must have this shape.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Cow<'_, [f32]>> {
        let bytes = self.tensor(name, Dtype::F32, shape)?;
        Ok(bytemuck::try_cast_slice(bytes)
            .map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed))
    }

    /// A hash of the description and of every tensor.
    pub fn checksum(&self) -> String {
        let mut hasher = XxHash3_64::new();
        hasher.write(self.format.name().as_bytes());
        hasher.write(self.content.as_bytes());
        for (name, tensor) in &self.tensors {
            let shape: String = tensor.shape.iter().map(|size| format!("{size},")).collect();
            hasher.write(format!("\0{name}\0{}\0{shape}\0", tensor.dtype).as_bytes());
            hasher.write(&tensor.bytes);
        }
        format!("{:016x}", hasher.finish())
    }

    /// The checksum in a file. From version 3 on it names the version, which damage could lower.
    fn seal(&self, version: u64) -> String {
        if version < 3 { self.checksum() } else { format!("{version}:{}", self.checksum()) }
    }

    /// The file's header, and the tensors that follow it.
    fn lay_out(&self) -> (Vec<u8>, Vec<&[u8]>) {
        let mut tensors: Vec<_> = self.tensors.iter().collect();
        // Wide types first, so that every tensor is aligned.
        tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.bitsize()));
        let mut end = 0;
        let infos = tensors.iter().map(|&(name, Tensor { dtype, shape, bytes })| {
            end += bytes.len();
            let data_offsets = (end - bytes.len(), end);
            (name.clone(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets })
        });
        let envelope = Envelope {
            format: self.format,
            version: self.format.version(),
            checksum: self.seal(self.format.version()),
            content: RawValue::from_string(self.content.clone()).expect("content is JSON"),
        };
        let envelope = serde_json::to_string(&envelope).expect("plain data serializes");
        let metadata =
            Metadata::new(Some(HashMap::from([(KEY.into(), envelope)])), infos.collect());
        let mut json = serde_json::to_vec(&metadata.expect("shapes match their data"))
            .expect("plain data serializes");
        json.resize(json.len().next_multiple_of(8), b' ');
        let header = [&(json.len() as u64).to_le_bytes()[..], &json].concat();
        (header, tensors.iter().map(|(_, tensor)| &*tensor.bytes).collect())
    }

    /// The whole file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.with_bytes(|len, fill| {
            let mut bytes = vec![0; len];
            fill(&mut bytes);
            bytes
        })
    }

    /// Has `with(length, fill)` make room for the whole file, which `fill` then writes there.
    pub fn with_bytes<T>(&self, with: impl FnOnce(usize, &dyn Fn(&mut [u8])) -> T) -> T {
        let (header, mut parts) = self.lay_out();
        parts.insert(0, &header);
        with(parts.iter().map(|part| part.len()).sum(), &|mut room| {
            for part in &parts {
                room.split_off_mut(..part.len()).expect("room for all").copy_from_slice(part);
            }
        })
    }

    /// Writes the file, atomically.
    pub fn save(&self, path: &Path) -> Result<()> {
        let (header, parts) = self.lay_out();
        Replacement::write(path, [&header[..]].into_iter().chain(parts))
    }

    /// Reads a file, and checks its version and its checksum.
    pub fn from_bytes(bytes: &'a [u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: Format,
            version: u64,
        }
        let unreadable = |error| invalid!("damaged, or not a ferrostep file ({error})");
        let (header_len, metadata) = SafeTensors::read_metadata(bytes).map_err(unreadable)?;
        let text = metadata.metadata().as_ref().and_then(|entries| entries.get(KEY));
        let text =
            text.ok_or_else(|| invalid!("a safetensors file, but not one of ferrostep's"))?;
        let damaged = |error| invalid!("damaged header, or from a newer ferrostep ({error})");
        let Versioned { format, version } = serde_json::from_str(text).map_err(damaged)?;
        format.check_version(version)?;
        let envelope: Envelope = serde_json::from_str(text).map_err(damaged)?;
        // `read_metadata` has checked that the tensors fill the rest of the file.
        let data = &bytes[size_of::<u64>() + header_len..];
        let tensors = metadata.tensors().into_iter().map(|(name, info)| {
            let bytes = data[info.data_offsets.0..info.data_offsets.1].into();
            (name, Tensor { dtype: info.dtype, shape: info.shape.clone(), bytes })
        });
        let archive =
            Self { format, content: envelope.content.get().into(), tensors: tensors.collect() };
        let is_whole = cfg!(fuzzing) || archive.seal(version) == envelope.checksum;
        ensure!(is_whole, "damaged: the checksum does not match");
        Ok(archive)
    }
}
