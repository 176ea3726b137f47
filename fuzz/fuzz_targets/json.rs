//! The example reader and the record parsers, checked against plain serde_json.

#![no_main]

use std::path::Path;

use ferrostep_core::data::{Intake, Kind, OnError, Storage};
use ferrostep_core::records::{BatchConfig, Field, Keys, Record, TrainingConfig, TrainingExample};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read = |keys: &Keys, extras: &[String], on_error| {
        let mut intake = Intake::new(Storage::Memory, on_error, extras.into());
        intake.add_json(bytes, Path::new("input"), keys, None, &|| Ok(()))?;
        intake.finish()
    };
    let extras = ["id".to_owned(), "y".to_owned()];
    let placed = [(Field::Quality, None), (Field::Route, Some("id".into()))];
    if let Ok((set, _)) = read(&Keys::new(&placed, &extras), &extras, OnError::Skip) {
        for extra in set.extras() {
            let sizes = (0..set.len()).map(|row| set.extra_bytes(extra, row).map(<[u8]>::len));
            for size in sizes.filter(|_| extra.kind != Kind::Text) {
                assert_eq!(size, extra.kind.row_bytes());
            }
        }
    }
    let [strict, lenient] =
        [OnError::Raise, OnError::Skip].map(|on_error| read(&Keys::default(), &[], on_error));
    if let Ok((set, _)) = strict {
        let (same, skipped) = lenient.expect("skipping refuses nothing more");
        assert_eq!((same.len(), skipped.count), (set.len(), 0));
        let by_serde = serde_json::Deserializer::from_slice(bytes).into_iter::<TrainingExample>();
        if bytes.starts_with(b"{") {
            for (row, example) in by_serde.map_while(Result::ok).enumerate() {
                assert_eq!(set.get(row).to_json(), example.to_json());
            }
        }
    }
    let _ = (
        TrainingExample::from_json(bytes),
        TrainingConfig::from_json(bytes),
        BatchConfig::from_json(bytes),
    );
});
