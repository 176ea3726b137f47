//! A parameter's state, as a torch optimizer keeps it: a dict of tensors and a step count.

use ferrostep_core::adamw::{
    Array, Conversion, Dtype, Field, Layout, Moments, Shaped, View, join_master,
};
use ferrostep_core::runtime::memory;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString};
use smallvec::SmallVec;

use super::options::moments;
use super::torch_tensors::{Held, Torch};
use crate::errors::{OrRaise, from_python};

/// Which arrays the state of one kind of parameter has.
#[pyclass(frozen, module = "ferrostep._core")]
pub struct StateLayout {
    layout: Layout,
    shape: Vec<usize>,
}

#[pymethods]
impl StateLayout {
    #[new]
    fn new(
        dtype: &str,
        shape: Vec<usize>,
        kind: &Bound<PyAny>,
        amsgrad: bool,
        lazy: bool,
    ) -> PyResult<Self> {
        let dtype = dtype.parse().or_raise()?;
        Ok(Self { layout: Layout { dtype, moments: moments(kind)?, amsgrad, lazy }, shape })
    }

    /// The names that an array may have, in any layout or version.
    #[staticmethod]
    fn names() -> Vec<&'static str> {
        Field::ALL.iter().map(|field| field.name()).collect()
    }

    /// The name, the dtype and, where it is not the parameter's, the shape of each array.
    fn arrays(&self) -> Vec<(&'static str, &'static str, Option<[usize; 2]>)> {
        let describe = |array: Array| (array.field.name(), array.dtype.name(), array.own_shape);
        self.layout.arrays(&self.shape).map(describe).collect()
    }

    /// Whether a count in a tensor must be float64.
    fn needs_exact_count(&self) -> bool {
        needs_exact_count(self.layout)
    }
}

/// float32 stops counting at 2²⁴. That is harmless for the bias correction, but not for dither.
fn needs_exact_count(layout: Layout) -> bool {
    layout.moments != Moments::Full
}

impl StateLayout {
    /// Writes `target` from `saved`, or with zeros. It takes `param` to make a residual whole.
    pub fn fill(
        &self,
        torch: &Torch,
        target: &State,
        saved: Option<&State>,
        param: Option<&Held>,
    ) -> PyResult<()> {
        let conversion = match saved {
            None => Conversion::zeros(self.layout, &self.shape),
            Some(saved) => {
                let arrays = |field| saved.find(torch, field).map_err(from_python);
                Conversion::new(self.layout, &self.shape, arrays).or_raise()?
            }
        };
        let mut views = Vec::new();
        for array in self.layout.arrays(&self.shape) {
            let given = target.get(torch, array.field)?;
            assert!(array.admits(&given, &self.shape), "allocated from this layout");
            // torch's allocator does not ask for them.
            memory::prefer_huge_pages_at(given.view.span().start, given.view.span().len());
            views.push((array.field, given.view));
        }
        let view =
            |field| views.iter().find(|pair| pair.0 == field).expect("listed above").1.clone();
        // SAFETY: both states are held, and the target is new and has just been checked.
        unsafe { conversion.write(view) };
        if let Some((residual, param)) = conversion.residual().zip(param) {
            // SAFETY: the parameter is held too, and the master value is new.
            unsafe { join_master(&torch.describe(param)?.view, residual, &view(Field::Master)) };
        }
        Ok(())
    }
}

enum Count<'py> {
    Absent,
    Tensor(Held<'py>),
    /// As SparseAdam keeps it.
    Int(u64),
}

pub struct State<'py> {
    dict: Bound<'py, PyDict>,
    arrays: SmallVec<[(Field, Held<'py>); 4]>,
    count: Count<'py>,
}

/// Where a step's count goes once the step is done.
pub enum Counter<'a, 'py> {
    Tensor(*mut u8, Dtype),
    Int(&'a Bound<'py, PyDict>),
}

impl<'py> State<'py> {
    /// `None` if it has an array or a count that is not plain. It may run Python code.
    pub fn hold(torch: &Torch, dict: Bound<'py, PyDict>) -> PyResult<Option<Self>> {
        let (mut arrays, mut count) = (SmallVec::new(), Count::Absent);
        // Where holding runs Python code, another thread may change the dict meanwhile.
        let entries = if torch.has_gil { dict.clone() } else { dict.copy()? };
        for (key, value) in entries.into_iter().collect::<SmallVec<[_; 6]>>() {
            let Ok(name) = key.cast::<PyString>() else { continue };
            let name = name.to_str()?;
            let field = Field::ALL.iter().find(|field| field.name() == name);
            match (field, name == "step") {
                (None, false) => {}
                (None, true) if value.is_exact_instance_of::<PyInt>() => {
                    count = Count::Int(value.extract()?);
                }
                _ if !torch.is_plain(&value) => return Ok(None),
                (None, true) => count = Count::Tensor(torch.hold(value)?),
                (Some(&field), _) => arrays.push((field, torch.hold(value)?)),
            }
        }
        Ok(Some(Self { dict, arrays, count }))
    }

    #[inline(always)]
    fn find(&self, torch: &Torch, field: Field) -> PyResult<Option<Shaped<'_>>> {
        let found = self.arrays.iter().find(|pair| pair.0 == field);
        found.map(|pair| torch.describe(&pair.1)).transpose()
    }

    #[inline(always)]
    pub fn get(&self, torch: &Torch, field: Field) -> PyResult<Shaped<'_>> {
        let missing = || PyValueError::new_err(format!("{} is missing", field.name()));
        self.find(torch, field)?.ok_or_else(missing)
    }

    /// The number of the next update, if the state can be stepped as it is.
    pub fn next_count(&self, torch: &Torch, layout: Layout) -> PyResult<(u64, Counter<'_, 'py>)> {
        let refuse = |reason| Err(PyValueError::new_err(reason));
        if self.arrays.iter().any(|pair| layout.yields_to(pair.0)) {
            return refuse("the state has arrays of two formats");
        }
        let view: View = match &self.count {
            Count::Absent => return refuse("step is missing"),
            Count::Int(count) => return Ok((count.saturating_add(1), Counter::Int(&self.dict))),
            Count::Tensor(held) => torch.describe(held)?.view,
        };
        // SAFETY: the tensor is held, and each arm reads its one element as its own type.
        let (address, count) = unsafe {
            match (view.single(), view.dtype) {
                (Some(at), Dtype::F64) => (at, at.cast::<f64>().read_unaligned()),
                (Some(at), Dtype::F32) if !needs_exact_count(layout) => {
                    (at, at.cast::<f32>().read_unaligned().into())
                }
                _ => return refuse("step must be one float32 or float64"),
            }
        };
        if count >= 0.0 {
            Ok(((count as u64).saturating_add(1), Counter::Tensor(address, view.dtype)))
        } else {
            refuse("step must be at least 0")
        }
    }
}

impl Counter<'_, '_> {
    /// # Safety
    /// The state must still be held, and no Python code may have run since `next_count`.
    pub unsafe fn set(&self, count: u64) -> PyResult<()> {
        // SAFETY: the caller's promise; each arm writes the one element as its own type.
        unsafe {
            match *self {
                Self::Int(dict) => dict.set_item(intern!(dict.py(), "step"), count)?,
                Self::Tensor(at, Dtype::F64) => at.cast::<f64>().write_unaligned(count as f64),
                Self::Tensor(at, _) => at.cast::<f32>().write_unaligned(count as f32),
            }
        }
        Ok(())
    }
}
