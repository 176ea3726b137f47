//! Reads records with serde_json: kind to files that leave fields out, strict about likely mistakes.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::Record;
use crate::Result;
use crate::error::invalid;

/// The longest JSON text of one record.
pub const MAX_RECORD_BYTES: usize = 64 << 20;

/// Other libraries' names for our fields.
const SYNONYMS: [(&str, &str); 10] = [
    ("lr", "learning_rate"),
    ("wd", "weight_decay"),
    ("decay", "weight_decay"),
    ("betas", "beta1"),
    ("b1", "beta1"),
    ("b2", "beta2"),
    ("epsilon", "eps"),
    ("epochs", "num_epochs"),
    ("num_epochs", "epochs"),
    ("patience", "early_stopping_patience"),
];

/// A message about an unknown key that names the nearest field.
pub fn suggest(key: &str, fields: &[&str]) -> String {
    let key: String = key.chars().take(80).collect();
    let plain = key.trim().to_lowercase();
    let synonym = SYNONYMS.iter().find(|(other, ours)| *other == plain && fields.contains(ours));
    let likeness = |field: &str| strsim::jaro_winkler(&plain, field);
    let nearest = fields.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match synonym.map(|pair| pair.1).or(nearest.filter(|field| likeness(field) > 0.8)) {
        Some(field) => format!("unknown field {key:?}; did you mean {field:?}?"),
        None => format!("unknown field {key:?}; the fields are {}", fields.join(", ")),
    }
}

/// serde_json's message without its position.
pub(super) fn without_position(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&position).into()
}

/// What is wrong, with the text that serde_json could not read.
pub(super) fn explain(error: &serde_json::Error, json: &[u8]) -> String {
    let (line, column, message) = (error.line(), error.column(), without_position(error));
    let mut line_starts =
        std::iter::once(0).chain(memchr::memchr_iter(b'\n', json).map(|at| at + 1));
    let at = line_starts.nth(line.saturating_sub(1)).unwrap_or(0) + column.saturating_sub(1);
    let rest = json.get(at..json.len().min(at + 30)).unwrap_or_default();
    if json.trim_ascii_start().is_empty() {
        "the text is empty".into()
    } else if rest.starts_with(b"NaN") || rest.starts_with(b"Infinity") {
        "NaN and infinity are not allowed".into()
    } else if error.is_syntax() && message.starts_with("expected") {
        let found = String::from_utf8_lossy(rest);
        format!("not JSON: {message}, found {:?}", found.lines().next().unwrap_or_default())
    } else {
        message.chars().take(300).collect()
    }
}

/// A count, which tools that have only floats write as `100.0`.
#[derive(Deserialize)]
#[serde(try_from = "serde_json::Number")]
struct Count(usize);

impl TryFrom<serde_json::Number> for Count {
    type Error = String;

    fn try_from(number: serde_json::Number) -> std::result::Result<Self, String> {
        let exact = number.as_f64().filter(|x| x.fract() == 0.0 && (0.0..9e15).contains(x));
        let count = number.as_u64().or(exact.map(|x| x as u64)).and_then(|x| x.try_into().ok());
        count
            .map(Self)
            .ok_or_else(|| format!("expected a whole number from 0 to 2^64 - 1, got {number}"))
    }
}

pub(super) fn count<'de, D: Deserializer<'de>>(reader: D) -> std::result::Result<usize, D::Error> {
    Count::deserialize(reader).map(|count| count.0)
}

pub(super) fn optional_count<'de, D: Deserializer<'de>>(
    reader: D,
) -> std::result::Result<Option<usize>, D::Error> {
    Ok(Option::<Count>::deserialize(reader)?.map(|count| count.0))
}

pub(super) fn parse_config<T: Record + DeserializeOwned>(json: &[u8]) -> Result<T> {
    // Parsing for the values goes first: its errors name the field.
    let reader = &mut serde_json::Deserializer::from_slice(json);
    let located = |error: &serde_json::Error, field: &str| {
        invalid!("line {}: {field}{}", error.line(), explain(error, json))
    };
    let config = serde_path_to_error::deserialize(reader).map_err(|error| {
        match error.path().iter().next() {
            Some(serde_path_to_error::Segment::Map { key }) => {
                located(error.inner(), &format!("{key:.80}: "))
            }
            _ => located(error.inner(), ""),
        }
    })?;
    let keys: BTreeMap<String, IgnoredAny> =
        serde_json::from_slice(json).map_err(|error| located(&error, ""))?;
    T::check_keys(&keys.keys().map(String::as_str).collect::<Vec<_>>())?;
    Ok(config)
}

/// Skipping a value has no depth limit in serde_json; reading one does.
pub(super) fn check_nesting(value: &RawValue) -> std::result::Result<(), &'static str> {
    let openers = memchr::memchr2_iter(b'[', b'{', value.get().as_bytes()).count();
    let is_too_deep = |error: serde_json::Error| error.to_string().contains("recursion limit");
    if openers >= 128
        && serde_json::from_str::<serde_json::Value>(value.get()).is_err_and(is_too_deep)
    {
        return Err("nested deeper than the limit of 127 levels");
    }
    Ok(())
}
