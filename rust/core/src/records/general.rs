//! Reads any example with serde_json, and says what is wrong with a bad one.

use std::cell::Cell;
use std::fmt;

use serde::Deserializer;
use serde::de::{Error as _, IgnoredAny, MapAccess, Visitor};

use super::draft::{Draft, Slot};
use super::json::{check_nesting, explain, without_position};

/// Why an example could not be read, and where in the given text (counted from 1).
pub(crate) struct ExampleFault {
    pub line: usize,
    pub column: usize,
    pub cause: String,
}

/// Reads the example at the start of `json` into `draft`, and says where it ends.
pub(super) fn parse_example<'a>(
    json: &'a [u8],
    draft: &mut Draft<'a>,
) -> Result<usize, ExampleFault> {
    draft.clear();
    let key = Cell::new(None);
    let mut reader = serde_json::Deserializer::from_slice(json);
    match reader.deserialize_map(ExampleVisitor { draft, key: &key }) {
        Ok(()) => Ok(reader.into_iter::<IgnoredAny>().byte_offset()),
        Err(error) => {
            let (line, column, mut cause) = (error.line(), error.column(), explain(&error, json));
            if let Some(key) = key.get() {
                cause = format!("{key}: {cause}");
            }
            Err(ExampleFault { line: line.max(1), column, cause })
        }
    }
}

struct ExampleVisitor<'d, 'a> {
    draft: &'d mut Draft<'a>,
    /// The key being read, for the error message.
    key: &'d Cell<Option<&'a str>>,
}

impl<'a> Visitor<'a> for ExampleVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with embedding and quality")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        let keys = self.draft.keys;
        while let Some(text) = map.next_key::<String>()? {
            let Some(at) = keys.find(text.as_bytes(), 0) else {
                keys.check_unknown(&text).map_err(A::Error::custom)?;
                check_nesting(map.next_value()?).map_err(A::Error::custom)?;
                continue;
            };
            if std::mem::replace(&mut self.draft.has_key[at], true) {
                return Err(A::Error::custom(format!("duplicate field `{text}`")));
            }
            self.key.set(Some(&keys.all[at].text));
            if let [target] = keys.all[at].targets[..] {
                map.next_value_seed(Slot(self.draft, target))?;
            } else {
                let shared = self.draft.share_out(at, map.next_value()?);
                shared.map_err(|error| A::Error::custom(without_position(&error)))?;
            }
            self.key.set(None);
        }
        Ok(())
    }
}
