//! `ferrostep._core`: converts arguments, releases the GIL and maps errors. The logic is in the core.

mod arguments;
mod arrays;
mod dlpack;
mod errors;
mod examples;
mod locks;
mod models;
mod optimizer;
mod perceptron;
mod records;
mod system;

#[pyo3::pymodule]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        perceptron::Perceptron,
        records::{BatchConfig, TrainingConfig, TrainingExample, unknown_field_message},
        system::{Replacement, get_num_threads, set_num_threads, simd_level},
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        crate::locks::watch_for_fork();
        crate::examples::register(module)?;
        crate::models::register(module)?;
        crate::optimizer::register(module)
    }
}
