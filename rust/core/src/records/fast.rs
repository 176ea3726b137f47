//! The common case of reading an example. It gives up on anything unusual or wrong, and leaves that
//! to serde_json, which also reads every value here but the numbers.

use std::marker::PhantomData;

use lexical_parse_float::{FromLexicalWithOptions, Options, format};
use serde::de::{DeserializeSeed, IgnoredAny};
use serde_json::value::RawValue;

use super::draft::{Draft, Slot};
use super::example::MAX_WIDTH;
use super::fields::Field;
use super::keys::Target;
use super::{decimal, json};

const NUMBERS: Options =
    Options::builder().nan_string(None).inf_string(None).infinity_string(None).build_strict();

/// The position of the first byte from `at` on that is not JSON whitespace.
#[inline]
pub(crate) fn skip_space(text: &[u8], mut at: usize) -> usize {
    while matches!(text.get(at), Some(b' ' | b'\n' | b'\r' | b'\t')) {
        at += 1;
    }
    at
}

struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Scanner<'a> {
    /// Passes `token`, and any space before it, if it comes next.
    #[inline]
    fn accept(&mut self, token: &[u8]) -> bool {
        self.at = skip_space(self.text, self.at);
        let is_next = self.text[self.at..].starts_with(token);
        self.at += if is_next { token.len() } else { 0 };
        is_next
    }

    #[inline]
    fn expect(&mut self, token: &[u8]) -> Option<()> {
        self.accept(token).then_some(())
    }

    fn value<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Option<S::Value> {
        let mut reader = serde_json::Deserializer::from_slice(&self.text[self.at..]);
        let value = seed.deserialize(&mut reader).ok()?;
        self.at += reader.into_iter::<IgnoredAny>().byte_offset();
        Some(value)
    }

    #[inline(always)]
    fn number(&mut self) -> Option<f32> {
        self.at = skip_space(self.text, self.at);
        if let Some((value, len)) = decimal::parse(&self.text[self.at..]) {
            self.at += len;
            return Some(value);
        }
        self.any_number()
    }

    #[inline(never)]
    fn any_number(&mut self) -> Option<f32> {
        let (value, len) = f32::from_lexical_partial_with_options::<{ format::JSON }>(
            &self.text[self.at..],
            &NUMBERS,
        )
        .ok()?;
        self.at += len;
        (len > 0 && value.is_finite()).then_some(value)
    }

    fn vector(&mut self, mut values: Vec<f32>) -> Option<Vec<f32>> {
        values.clear();
        self.expect(b"[")?;
        while values.len() < MAX_WIDTH {
            // A local position stays in a register.
            let (text, mut at) = (self.text, skip_space(self.text, self.at));
            while let Some((value, len)) = decimal::parse(&text[at..])
                && text[at + len] == b','
                && values.len() < MAX_WIDTH
            {
                values.push(value);
                at += len + 1;
                if text.get(at) == Some(&b' ') {
                    at += 1;
                }
            }
            self.at = at;
            values.push(self.number()?);
            if !self.accept(b",") {
                return self.expect(b"]").map(|()| values);
            }
        }
        None
    }

    /// A key with no escape. Only an unknown one needs a closer look at its bytes.
    fn key(&mut self) -> Option<&'a [u8]> {
        self.expect(b"\"")?;
        let rest = &self.text[self.at..];
        let len = rest.iter().position(|&byte| byte == b'"' || byte == b'\\' || byte < b' ')?;
        self.at += len + 1;
        (rest[len] == b'"').then_some(&rest[..len])
    }

    fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<Option<T>> {
        if self.accept(b"null") { Some(None) } else { read(self).map(Some) }
    }

    /// Reads the next value into its place.
    #[inline]
    fn fill(&mut self, draft: &mut Draft<'a>, target: Target) -> Option<()> {
        let Target::Field(field) = target else { return self.value(Slot(draft, target)) };
        match field {
            Field::Embedding | Field::Activations | Field::Attention => {
                let spare = &mut draft.spare[field as usize];
                draft.vectors[field as usize] =
                    self.optional(|scanner| scanner.vector(std::mem::take(spare)))?;
            }
            Field::Quality => draft.numbers.quality = self.optional(Self::number)?,
            Field::Reward => draft.numbers.reward = self.optional(Self::number)?,
            Field::Weight => draft.numbers.weight = self.optional(Self::number)?,
            Field::Context | Field::Tags if self.accept(b"[]") => {}
            Field::Route | Field::Context | Field::Tags => self.value(Slot(draft, target))?,
        }
        Some(())
    }
}

