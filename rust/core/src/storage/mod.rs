//! Files: atomic replacement, and the container that models, checkpoints and optimizer state share.

mod archive;
mod replacement;

pub use archive::{Archive, Format, Tensor};
pub use replacement::{Replacement, remove_leftovers};

use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// UTF-8 text from a stream that may start with a byte-order mark.
pub(crate) fn text_reader(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Hands a file's content to `parse`, and adds the path to its errors.
pub fn parse_file<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let file = std::fs::File::open(path).map_err(Error::io(path))?;
    // SAFETY: we replace files whole and never change one in place, and the map lives only as long
    // as `parse`. As for every reader of safetensors, another program must not truncate it meanwhile.
    let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(Error::io(path))?;
    parse(&bytes).map_err(|error| error.within(path.display()))
}

/// The first field in which a saved JSON object differs from the present one.
pub(crate) fn difference(saved: &serde_json::Value, present: &serde_json::Value) -> Option<String> {
    let (key, ours) = present.as_object()?.iter().find(|&(key, ours)| saved[key] != *ours)?;
    let within = saved[key].is_object().then(|| difference(&saved[key], ours)).flatten();
    Some(within.unwrap_or_else(|| format!("{key} was {} and is now {ours}", saved[key])))
}
