//! DLPack's C exchange table, through which torch describes and makes tensors.

use std::ffi::{c_int, c_void};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

pub const CPU: c_int = 1;

/// `DLTensor`.
#[repr(C)]
pub struct Description {
    pub data: *mut u8,
    pub device_type: c_int,
    pub device_id: i32,
    pub ndim: i32,
    pub type_code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Header {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub delete: unsafe extern "C" fn(*mut Header),
    pub flags: u64,
    pub tensor: Description,
}

pub type Make = unsafe extern "C" fn(*mut Header, *mut *mut PyObject) -> c_int;
pub type Describe = unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
pub struct Table {
    version: [u32; 2],
    /// The previous table, and two functions that we do not use.
    unused: [*const c_void; 3],
    pub make: Option<Make>,
    pub describe: Option<Describe>,
}

/// One of the functions in a tensor type's table.
pub fn function<F>(tensor_type: &Bound<PyAny>, pick: fn(&Table) -> Option<F>) -> PyResult<F> {
    let capsule = tensor_type.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
    // SAFETY: DLPack reserves this capsule name for a table that lives as long as the process.
    let table: &Table =
        unsafe { capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast().as_ref() };
    let found = if table.version[0] == 1 { pick(table) } else { None };
    found.ok_or_else(|| PyRuntimeError::new_err("this torch has no DLPack 1 exchange table"))
}
