//! An example set's columns as NumPy arrays in Arrow's layout, in both directions.

use bytemuck::Pod;
use ferrostep_core::data::{
    Coded, Column, ExampleSet, Extra, FlatLabels, Kind, Lengths, ListField, NumberColumn, Ragged,
    Scalars, Table, Values, VectorField,
};
use ferrostep_core::records::Label;
use numpy::prelude::*;
use numpy::{Element, PyArray1, PyArray2, PyReadonlyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyInt, PyList, PyTuple};

use super::labels::label;
use crate::arrays::Vector;
use crate::errors::OrRaise;

/// Some consecutive rows of a column.
enum Chunk<'py, T: Element> {
    Matrix(Bound<'py, PyArray2<T>>),
    /// Values, offsets, and which rows are present.
    Ragged(PyReadonlyArray1<'py, T>, PyReadonlyArray1<'py, i64>, PyReadonlyArray1<'py, bool>),
    Absent(usize),
}

// Deriving this would build an exception for each variant that does not fit.
impl<'py, T: Element> FromPyObject<'_, 'py> for Chunk<'py, T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyInt>() {
            value.extract().map(Self::Absent)
        } else if value.is_instance_of::<PyTuple>() {
            value.extract().map(|(values, offsets, present)| Self::Ragged(values, offsets, present))
        } else {
            Ok(Self::Matrix(value.cast()?.to_owned()))
        }
    }
}

impl<T: Element + Pod> Chunk<'_, T> {
    /// Over the array's own memory.
    fn borrow(&self) -> PyResult<Column<T>> {
        match self {
            Self::Absent(rows) => Ok(Column::absent(*rows)),
            Self::Ragged(values, offsets, present) => {
                // SAFETY: `as_slice` checked the layout, and the array keeps its memory alive.
                let values = unsafe {
                    Values::borrowed(values.as_slice()?, values.as_any().clone().unbind())
                };
                Column::ragged(values, offsets.as_slice()?, present.as_slice()?).or_raise()
            }
            Self::Matrix(matrix) => {
                let (&[rows, width], &[row_stride, stride]) = (matrix.shape(), matrix.strides())
                else {
                    unreachable!("two dimensions")
                };
                if rows * width == 0 {
                    return Column::uniform(Values::default(), rows, width, 0).or_raise();
                }
                let size = size_of::<T>() as isize;
                let row_stride =
                    if rows > 1 { usize::try_from(row_stride / size).ok() } else { Some(width) };
                let row_stride = row_stride
                    .filter(|_| matrix.is_aligned() && (stride == size || width == 1))
                    .ok_or_else(|| PyValueError::new_err("each row must be contiguous"))?;
                let len = (rows - 1) * row_stride + width;
                let span = std::ptr::slice_from_raw_parts(matrix.data().cast_const(), len);
                // SAFETY: this spans the array's aligned rows and the gaps between them, in one
                // buffer that it keeps alive.
                let values = unsafe { Values::borrowed(span, matrix.clone().into_any().unbind()) };
                Column::uniform(values, rows, width, row_stride).or_raise()
            }
        }
    }
}

/// Values, and which are null.
type Numbers<'py> = Option<(PyReadonlyArray1<'py, f32>, Option<PyReadonlyArray1<'py, bool>>)>;
/// Distinct labels, codes and offsets.
type Lists<'py> =
    Option<(Vec<Bound<'py, PyAny>>, PyReadonlyArray1<'py, i32>, PyReadonlyArray1<'py, i64>)>;

/// The name, the type ("text", NumPy's name, or none if all are null), the shape and the bytes.
#[derive(FromPyObject)]
pub struct FlatExtra<'py>(String, Option<String>, Vec<usize>, Chunk<'py, u8>);

impl FlatExtra<'_> {
    pub fn borrow(&self) -> PyResult<Extra> {
        let Self(name, kind, shape, chunk) = self;
        let kind = match kind.as_deref() {
            None => Kind::Null,
            Some("text") => Kind::Text,
            Some(number) => {
                let number =
                    number.parse().map_err(|error: ferrostep_core::Error| error.within(name));
                Kind::Numbers(number.or_raise()?, shape[..].into())
            }
        };
        Ok(Extra { name: name.clone(), kind, values: chunk.borrow()? })
    }
}

/// Some rows. A field that is none is left out.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Flat<'py> {
    embedding: Chunk<'py, f32>,
    activations: Chunk<'py, f32>,
    attention: Chunk<'py, f32>,
    quality: Numbers<'py>,
    reward: Numbers<'py>,
    weight: Numbers<'py>,
    /// Distinct labels, and codes with −1 for none.
    route: Option<(Vec<Bound<'py, PyAny>>, PyReadonlyArray1<'py, i32>)>,
    context: Lists<'py>,
    tags: Lists<'py>,
    extras: Vec<FlatExtra<'py>>,
}

