//! Makes torch's tensors over our own memory, through DLPack's C exchange table. That costs far less
//! than a NumPy array and `torch.from_numpy`.

use ferrostep_core::data::{Family, Number};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::dlpack::{self, CPU, Description, Header, Make};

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

pub struct Maker(Make);

impl Maker {
    pub fn of(tensor_type: &Bound<PyAny>) -> PyResult<Self> {
        dlpack::function(tensor_type, |table| table.make).map(Self)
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
        let tensor = Description {
            data: std::ptr::null_mut(),
            device_type: CPU,
            device_id: 0,
            ndim: ndim as i32,
            type_code,
            bits: 8 * number.bytes as u8,
            lanes: 1,
            shape: std::ptr::null(),
            strides: std::ptr::null(),
            byte_offset: 0,
        };
        let context = std::ptr::null_mut();
        let header = Header { version: [1, 0], context, delete: delete::<Owner>, flags: 0, tensor };
        let managed = Box::into_raw(Box::new(Managed { header, axes, owner }));
        let mut tensor = std::ptr::null_mut();
        // SAFETY: the box stays where it is, untouched, until torch deletes it, and the values are
        // checked to fill the shape. We hold the GIL, and success gives a new reference.
        unsafe {
            let (bytes, axes) = (values(&mut (*managed).owner), (*managed).axes.as_ptr());
            assert!(bytes.len() >= count * number.bytes);
            let about = &mut (*managed).header.tensor;
            (about.data, about.shape, about.strides) = (bytes.as_mut_ptr(), axes, axes.add(ndim));
            if (self.0)(managed.cast(), &mut tensor) != 0 {
                return Err(PyErr::fetch(py));
            }
            Ok(Bound::from_owned_ptr(py, tensor))
        }
    }
}
