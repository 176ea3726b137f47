//! Batches as dicts of torch's tensors.

use std::sync::Arc;

use bytemuck::Pod;
use ferrostep_core::data::{self, ExampleSet, Kind, ListField, Number, VectorField};
use ferrostep_core::runtime::openmp::OpenMp;
use ferrostep_core::runtime::pool::Host;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::batches::Batcher;
use super::dlpack::Maker;
use super::set::Examples;
use crate::errors::{OrRaise, detach_if};

/// What one key of the dict holds.
#[derive(Clone, Copy)]
enum Entry {
    Embedding,
    Scalar(fn(&data::Batch) -> &[f32]),
    Index,
    Padded(VectorField),
    Lengths(VectorField),
    Route,
    List(ListField),
    Extra(usize),
}

impl Entry {
    fn named(name: &str, set: &ExampleSet) -> Option<Self> {
        if let Some(at) = set.extras().iter().position(|extra| extra.name == name) {
            return Some(Self::Extra(at));
        }
        Some(match name {
            "embedding" => Self::Embedding,
            "quality" => Self::Scalar(data::Batch::quality),
            "reward" => Self::Scalar(data::Batch::reward),
            "weight" => Self::Scalar(data::Batch::weight),
            "index" => Self::Index,
            "route" => Self::Route,
            "context" | "tags" => Self::List(name.parse().ok()?),
            _ => match name.strip_suffix("_length") {
                Some(field) => Self::Lengths(field.parse().ok()?),
                None => Self::Padded(name.parse().ok()?),
            },
        })
    }
}

struct Recipe {
    examples: Py<Examples>,
    entries: Vec<(Py<PyString>, Entry)>,
    /// The keys in order, so that a batch's dict is one copy and never grows.
    blank: Py<PyDict>,
    maker: Maker,
    openmp: Option<OpenMp>,
}

impl Recipe {
    /// A tensor with memory of its own, so that keeping it does not keep the embeddings alive.
    fn filled<'py>(
        &self,
        py: Python<'py>,
        number: Number,
        rows: usize,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]),
    ) -> PyResult<Bound<'py, PyAny>> {
        let len = shape.iter().product::<usize>() * rows * number.bytes;
        let mut values = vec![0_u128; len.div_ceil(size_of::<u128>())];
        fill(&mut bytemuck::cast_slice_mut(&mut values)[..len]);
        self.maker.tensor(py, values, |it| bytemuck::cast_slice_mut(it), number, rows, shape)
    }

    fn copied<'py, T: Pod>(
        &self,
        py: Python<'py>,
        number: Number,
        values: &[T],
    ) -> PyResult<Bound<'py, PyAny>> {
        self.filled(py, number, values.len(), &[], |out| {
            out.copy_from_slice(bytemuck::cast_slice(values))
        })
    }

    fn dict<'py>(&self, py: Python<'py>, batch: data::Batch) -> PyResult<Bound<'py, PyDict>> {
        let (dict, examples, rows) =
            (self.blank.bind(py).copy()?, self.examples.get(), batch.rows());
        let (set, count, mut embedding_key) = (&examples.set, rows.len(), None);
        let lengths = |field| rows.iter().map(move |&row| set.vector(field, row).len());
        for (key, entry) in &self.entries {
            let value = match *entry {
                Entry::Embedding => {
                    embedding_key = Some(key);
                    continue;
                }
                Entry::Scalar(column) => self.copied(py, Number::F32, column(&batch))?,
                Entry::Index => self.copied(py, Number::I64, batch.index())?,
                Entry::Padded(field) => {
                    let width = lengths(field).max().unwrap_or(0);
                    let values = set.gather(field, rows, width).or_raise()?;
                    self.maker.tensor(
                        py,
                        values,
                        |it| bytemuck::cast_slice_mut(it),
                        Number::F32,
                        count,
                        &[width],
                    )?
                }
                Entry::Lengths(field) => self.copied(
                    py,
                    Number::I64,
                    &Vec::from_iter(lengths(field).map(|len| len as i64)),
                )?,
                Entry::Route => examples.routes_of(py, rows.iter().copied())?.into_any(),
                Entry::List(field) => {
                    examples.lists_of(py, field, rows.iter().copied())?.into_any()
                }
                Entry::Extra(at) => match &set.extras()[at] {
                    extra @ data::Extra { kind: Kind::Numbers(number, shape), .. } => {
                        self.filled(py, *number, count, shape, |out| {
                            batch.copy_extra(set, extra, out)
                        })?
                    }
                    text => examples.extra_of(py, text, rows, None)?,
                },
            };
            dict.set_item(key, value)?;
        }
        if let Some(key) = embedding_key {
            let values: fn(&mut data::Batch) -> &mut [u8] =
                |it| bytemuck::cast_slice_mut(it.embedding_mut());
            dict.set_item(
                key,
                self.maker.tensor(py, batch, values, Number::F32, count, &[set.width()])?,
            )?;
        }
        Ok(dict)
    }
}

