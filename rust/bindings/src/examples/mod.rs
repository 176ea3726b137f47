//! Example sets and their batches.

mod batches;
mod columns;
mod set;

use pyo3::prelude::*;
pub use set::Examples;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<batches::Batch>()?;
    module.add_class::<batches::Batcher>()?;
    module.add_class::<batches::Epoch>()?;
    module.add_class::<set::Examples>()?;
    module.add_function(wrap_pyfunction!(columns::spell_out, module)?)?;
    Ok(())
}
