//! Holds torch's tensors for the length of a step.
//!
//! Another thread can take a tensor's memory away. `share_memory_` and a storage's `resize_` swap the
//! memory inside the storage, which no reference prevents, and `p.data = x` swaps the storage. All do
//! that under the GIL, so a step keeps the GIL from describing its tensors until it has written them.
//!
//! A tensor's own `set_` and `resize_` work without the GIL, so on a tensor that is being stepped they
//! are a data race, here as in torch's own operations. Holding a storage keeps the step's memory alive
//! through a `set_`, and is done where it costs little: for each parameter, and for any large tensor.
//! Nothing guards against `resize_`. Free-threaded Python holds every storage, and has no other guard.

use ferrostep_core::adamw::Shaped;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::dlpack::Exchange;
use super::torch_native::{Asked, Native};
use crate::errors::wrong_type;

/// The bytes from which a storage is held. glibc may unmap a block this large as soon as it is freed.
const LARGE: usize = 128 << 10;

pub struct Torch {
    exchange: Exchange,
    native: Option<Native>,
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
    storage: Option<Bound<'py, PyAny>>,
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
            native: Native::find(module.py())?,
            plain_types: [tensor.cast_into()?.unbind(), parameter.cast_into()?.unbind()],
            strided: module.getattr("strided")?.unbind(),
            sparse_coo: module.getattr("sparse_coo")?.unbind(),
        })
    }

    pub fn is_plain(&self, value: &Bound<PyAny>) -> bool {
        self.plain_types.iter().any(|plain| plain.as_ptr() == value.get_type_ptr().cast())
    }

    /// `None` if it is not plain, or this torch can only be asked through Python.
    #[inline(always)]
    fn ask<'a>(&'a self, tensor: &'a Bound<PyAny>) -> Option<Asked<'a>> {
        let native = self.native.as_ref().filter(|_| self.is_plain(tensor))?;
        // SAFETY: both plain types are tensors.
        Some(unsafe { native.about(tensor) })
    }

    /// DLPack describes a negated view as if it were not. It may run Python code.
    pub fn is_negated(&self, tensor: &Bound<PyAny>) -> PyResult<bool> {
        match self.ask(tensor) {
            Some(asked) => Ok(asked.is_negated()),
            None => self.is_neg.bind(tensor.py()).call1((tensor,))?.is_truthy(),
        }
    }

    /// For a parameter, and its storage. It may run Python code, and so let other threads run.
    pub fn hold_storage<'py>(&self, tensor: Bound<'py, PyAny>) -> PyResult<Held<'py>> {
        self.hold_with(tensor, true)
    }

    /// For the optimizer's own state, and what is only read. It too may run Python code.
    pub fn hold<'py>(&self, tensor: Bound<'py, PyAny>) -> PyResult<Held<'py>> {
        self.hold_with(tensor, !self.has_gil)
    }

    #[inline]
    fn hold_with<'py>(&self, tensor: Bound<'py, PyAny>, storage: bool) -> PyResult<Held<'py>> {
        if !self.is_plain(&tensor) {
            return Err(wrong_type("a parameter, gradient or state", "a plain tensor", &tensor));
        }
        let bytes = || self.ask(&tensor).and_then(Asked::storage_size);
        let storage = storage || bytes().is_none_or(|bytes| bytes >= LARGE);
        let storage = storage.then(|| self.untyped_storage.bind(tensor.py()).call1((&tensor,)));
        Ok(Held { storage: storage.transpose()?, tensor })
    }

    /// Valid until Python code next runs on this thread. Refuses a tensor that its storage no longer
    /// covers.
    #[inline(always)]
    pub fn describe<'a>(&self, held: &'a Held) -> PyResult<Shaped<'a>> {
        // SAFETY: `hold` took only tensors. See the top of this file for other threads.
        let described = unsafe { self.exchange.view(&held.tensor) }?;
        // torch has no negative strides, so the span starts at the first element.
        let (span, element) = (described.view.span(), described.view.dtype.size());
        let room = match (self.ask(&held.tensor), &held.storage) {
            (Some(asked), _) => (asked.storage_size().zip(asked.storage_offset()))
                .and_then(|(bytes, offset)| bytes.checked_sub(offset * element)),
            (None, Some(storage)) => room_in(storage, span.start)?,
            (None, None) => None,
        };
        if span.len() > room.unwrap_or(0) {
            let reason =
                "a tensor lies outside its storage, which has been freed, shrunk or replaced";
            return Err(PyRuntimeError::new_err(reason));
        }
        Ok(described)
    }
}

/// How many bytes `storage` has from `address` on. Neither call runs Python code or gives up the GIL.
fn room_in(storage: &Bound<PyAny>, address: usize) -> PyResult<Option<usize>> {
    let py = storage.py();
    let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let bytes: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    Ok(address.checked_sub(start).and_then(|offset| bytes.checked_sub(offset)))
}
