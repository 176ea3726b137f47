//! An example set's columns as NumPy arrays in Arrow's layout, in both directions.

use ferrostep_core::data::{
    self, Annotations, Columns, ExampleSet, FlatVectors, Floats, Labels, NO_ROUTE, Scalars,
    VectorField, Vectors,
};
use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyInt, PyTuple};

use crate::arrays::Vector;
use crate::errors::OrRaise;

/// Some consecutive rows of a vector column.
enum Chunk<'py> {
    Matrix(Bound<'py, PyArray2<f32>>),
    /// Values, offsets, and which rows are present.
    Ragged(PyReadonlyArray1<'py, f32>, PyReadonlyArray1<'py, i64>, PyReadonlyArray1<'py, bool>),
    Absent(usize),
}

// Deriving this would build an exception for each variant that does not fit.
impl<'py> FromPyObject<'_, 'py> for Chunk<'py> {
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

/// Names, codes and offsets.
type Lists<'py> = Option<(Vec<String>, PyReadonlyArray1<'py, i32>, PyReadonlyArray1<'py, i64>)>;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Flat<'py> {
    embedding: Vec<Chunk<'py>>,
    activations: Vec<Chunk<'py>>,
    attention: Vec<Chunk<'py>>,
    quality: PyReadonlyArray1<'py, f32>,
    /// NaN where the row has none.
    reward: PyReadonlyArray1<'py, f32>,
    weight: PyReadonlyArray1<'py, f32>,
    /// Names, and codes with −1 for none.
    route: (Vec<PyBackedStr>, PyReadonlyArray1<'py, i32>),
    context: Lists<'py>,
    tags: Lists<'py>,
}

fn vectors(chunks: &[Chunk]) -> PyResult<Vectors> {
    let mut column = Vectors::default();
    for chunk in chunks {
        column.append(&match chunk {
            Chunk::Absent(rows) => Vectors::absent(*rows),
            Chunk::Ragged(values, offsets, present) => {
                // SAFETY: `as_slice` checked the layout, and the array keeps its memory alive.
                let values = unsafe {
                    Floats::borrowed(values.as_slice()?, values.as_any().clone().unbind())
                };
                Vectors::ragged(values, offsets.as_slice()?, present.as_slice()?).or_raise()?
            }
            Chunk::Matrix(matrix) => {
                let (&[rows, width], &[row_stride, stride]) = (matrix.shape(), matrix.strides())
                else {
                    unreachable!("two dimensions")
                };
                let row_stride =
                    if rows > 1 { usize::try_from(row_stride / 4).ok() } else { Some(width) };
                let row_stride = row_stride
                    .filter(|_| matrix.is_aligned() && (stride == 4 || width <= 1 || rows == 0));
                let row_stride = row_stride
                    .ok_or_else(|| PyValueError::new_err("each row must be contiguous"))?;
                let len = if rows * width == 0 { 0 } else { (rows - 1) * row_stride + width };
                let start =
                    if len == 0 { std::ptr::dangling() } else { matrix.data().cast_const() };
                // SAFETY: this spans the array's aligned rows and the gaps between them, in one buffer that it keeps alive.
                let values = unsafe {
                    Floats::borrowed(
                        std::ptr::slice_from_raw_parts(start, len),
                        matrix.clone().unbind(),
                    )
                };
                Vectors::uniform(values, rows, width, if len == 0 { 0 } else { row_stride })
                    .or_raise()?
            }
        });
    }
    Ok(column)
}

impl Flat<'_> {
    /// Borrows the vectors, and copies the rest.
    pub fn to_columns(&self) -> PyResult<Columns> {
        let (quality, reward, weight, routes) = (
            self.quality.as_slice()?,
            self.reward.as_slice()?,
            self.weight.as_slice()?,
            self.route.1.as_slice()?,
        );
        let rows = quality.len();
        if [reward.len(), weight.len(), routes.len()] != [rows; 3] {
            return Err(PyValueError::new_err("the columns differ in length"));
        }
        let labels = |field: &str, lists: &Lists| match lists {
            Some((names, codes, offsets)) => {
                Labels::from_lists(names, codes.as_slice()?, offsets.as_slice()?, rows)
                    .map_err(|error| error.within(field))
                    .or_raise()
            }
            None => Ok(Labels::default()),
        };
        let mut annotations = Annotations {
            context: labels("context", &self.context)?,
            tags: labels("tags", &self.tags)?,
            ..Annotations::default()
        };
        let codes = annotations.routes.intern_all(self.route.0.iter().map(AsRef::as_ref));
        let scalars = |row: usize| Scalars {
            quality: quality[row],
            reward: reward[row],
            weight: weight[row],
            route: *codes.get(routes[row] as usize).unwrap_or(&NO_ROUTE),
        };
        ferrostep_core::runtime::memory::reserve(&mut annotations.scalars, rows).or_raise()?;
        annotations.scalars.extend((0..rows).map(scalars));
        Ok(Columns {
            embedding: vectors(&self.embedding)?,
            activations: vectors(&self.activations)?,
            attention: vectors(&self.attention)?,
            annotations,
        })
    }
}

pub fn scalar_column<'py>(
    py: Python<'py>,
    set: &ExampleSet,
    value: impl Fn(&Scalars) -> f32,
) -> Bound<'py, PyArray1<f32>> {
    PyArray1::from_vec(py, (0..set.len()).map(|row| value(set.scalars(row))).collect())
}

/// The dict that [`Flat`] reads. `matrix` gives a uniform vector column.
pub fn flatten<'py>(
    py: Python<'py>,
    set: &ExampleSet,
    matrix: impl Fn(VectorField) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let flat = PyDict::new(py);
    for &field in VectorField::ALL {
        let chunk = match set.flat_vectors(field).or_raise()? {
            FlatVectors::Absent => set.len().into_bound_py_any(py)?,
            FlatVectors::Uniform(_) => matrix(field)?,
            FlatVectors::Ragged { values, offsets, present } => (
                PyArray1::from_vec(py, values),
                PyArray1::from_vec(py, offsets),
                PyArray1::from_vec(py, present),
            )
                .into_bound_py_any(py)?,
        };
        flat.set_item(field.name(), [chunk])?;
    }
    flat.set_item("quality", scalar_column(py, set, |row| row.quality))?;
    flat.set_item("reward", scalar_column(py, set, |row| row.reward))?;
    flat.set_item("weight", scalar_column(py, set, |row| row.weight))?;
    let routes = set.flat_routes();
    flat.set_item("route", (routes.names, PyArray1::from_vec(py, routes.codes)))?;
    for (field, labels) in
        [("context", &set.annotations().context), ("tags", &set.annotations().tags)]
    {
        let parts = set.flat_lists(labels).map(|(lists, offsets)| {
            (lists.names, PyArray1::from_vec(py, lists.codes), PyArray1::from_vec(py, offsets))
        });
        flat.set_item(field, parts)?;
    }
    Ok(flat)
}

/// The bytes and offsets of an Arrow string array.
#[pyfunction]
pub fn spell_out<'py>(
    py: Python<'py>,
    names: Vec<PyBackedStr>,
    codes: PyReadonlyArray1<i32>,
) -> PyResult<(Vector<'py, u8>, Vector<'py, i64>)> {
    let (text, offsets) = data::spell_out(&names, codes.as_slice()?).or_raise()?;
    Ok((PyArray1::from_vec(py, text), PyArray1::from_vec(py, offsets)))
}
