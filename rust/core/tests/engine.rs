//! The engine with no Python: small enough to run under an emulator or valgrind.

use std::hash::Hasher;
use std::path::Path;

use ferrostep_core::adamw::{
    AdamW, Dtype, Gradient, Moments, Options, Parameter, Rule, Shaped, View,
};
use ferrostep_core::data::{Batcher, Batching, OnError, Sampling, Share, read_json};
use ferrostep_core::models::{Model, Router, Tokenizer};
use ferrostep_core::network::Matrix;
use ferrostep_core::records::{BatchConfig, TrainingConfig};
use ferrostep_core::runtime::{parallel, pool};
use ferrostep_core::train::{Request, train};
use twox_hash::XxHash3_64;

fn values(dtype: Dtype, len: usize, seed: usize) -> Vec<u8> {
    let numbers = (0..len).map(|at| ((at + seed) * 37 % 61) as f32 / 64.0 - 0.4);
    match dtype {
        Dtype::F64 => numbers.flat_map(|x| f64::from(x).to_le_bytes()).collect(),
        Dtype::Bf16 => numbers.flat_map(|x| half::bf16::from_f32(x).to_le_bytes()).collect(),
        Dtype::F16 => numbers.flat_map(|x| half::f16::from_f32(x).to_le_bytes()).collect(),
        _ => numbers.flat_map(f32::to_le_bytes).collect(),
    }
}

/// A hash of the parameters after three steps, for each type and many lengths.
fn digest(formats: &[(Moments, bool)]) -> u64 {
    let mut hasher = XxHash3_64::new();
    for dtype in [Dtype::F32, Dtype::F64, Dtype::Bf16, Dtype::F16] {
        for &(moments, amsgrad) in formats {
            for len in (0..131).chain([255, 256, 257, 20_001]) {
                let mut options = Options {
                    max_grad_norm: Some(1.0),
                    ..Options::new((&TrainingConfig::default()).into())
                };
                (options.groups[0].moments, options.groups[0].amsgrad) = (moments, amsgrad);
                let parameter = Parameter { name: None, shape: vec![len], dtype, group: 0 };
                let mut optimizer = AdamW::new(vec![parameter], options).unwrap();
                let (mut param, size, shape) = (values(dtype, len, 0), dtype.size(), &[len]);
                for step in 1..4 {
                    // The gradient is every element, or every second one.
                    let gap = 1 + step % 2;
                    let mut grad = values(dtype, len * gap, step);
                    let shaped = |bytes: &mut [u8], gap| {
                        let axis = (len, (size * gap) as isize);
                        Shaped {
                            view: View::new(bytes.as_mut_ptr(), dtype, [axis].into_iter()),
                            shape,
                        }
                    };
                    let mut stepping = optimizer.begin(Rule::AdamW).unwrap();
                    let grad = Gradient::Dense(shaped(&mut grad, gap));
                    stepping.add(0, shaped(&mut param, 1), grad).unwrap();
                    // SAFETY: both vectors outlive the call.
                    unsafe { stepping.finish() }.unwrap();
                }
                hasher.write(&param);
            }
        }
    }
    hasher.finish()
}

/// The recorded hashes are of an x86-64 run, whose results the Python tests hold to the reference.
#[test]
fn the_optimizers_bits_are_the_same_on_every_machine() {
    assert_eq!(digest(&[(Moments::Full, false), (Moments::Full, true)]), 9_807_220_157_425_796_423);
    assert_eq!(
        digest(&[(Moments::Bf16, false), (Moments::Bytes, false)]),
        4_085_009_970_258_432_790
    );
}

#[test]
fn reads_batches_and_trains_on_the_digits() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/digits.jsonl");
    let (digits, _) = read_json(&[path], OnError::Raise, &|| Ok(())).unwrap();
    let batching = Batching::new(&BatchConfig::default(), Sampling::Balanced, 0);
    let mut epoch =
        Batcher::new(digits.clone(), batching, Share::ALL).unwrap().epoch(0, 0).unwrap();
    while let Some(batch) = epoch.next_batch().unwrap() {
        assert_eq!(batch.embedding()[..64], digits.get(batch.rows()[0]).embedding);
    }

    let config = TrainingConfig {
        learning_rate: 0.02,
        num_epochs: 3,
        batch_size: 300,
        ..Default::default()
    };
    let router = Router::new(0, "embedding".parse().unwrap(), &[]).unwrap();
    for mut model in [Model::Tokenizer(Tokenizer::new(64, 16, 0).unwrap()), Model::Router(router)] {
        let history =
            train(&mut model, &Request::new(&digits, config.clone()), &()).history.unwrap();
        assert!(history.loss[2] < 0.7 * history.loss[0], "{:?}", history.loss);
        if let Model::Router(router) = Model::from_bytes(&model.archive().to_bytes()).unwrap() {
            let zero = Matrix { values: &digits.get(0).embedding, width: 64 };
            assert_eq!(router.predict(zero).unwrap(), [0]);
        }
    }
}

#[test]
fn the_pool_runs_each_task_once_and_survives_a_panic() {
    pool::set_num_threads(4).unwrap();
    assert!(
        std::panic::catch_unwind(|| parallel::for_each(64, |task| assert_ne!(task, 63))).is_err()
    );
    for tasks in 0..200 {
        let mut runs = vec![0; tasks];
        parallel::for_each_mut(&mut runs, |_, count| *count += 1);
        assert!(runs.iter().all(|&count| count == 1));
    }
}
