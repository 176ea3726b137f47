//! The gradient of the weights, from the values and errors that a pass has left.
//!
//! It comes in small blocks, each summed over all the rows by one thread.

use std::mem::MaybeUninit;
use std::ops::Range;

use smallvec::SmallVec;

use super::division::part;
use super::grid::{Grid, lane_count, load_square, to_array, unrolled};
use super::product::{Base, Factors, Product, Strided};
use super::sparse::Lines;
use super::{Place, Workspace};
use crate::runtime::lanes::{Lanes, MAX_LEN, OnLanes, Real, Tiles};
use crate::runtime::parallel::{self, Disjoint};

/// The most values in a block, which then fills half of a small first-level cache.
pub(super) const BLOCK: usize = 6144;
/// The rows of the product's tiles.
const TILE: usize = 6;

/// Whether rows of so few weights are faster as [`Source::Narrow`]. A weight then takes an operation
/// for each group of the batch's rows, and about six to add up the lanes.
pub(super) fn is_narrow(columns: usize, batch_size: usize) -> bool {
    let lanes = lane_count();
    batch_size.div_ceil(lanes) + 6 < batch_size * columns.div_ceil(lanes) / columns
}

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

/// `first` is the block's first row and column, within the slice's part of the matrix.
enum Source<'a> {
    Dense {
        left: Factors,
        right: Strided,
        depth: usize,
    },
    Sparse {
        inputs: &'a Lines,
        first: [usize; 2],
        errors: &'a Grid,
    },
    /// Each weight is a sum over vectors of the batch's rows. With no `columns`, they are all ones.
    Narrow {
        rows: &'a Grid,
        columns: Option<&'a Grid>,
        first: [usize; 2],
        groups: usize,
    },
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
            f32::on_widest_lanes(Computing { block: self, out, adds });
        }
    }
}

/// Only [`Block::compute`] makes one, so its conditions hold.
struct Computing<'a> {
    block: &'a Block<'a>,
    out: Strided,
    adds: bool,
}

impl OnLanes<f32> for Computing<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) {
        let Self { block: Block { shape, source, .. }, out, adds } = self;
        match *source {
            Source::Dense { .. } => unreachable!("it is a plain product"),
            Source::Sparse { inputs, first: [row, column], errors } => {
                let (rows, columns) = (row..row + shape[0], column..column + shape[1]);
                // SAFETY: `out` has the block's shape, and no pass is writing the errors.
                unsafe { inputs.gradient::<V::Singles>(rows, (errors, columns), out, adds) };
            }
            Source::Narrow { rows, columns, first, groups } => {
                for (row, column) in (0..shape[0])
                    .step_by(V::LEN)
                    .flat_map(|row| (0..shape[1]).map(move |at| (row, at)))
                {
                    let columns = columns.map(|grid| (grid, first[1] + column));
                    let sums = dots::<V::Singles>((rows, first[0] + row), columns, groups);
                    for (row, sum) in (row..shape[0]).zip(&sums[..V::LEN]) {
                        // SAFETY: `out` has the block's shape.
                        let value =
                            unsafe { &mut *out.at(row, 0).add(column).cast::<MaybeUninit<f32>>() };
                        // SAFETY: what is added to holds values.
                        value.write(if adds { sum + unsafe { value.assume_init() } } else { *sum });
                    }
                }
            }
        }
    }
}

/// The products of `V::LEN` units with one unit of another grid, summed over the batch's rows. The
/// rows that pad the last group have no errors, so they add nothing.
#[inline(always)]
fn dots<V: Tiles>(
    (grid, first): (&Grid, usize),
    other: Option<(&Grid, usize)>,
    groups: usize,
) -> [f32; MAX_LEN] {
    let mut sums = [V::splat(0.0); MAX_LEN];
    for group in 0..groups {
        // SAFETY: no pass is writing the grids while the gradient is made.
        let (square, factor) = unsafe {
            let factor = match other {
                Some((grid, unit)) => grid.read(group, unit..unit + 1)[0],
                None => V::splat(1.0),
            };
            (load_square::<V>(grid.read(group, first..first + V::LEN)), factor)
        };
        unrolled!(at < V::LEN => sums[at] = square[at].mul_add(factor, sums[at]));
    }
    V::transpose(&mut sums);
    let mut total = V::splat(0.0);
    unrolled!(at < V::LEN => total = total + sums[at]);
    to_array(total)
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

impl Workspace {
    /// Visits the blocks of one of all the slices' shares. No two blocks overlap.
    pub(super) fn blocks(&self, task: usize, mut visit: impl FnMut(&Block)) {
        let (shares, lanes, depth) = (self.division.shares, lane_count(), self.rows);
        let (slice, share) = (task / shares, task % shares);
        let (own, groups) = (&self.slices[slice], depth.div_ceil(lanes));
        for (at, layer) in self.network.layers.iter().enumerate().skip(self.lowest.max(1) - 1) {
            let (below, above, turned) = (&own.levels[at], &own.levels[at + 1], &own.turned[at]);
            let (down, along, factors, others) = match layer.is_transposed {
                true => (&above.units, &below.units, &above.errors, &below.values),
                false => (&below.units, &above.units, &below.values, &above.errors),
            };
            let ours =
                part(down.len(), if down.len() >= 8 * TILE { TILE } else { 2 }, share, shares);
            // The turned columns of a block should stay in cache while its rows go by.
            let widest = if depth <= 64 { BLOCK / TILE } else { BLOCK / TILE / 4 };
            for columns in pieces(0..along.len(), widest) {
                for rows in pieces(ours.clone(), BLOCK / columns.len() / TILE * TILE) {
                    let skipped =
                        (down.start + rows.start) * layer.stride + along.start + columns.start;
                    let first = [rows.start, columns.start];
                    let source = match (turned, &self.sparse) {
                        (Some(errors), Some([_, inputs])) if at == 0 => {
                            Source::Sparse { inputs, first, errors }
                        }
                        (Some(turned), _) => Source::Dense {
                            left: factors.factors(rows.start),
                            right: turned.columns(columns.start / lanes, 0),
                            depth,
                        },
                        (None, _) => {
                            Source::Narrow { rows: factors, columns: Some(others), first, groups }
                        }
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
            for units in pieces(part(above.units.len(), MAX_LEN, share, shares), BLOCK) {
                let place = Place { offset: bias.offset + above.units.start + units.start, ..bias };
                let source = Source::Narrow {
                    rows: &above.errors,
                    columns: None,
                    first: [units.start, 0],
                    groups,
                };
                visit(&Block { place, stride: 1, shape: [units.len(), 1], is_bias: true, source });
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
