//! Writes a set as JSON.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use super::floats::FloatArrays;
use super::{JsonLayout, cells};
use crate::data::ExampleSet;
use crate::error::ensure;
use crate::records::Record;
use crate::runtime::parallel;
use crate::storage::Replacement;
use crate::{Error, Poll, Result};

const PIECE_VALUES: usize = 48 << 10;

#[derive(Default)]
struct Piece {
    rows: Range<usize>,
    bytes: Vec<u8>,
    floats: FloatArrays,
}

/// Replaces `path` with the set, each example as serde_json writes it and then its extras.
pub fn write_json(
    set: &ExampleSet,
    path: &Path,
    layout: JsonLayout,
    gzip: bool,
    poll: Poll,
) -> Result<()> {
    ensure!(!set.is_empty(), "there are no examples to write");
    let mut keys = Vec::new();
    for extra in set.extras() {
        cells::check_writable(&extra.name, &extra.kind)?;
        keys.push(format!(",{}:", serde_json::Value::from(extra.name.as_str())));
    }
    let mut replacement = Replacement::new(path)?;
    let size = (PIECE_VALUES / (set.row_bytes() / 4 + 16)).max(1);
    let mut starts = (0..set.len()).step_by(size);
    let load = |piece: &mut Piece| {
        Ok(starts.next().map(|start| piece.rows = start..set.len().min(start + size)).is_some())
    };
    let format = |Piece { rows, bytes, floats }: &mut Piece| {
        bytes.clear();
        for row in rows.clone() {
            let example = set.get(row);
            // A borrowed array may have changed, and serde_json would write its NaN as null.
            example.validate().map_err(|error| error.within(format!("row {row}")))?;
            if layout == JsonLayout::Array {
                bytes.push(if row == 0 { b'[' } else { b',' });
            }
            let mut writer = serde_json::Serializer::with_formatter(&mut *bytes, &mut *floats);
            example.serialize(&mut writer).expect("plain data serializes");
            bytes.pop();
            for (key, extra) in keys.iter().zip(set.extras()) {
                bytes.extend_from_slice(key.as_bytes());
                cells::write(&extra.kind, set.extra_bytes(extra, row), bytes);
            }
            bytes.push(b'}');
            match layout {
                JsonLayout::Lines => bytes.push(b'\n'),
                JsonLayout::Array => bytes.extend((row + 1 == set.len()).then_some(b']')),
            }
        }
        if gzip {
            // Members packed apart make one valid gzip file, as with pigz or bgzip.
            let mut encoder = GzEncoder::new(Vec::new(), Compression::new(3));
            *bytes = encoder
                .write_all(bytes)
                .and_then(|()| encoder.finish())
                .map_err(Error::io(path))?;
        }
        Ok(())
    };
    parallel::pipeline(poll, load, format, |piece| {
        replacement.append(&piece.bytes).map_err(Error::io(path))
    })?;
    replacement.commit()
}
