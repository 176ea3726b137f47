//! Asks torch's own library what DLPack does not tell about a tensor.
//!
//! Asking through Python costs more than a small tensor's update, and may let other threads run.

use std::ffi::c_void;
use std::mem::transmute;

use pyo3::prelude::*;

/// The address of an `at::Tensor`.
type Handle = *const c_void;
type AskNumber = unsafe extern "C" fn(Handle, *mut i64) -> i32;
type AskFlag = unsafe extern "C" fn(Handle) -> bool;

pub struct Native {
    storage_size: AskNumber,
    storage_offset: AskNumber,
    is_neg: AskFlag,
    /// Where a Python tensor holds its `at::Tensor`.
    place: usize,
}

/// One tensor, ready to be asked.
#[derive(Clone, Copy)]
pub struct Asked<'a>(&'a Native, Handle);

impl Native {
    /// `None` where torch lacks the functions, or lays its tensors out in another way.
    pub fn find(py: Python) -> PyResult<Option<Self>> {
        let found = py.import("ferrostep.torch.native")?.call_method0("tensor_queries")?;
        // SAFETY: torch's headers give the functions these signatures, and torch is never unloaded.
        Ok(found.extract::<Option<[usize; 4]>>()?.map(|[size, offset, is_neg, place]| unsafe {
            Self {
                storage_size: transmute::<usize, AskNumber>(size),
                storage_offset: transmute::<usize, AskNumber>(offset),
                is_neg: transmute::<usize, AskFlag>(is_neg),
                place,
            }
        }))
    }

    /// # Safety
    /// `tensor` must be a torch tensor.
    #[inline(always)]
    pub unsafe fn about<'a>(&'a self, tensor: &'a Bound<PyAny>) -> Asked<'a> {
        Asked(self, tensor.as_ptr().wrapping_byte_add(self.place).cast())
    }
}

impl Asked<'_> {
    #[inline(always)]
    fn number(self, ask: AskNumber) -> Option<usize> {
        let mut answer = 0;
        // SAFETY: `tensor_queries` has checked that a tensor holds its `at::Tensor` at this place.
        (unsafe { ask(self.1, &mut answer) } == 0).then_some(answer as usize)
    }

    /// The bytes in its storage, if it has one.
    #[inline(always)]
    pub fn storage_size(self) -> Option<usize> {
        self.number(self.0.storage_size)
    }

    /// How many elements come before it in its storage.
    #[inline(always)]
    pub fn storage_offset(self) -> Option<usize> {
        self.number(self.0.storage_offset)
    }

    #[inline(always)]
    pub fn is_negated(self) -> bool {
        // SAFETY: as in `number`. The function only reads a flag.
        unsafe { (self.0.is_neg)(self.1) }
    }
}
