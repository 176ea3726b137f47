//! The batch iterator.

use std::sync::Arc;

use ferrostep_core::data::{self, Batching, Share, VectorField};
use numpy::PyArray1;
use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::set::Examples;
use crate::arguments::{choice, read};
use crate::arrays;
use crate::errors::{OrRaise, detach_if};
use crate::records::BatchConfig;

#[pyclass(frozen, module = "ferrostep._core")]
pub struct Batcher {
    examples: Py<Examples>,
    inner: Arc<data::Batcher>,
}

impl Batcher {
    fn is_large(&self) -> bool {
        self.inner.set().len() > 1 << 14
    }

    pub fn start(&self, py: Python, number: u64, skipped: usize) -> PyResult<data::Epoch> {
        detach_if(py, self.is_large(), || self.inner.epoch(number, skipped)).or_raise()
    }
}

#[pymethods]
impl Batcher {
    /// With `is_even`, the config's batch size is each rank's, and the ranks' parts are equal.
    #[new]
    fn new(
        examples: Bound<Examples>,
        config: &BatchConfig,
        seed: &Bound<PyAny>,
        sampling: &Bound<PyAny>,
        rank: &Bound<PyAny>,
        world_size: &Bound<PyAny>,
        is_even: bool,
    ) -> PyResult<Self> {
        let mut batching =
            Batching::new(&config.0, choice("sampling", sampling)?, read("seed", seed)?);
        let (set, rank, world_size) =
            (examples.get().set.clone(), read("rank", rank)?, read("world_size", world_size)?);
        let mut share = Share::Dealt { rank, world_size };
        if is_even {
            batching.batch_size = batching.batch_size.saturating_mul(usize::max(world_size, 1));
            share = Share::Even { rank, world_size };
        }
        let inner = examples.py().detach(|| data::Batcher::new(set, batching, share)).or_raise()?;
        Ok(Self { examples: examples.unbind(), inner })
    }

    fn __len__(&self) -> usize {
        self.inner.sampler().batches()
    }

    fn epoch(&self, py: Python, number: u64, skipped: usize) -> PyResult<Epoch> {
        Ok(Epoch { examples: self.examples.clone_ref(py), inner: self.start(py, number, skipped)? })
    }

    /// This process's rows in an epoch, with those that `drop_last` would leave out.
    fn order(&self, py: Python, epoch: u64) -> PyResult<Vec<usize>> {
        let mut order = Vec::new();
        detach_if(py, self.is_large(), || self.inner.sampler().order(epoch, &mut order))
            .or_raise()?;
        Ok(order)
    }
}

/// One pass over the data.
#[pyclass(module = "ferrostep._core")]
pub struct Epoch {
    examples: Py<Examples>,
    inner: data::Epoch,
}

#[pymethods]
impl Epoch {
    fn __iter__(slf: Bound<Self>) -> Bound<Self> {
        slf
    }

    fn __next__(&mut self, py: Python) -> PyResult<Option<Batch>> {
        let next =
            detach_if(py, self.inner.is_next_long(), || self.inner.next_batch()).or_raise()?;
        Ok(next.map(|mut batch| {
            let embedding = Lent(batch.embedding_mut().as_mut_ptr());
            Batch::with(self.examples.clone_ref(py), Source::Gathered(batch, embedding))
        }))
    }
}

/// A batch's embeddings, borrowed exclusively and once, for NumPy to read and write from then on.
struct Lent(*mut f32);

// SAFETY: only the address is shared; we never go through it.
unsafe impl Send for Lent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Lent {}

enum Source {
    Gathered(data::Batch, Lent),
    /// From a pickle, which holds only the batch's own rows.
    Restored {
        rows: Vec<usize>,
        embedding: Py<PyAny>,
    },
}

