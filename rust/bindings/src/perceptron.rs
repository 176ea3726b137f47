//! The network over NumPy arrays as scikit-learn's MLP has them.

use ferrostep_core::adamw::{Settings, Trained};
use ferrostep_core::network::{
    Batch, Csr, Dense, Epoch, Indices, Inputs, Label, Layer, Network, Numbers, Place, Table,
    Targets, Transform, Workspace,
};
use ferrostep_core::runtime::memory;
use ferrostep_core::runtime::pool::Host;
use numpy::prelude::*;
use numpy::{Element, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArrayDyn, PyReadwriteArrayDyn};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrays;
use crate::errors::{OrRaise, interruptibly};

/// A borrowed array of either of two types.
enum Either<A, B> {
    Narrow(A),
    Wide(B),
}

type Matrix<'py> = Either<PyReadonlyArray2<'py, f32>, PyReadonlyArray2<'py, f64>>;
type Vector<'py, A, B> = Either<PyReadonlyArray1<'py, A>, PyReadonlyArray1<'py, B>>;

impl<'py, A: FromPyObjectOwned<'py>, B: FromPyObjectOwned<'py>> FromPyObject<'_, 'py>
    for Either<A, B>
{
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let wide = |_| value.extract().map(Self::Wide).map_err(Into::into);
        value.extract().map(Self::Narrow).or_else(wide)
    }
}

/// The memory from a matrix's first value to its last, and its strides.
fn span<'a, T: Element>(matrix: &'a PyReadonlyArray2<T>) -> PyResult<(&'a [T], [usize; 2])> {
    let (shape, size) = (matrix.shape(), size_of::<T>() as isize);
    let stride = |axis: usize| if shape[axis] > 1 { matrix.strides()[axis] } else { size };
    if !matrix.is_aligned() || (0..2).any(|axis| stride(axis) < 0 || stride(axis) % size != 0) {
        return Err(PyValueError::new_err("the matrix must be aligned, with positive strides"));
    }
    let strides = [0, 1].map(|axis| (stride(axis) / size) as usize);
    let last = |axis: usize| shape[axis].saturating_sub(1) * strides[axis];
    let len = if matrix.is_empty() { 0 } else { last(0) + last(1) + 1 };
    // SAFETY: the array is borrowed, aligned, and lies in one allocation that ends with its last value.
    Ok((unsafe { std::slice::from_raw_parts(matrix.data(), len) }, strides))
}

fn table<'a>(matrix: &'a Matrix) -> PyResult<Table<'a>> {
    match matrix {
        Either::Narrow(it) => {
            span(it).map(|(all, strides)| Table { values: Numbers::F32(all), strides })
        }
        Either::Wide(it) => {
            span(it).map(|(all, strides)| Table { values: Numbers::F64(all), strides })
        }
    }
}

fn indices<'a>(vector: &'a Vector<i32, i64>) -> PyResult<Indices<'a>> {
    Ok(match vector {
        Either::Narrow(it) => Indices::I32(it.as_slice()?),
        Either::Wide(it) => Indices::I64(it.as_slice()?),
    })
}

