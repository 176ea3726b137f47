//! Describes tensors through DLPack's C exchange table, which costs tens of nanoseconds each.

use std::mem::MaybeUninit;

use ferrostep_core::adamw::{Dtype, Shaped, View};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;

use crate::dlpack::{self, CPU, Describe, Description};

pub struct Exchange(Describe);

impl Exchange {
    pub fn of(tensor_type: &Bound<PyAny>) -> PyResult<Self> {
        dlpack::function(tensor_type, |table| table.describe).map(Self)
    }

    /// A CPU tensor's memory and shape. It runs no Python code, and keeps the GIL.
    ///
    /// # Safety
    /// `tensor` must be an instance of the type that the table came from. The shape is borrowed from
    /// the tensor, and is valid only until that is next changed.
    #[inline(always)]
    pub unsafe fn view<'a>(&self, tensor: &'a Bound<PyAny>) -> PyResult<Shaped<'a>> {
        let mut out = MaybeUninit::uninit();
        // SAFETY: the caller's promise, and this thread is attached. Success fills `out`.
        let description = unsafe {
            if (self.0)(tensor.as_ptr(), out.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            out.assume_init()
        };
        let Description {
            data,
            device_type,
            ndim,
            type_code,
            bits,
            lanes,
            shape,
            strides,
            byte_offset,
            ..
        } = description;
        let dtype = match (device_type, type_code, bits, lanes) {
            (CPU, 0, 8, 1) => Dtype::I8,
            (CPU, 0, 16, 1) => Dtype::I16,
            (CPU, 0, 32, 1) => Dtype::I32,
            (CPU, 0, 64, 1) => Dtype::I64,
            (CPU, 1, 8, 1) => Dtype::U8,
            (CPU, 2, 16, 1) => Dtype::F16,
            (CPU, 2, 32, 1) => Dtype::F32,
            (CPU, 2, 64, 1) => Dtype::F64,
            (CPU, 4, 16, 1) => Dtype::Bf16,
            _ => return Err(PyTypeError::new_err("not a real tensor on the CPU")),
        };
        let [shape, strides] = [shape, strides].map(|values| {
            if ndim == 0 {
                &[][..]
            } else {
                // SAFETY: since DLPack 1.2, both point to `ndim` values unless that is 0.
                unsafe { std::slice::from_raw_parts(values, ndim as usize) }
            }
        });
        if data.is_null() && !shape.contains(&0) {
            return Err(PyRuntimeError::new_err("a tensor has no storage, or that has been freed"));
        }
        let axes = shape
            .iter()
            .zip(strides)
            .map(|(&len, &stride)| (len as usize, stride as isize * dtype.size() as isize));
        let view = View::new(data.wrapping_add(byte_offset as usize), dtype, axes);
        let shape = bytemuck::try_cast_slice(shape)
            .map_err(|_| PyRuntimeError::new_err("the torch classes need a 64-bit machine"))?;
        Ok(Shaped { view, shape })
    }
}