/// Some examples as NumPy arrays, which are the caller's to keep or change.
///
/// `batch["y"]` gives an extra or a field by name. `torch.from_numpy` takes each array without a copy.
///
/// Example:
///     >>> import ferrostep as fs
///     >>> data = fs.ExampleSet.from_arrays([[0.0], [1.0]], extras={"y": [7, 8]})
///     >>> batch = next(iter(data.batches(shuffle=False)))
///     >>> batch.embedding.shape, batch["y"].tolist()
///     ((2, 1), [7, 8])
#[pyclass(frozen, mapping, module = "ferrostep")]
pub struct Batch {
    examples: Py<Examples>,
    source: Source,
    /// Quality, reward, weight, index, activations, attention and route, once asked for. They are
    /// copies, so that keeping one does not keep the far larger embeddings alive.
    columns: [PyOnceLock<Py<PyAny>>; 7],
    /// The extras, context and tags that have been asked for.
    others: PyOnceLock<Py<PyDict>>,
}

impl Batch {
    fn with(examples: Py<Examples>, source: Source) -> Self {
        let columns = std::array::from_fn(|_| PyOnceLock::new());
        Self { examples, source, columns, others: PyOnceLock::new() }
    }

    fn others<'py>(&self, py: Python<'py>) -> &Bound<'py, PyDict> {
        self.others.get_or_init(py, || PyDict::new(py).unbind()).bind(py)
    }

    fn gathered(&self) -> Option<&data::Batch> {
        if let Source::Gathered(batch, _) = &self.source { Some(batch) } else { None }
    }

    fn rows(&self) -> &[usize] {
        match &self.source {
            Source::Gathered(batch, _) => batch.rows(),
            Source::Restored { rows, .. } => rows,
        }
    }

    fn column<T: numpy::Element>(
        &self,
        py: Python,
        number: usize,
        values: fn(&data::Batch) -> &[T],
    ) -> &Py<PyAny> {
        let cell = &self.columns[number];
        if let (None, Some(batch)) = (cell.get(py), self.gathered()) {
            let _ = cell.set(py, PyArray1::from_slice(py, values(batch)).into_any().unbind());
        }
        cell.get(py).expect("set above, or on restoring")
    }

    fn vectors(&self, py: Python, number: usize, field: VectorField) -> PyResult<&Py<PyAny>> {
        self.columns[number].get_or_try_init(py, || {
            self.examples.get().matrix_of(py, field, self.rows()).map(Bound::unbind)
        })
    }
}

const ATTRIBUTES: [&str; 8] =
    ["embedding", "quality", "reward", "weight", "index", "activations", "attention", "route"];

/// Refuses to put any array but the one that is there in a batch.
fn check_is_own(
    batch: &Bound<Batch>,
    name: &str,
    present: &Bound<PyAny>,
    value: &Bound<PyAny>,
) -> PyResult<()> {
    // Each `embedding` is a new array over the same values.
    if present.is(value)
        || name == "embedding" && value.getattr_opt("base")?.is_some_and(|base| base.is(batch))
    {
        return Ok(());
    }
    Err(PyAttributeError::new_err(format!(
        "a batch's {name} can be changed in place, but not replaced"
    )))
}

#[pymethods]
impl Batch {
    #[new]
    #[pyo3(signature = (data, embedding, columns, others = None))]
    fn new(
        py: Python,
        data: &Bound<PyAny>,
        embedding: Py<PyAny>,
        columns: [Option<Py<PyAny>>; 7],
        others: Option<Py<PyDict>>,
    ) -> PyResult<Self> {
        let examples = data.getattr("_examples")?.cast_into::<Examples>()?;
        let source = Source::Restored { rows: (0..examples.get().set.len()).collect(), embedding };
        let batch = Self::with(examples.unbind(), source);
        others.map(|others| batch.others.set(py, others));
        for (cell, column) in batch.columns.iter().zip(columns) {
            column.map(|column| cell.set(py, column));
        }
        Ok(batch)
    }

