//! Example sets and their batches.

mod batches;
mod columns;
mod dlpack;
mod intake;
pub mod labels;
mod set;
mod tensors;

use pyo3::prelude::*;
pub use set::Examples;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<batches::Batch>()?;
    module.add_class::<batches::Batcher>()?;
    module.add_class::<batches::Epoch>()?;
    module.add_class::<intake::Intake>()?;
    module.add_class::<set::Examples>()?;
    module.add_class::<tensors::TensorEpoch>()?;
    module.add_class::<tensors::Tensors>()?;
    module.add_function(wrap_pyfunction!(columns::spell_out, module)?)?;
    Ok(())
}
