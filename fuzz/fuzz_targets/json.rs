//! The example reader and the record parsers, checked against plain serde_json.

#![no_main]

use std::path::Path;

use ferrostep_core::data::{OnError, read_json_from};
use ferrostep_core::records::{BatchConfig, Record, TrainingConfig, TrainingExample};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read = |on_error| read_json_from(bytes, Path::new("input"), on_error, &|| Ok(()));
    let (strict, lenient) = (read(OnError::Raise), read(OnError::Skip));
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