    /// float32, (rows, width).
    #[getter]
    fn embedding<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        match &slf.get().source {
            Source::Restored { embedding, .. } => Ok(embedding.bind(slf.py()).clone()),
            // SAFETY: the values are the batch's own while it lives, and it has lent them for good.
            Source::Gathered(batch, embedding) => unsafe {
                arrays::borrowed(
                    slf.clone().into_any(),
                    embedding.0,
                    &[batch.rows().len(), slf.get().examples.get().set.width()],
                    None,
                    true,
                )
            },
        }
    }

    /// float32, (rows,).
    #[getter]
    fn quality(&self, py: Python) -> &Py<PyAny> {
        self.column(py, 0, data::Batch::quality)
    }

    /// float32, (rows,): the reward, or else the quality.
    #[getter]
    fn reward(&self, py: Python) -> &Py<PyAny> {
        self.column(py, 1, data::Batch::reward)
    }

    /// float32, (rows,). All 1 when sampling has already applied the weights.
    #[getter]
    fn weight(&self, py: Python) -> &Py<PyAny> {
        self.column(py, 2, data::Batch::weight)
    }

    /// int64, (rows,): the rows' numbers in their set.
    #[getter]
    fn index(&self, py: Python) -> &Py<PyAny> {
        self.column(py, 3, data::Batch::index)
    }

    /// The activations, or else the embedding. If rows differ in length, use `padded`.
    #[getter]
    fn activations(&self, py: Python) -> PyResult<&Py<PyAny>> {
        self.vectors(py, 4, VectorField::Activations)
    }

    /// The attention, or else 64 values of 1/64. If rows differ in length, use `padded`.
    #[getter]
    fn attention(&self, py: Python) -> PyResult<&Py<PyAny>> {
        self.vectors(py, 5, VectorField::Attention)
    }

    /// A list of each row's route, or None.
    #[getter]
    fn route(&self, py: Python) -> PyResult<&Py<PyAny>> {
        self.columns[6].get_or_try_init(py, || {
            Ok(self.examples.get().routes_of(py, self.rows().iter().copied())?.into_any().unbind())
        })
    }

    /// "activations" or "attention" padded with zeros to the longest row, and each row's length.
    fn padded<'py>(
        &self,
        py: Python<'py>,
        field: &Bound<PyAny>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyArray1<i64>>)> {
        self.examples.get().padded_of(py, choice("field", field)?, self.rows())
    }

    /// `batch.weight *= 2` ends by assigning the array that it has just changed.
    fn __setattr__(slf: &Bound<Self>, name: &str, value: &Bound<PyAny>) -> PyResult<()> {
        check_is_own(slf, name, &slf.getattr(name)?, value)
    }

    fn __getitem__<'py>(slf: &Bound<'py, Self>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        let (py, batch, examples) = (slf.py(), slf.get(), slf.get().examples.get());
        if ATTRIBUTES.contains(&name) {
            return slf.getattr(name);
        }
        if let Some(known) = batch.others(py).get_item(name)? {
            return Ok(known);
        }
        let column = match examples.set.extra(name).is_none().then(|| name.parse()) {
            Some(Ok(field)) => {
                examples.lists_of(py, field, batch.rows().iter().copied())?.into_any()
            }
            _ => examples.extra_of(py, examples.named(name)?, batch.rows(), batch.gathered())?,
        };
        batch.others(py).set_item(name, &column).map(|()| column)
    }

    /// For `batch["y"] *= 2`, as `__setattr__` is.
    fn __setitem__(slf: &Bound<Self>, name: &str, value: &Bound<PyAny>) -> PyResult<()> {
        check_is_own(slf, name, &Self::__getitem__(slf, name)?, value)
    }

    fn __len__(&self) -> usize {
        self.rows().len()
    }

    fn __repr__(&self) -> String {
        format!("<Batch of {} rows, {} wide>", self.rows().len(), self.examples.get().set.width())
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<impl IntoPyObject<'py> + use<'py>> {
        let (py, batch) = (slf.py(), slf.get());
        let own_rows = Examples::from(batch.examples.get().set.view(batch.rows().into()));
        let data =
            py.import("ferrostep")?.getattr("ExampleSet")?.call_method1("_wrap", (own_rows,))?;
        // The rows alone give the other columns, but not these.
        let _ = (batch.quality(py), batch.reward(py), batch.weight(py), batch.index(py));
        let columns = batch.columns.each_ref().map(|cell| Some(cell.get(py)?.clone_ref(py)));
        Ok((slf.get_type(), (data, Self::embedding(slf)?, columns, batch.others(py).clone())))
    }
}
