//! Makes torch's tensors over our own memory, through DLPack's C exchange table. That costs far less
//! than a NumPy array and `torch.from_numpy`.

use std::ffi::{c_int, c_void};

use ferrostep_core::data::{Family, Number};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

const CPU: c_int = 1;

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Header {
    version: [u32; 2],
    context: *mut c_void,
    delete: unsafe extern "C" fn(*mut Header),
    flags: u64,
    data: *mut u8,
    device: [c_int; 2],
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Managed<Owner> {
    header: Header,
    /// The shape, and then the strides.
    axes: SmallVec<[i64; 4]>,
    owner: Owner,
}

unsafe extern "C" fn delete<Owner>(header: *mut Header) {
    // SAFETY: the header starts a box that `Maker::tensor` leaked, and torch deletes it once.
    drop(unsafe { Box::from_raw(header.cast::<Managed<Owner>>()) });
}

type Make = unsafe extern "C" fn(*mut Header, *mut *mut pyo3::ffi::PyObject) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    /// The previous table, and two functions that we do not use.
    unused: [*const c_void; 3],
    make: Option<Make>,
}

pub struct Maker(Make);

impl Maker {
    pub fn of(tensor_type: &Bound<PyAny>) -> PyResult<Self> {
        let capsule = tensor_type.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        // SAFETY: DLPack reserves this capsule name for a table that lives as long as the process.
        let table = unsafe {
            capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Table>().as_ref()
        };
        let make = if table.version[0] == 1 { table.make } else { None };
        make.map(Self)
            .ok_or_else(|| PyRuntimeError::new_err("this torch has no DLPack 1 exchange table"))
    }

    /// A contiguous tensor of `rows` rows, each of this `shape`, over the memory that `values` finds
    /// in `owner`.
    pub fn tensor<'py, Owner: Send + 'static>(
        &self,
        py: Python<'py>,
        owner: Owner,
        values: fn(&mut Owner) -> &mut [u8],
        number: Number,
        rows: usize,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let type_code = match (number.family, number.bytes) {
            (Family::Int, _) => 0,
            (Family::Uint, _) => 1,
            (Family::Float, ..=8) => 2,
            (Family::Bfloat, _) => 4,
            (Family::Complex, ..=16) => 5,
            (Family::Bool, _) => 6,
            _ => return Err(PyTypeError::new_err(format!("torch has no type for {number}"))),
        };
        let ndim = 1 + shape.len();
        let mut axes = SmallVec::from_elem(0, 2 * ndim);
        let mut count = 1;
        for axis in (0..ndim).rev() {
            let len = if axis == 0 { rows } else { shape[axis - 1] };
            (axes[axis], axes[ndim + axis]) = (len as i64, count as i64);
            count *= len;
        }
        let header = Header {
            version: [1, 0],
            context: std::ptr::null_mut(),
            delete: delete::<Owner>,
            flags: 0,
            data: std::ptr::null_mut(),
            device: [CPU, 0],
            ndim: ndim as i32,
            type_code,
            bits: 8 * number.bytes as u8,
            lanes: 1,
            shape: std::ptr::null(),
            strides: std::ptr::null(),
            byte_offset: 0,
        };
        let managed = Box::into_raw(Box::new(Managed { header, axes, owner }));
        let mut tensor = std::ptr::null_mut();
        // SAFETY: the box stays where it is, untouched, until torch deletes it, and the values are
        // checked to fill the shape. We hold the GIL, and success gives a new reference.
        unsafe {
            let (bytes, axes) = (values(&mut (*managed).owner), (*managed).axes.as_ptr());
            assert!(bytes.len() >= count * number.bytes);
            let header = &mut (*managed).header;
            (header.data, header.shape, header.strides) =
                (bytes.as_mut_ptr(), axes, axes.add(ndim));
            if (self.0)(managed.cast(), &mut tensor) != 0 {
                return Err(PyErr::fetch(py));
            }
            Ok(Bound::from_owned_ptr(py, tensor))
        }
    }
}
