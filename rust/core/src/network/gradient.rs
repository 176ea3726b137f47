//! The gradient of the weights, from the values and errors that a pass has left.
//!
//! It comes in small blocks, each summed over all the rows by one thread.

use std::ops::Range;

use smallvec::SmallVec;

use super::division::part;
use super::grid::Grid;
use super::product::{Base, Factors, Product, Strided};
use super::sparse::Lines;
use super::{Place, Workspace};
use crate::runtime::lanes::{Lanes, MAX_LEN, OnLanes, Real};
use crate::runtime::parallel::{self, Disjoint};

/// The most values in a block, which then fills half of a small first-level cache.
pub(super) const BLOCK: usize = 6144;
/// The rows of the product's tiles.
const TILE: usize = 6;
static ONES: [f32; MAX_LEN] = [1.0; MAX_LEN];

/// A rectangle of the gradient.
pub(super) struct Block<'a> {
    /// Where its first value belongs.
    pub place: Place,
    /// The distance between its rows there.
    pub stride: usize,
    pub shape: [usize; 2],
    pub is_bias: bool,
    source: Source<'a>,
}

#[derive(Clone)]
enum Source<'a> {
    Dense { left: Factors, right: Strided, depth: usize },
    Sparse { inputs: &'a Lines, first: [usize; 2], errors: &'a Grid },
}

impl Block<'_> {
    /// The number of values from its first to its last, where it belongs.
    pub fn span(&self) -> usize {
        (self.shape[0] - 1) * self.stride + self.shape[1]
    }

    /// Writes it, or adds it, to rows that are `stride` apart.
    ///
    /// # Safety
    /// Those rows must exist and be ours alone.
    pub unsafe fn compute(&self, start: *mut f32, stride: usize, adds: bool) {
        let out = Strided::plain(start, stride as isize);
        if let Source::Dense { left, right, depth } = self.source {
            let (shape, scale) = ([self.shape[0], depth, self.shape[1]], 1.0);
            let base = if adds { Base::Out } else { Base::Zero };
            // SAFETY: `blocks` keeps the operands within grids that no pass is writing.
            unsafe { Product { shape, left, right, out, base, scale }.run() };
        } else {
            f32::on_widest_lanes(SparseProduct { block: self, out, adds });
        }
    }
}

/// Only [`Block::compute`] makes one, so its conditions hold.
struct SparseProduct<'a> {
    block: &'a Block<'a>,
    out: Strided,
    adds: bool,
}

impl OnLanes<f32> for SparseProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) {
        let Self { block: Block { shape, source, .. }, out, adds } = self;
        if let &Source::Sparse { inputs, first: [row, column], errors } = source {
            let (rows, columns) = (row..row + shape[0], column..column + shape[1]);
            // SAFETY: `out` has the block's shape, and no pass is writing the errors.
            unsafe { inputs.gradient::<V::Singles>(rows, (errors, columns), out, adds) };
        }
    }
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

impl Workspace {
    /// Visits the blocks of one of all the slices' shares. No two blocks overlap.
    pub(super) fn blocks(&self, task: usize, mut visit: impl FnMut(&Block)) {
        let (shares, lanes, depth) = (self.division.shares, super::grid::lane_count(), self.rows);
        let (slice, share) = (task / shares, task % shares);
        let own = &self.slices[slice];
        for (at, layer) in self.network.layers.iter().enumerate().skip(self.lowest.max(1) - 1) {
            let (below, above, turned) = (&own.levels[at], &own.levels[at + 1], &own.turned[at]);
            let (down, along, factors) = match layer.is_transposed {
                true => (&above.units, &below.units, &above.errors),
                false => (&below.units, &above.units, &below.values),
            };
            let ours =
                part(down.len(), if down.len() >= 8 * TILE { TILE } else { 2 }, share, shares);
            // The turned columns of a block should stay in cache while its rows go by.
            let widest = if depth <= 64 { BLOCK / TILE } else { BLOCK / TILE / 4 };
            for columns in pieces(0..along.len(), widest) {
                for rows in pieces(ours.clone(), BLOCK / columns.len() / TILE * TILE) {
                    let skipped =
                        (down.start + rows.start) * layer.stride + along.start + columns.start;
                    let source = match &self.sparse {
                        Some([_, inputs]) if at == 0 => Source::Sparse {
                            inputs,
                            first: [rows.start, columns.start],
                            errors: turned,
                        },
                        _ => Source::Dense {
                            left: factors.factors(rows.start),
                            right: turned.columns(columns.start / lanes, 0),
                            depth,
                        },
                    };
                    let place = Place { offset: layer.weights.offset + skipped, ..layer.weights };
                    let shape = [rows.len(), columns.len()];
                    visit(&Block { place, stride: layer.stride, shape, is_bias: false, source });
                }
            }
            // A bias is the weight of an input that is always 1.
            let Some(bias) = layer.bias.filter(|_| self.division.owns(slice, at + 1)) else {
                continue;
            };
            let ours = if layer.is_transposed {
                ours
            } else {
                part(along.len(), 4 * MAX_LEN, share, shares)
            };
            for units in pieces(ours, BLOCK) {
                let ones = ONES.as_ptr().cast_mut();
                let (shape, left, right) = if layer.is_transposed {
                    let ones = Strided { is_padded: true, ..Strided::plain(ones, 0) };
                    ([units.len(), 1], factors.factors(units.start), ones)
                } else {
                    (
                        [1, units.len()],
                        Factors::plain(ones, 0, 0),
                        turned.columns(units.start / lanes, 0),
                    )
                };
                let place = Place { offset: bias.offset + above.units.start + units.start, ..bias };
                let source = Source::Dense { left, right, depth };
                visit(&Block { place, stride: shape[1], shape, is_bias: true, source });
            }
        }
    }

    /// Writes the gradient into each array that is given, or adds it if either says so.
    pub(super) fn store_gradient(&self, gradient: &mut [Option<(&mut [f32], bool)>], adds: bool) {
        let arrays: SmallVec<[_; 16]> = gradient
            .iter_mut()
            .map(|array| {
                array.as_mut().map(|(values, keeps)| (Disjoint::new(values), *keeps || adds))
            })
            .collect();
        parallel::for_each(self.squares.len(), |task| {
            self.blocks(task, |block| {
                if let Some((array, adds)) = &arrays[block.place.array] {
                    let start = array.address(block.place.offset, block.span());
                    // SAFETY: `address` has checked the span, and no two blocks overlap.
                    unsafe { block.compute(start, block.stride, *adds) };
                }
            });
        });
    }
}
