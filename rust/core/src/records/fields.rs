//! What a label, a null and a left-out field mean. Every way of reading examples decides it here.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, Visitor};

use crate::Result;
use crate::error::{choice, ensure, invalid};

choice! {
    /// One of an example's nine fields, in serde's order.
    Field for "the field" {
        /// The input vector.
        Embedding = "embedding",
        /// An optional second vector.
        Activations = "activations",
        /// An optional third vector.
        Attention = "attention",
        /// How good the outcome was, from 0 to 1.
        Quality = "quality",
        /// An optional reward.
        Reward = "reward",
        /// The route that was taken, if any.
        Route = "route",
        /// A list of labels.
        Context = "context",
        /// How much the example counts.
        Weight = "weight",
        /// A list of labels.
        Tags = "tags",
    }
}

impl Field {
    /// The field from which `key` differs at most by case and spaces.
    pub fn resembling(key: &str) -> Option<Self> {
        let plain = || key.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_lowercase());
        Self::ALL.iter().copied().find(|field| plain().eq(field.name().chars()))
    }

    /// The value of a field that has no default.
    #[inline]
    pub(crate) fn required<T>(self, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| invalid!("{} is null", self.name()))
    }
}

/// An example's three numbers as a source gives them: none where one is null or left out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Numbers {
    pub quality: Option<f32>,
    pub reward: Option<f32>,
    pub weight: Option<f32>,
}

impl Numbers {
    /// Every quality, where the user has said that the source has none.
    pub const UNREAD_QUALITY: f32 = 1.0;

    /// The quality, reward and weight, if they are valid.
    #[inline]
    pub fn settle(self) -> Result<(f32, Option<f32>, f32)> {
        let (quality, weight) =
            (Field::Quality.required(self.quality)?, self.weight.unwrap_or(1.0));
        ensure!((0.0..=1.0).contains(&quality), "quality must be from 0 to 1, got {quality}");
        ensure!(
            self.reward.is_none_or(f32::is_finite),
            "reward is NaN or infinite; it must be finite in f32"
        );
        ensure!(
            weight >= 0.0 && weight.is_finite(),
            "weight must be at least 0 and finite in f32, got {weight}"
        );
        Ok((quality, self.reward, weight))
    }
}

/// A route, a tag or an item of context, as a source gives it.
#[derive(Clone, Debug)]
pub enum Label {
    /// No label.
    Null,
    /// Stands for itself.
    Text(String),
    /// Stands for its digits.
    Integer(i128),
    /// What a table with gaps makes of integers: NaN is a gap, and a whole number its digits.
    Float(f64),
}

impl Label {
    /// Past this, a float may be another integer's rounding.
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

    /// The label's text, or none for a gap.
    pub fn name(self) -> Result<Option<String>> {
        match self {
            Self::Null => Ok(None),
            Self::Text(text) => Ok(Some(text)),
            Self::Integer(number) => Ok(Some(number.to_string())),
            Self::Float(number) if number.is_nan() => Ok(None),
            Self::Float(number) => {
                ensure!(
                    number.fract() == 0.0 && number.abs() < Self::EXACT,
                    "{number:?} is neither text nor an exact whole number"
                );
                Self::Integer(number as i128).name()
            }
        }
    }

    /// The text of a label in a list, which may have no gaps.
    pub fn item(self) -> Result<String> {
        self.name()?.ok_or_else(|| invalid!("the list holds a null"))
    }
}

impl<'de> Deserialize<'de> for Label {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> std::result::Result<Self, D::Error> {
        struct Any;

        impl Visitor<'_> for Any {
            type Value = Label;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a whole number")
            }

            fn visit_unit<E: Error>(self) -> std::result::Result<Label, E> {
                Ok(Label::Null)
            }

            fn visit_str<E: Error>(self, text: &str) -> std::result::Result<Label, E> {
                Ok(Label::Text(text.into()))
            }

            fn visit_i64<E: Error>(self, number: i64) -> std::result::Result<Label, E> {
                Ok(Label::Integer(number.into()))
            }

            fn visit_u64<E: Error>(self, number: u64) -> std::result::Result<Label, E> {
                Ok(Label::Integer(number.into()))
            }

            fn visit_f64<E: Error>(self, number: f64) -> std::result::Result<Label, E> {
                Ok(Label::Float(number))
            }
        }

        reader.deserialize_any(Any)
    }
}
