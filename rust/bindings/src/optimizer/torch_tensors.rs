//! Holds torch's tensors for the length of a step.
//!
//! Another thread can take a tensor's memory away. `share_memory_` and a storage's `resize_` swap the
//! memory inside the storage, which no reference prevents, and `p.data = x` swaps the storage. All do
//! that under the GIL, so a step keeps the GIL from describing its tensors until it has written them.
//!
//! `set_` swaps the storage without the GIL, so a step also holds each parameter's storage. On
//! free-threaded Python it holds every tensor's, which is as much as torch's own operations do.

use ferrostep_core::adamw::Shaped;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::dlpack::Exchange;
use crate::errors::wrong_type;

pub struct Torch {
    exchange: Exchange,
    /// Tensor and Parameter. A subclass may mean anything by its memory, so it goes through Python.
    plain_types: [Py<PyType>; 2],
    pub has_gil: bool,
    untyped_storage: Py<PyAny>,
    is_neg: Py<PyAny>,
    pub strided: Py<PyAny>,
    pub sparse_coo: Py<PyAny>,
}

/// A plain tensor and, where that is needed, the storage that it had when it was taken.
pub struct Held<'py> {
    pub tensor: Bound<'py, PyAny>,
    _storage: Option<Bound<'py, PyAny>>,
}

impl Torch {
    pub fn new(module: &Bound<PyModule>) -> PyResult<Self> {
        let tensor = module.getattr("Tensor")?;
        let parameter = module.getattr("nn")?.getattr("Parameter")?;
        let ask = module.py().import("sys")?.getattr_opt("_is_gil_enabled")?;
        Ok(Self {
            has_gil: ask.map_or(Ok(true), |ask| ask.call0()?.is_truthy())?,
            untyped_storage: tensor.getattr("untyped_storage")?.unbind(),
            is_neg: tensor.getattr("is_neg")?.unbind(),
            exchange: Exchange::of(&tensor)?,
            plain_types: [tensor.cast_into()?.unbind(), parameter.cast_into()?.unbind()],
            strided: module.getattr("strided")?.unbind(),
            sparse_coo: module.getattr("sparse_coo")?.unbind(),
        })
    }

    pub fn is_plain(&self, value: &Bound<PyAny>) -> bool {
        self.plain_types.iter().any(|plain| plain.as_ptr() == value.get_type_ptr().cast())
    }

    /// DLPack describes a negated view as if it were not. It may run Python code.
    pub fn is_negated(&self, tensor: &Bound<PyAny>) -> PyResult<bool> {
        self.is_neg.bind(tensor.py()).call1((tensor,))?.is_truthy()
    }

    /// For a parameter, and its storage. It may run Python code, and so let other threads run.
    pub fn hold_storage<'py>(&self, tensor: Bound<'py, PyAny>) -> PyResult<Held<'py>> {
        self.hold_with(tensor, true)
    }

    /// For the optimizer's own state, and what is only read.
    pub fn hold<'py>(&self, tensor: Bound<'py, PyAny>) -> PyResult<Held<'py>> {
        self.hold_with(tensor, !self.has_gil)
    }

    #[inline]
    fn hold_with<'py>(&self, tensor: Bound<'py, PyAny>, storage: bool) -> PyResult<Held<'py>> {
        if !self.is_plain(&tensor) {
            return Err(wrong_type("a parameter, gradient or state", "a plain tensor", &tensor));
        }
        let storage = storage.then(|| self.untyped_storage.bind(tensor.py()).call1((&tensor,)));
        Ok(Held { _storage: storage.transpose()?, tensor })
    }

    /// Valid until Python code next runs on this thread.
    #[inline(always)]
    pub fn describe<'a>(&self, held: &'a Held) -> PyResult<Shaped<'a>> {
        // SAFETY: `hold` took only tensors. See the top of this file for other threads.
        unsafe { self.exchange.view(&held.tensor) }
    }
}
