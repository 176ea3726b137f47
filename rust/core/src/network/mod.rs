//! Dense layers over borrowed weights: the forward pass, the backward pass and the training step.
//!
//! A [`Network`] says what the layers are and where their weights lie. A [`Workspace`] takes a
//! [`Batch`] through them. A vector holds one unit's value for several rows, so weights are only
//! ever read one at a time: they may lie in either order, and are never packed or transposed.

mod activation;
mod batch;
mod division;
mod epoch;
mod gradient;
mod grid;
mod inference;
mod loss;
mod math;
pub(crate) mod matrix;
pub(crate) mod one_row;
mod pass;
mod product;
mod sparse;
mod update;
mod workspace;

use std::sync::Arc;

use faer::MatRef;

pub use activation::Activation;
pub use batch::{Batch, Dense, Inputs, Label, Numbers, Table, Targets, Vectors};
pub use epoch::{Epoch, EpochLoss};
pub use loss::{Loss, Objective};
pub(crate) use math::softmax;
pub use matrix::Matrix;
pub use sparse::{Csr, Indices};
pub use workspace::Workspace;

/// Where some weights start: in which of the caller's arrays, and how far into it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// The array's number.
    pub array: usize,
    /// The number of values before them.
    pub offset: usize,
}

/// What is done to each value between two layers.
#[derive(Clone, Debug, PartialEq)]
pub enum Transform {
    /// A function of the value.
    Activation(Activation),
    /// In training, zero with this probability. The others grow to make up for it.
    Dropout(f64),
    /// `(x − shift) × factor`, with a shift and a factor for each unit.
    Standardize(Arc<[[f32; 2]]>),
}

/// A matrix of weights, and perhaps biases.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// The numbers of inputs and of outputs.
    pub shape: [usize; 2],
    /// The matrix's first value.
    pub weights: Place,
    /// The distance between the starts of its rows.
    pub stride: usize,
    /// Whether it has a row for each output, as in torch, and not for each input.
    pub is_transposed: bool,
    /// One for each output.
    pub bias: Option<Place>,
    /// What is then done to the outputs, in order.
    pub then: Vec<Transform>,
}

/// A chain of layers, and what it is trained toward.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    /// What is first done to the inputs, which must then be dense.
    pub first: Vec<Transform>,
    /// A pass needs at least one. Each takes as many inputs as the one before has outputs, and
    /// no two share a weight.
    pub layers: Vec<Layer>,
    /// The loss of a row.
    pub objective: Objective,
}

impl Layer {
    /// With its rows one after another.
    pub fn new(
        shape: [usize; 2],
        is_transposed: bool,
        weights: Place,
        bias: Option<Place>,
    ) -> Self {
        let stride = shape[usize::from(!is_transposed)];
        Self { shape, weights, stride, is_transposed, bias, then: Vec::new() }
    }

    /// Whether layer `at` of so many is best transposed, for a caller that is free to choose. Two
    /// threads can then each keep whole rows of every matrix, which their caches do not fight over.
    pub fn is_best_transposed(at: usize, depth: usize) -> bool {
        (depth - at).is_multiple_of(2)
    }

    /// Its weights in `array`, with a row for each input.
    pub(crate) fn view<'a>(&self, array: &'a [f32]) -> MatRef<'a, f32> {
        let (values, [inputs, outputs]) = (&array[self.weights.offset..], self.shape);
        match self.is_transposed {
            true => {
                MatRef::from_column_major_slice_with_stride(values, inputs, outputs, self.stride)
            }
            false => MatRef::from_row_major_slice_with_stride(values, inputs, outputs, self.stride),
        }
    }

    /// The distances between the weights of adjacent inputs, and of adjacent outputs.
    fn strides(&self) -> [usize; 2] {
        if self.is_transposed { [1, self.stride] } else { [self.stride, 1] }
    }

    /// Each array that it lies in, and how long that must be.
    fn extents(&self) -> impl Iterator<Item = (usize, usize)> {
        let ([inputs, outputs], [down, across]) = (self.shape, self.strides());
        let weights = (self.weights, (inputs - 1) * down + (outputs - 1) * across + 1);
        let parts = [weights].into_iter().chain(self.bias.map(|bias| (bias, outputs)));
        parts.map(|(place, len)| (place.array, place.offset + len))
    }
}

impl Network {
    /// The number of values at a level. Level 0 is the inputs, and each layer makes the next.
    pub fn width(&self, level: usize) -> usize {
        level.checked_sub(1).map_or(self.layers[0].shape[0], |at| self.layers[at].shape[1])
    }

    /// The number of outputs.
    pub fn outputs(&self) -> usize {
        self.width(self.layers.len())
    }

    /// The least length of an array of weights.
    pub fn array_len(&self, array: usize) -> usize {
        let extents = self.layers.iter().flat_map(Layer::extents);
        extents.filter(|extent| extent.0 == array).map(|extent| extent.1).max().unwrap_or(0)
    }

    fn transforms(&self, level: usize) -> &[Transform] {
        level.checked_sub(1).map_or(&self.first, |at| &self.layers[at].then)
    }

    /// The kernels rely on this, and on `assert_chain`, to stay within the arrays.
    fn assert_fits(&self, len: impl Fn(usize) -> usize) {
        let mut extents = self.layers.iter().flat_map(Layer::extents);
        assert!(extents.all(|(array, end)| end <= len(array)), "an array of weights is too short");
    }

    fn assert_chain(&self) {
        for (at, layer) in self.layers.iter().enumerate() {
            assert!(layer.shape[0] == self.width(at) && !layer.shape.contains(&0));
            assert!(layer.stride >= layer.shape[usize::from(!layer.is_transposed)]);
        }
    }
}
