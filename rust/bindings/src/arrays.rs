//! NumPy arrays in and out, without copies.

use std::ffi::c_int;

use ferrostep_core::adamw::{Dtype, View};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NPY_TYPES, NpyTypes, npy_intp};
use numpy::prelude::*;
use numpy::{Element, PY_ARRAY_API, PyArrayDescr, PyArrayDyn, PyUntypedArray};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::errors::wrong_type;

pub type Vector<'py, T> = Bound<'py, numpy::PyArray1<T>>;

/// An aligned, C-contiguous float32 array.
pub struct Float32<'py>(Bound<'py, PyArrayDyn<f32>>);

impl Float32<'_> {
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    pub fn values(&self) -> &[f32] {
        // SAFETY: the layout was checked, and we hold the array. As with NumPy's own functions, it is
        // for the caller not to write to it from another thread meanwhile.
        unsafe { self.0.as_slice() }.expect("contiguous and aligned")
    }
}

/// `value` itself if it is such an array already, otherwise a converted copy.
pub fn float32<'py>(field: &str, value: &Bound<'py, PyAny>) -> PyResult<Float32<'py>> {
    static CONVERT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if let Ok(array) = value.cast_exact::<PyArrayDyn<f32>>()
        && array.is_c_contiguous()
        && array.is_aligned()
    {
        return Ok(Float32(array.clone()));
    }
    let convert = CONVERT.import(value.py(), "ferrostep._arrays", "as_contiguous_float32")?;
    Ok(Float32(convert.call1((field, value))?.cast_into()?))
}

/// NumPy's view of anything that offers one, such as a NumPy scalar or a JAX array.
pub fn readable(value: Bound<PyAny>) -> PyResult<Bound<PyAny>> {
    let method = intern!(value.py(), "__array__");
    if value.is_instance_of::<PyUntypedArray>() || value.is_none() || !value.hasattr(method)? {
        Ok(value)
    } else {
        value.call_method0(method)
    }
}

/// The array's memory and shape, for the optimizer. `name` is only called for an error.
#[inline]
pub fn view<'a>(
    value: &'a Bound<PyAny>,
    is_written: bool,
    name: impl Fn() -> String,
) -> PyResult<(View, &'a [usize])> {
    let array =
        value.cast::<PyUntypedArray>().map_err(|_| wrong_type(&name(), "a NumPy array", value))?;
    if !value.is_exact_instance_of::<PyUntypedArray>()
        && value.hasattr(intern!(value.py(), "mask"))?
    {
        return Err(PyTypeError::new_err(format!("{} is a masked array; fill it first", name())));
    }
    let descr = array.dtype();
    let dtype = match descr.num() {
        _ if descr.is_native_byteorder() == Some(false) => None,
        code if code == NPY_TYPES::NPY_FLOAT as c_int => Some(Dtype::F32),
        code if code == NPY_TYPES::NPY_DOUBLE as c_int => Some(Dtype::F64),
        code if code == NPY_TYPES::NPY_HALF as c_int => Some(Dtype::F16),
        _ => {
            (descr.itemsize() == 2 && descr.typeobj().name()? == "bfloat16").then_some(Dtype::Bf16)
        }
    };
    let dtype = dtype.ok_or_else(|| {
        PyTypeError::new_err(format!(
            "{} has dtype {descr}; use float32, float64, float16 or bfloat16",
            name()
        ))
    })?;
    // SAFETY: the pointer is to a live array object.
    let fields = unsafe { &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    if is_written && fields.flags & NPY_ARRAY_WRITEABLE == 0 {
        return Err(PyValueError::new_err(format!(
            "{} is read-only, so it cannot be updated in place",
            name()
        )));
    }
    let axes = array.shape().iter().copied().zip(array.strides().iter().copied());
    Ok((View::new(fields.data.cast(), dtype, axes), array.shape()))
}

/// Keeps memory alive for as long as an array refers to it.
#[pyclass(frozen, module = "ferrostep._core")]
struct Storage(#[allow(dead_code)] Box<dyn Send + Sync>);

/// An array over memory that `owner` keeps alive. `row_stride` counts values, for two dimensions.
///
/// # Safety
/// `start` must stay valid for that shape while `owner` lives; if `is_writable`, for writes too.
pub unsafe fn borrowed<'py, T: Element>(
    owner: Bound<'py, PyAny>,
    start: *const T,
    shape: &[usize],
    row_stride: Option<usize>,
    is_writable: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let descr = T::get_dtype(owner.py());
    let strides = row_stride.map(|stride| [stride, 1].map(|values| values * size_of::<T>()));
    // SAFETY: the caller's promise.
    unsafe { borrowed_as(owner, start.cast(), descr, shape, strides, is_writable) }
}

/// As [`borrowed`], for a type that is only known at run time. `strides` count bytes.
///
/// # Safety
/// As for [`borrowed`].
pub unsafe fn borrowed_as<'py>(
    owner: Bound<'py, PyAny>,
    start: *const u8,
    descr: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    strides: Option<[usize; 2]>,
    is_writable: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let py = owner.py();
    // SAFETY: the caller's promise. NumPy only reads the shape, and takes over both references.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descr.into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr() as *mut npy_intp,
            strides.as_ref().map_or(std::ptr::null_mut(), |it| it.as_ptr() as *mut npy_intp),
            start as *mut _,
            if is_writable { NPY_ARRAY_WRITEABLE } else { 0 },
            std::ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr());
        Ok(array)
    }
}

/// A new array of a type of numbers, whose bytes `fill` gets as zeros.
pub fn filled<'py>(
    descr: Bound<'py, PyArrayDescr>,
    shape: &[usize],
    fill: impl FnOnce(&mut [u8]),
) -> PyResult<Bound<'py, PyAny>> {
    let (py, len) = (descr.py(), shape.iter().product::<usize>() * descr.itemsize());
    // SAFETY: NumPy only reads the shape. The array is new, contiguous and `len` bytes long.
    unsafe {
        let (ndim, axes) = (shape.len() as c_int, shape.as_ptr() as *mut npy_intp);
        let array = PY_ARRAY_API.PyArray_Zeros(py, ndim, axes, descr.into_dtype_ptr(), 0);
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let start = (*npyffi::_PyArray_GET_ITEM_DATA(array.as_ptr().cast())).data;
        fill(std::slice::from_raw_parts_mut(start.cast(), len));
        Ok(array)
    }
}

/// Hands a vector over to NumPy.
pub fn owned<'py>(
    py: Python<'py>,
    mut values: Vec<f32>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    assert_eq!(values.len(), shape.iter().product::<usize>());
    let start = values.as_mut_ptr();
    // SAFETY: the storage owns the vector, which fits the shape, and never touches it.
    unsafe {
        borrowed(Bound::new(py, Storage(Box::new(values)))?.into_any(), start, shape, None, true)
    }
}
