//! The step, over NumPy arrays and over torch's tensors.

mod dlpack;
mod numpy_class;
mod torch;

use pyo3::prelude::*;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<numpy_class::Optimizer>()?;
    module.add_class::<torch::TorchKernel>()?;
    module.add_function(wrap_pyfunction!(numpy_class::schedule_factor, module)?)?;
    module.add_function(wrap_pyfunction!(torch::compress_moments, module)?)?;
    module.add_function(wrap_pyfunction!(torch::expand_moments, module)?)?;
    module.add_function(wrap_pyfunction!(torch::state_layout, module)?)?;
    Ok(())
}
