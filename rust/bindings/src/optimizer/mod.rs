//! The step, over NumPy arrays and over torch's tensors, and the network over torch's tensors.

mod dlpack;
mod links;
mod numpy_class;
mod options;
mod torch_groups;
mod torch_kernel;
mod torch_native;
mod torch_network;
mod torch_state;
mod torch_tensors;

use pyo3::prelude::*;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<numpy_class::Optimizer>()?;
    module.add_class::<links::Links>()?;
    module.add_class::<torch_kernel::TorchKernel>()?;
    module.add_class::<torch_network::TorchNetwork>()?;
    module.add_class::<torch_state::StateLayout>()?;
    module.add_function(wrap_pyfunction!(options::schedule_factor, module)?)
}
