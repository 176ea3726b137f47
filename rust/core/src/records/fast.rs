//! The common case of reading an example. It gives up on anything unusual or wrong, and leaves that
//! to serde_json, which also reads every value here but the numbers.

use lexical_parse_float::{FromLexicalWithOptions, Options, format};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{MAX_WIDTH, Record, TrainingExample, decimal, json};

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

    fn value<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let mut reader = serde_json::Deserializer::from_slice(&self.text[self.at..]);
        let value = T::deserialize(&mut reader).ok()?;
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

    fn strings(&mut self) -> Option<Vec<String>> {
        if self.accept(b"[]") { Some(Vec::new()) } else { self.value() }
    }

    fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<Option<T>> {
        if self.accept(b"null") { Some(None) } else { read(self).map(Some) }
    }
}

/// Reads the example at the start of `text`, reusing the vectors of `spare`, and says where it ends.
pub(super) fn parse_example(
    text: &[u8],
    spare: &mut TrainingExample,
) -> Option<(TrainingExample, usize)> {
    let mut example = TrainingExample::new(Vec::new(), 0.0);
    let (mut scanner, mut seen) = (Scanner { text, at: 0 }, 0_u16);
    scanner.expect(b"{")?;
    loop {
        let key = scanner.key()?;
        scanner.expect(b":")?;
        let mut optional_vector = |spare: &mut Option<Vec<f32>>| {
            scanner.optional(|scanner| scanner.vector(spare.take().unwrap_or_default()))
        };
        let field = match key {
            b"activations" => optional_vector(&mut spare.activations)
                .map(|value| example.activations = value)
                .and(Some(4)),
            b"attention" => optional_vector(&mut spare.attention)
                .map(|value| example.attention = value)
                .and(Some(8)),
            b"embedding" => scanner
                .vector(std::mem::take(&mut spare.embedding))
                .map(|value| example.embedding = value)
                .and(Some(1)),
            b"quality" => scanner.number().map(|value| example.quality = value).and(Some(2)),
            b"reward" => {
                scanner.optional(Scanner::number).map(|value| example.reward = value).and(Some(16))
            }
            b"weight" => scanner.number().map(|value| example.weight = value).and(Some(32)),
            b"route" => scanner.value().map(|value| example.route = value).and(Some(64)),
            b"context" => scanner.strings().map(|value| example.context = value).and(Some(128)),
            b"tags" => scanner.strings().map(|value| example.tags = value).and(Some(256)),
            _ => {
                TrainingExample::check_keys(&[std::str::from_utf8(key).ok()?]).ok()?;
                json::check_nesting(scanner.value::<&RawValue>()?).ok().and(Some(0))
            }
        }?;
        if seen & field != 0 {
            return None;
        }
        seen |= field;
        if !scanner.accept(b",") {
            scanner.expect(b"}")?;
            return (seen & 3 == 3).then_some((example, scanner.at));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Whether the fast path took the text. Whatever it takes, serde_json must read the same.
    fn agrees(text: &[u8]) -> bool {
        let Some((fast, end)) = parse_example(text, &mut TrainingExample::new(vec![9.0], 0.0))
        else {
            return false;
        };
        let (slow, slow_end) = json::parse_with_serde(text).ok().expect("serde_json refuses it");
        assert_eq!((fast.to_json(), end), (slow.to_json(), slow_end));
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
