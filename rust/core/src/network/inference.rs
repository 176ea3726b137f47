//! The outputs for rows that lie side by side, as a model's callers have them.
//!
//! A pass turns its rows and needs a workspace, which for one row costs more than the layers do.

use faer::Accum;

use super::grid::{from_array, to_array};
use super::matrix::{self, Matrix, view, view_mut};
use super::{Activation, Network, Transform, one_row};
use crate::Result;
use crate::runtime::lanes::{Lanes, MAX_LEN, OnLanes, Real};
use crate::runtime::{memory, simd};

impl Network {
    /// Fills `out` with a row for each of `input`'s, on this thread. Each layer's rows must
    /// lie one after another.
    pub(crate) fn apply(&self, weights: &[&[f32]], input: Matrix, out: &mut [f32]) -> Result<()> {
        let mut held = Vec::new();
        if !self.first.is_empty() {
            memory::reserve(&mut held, input.values.len())?;
            held.extend_from_slice(input.values);
            transform(&self.first, &mut held);
        }
        for (at, layer) in self.layers.iter().enumerate() {
            let ([width, outputs], is_last) = (layer.shape, at + 1 == self.layers.len());
            assert!(layer.stride == layer.shape[usize::from(!layer.is_transposed)]);
            let mut next = memory::zeroed(usize::from(!is_last) * input.rows() * outputs)?;
            let results = if is_last { &mut *out } else { &mut next };
            let values = if held.is_empty() { input.values } else { &held };
            let own = &weights[layer.weights.array][layer.weights.offset..][..width * outputs];
            match (layer.is_transposed, input.rows()) {
                (false, _) => matrix::apply(
                    results,
                    Matrix { values, width },
                    Matrix { values: own, width: outputs },
                ),
                (true, 1) => one_row::multiply_transposed(results, values, own),
                (true, _) => {
                    let (out, own) = (view_mut(results, outputs), view(own, width).transpose());
                    matrix::multiply(out, Accum::Replace, view(values, width), own, 1.0);
                }
            }
            if let Some(bias) = layer.bias.map(|bias| &weights[bias.array][bias.offset..]) {
                simd::dispatch(
                    #[inline(always)]
                    || results.chunks_exact_mut(outputs).for_each(|row| matrix::add(row, bias)),
                );
            }
            transform(&layer.then, results);
            held = next;
        }
        Ok(())
    }
}

fn transform(transforms: &[Transform], values: &mut [f32]) {
    for transform in transforms {
        match transform {
            &Transform::Activation(activation) => f32::on_widest_lanes((activation, &mut *values)),
            Transform::Dropout(_) => {}
            Transform::Standardize(columns) => simd::dispatch(
                #[inline(always)]
                || {
                    for row in values.chunks_exact_mut(columns.len()) {
                        let pairs = row.iter_mut().zip(columns.iter());
                        pairs.for_each(|(x, [shift, factor])| *x = (*x - shift) * factor);
                    }
                },
            ),
        }
    }
}

impl OnLanes<f32> for (Activation, &mut [f32]) {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) {
        // SAFETY: lanes are plain values side by side.
        let (before, vectors, after) = unsafe { self.1.align_to_mut::<V::Singles>() };
        self.0.apply(vectors, &mut []);
        for values in before.chunks_mut(V::LEN).chain(after.chunks_mut(V::LEN)) {
            let mut padded = [0.0; MAX_LEN];
            padded[..values.len()].copy_from_slice(values);
            let mut vector = [from_array::<V::Singles>(&padded)];
            self.0.apply(&mut vector, &mut []);
            values.copy_from_slice(&to_array(vector[0])[..values.len()]);
        }
    }
}
