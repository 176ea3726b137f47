//! `ferrostep._core`: converts arguments, releases the GIL and maps errors. The logic is in the core.

mod arguments;
mod arrays;
mod batches;
mod columns;
mod dlpack;
mod errors;
mod examples;
mod models;
mod optimizer;
mod records;
mod system;
mod torch;
mod training;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use crate::{
        batches::{Batch, Batcher, Epoch},
        columns::spell_out,
        examples::Examples,
        models::{Model, rows_to_json},
        optimizer::{Optimizer, schedule_factor},
        records::{BatchConfig, TrainingConfig, TrainingExample, unknown_field_message},
        system::{Replacement, get_num_threads, set_num_threads, simd_level},
        torch::{TorchKernel, compress_moments, expand_moments, state_layout},
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
