//! Counts allocations, so it has a process of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrostep_core::Result;
use ferrostep_core::adamw::Trained;
use ferrostep_core::data::{Builder, VectorField};
use ferrostep_core::models::{Model, Router, Scorer, Tokenizer};
use ferrostep_core::network::{
    Batch, Csr, Dense, Epoch, Indices, Inputs, Layer, Network, Numbers, Objective, Place,
    Transform, Workspace,
};
use ferrostep_core::records::{TrainingConfig, TrainingExample};
use ferrostep_core::runtime::pool;
use ferrostep_core::train::{History, Observer, Request, train};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The count after each step.
struct Counts(Mutex<Vec<usize>>);

impl Observer for Counts {
    fn on_step(&self, _: u64, _: u64, _: &History) -> Result<()> {
        self.0.lock().unwrap().push(ALLOCATIONS.load(Relaxed));
        Ok(())
    }
}

#[test]
fn training_allocates_nothing_per_step() {
    const STEPS: usize = 200;
    pool::set_num_threads(2).unwrap();
    let mut builder = Builder::default();
    for row in 0..32 * STEPS {
        let example = TrainingExample::new(vec![(row % 7) as f32 / 9.0; 384], 0.5);
        builder.push(&TrainingExample { route: Some(format!("{}", row % 40)), ..example }).unwrap();
    }
    let data = builder.finish().unwrap();
    for mut model in [
        Model::Tokenizer(Tokenizer::new(384, 64, 0).unwrap()),
        Model::Router(Router::new(0, VectorField::Embedding, &[]).unwrap()),
        Model::Router(Router::new(0, VectorField::Embedding, &[70, 33]).unwrap()),
        Model::Scorer(Scorer::new(0, VectorField::Embedding, &[]).unwrap()),
    ] {
        let counts = Counts(Mutex::new(Vec::with_capacity(STEPS)));
        let config = TrainingConfig { num_epochs: 1, batch_size: 32, ..Default::default() };
        train(&mut model, &Request::new(&data, config), &counts).history.unwrap();
        // A thread allocates its buffers whenever it first joins in.
        let counts = counts.0.into_inner().unwrap();
        let allocating = counts.windows(2).filter(|pair| pair[0] != pair[1]).count();
        assert!(counts.len() == STEPS && allocating < 10, "{allocating} steps allocated");
    }

    // With dropout and a penalty, on dense and sparse rows, and on batches that go through in parts.
    let (rows, starts) = (Vec::from_iter(0..32 * STEPS), Vec::from_iter(0..=32 * STEPS as i32));
    let (values, columns) = (vec![0.5; 99 * rows.len()], vec![7; rows.len()]);
    let (starts, columns) = (Indices::I32(&starts), Indices::I32(&columns));
    let sparse = Inputs::Sparse(Csr { starts, columns, values: Numbers::F32(&values) });
    let dense = Inputs::Dense(Dense::rows(&values, 99));
    for (inputs, batch_size) in [(dense, 32), (sparse, 32), (dense, 800), (sparse, 800)] {
        let layer = |shape, offset| Layer::new(shape, false, Place { array: 0, offset }, None);
        let first = Layer { then: vec![Transform::Dropout(0.5)], ..layer([99, 300], 0) };
        let layers = vec![first, layer([300, 3], 99 * 300)];
        let network = Network { first: Vec::new(), layers, objective: Objective::Softmax };
        let [mut values, mut first, mut second] =
            [(); 3].map(|()| vec![0.01; network.array_len(0)]);
        let is_sparse = matches!(inputs, Inputs::Sparse(_));
        let mut work = Workspace::new(network, batch_size, is_sparse).unwrap();
        let (all, settings) = (
            Batch { seed: Some(0), ..Batch::new(&rows, inputs) },
            (&TrainingConfig::default()).into(),
        );
        let epoch = Epoch { all, row_weights: None, batch_size, settings, penalty: 0.1 };
        let mut arrays = [Trained { values: &mut values, moments: [&mut first, &mut second] }];
        let [_, second_epoch] = [(); 2].map(|()| {
            let before = ALLOCATIONS.load(Relaxed);
            epoch.run(&mut work, &mut arrays, &mut 0, &|| Ok(())).unwrap();
            ALLOCATIONS.load(Relaxed) - before
        });
        assert_eq!(second_epoch, 0);
    }
}
