//! Reads records with serde_json: kind to files that leave fields out, strict about likely mistakes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{DeserializeOwned, Error as _, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Record, TrainingExample};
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

/// serde_json's message without its position, and with the text that it could not read.
fn explain(error: &serde_json::Error, json: &[u8]) -> String {
    let (line, column, message) = (error.line(), error.column(), error.to_string());
    let message = message.trim_end_matches(&format!(" at line {line} column {column}"));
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

/// Why an example could not be read, and where in the given text (counted from 1).
pub(crate) struct ExampleFault {
    pub line: usize,
    pub column: usize,
    pub cause: String,
}

/// An example and where its text ends.
type Parsed = std::result::Result<(TrainingExample, usize), ExampleFault>;

/// Reads the example at the start of `json`, without validating it. It may take `spare`'s vectors.
pub(crate) fn parse_example(json: &[u8], spare: &mut TrainingExample) -> Parsed {
    super::fast::parse_example(json, spare).map_or_else(|| parse_with_serde(json), Ok)
}

pub(super) fn parse_with_serde(json: &[u8]) -> Parsed {
    let field = Cell::new(None);
    let mut reader = serde_json::Deserializer::from_slice(json);
    match reader.deserialize_map(ExampleVisitor { field: &field }) {
        Ok(example) => Ok((example, reader.into_iter::<IgnoredAny>().byte_offset())),
        Err(error) => {
            let (line, column, mut cause) = (error.line(), error.column(), explain(&error, json));
            if let Some(field) = field.get() {
                cause = format!("{field}: {cause}");
            }
            Err(ExampleFault { line: line.max(1), column, cause })
        }
    }
}

struct ExampleVisitor<'a> {
    /// The field being read, for the error message.
    field: &'a Cell<Option<&'static str>>,
}

impl<'de> Visitor<'de> for ExampleVisitor<'_> {
    type Value = TrainingExample;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with embedding and quality")
    }

    fn visit_map<A: MapAccess<'de>>(
        self,
        mut map: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        let mut example = TrainingExample::new(Vec::new(), 0.0);
        let mut seen = smallvec::SmallVec::<[&str; 9]>::new();
        while let Some(key) = map.next_key::<String>()? {
            let Some(&field) = TrainingExample::FIELDS.iter().find(|field| **field == key) else {
                TrainingExample::check_keys(&[&key]).map_err(A::Error::custom)?;
                check_nesting(map.next_value()?).map_err(A::Error::custom)?;
                continue;
            };
            if seen.contains(&field) {
                return Err(A::Error::duplicate_field(field));
            }
            seen.push(field);
            self.field.set(Some(field));
            match field {
                "embedding" => example.embedding = map.next_value()?,
                "activations" => example.activations = map.next_value()?,
                "attention" => example.attention = map.next_value()?,
                "quality" => example.quality = map.next_value()?,
                "reward" => example.reward = map.next_value()?,
                "route" => example.route = map.next_value()?,
                "context" => example.context = map.next_value::<Option<_>>()?.unwrap_or_default(),
                "weight" => example.weight = map.next_value()?,
                _ => example.tags = map.next_value::<Option<_>>()?.unwrap_or_default(),
            }
            self.field.set(None);
        }
        match ["embedding", "quality"].into_iter().find(|field| !seen.contains(field)) {
            Some(field) => Err(A::Error::missing_field(field)),
            None => Ok(example),
        }
    }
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
