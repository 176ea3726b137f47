//! Model files, checkpoints, optimizer state, and kizzasi-tokenizer's format.

#![no_main]

use ferrostep_core::adamw::{AdamW, Options};
use ferrostep_core::models::Model;
use ferrostep_core::records::TrainingConfig;
use ferrostep_core::storage::Archive;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Fuzzing builds skip the checksum, or no mutation would get past it.
    if let Ok(model) = Model::from_bytes(bytes) {
        let saved = model.archive().to_bytes();
        assert_eq!(Model::from_bytes(&saved).expect("we wrote it").weights(), model.weights());
    }
    if let Ok(archive) = Archive::from_bytes(bytes) {
        let options = Options::new((&TrainingConfig::default()).into());
        let mut optimizer = AdamW::for_slices(&[5], options).expect("valid");
        if optimizer.restore(&archive).is_ok() {
            let _ = optimizer.step_slices(&mut [&mut [1.0; 5]], &[&[1.0; 5]]);
        }
    }
});
