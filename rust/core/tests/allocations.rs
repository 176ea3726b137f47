//! Counts allocations, so it has a process of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferrostep_core::Result;
use ferrostep_core::data::{Builder, VectorField};
use ferrostep_core::models::{Model, Router, Scorer, Tokenizer};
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
}
