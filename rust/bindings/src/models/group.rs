//! A process group of Python's, as the core's peers.

use ferrostep_core::Result;
use ferrostep_core::runtime::peers::Peers;
use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::errors::from_python;

/// Read from the attributes of a `Transport`.
#[derive(FromPyObject)]
pub struct Group {
    rank: usize,
    world_size: usize,
    sum: Py<PyAny>,
    exchange: Py<PyAny>,
}

impl Group {
    pub fn peers(group: &Option<Self>) -> Option<&dyn Peers> {
        group.as_ref().map(|group| group as &dyn Peers)
    }
}

impl Peers for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        // A copy, because a transport that fails may still hold the array.
        let summed = Python::attach(|py| -> PyResult<()> {
            let array = PyArray1::from_slice(py, values);
            self.sum.call1(py, (&array,))?;
            values.copy_from_slice(array.try_readonly()?.as_slice()?);
            Ok(())
        });
        summed.map_err(from_python)
    }

    fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let all = Python::attach(|py| {
            self.exchange.call1(py, (bytes,))?.extract::<Vec<PyBackedBytes>>(py)
        });
        Ok(all.map_err(from_python)?.iter().map(|bytes| bytes.to_vec()).collect())
    }
}
