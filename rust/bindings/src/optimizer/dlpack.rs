//! Describes tensors through DLPack's C exchange table, which costs tens of nanoseconds each.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ferrostep_core::adamw::{Dtype, Shaped, View};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

const CPU: c_int = 1;

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut u8,
    device_type: c_int,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    /// The previous table, and three functions that we do not use.
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

pub struct Exchange(Describe);

impl Exchange {
    pub fn of(tensor_type: &Bound<PyAny>) -> PyResult<Self> {
        let capsule = tensor_type.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        // SAFETY: DLPack reserves this capsule name for a table that lives as long as the process.
        let table = unsafe {
            capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Table>().as_ref()
        };
        let describe = if table.version[0] == 1 { table.describe } else { None };
        describe
            .map(Self)
            .ok_or_else(|| PyRuntimeError::new_err("this torch has no DLPack 1 exchange table"))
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
            return Err(PyRuntimeError::new_err("the tensor has no storage"));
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