/// Reads the example at the start of `text` into `draft`, and says where it ends.
pub(super) fn parse_example<'a>(text: &'a [u8], draft: &mut Draft<'a>) -> Option<usize> {
    draft.clear();
    let (mut scanner, keys, mut next_key) = (Scanner { text, at: 0 }, draft.keys, 0);
    scanner.expect(b"{")?;
    loop {
        let key = scanner.key()?;
        scanner.expect(b":")?;
        match keys.find(key, next_key) {
            Some(at) if draft.has_key[at] => return None,
            Some(at) => {
                (draft.has_key[at], next_key) = (true, at + 1);
                let (start, targets) = (scanner.at, &keys.all[at].targets);
                if targets.is_empty() {
                    scanner.value(PhantomData::<&RawValue>)?;
                }
                for &target in targets {
                    scanner.at = start;
                    scanner.fill(draft, target)?;
                }
            }
            None => {
                keys.check_unknown(std::str::from_utf8(key).ok()?).ok()?;
                json::check_nesting(scanner.value(PhantomData::<&RawValue>)?).ok()?;
            }
        }
        if !scanner.accept(b",") {
            return scanner.expect(b"}").map(|()| scanner.at);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::records::{Keys, Record, general};

    /// Whether the fast path took the text. Whatever it takes, serde_json must read the same.
    fn agrees(text: &[u8]) -> bool {
        let keys = Keys::new(&[], &["id".into(), "weight".into()]);
        let (mut fast, mut slow) = (Draft::new(&keys), Draft::new(&keys));
        let Some(end) = parse_example(text, &mut fast) else { return false };
        assert_eq!(Some(end), general::parse_example(text, &mut slow).ok());
        let read = |draft: &Draft| {
            let numbers = [draft.numbers.quality, draft.numbers.reward, draft.numbers.weight];
            format!("{:?}", (&draft.vectors, numbers, draft.example.to_json(), &draft.extras))
        };
        assert_eq!(read(&fast), read(&slow));
        true
    }

    fn with_number(number: &str) -> String {
        format!(
            r#"{{"embedding":[{number},{number}],"quality":{number},"padding":"0123456789012345678901"}}"#
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn numbers_are_taken_and_refused_as_by_serde(number in r"[-+]?[0-9]{0,3}\.?[0-9]{0,24}([eE][-+]?[0-9]{0,2})?|NaN|inf|-") {
            prop_assert_eq!(agrees(with_number(&number).as_bytes()), serde_json::from_str::<f32>(&number).is_ok());
        }

        #[test]
        fn plain_decimals_are_read_as_by_serde(number in r"-?[0-9]\.0{0,12}[0-9]{1,26}") {
            prop_assert!(agrees(with_number(&number).as_bytes()));
        }

        #[test]
        fn halfway_cases_round_as_in_serde(bits in 0x3400_0000_u32..0x4200_0000, digits in 6_usize..20) {
            let halfway = (f64::from(f32::from_bits(bits)) + f64::from(f32::from_bits(bits + 1))) / 2.0;
            let text = with_number(&format!("{halfway:.digits$}"));
            prop_assert!(agrees(text.as_bytes()));
        }

        #[test]
        fn damaged_records_are_never_misread(edits in prop::collection::vec((0_usize..170, prop::sample::select(&b"{}[],:\"\\ \n-.01enul\xff"[..])), 0..3)) {
            let mut text = br#"{"embedding":[1,-2.5e3],"activations":null,"attention":[0.5],"quality":0.9,"reward":null,"route":"a\nb","context":["c"],"weight":2,"tags":[],"id":{"x":[1, "}"]}}          "#.to_vec();
            edits.iter().for_each(|&(at, byte)| text[at] = byte);
            prop_assert!(agrees(&text) || !edits.is_empty());
        }
    }
}