/// A matrix, or the `indptr`, `indices` and `data` of a sparse one.
enum Features<'py> {
    Dense(Matrix<'py>),
    Sparse((Vector<'py, i32, i64>, Vector<'py, i32, i64>, Vector<'py, f32, f64>)),
}

impl<'py> Features<'py> {
    fn new(x: &Bound<'py, PyAny>) -> PyResult<Self> {
        if x.is_instance_of::<PyTuple>() {
            x.extract().map(Self::Sparse)
        } else {
            x.extract().map(Self::Dense)
        }
    }

    fn inputs(&self) -> PyResult<Inputs<'_>> {
        Ok(match self {
            Self::Dense(matrix) => Inputs::Dense(Dense::Table(table(matrix)?)),
            Self::Sparse((starts, columns, values)) => Inputs::Sparse(Csr {
                starts: indices(starts)?,
                columns: indices(columns)?,
                values: match values {
                    Either::Narrow(it) => Numbers::F32(it.as_slice()?),
                    Either::Wide(it) => Numbers::F64(it.as_slice()?),
                },
            }),
        })
    }
}

/// A network whose arrays are each layer's weights, and then each layer's biases.
#[pyclass(module = "ferrostep._core")]
pub struct Perceptron {
    work: Workspace,
    /// How many steps its optimizer has taken.
    #[pyo3(get, set)]
    steps: u64,
}

#[pymethods]
impl Perceptron {
    /// NumPy's names of the orders in which so many layers' weights are best trained.
    #[staticmethod]
    fn best_orders(depth: usize, is_sparse: bool) -> Vec<char> {
        let is_transposed = |at| !is_sparse && Layer::is_best_transposed(at, depth);
        (0..depth).map(|at| if is_transposed(at) { 'F' } else { 'C' }).collect()
    }

    /// `orders` are those of the weights and their moments. It can only be trained if it is given a `dropout`, which may be 0.
    #[new]
    fn new(
        widths: Vec<usize>,
        orders: Vec<char>,
        activation: &str,
        loss: &str,
        batch_size: usize,
        is_sparse: bool,
        dropout: Option<f64>,
    ) -> PyResult<Self> {
        let (depth, activation) = (widths.len() - 1, activation.parse().or_raise()?);
        let mut hidden = vec![Transform::Activation(activation)];
        hidden.extend(dropout.filter(|&chance| chance > 0.0).map(Transform::Dropout));
        let layer = |at: usize| {
            let [weights, bias] = [at, depth + at].map(|array| Place { array, offset: 0 });
            let then = if at + 1 < depth { hidden.clone() } else { Vec::new() };
            let is_transposed = orders[at] == 'F';
            Layer {
                then,
                ..Layer::new([widths[at], widths[at + 1]], is_transposed, weights, Some(bias))
            }
        };
        let (layers, objective) = ((0..depth).map(layer).collect(), loss.parse().or_raise()?);
        let make = if dropout.is_some() { Workspace::new } else { Workspace::forward_only };
        let work = make(Network { first: Vec::new(), layers, objective }, batch_size, is_sparse);
        Ok(Self { work: work.or_raise()?, steps: 0 })
    }

    /// The last layer's outputs for these rows of `x`.
    fn outputs<'py>(
        &mut self,
        x: &Bound<'py, PyAny>,
        rows: PyReadonlyArray1<usize>,
        arrays: Vec<PyReadonlyArrayDyn<f32>>,
        threads: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (features, shape) = (Features::new(x)?, [rows.len(), self.work.network().outputs()]);
        let batch = Batch::new(rows.as_slice()?, features.inputs()?);
        let weights = arrays.iter().map(|array| array.as_slice()).collect::<Result<Vec<_>, _>>()?;
        let mut out = memory::zeroed(shape[0].saturating_mul(shape[1])).or_raise()?;
        interruptibly(x.py(), |poll| {
            Host { openmp: None, threads }
                .lend(|| self.work.outputs(&weights, &batch, &mut out, poll))
        })?;
        arrays::owned(x.py(), out, &shape)
    }

    /// Trains on these rows of `x` and `y`, which is a matrix or each row's class. Each of `arrays`
    /// comes with its two moments. Returns the fields of an `EpochLoss`.
    #[allow(clippy::too_many_arguments)]
    fn epoch<'py>(
        &mut self,
        x: &Bound<'py, PyAny>,
        y: Either<PyReadonlyArray1<'py, u32>, Matrix<'py>>,
        row_weights: Option<PyReadonlyArray1<f64>>,
        rows: PyReadonlyArray1<usize>,
        mut arrays: Vec<[PyReadwriteArrayDyn<f32>; 3]>,
        plan: Plan,
        threads: usize,
    ) -> PyResult<(f64, f64, Option<f64>)> {
        let (features, Plan(batch_size, numbers, seed)) = (Features::new(x)?, plan);
        let [learning_rate, beta1, beta2, eps, weight_decay, penalty, ceiling] = numbers;
        let (targets, classes) = match &y {
            Either::Narrow(classes) => (Targets::Class(0.0), classes.as_slice()?),
            Either::Wide(matrix) => (Targets::Table(table(matrix)?), &[][..]),
        };
        let labels = &|rows: &[usize], labels: &mut [Label]| {
            for (label, &row) in labels.iter_mut().zip(rows) {
                label.output = *classes.get(row).unwrap_or(&0);
            }
        };
        let all = Batch::new(rows.as_slice()?, features.inputs()?);
        let epoch = Epoch {
            all: Batch { targets, labels, ceiling: ceiling as f32, seed: Some(seed), ..all },
            row_weights: row_weights.as_ref().map(|weights| weights.as_slice()).transpose()?,
            batch_size,
            settings: Settings { learning_rate, weight_decay, beta1, beta2, eps, maximize: false },
            penalty,
        };
        let mut trained = Vec::new();
        for [values, first, second] in &mut arrays {
            let moments = [first.as_slice_mut()?, second.as_slice_mut()?];
            trained.push(Trained { values: values.as_slice_mut()?, moments });
        }
        let Self { work, steps } = self;
        let total = interruptibly(x.py(), |poll| {
            Host { openmp: None, threads }.lend(|| epoch.run(work, &mut trained, steps, poll))
        })?;
        Ok((total.loss, total.penalty, total.first))
    }
}

/// The batch size, the numbers that `epoch` names, and dropout's seed.
#[derive(FromPyObject)]
struct Plan(usize, [f64; 7], u64);
