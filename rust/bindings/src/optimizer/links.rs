//! Notices when a program replaces an entry of the containers that hold its parameters.

use pyo3::prelude::*;

/// Containers, each with a key and what it held there. In Python, the check would outlast a step.
#[pyclass(frozen, module = "ferrostep._core")]
pub struct Links(Vec<[Py<PyAny>; 3]>);

#[pymethods]
impl Links {
    #[new]
    fn new(links: Vec<[Py<PyAny>; 3]>) -> Self {
        Self(links)
    }

    fn are_intact(&self, py: Python) -> bool {
        self.0.iter().all(|[container, key, held]| {
            container.bind(py).get_item(key).is_ok_and(|found| found.is(held))
        })
    }

    /// A container may refer to the optimizer, and that cycle must not keep both alive.
    fn __traverse__(&self, visit: pyo3::PyVisit) -> Result<(), pyo3::PyTraverseError> {
        self.0.iter().flatten().try_for_each(|object| visit.call(object))
    }
}
