//! Model files with their updates' state, checkpoints, optimizer state, and kizzasi-tokenizer's format.

#![no_main]

use ferrostep_core::adamw::{AdamW, Moments, Options};
use ferrostep_core::data::Builder;
use ferrostep_core::records::{TrainingConfig, TrainingExample};
use ferrostep_core::storage::Archive;
use ferrostep_core::train::Learner;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Fuzzing builds skip the checksum, or no mutation would get past it.
    if let Ok((model, mut learner)) = Learner::from_bytes(bytes) {
        let saved = learner.archive(&model).expect("it fits").to_bytes();
        assert_eq!(Learner::from_bytes(&saved).expect("we wrote it").0.weights(), model.weights());
        let (mut builder, route) = (Builder::default(), model.routes().first().cloned());
        let example = TrainingExample::new(vec![1.0; model.shape().0.max(1)], 1.0);
        if builder.push(&TrainingExample { route, ..example }).is_ok() {
            let data = builder.finish().expect("it has a row");
            let _ = learner.update(&model, &data, None, &|| Ok(()));
        }
    }
    if let Ok(archive) = Archive::from_bytes(bytes) {
        // Loading converts whichever format was stored to the optimizer's own.
        for (&moments, lazy) in Moments::ALL.iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            let mut options = Options::new((&TrainingConfig::default()).into());
            (options.groups[0].moments, options.groups[0].lazy) = (moments, lazy);
            let mut optimizer = AdamW::for_slices(&[5], options).expect("valid");
            if optimizer.restore(&archive).is_ok() {
                let _ = optimizer.step_slices(&mut [&mut [1.0; 5]], &[&[1.0; 5]]);
            }
        }
    }
});
