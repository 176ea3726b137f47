//! Finds how much memory lies behind a tensor, which DLPack does not tell.
//!
//! A storage's `resize_` leaves its tensors with their old shapes. Asking through Python costs more
//! than a small tensor's update, so this asks torch's stable C interface.

use std::ffi::c_void;

use pyo3::prelude::*;

type Ask = unsafe extern "C" fn(*const c_void, *mut i64) -> i32;

pub struct Sizes {
    bytes: Ask,
    offset: Ask,
    /// Where a Python tensor holds its `at::Tensor`, whose address is the interface's handle.
    place: usize,
}

impl Sizes {
    /// `None` where torch lacks the functions, or lays its tensors out in another way.
    pub fn find(py: Python) -> PyResult<Option<Self>> {
        let found = py.import("ferrostep.torch.native")?.call_method0("storage_queries")?;
        Ok(found.extract::<Option<[usize; 3]>>()?.map(|[bytes, offset, place]| {
            // SAFETY: these are two functions of this signature in torch, which is never unloaded.
            let [bytes, offset] =
                [bytes, offset].map(|at| unsafe { std::mem::transmute::<_, Ask>(at) });
            Self { bytes, offset, place }
        }))
    }

    /// # Safety
    /// `tensor` must be a torch tensor.
    #[inline(always)]
    unsafe fn ask(&self, ask: Ask, tensor: &Bound<PyAny>) -> Option<usize> {
        let mut answer = 0;
        // SAFETY: `storage_queries` has checked that a tensor has its handle at this place.
        let status = unsafe { ask(tensor.as_ptr().byte_add(self.place).cast(), &mut answer) };
        (status == 0).then_some(answer as usize)
    }

    /// The size of the tensor's storage, if it has one.
    ///
    /// # Safety
    /// `tensor` must be a torch tensor.
    #[inline(always)]
    pub unsafe fn bytes(&self, tensor: &Bound<PyAny>) -> Option<usize> {
        // SAFETY: it is a torch tensor.
        unsafe { self.ask(self.bytes, tensor) }
    }

    /// How many bytes the storage has from the tensor's first element on.
    ///
    /// # Safety
    /// `tensor` must be a torch tensor.
    #[inline(always)]
    pub unsafe fn room(&self, tensor: &Bound<PyAny>, element: usize) -> Option<usize> {
        // SAFETY: it is a torch tensor.
        unsafe { self.bytes(tensor)?.checked_sub(self.ask(self.offset, tensor)? * element) }
    }
}