fn numbers<'a>(given: &'a Numbers) -> PyResult<Option<NumberColumn<'a>>> {
    let Some((values, is_null)) = given else { return Ok(None) };
    let is_null = is_null.as_ref().map(|array| array.as_slice()).transpose()?;
    Ok(Some(NumberColumn { values: values.as_slice()?, is_null }))
}

fn coded<'a>(
    field: &str,
    labels: &[Bound<PyAny>],
    codes: &'a PyReadonlyArray1<i32>,
) -> PyResult<Coded<'a>> {
    let labels =
        labels.iter().map(|value| label(field, value)).collect::<PyResult<Vec<Label>>>()?;
    Ok(Coded { labels, codes: codes.as_slice()? })
}

fn lists<'a>(field: &str, given: &'a Lists) -> PyResult<Option<(Coded<'a>, &'a [i64])>> {
    let Some((labels, codes, offsets)) = given else { return Ok(None) };
    Ok(Some((coded(field, labels, codes)?, offsets.as_slice()?)))
}

impl Flat<'_> {
    pub fn borrow(&self) -> PyResult<Table<'_>> {
        let route = self.route.as_ref().map(|(labels, codes)| coded("route", labels, codes));
        Ok(Table {
            vectors: [
                self.embedding.borrow()?,
                self.activations.borrow()?,
                self.attention.borrow()?,
            ],
            quality: numbers(&self.quality)?,
            reward: numbers(&self.reward)?,
            weight: numbers(&self.weight)?,
            route: route.transpose()?,
            lists: [lists("context", &self.context)?, lists("tags", &self.tags)?],
            extras: self.extras.iter().map(FlatExtra::borrow).collect::<PyResult<_>>()?,
        })
    }
}

pub fn scalar_column<'py>(
    py: Python<'py>,
    set: &ExampleSet,
    value: impl Fn(&Scalars) -> f32,
) -> Vector<'py, f32> {
    PyArray1::from_vec(py, (0..set.len()).map(|row| value(set.scalars(row))).collect())
}

pub fn ragged<'py, T: Element>(py: Python<'py>, rows: Ragged<T>) -> PyResult<Bound<'py, PyAny>> {
    let Ragged { values, offsets, present } = rows;
    (values.into_pyarray(py), offsets.into_pyarray(py), present.into_pyarray(py))
        .into_bound_py_any(py)
}

fn flat_labels(
    py: Python<'_>,
    labels: FlatLabels,
) -> PyResult<(Bound<'_, PyList>, Vector<'_, i32>)> {
    Ok((PyList::new(py, labels.names.iter())?, labels.codes.into_pyarray(py)))
}

/// The nine fields, as [`Flat`] reads them. `matrix` gives a uniform vector column.
pub fn flatten<'py>(
    py: Python<'py>,
    set: &ExampleSet,
    matrix: impl Fn(VectorField) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let flat = PyDict::new(py);
    for &field in VectorField::ALL {
        let chunk = match set.lengths(field) {
            Lengths::Absent => set.len().into_bound_py_any(py)?,
            Lengths::Uniform(_) => matrix(field)?,
            Lengths::Ragged => ragged(py, set.flat_vectors(field).or_raise()?)?,
        };
        flat.set_item(field.name(), chunk)?;
    }
    let no_reward = (0..set.len()).map(|row| set.scalars(row).own_reward().is_none());
    let no_reward = Vec::from_iter(no_reward).into_pyarray(py);
    flat.set_item("quality", (scalar_column(py, set, |row| row.quality), py.None()))?;
    flat.set_item("reward", (scalar_column(py, set, |row| row.reward), no_reward))?;
    flat.set_item("weight", (scalar_column(py, set, |row| row.weight), py.None()))?;
    flat.set_item("route", flat_labels(py, set.flat_routes())?)?;
    for &field in ListField::ALL {
        let parts = set.flat_lists(field).map(|(labels, offsets)| {
            flat_labels(py, labels).map(|(names, codes)| (names, codes, offsets.into_pyarray(py)))
        });
        flat.set_item(field.name(), parts.transpose()?)?;
    }
    Ok(flat)
}

/// The name of each code, as bytes, offsets, and which codes have one.
#[pyfunction]
pub fn spell_out<'py>(
    py: Python<'py>,
    names: Vec<PyBackedStr>,
    codes: PyReadonlyArray1<i32>,
) -> PyResult<Bound<'py, PyAny>> {
    let name = |&code: &i32| names.get(code as usize).map(|name| name.as_bytes());
    ragged(py, Ragged::new(codes.as_slice()?.iter().map(name)).or_raise()?)
}
