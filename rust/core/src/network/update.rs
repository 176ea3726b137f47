//! The training step's last part: the rule, applied to each block of the gradient as it is made.

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::Workspace;
use super::gradient::BLOCK;
use super::grid::total;
use crate::adamw::{FusedRule, Trained};
use crate::runtime::lanes::{Lanes, OnLanes, Real, Tiles};
use crate::runtime::parallel::{self, Disjoint};

#[repr(align(64))]
struct Scratch(MaybeUninit<[f32; BLOCK]>);

impl Workspace {
    /// Follows [`backward`](Self::backward) with a step by the first rule for the weights, and by the
    /// second for the biases. Returns the sum of the squares of what had a penalty, before the step.
    pub fn update(&mut self, arrays: &mut [Trained], rules: &[FusedRule; 2]) -> f64 {
        let arrays: SmallVec<[_; 16]> = arrays
            .iter_mut()
            .map(|Trained { values, moments: [first, second] }| {
                [values, first, second].map(|array| Disjoint::new(array))
            })
            .collect();
        let mut squares = std::mem::take(&mut self.squares);
        parallel::for_each_mut(&mut squares, |task, squares| {
            let (mut scratch, mut sum) = (Scratch(MaybeUninit::uninit()), 0.0);
            self.blocks(task, |block| {
                let (place, [rows, columns]) = (block.place, block.shape);
                let gradient = if self.is_stored {
                    (
                        self.stored[place.array][place.offset..][..block.span()].as_ptr(),
                        block.stride,
                    )
                } else {
                    // SAFETY: no block is larger than the scratch.
                    unsafe { block.compute(scratch.0.as_mut_ptr().cast(), columns, false) };
                    (scratch.0.as_ptr().cast(), columns)
                };
                sum += f32::on_widest_lanes(Step {
                    rule: rules[usize::from(block.is_bias)],
                    arrays: (arrays[place.array].each_ref())
                        .map(|array| array.address(place.offset, block.span())),
                    stride: block.stride,
                    gradient,
                    shape: if block.stride == columns { [1, rows * columns] } else { block.shape },
                });
            });
            *squares = sum;
        });
        self.squares = squares;
        self.squares.iter().sum()
    }
}

/// The rule on one block. Its pointers span that block, which no other thread has.
struct Step {
    rule: FusedRule,
    /// The values and their two moments.
    arrays: [*mut f32; 3],
    stride: usize,
    /// With its own stride.
    gradient: (*const f32, usize),
    shape: [usize; 2],
}

impl OnLanes<f32> for Step {
    type Output = f64;

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) -> f64 {
        match self.rule.has_penalty() {
            true => self.apply::<V::Singles, true>(),
            false => self.apply::<V::Singles, false>(),
        }
    }
}

impl Step {
    #[inline(always)]
    fn apply<V: Tiles, const PENALIZED: bool>(self) -> f64 {
        let Self { rule, arrays: [values, first, second], stride, gradient, shape } = self;
        let (whole, tail, mut squares) = (shape[1] / V::LEN, shape[1] % V::LEN, V::splat(0.0));
        macro_rules! step {
            ($row:ident, $vector:ident, $load:ident, $store:ident $(, $count:ident)?) => {{
                let at = $row * stride + $vector * V::LEN;
                let slopes = V::$load(gradient.0.add($row * gradient.1 + $vector * V::LEN) $(, $count)?);
                let old = V::$load(values.add(at) $(, $count)?);
                let moments = [V::$load(first.add(at) $(, $count)?), V::$load(second.add(at) $(, $count)?)];
                let moments = rule.moments::<V, PENALIZED>(moments, slopes, old);
                moments[0].$store(first.add(at) $(, $count)?);
                moments[1].$store(second.add(at) $(, $count)?);
                rule.values::<V, PENALIZED>(old, moments).$store(values.add(at) $(, $count)?);
                if PENALIZED {
                    squares = old.mul_add(old, squares);
                }
            }};
        }
        for row in 0..shape[0] {
            // SAFETY: each row has `whole` vectors, and then `tail` values.
            unsafe {
                for vector in 0..whole {
                    step!(row, vector, load, store);
                }
                if tail > 0 {
                    step!(row, whole, load_first, store_first, tail);
                }
            }
        }
        total(squares)
    }
}
