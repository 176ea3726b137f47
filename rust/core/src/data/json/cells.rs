//! An extra's value on one row, from and to JSON.

use std::io::Write;

use serde_json::value::RawValue;

use crate::Result;
use crate::data::builder::Cell;
use crate::data::extras::{Kind, Shape};
use crate::data::number::{Family, Number, Real};
use crate::error::{ensure, invalid};
use crate::records::skip_space;

/// The most axes of one row. With the rows' own, it is what every NumPy allows.
const MAX_AXES: usize = 31;

/// Reads the numbers in a value that is known to be sound JSON.
#[derive(Default)]
pub(super) struct CellReader {
    values: Vec<Real>,
    /// The length of the lists at each depth, once one has ended.
    lengths: Vec<Option<usize>>,
    /// How deep the values lie, and whether they are true and false, once one has been met.
    leaves: Option<(usize, bool)>,
}

impl CellReader {
    /// Integers are int64, or uint64 if they need it. With a fraction or a null among them they are
    /// float64.
    pub fn read(&mut self, value: Option<&RawValue>, cell: &mut Cell) -> Result<()> {
        let json = value.map_or("null", RawValue::get);
        cell.bytes.clear();
        if json == "null" {
            cell.kind = Kind::Null;
        } else if let Some(inner) = json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            cell.kind = Kind::Text;
            if inner.contains('\\') {
                let text: String = serde_json::from_str(json)
                    .map_err(|_| invalid!("the text is not valid Unicode"))?;
                cell.bytes.extend_from_slice(text.as_bytes());
            } else {
                cell.bytes.extend_from_slice(inner.as_bytes());
            }
        } else {
            self.numbers(json, cell)?;
        }
        Ok(())
    }

    fn numbers(&mut self, json: &str, cell: &mut Cell) -> Result<()> {
        self.values.clear();
        self.lengths.clear();
        self.leaves = None;
        self.value(json, 0, 0)?;
        let (depth, are_bools) = self.leaves.unwrap_or((self.lengths.len(), false));
        ensure!(depth == self.lengths.len(), "the lists differ in depth");
        let number = Number::widest(self.values.iter().map(|value| match value {
            Real::Float(_) => Number::F64,
            Real::Integer(value) if *value > i64::MAX.into() => Number::U64,
            Real::Integer(_) => Number::I64,
        }));
        for &value in &self.values {
            match value {
                Real::Integer(value) if are_bools => cell.bytes.push(value as u8),
                _ => cell.bytes.extend(number.exactly(value)?),
            }
        }
        let shape = Shape::from_iter(self.lengths.iter().flatten().copied());
        cell.kind = Kind::Numbers(if are_bools { Number::BOOL } else { number }, shape);
        Ok(())
    }

    /// Reads the value at `at`, and says where it ends.
    fn value(&mut self, json: &str, at: usize, depth: usize) -> Result<usize> {
        let bytes = json.as_bytes();
        if bytes[at] != b'[' {
            return self.leaf(&json[at..], depth).map(|len| at + len);
        }
        ensure!(depth < MAX_AXES, "nested deeper than the limit of {MAX_AXES} lists");
        self.lengths.resize(self.lengths.len().max(depth + 1), None);
        let (mut at, mut len) = (skip_space(bytes, at + 1), 0);
        while bytes[at] != b']' {
            at = skip_space(bytes, self.value(json, at, depth + 1)?);
            at = skip_space(bytes, at + usize::from(bytes[at] == b','));
            len += 1;
        }
        ensure!(*self.lengths[depth].get_or_insert(len) == len, "the lists differ in length");
        Ok(at + 1)
    }

    fn leaf(&mut self, json: &str, depth: usize) -> Result<usize> {
        ensure!(!json.starts_with(['"', '{']), "it must hold text, numbers, or lists of numbers");
        let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let token = &json[..json.bytes().take_while(is_part).count()];
        let leaves = (depth, matches!(token, "true" | "false"));
        ensure!(*self.leaves.get_or_insert(leaves) == leaves, "the list mixes kinds of values");
        self.values.push(match token {
            "true" | "false" => Real::Integer((token == "true").into()),
            "null" => Real::Float(f64::NAN),
            _ if token.contains(['.', 'e', 'E']) => Real::Float(token.parse().expect("sound JSON")),
            _ => Real::Integer(
                token.parse().map_err(|_| invalid!("the integer has too many digits"))?,
            ),
        });
        Ok(token.len())
    }
}

/// Refuses a kind that JSON has no numbers for.
pub(super) fn check_writable(name: &str, kind: &Kind) -> Result<()> {
    if let Kind::Numbers(number, _) = kind {
        ensure!(
            number.is_real() || number.family == Family::Bool,
            "{name}: JSON cannot hold {number}; write Parquet or Arrow"
        );
    }
    Ok(())
}

/// Writes each number's exact value, since the reader cannot know its type.
pub(super) fn write(kind: &Kind, bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    let written = match (kind, bytes) {
        (_, None) => out.write_all(b"null"),
        (Kind::Numbers(number, shape), Some(bytes)) => write_numbers(*number, shape, bytes, out),
        (_, Some(text)) => {
            serde_json::to_writer(out, &String::from_utf8_lossy(text)).map_err(Into::into)
        }
    };
    written.expect("a vector takes any bytes");
}

fn write_numbers(
    number: Number,
    shape: &[usize],
    bytes: &[u8],
    out: &mut Vec<u8>,
) -> std::io::Result<()> {
    if let [len, inner @ ..] = shape {
        let size = bytes.len().checked_div(*len).unwrap_or(0);
        out.push(b'[');
        for item in 0..*len {
            out.extend((item > 0).then_some(b','));
            write_numbers(number, inner, &bytes[item * size..][..size], out)?;
        }
        return out.write_all(b"]");
    }
    match number.read(bytes) {
        Real::Integer(value) if number.family == Family::Bool => write!(out, "{}", value != 0),
        Real::Integer(value) => Ok(serde_json::to_writer(out, &value)?),
        // JSON has no word for infinity, but this number rounds to it.
        Real::Float(value) if value.is_infinite() => write!(out, "{}e999", value.signum()),
        // NaN becomes null.
        Real::Float(value) => Ok(serde_json::to_writer(out, &value)?),
    }
}
