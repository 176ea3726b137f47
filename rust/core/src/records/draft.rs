//! An example as far as it has been read from JSON. One draft serves many records in turn.

use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error as _};
use serde_json::value::RawValue;

use super::example::TrainingExample;
use super::fields::{Field, Label, Numbers};
use super::keys::{Keys, Target};
use crate::Result;
use crate::error::invalid;

pub(crate) struct Draft<'a> {
    pub(super) keys: &'a Keys,
    /// Which of the keys the record has.
    pub has_key: Vec<bool>,
    /// Each extra's JSON.
    pub extras: Vec<Option<&'a RawValue>>,
    pub example: TrainingExample,
    pub(super) numbers: Numbers,
    /// The embedding, activations and attention.
    pub(super) vectors: [Option<Vec<f32>>; 3],
    /// Earlier records' vectors, to be filled again.
    pub(super) spare: [Vec<f32>; 3],
    /// The keys of the embedding and the quality.
    required: [(Field, Option<usize>); 2],
}

impl<'a> Draft<'a> {
    pub fn new(keys: &'a Keys) -> Self {
        Self {
            keys,
            has_key: vec![false; keys.all.len()],
            extras: vec![None; keys.extras],
            example: TrainingExample::new(Vec::new(), 0.0),
            numbers: Numbers::default(),
            vectors: Default::default(),
            spare: Default::default(),
            required: [Field::Embedding, Field::Quality].map(|field| (field, keys.holding(field))),
        }
    }

    pub(super) fn clear(&mut self) {
        let example = std::mem::replace(&mut self.example, TrainingExample::new(Vec::new(), 0.0));
        let used = [Some(example.embedding), example.activations, example.attention];
        for (spare, vector) in self.spare.iter_mut().zip(used) {
            *spare = vector.unwrap_or_else(|| std::mem::take(spare));
        }
        let is_quality_read = self.required[1].1.is_some();
        let quality = (!is_quality_read).then_some(Numbers::UNREAD_QUALITY);
        (self.numbers, self.vectors) =
            (Numbers { quality, ..Numbers::default() }, [None, None, None]);
        self.has_key.fill(false);
        self.extras.fill(None);
    }

    /// Gives the value to each target of the key at this position.
    pub(super) fn share_out(&mut self, key: usize, value: &'a RawValue) -> serde_json::Result<()> {
        let targets = &self.keys.all[key].targets;
        targets.iter().try_for_each(|&target| Slot(self, target).deserialize(value))
    }

    /// Applies the keys' fallbacks, and gives a required field that is still missing, with its key.
    pub(super) fn fill_in(&mut self) -> Result<Option<(Field, &'a str)>> {
        let keys = &self.keys.all;
        for (at, key) in keys.iter().enumerate() {
            if let Some(value) = &key.fallback
                && !std::mem::replace(&mut self.has_key[at], true)
            {
                self.share_out(at, value).map_err(|error| invalid!("{}: {error}", key.text))?;
            }
        }
        Ok(self.required.iter().find_map(|&(field, key)| {
            key.filter(|&at| !self.has_key[at]).map(|at| (field, keys[at].text.as_str()))
        }))
    }

    /// Completes `example`.
    pub(super) fn finish(&mut self) -> Result<()> {
        let ([embedding, activations, attention], example) =
            (std::mem::take(&mut self.vectors), &mut self.example);
        example.embedding = Field::Embedding.required(embedding)?;
        (example.activations, example.attention) = (activations, attention);
        (example.quality, example.reward, example.weight) = self.numbers.settle()?;
        Ok(())
    }
}

/// Reads a value into its place in the draft.
pub(super) struct Slot<'d, 'a>(pub &'d mut Draft<'a>, pub Target);

impl<'a> DeserializeSeed<'a> for Slot<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, reader: D) -> std::result::Result<(), D::Error> {
        let list = |reader: D| {
            let labels = Option::<Vec<Label>>::deserialize(reader)?.unwrap_or_default();
            labels.into_iter().map(Label::item).collect::<Result<_>>().map_err(D::Error::custom)
        };
        let Self(draft, target) = self;
        match target {
            Target::Extra(number) => draft.extras[number] = Some(Deserialize::deserialize(reader)?),
            Target::Field(field) => match field {
                Field::Embedding | Field::Activations | Field::Attention => {
                    draft.vectors[field as usize] = Deserialize::deserialize(reader)?;
                }
                Field::Quality => draft.numbers.quality = Deserialize::deserialize(reader)?,
                Field::Reward => draft.numbers.reward = Deserialize::deserialize(reader)?,
                Field::Weight => draft.numbers.weight = Deserialize::deserialize(reader)?,
                Field::Route => {
                    draft.example.route =
                        Label::deserialize(reader)?.name().map_err(D::Error::custom)?;
                }
                Field::Context => draft.example.context = list(reader)?,
                Field::Tags => draft.example.tags = list(reader)?,
            },
        }
        Ok(())
    }
}