/// Makes a dict of the named columns for any rows of one set.
#[pyclass(frozen, module = "ferrostep._core")]
pub struct Tensors(Arc<Recipe>);

#[pymethods]
impl Tensors {
    /// `openmp` holds the addresses of `GOMP_parallel` and `omp_get_thread_num` in torch's runtime.
    #[new]
    fn new(
        examples: Bound<Examples>,
        names: Vec<String>,
        tensor_type: &Bound<PyAny>,
        openmp: Option<(usize, usize)>,
    ) -> PyResult<Self> {
        let (py, mut entries) = (examples.py(), Vec::new());
        let blank = PyDict::new(py);
        for name in names {
            let key = PyString::intern(py, &name);
            let entry = Entry::named(&name, &examples.get().set)
                .ok_or_else(|| PyKeyError::new_err(name))?;
            if !blank.contains(&key)? {
                blank.set_item(&key, py.None())?;
                entries.push((key.unbind(), entry));
            }
        }
        Ok(Self(Arc::new(Recipe {
            examples: examples.unbind(),
            entries,
            blank: blank.unbind(),
            maker: Maker::of(tensor_type)?,
            // SAFETY: the caller found both functions in torch's library, which is never unloaded.
            openmp: openmp
                .map(|(parallel, thread_num)| unsafe { OpenMp::new(parallel, thread_num) }),
        })))
    }

    fn of<'py>(&self, py: Python<'py>, indices: Vec<i64>) -> PyResult<Bound<'py, PyDict>> {
        let examples = self.0.examples.get();
        let rows: Vec<_> =
            indices.into_iter().map(|index| examples.row(index)).collect::<PyResult<_>>()?;
        Host { openmp: self.0.openmp, threads: usize::MAX }
            .lend(|| self.0.dict(py, data::Batch::of(&examples.set, &rows).or_raise()?))
    }

    /// An epoch of a batcher of the same set.
    fn epoch(
        &self,
        batcher: &Bound<Batcher>,
        number: u64,
        skipped: usize,
    ) -> PyResult<TensorEpoch> {
        let inner = batcher.get().start(batcher.py(), number, skipped)?;
        Ok(TensorEpoch { recipe: Arc::clone(&self.0), inner })
    }
}

/// One pass over the data.
#[pyclass(module = "ferrostep._core")]
pub struct TensorEpoch {
    recipe: Arc<Recipe>,
    inner: data::Epoch,
}

#[pymethods]
impl TensorEpoch {
    fn __iter__(slf: Bound<Self>) -> Bound<Self> {
        slf
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        Host { openmp: self.recipe.openmp, threads: usize::MAX }.lend(|| {
            let next = detach_if(py, self.inner.is_next_long(), || self.inner.next_batch());
            next.or_raise()?.map(|batch| self.recipe.dict(py, batch)).transpose()
        })
    }
}
