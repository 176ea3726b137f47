//! A parameter's gradient: dense, or some of its rows.

use std::ops::Range;

use super::formats::master::{Bf16, F16, Half};
use super::stage::{PIECE, Stage, blocks};
use super::view::{Dtype, Shaped, View, same_shape, shape_text};
use crate::Result;
use crate::error::{ensure, invalid};
use crate::runtime::lanes::{Portable, Real};
use crate::runtime::{memory, parallel, simd};

/// With fewer numbers than this, a radix sort would have more counters than keys.
const RADIX_FROM: usize = 256;

/// What a caller gives for one parameter.
pub enum Gradient<'a> {
    /// One value for each of the parameter's.
    Dense(Shaped<'a>),
    /// Values for some rows. Those for the same row add up.
    Rows {
        /// The rows' numbers, as int64.
        index: View,
        /// One row for each number.
        values: Shaped<'a>,
        /// How many of the parameter's dimensions a number stands for, in row-major order.
        depth: usize,
    },
}

/// A sparse gradient's rows.
pub(super) struct Rows {
    index: View,
    /// How many the parameter has.
    count: usize,
    pub width: usize,
    /// Those that are named, in order and once each. Filled by `sort`, as are the next two.
    pub named: Vec<usize>,
    /// Named row `n` has the values at `places[starts[n]..starts[n + 1]]`.
    places: Vec<usize>,
    starts: Vec<usize>,
    /// Made by `add_up`.
    sums: Option<Box<dyn Send + Sync>>,
}

impl Gradient<'_> {
    /// The values, and the rows that they are for, if they fit a parameter of this shape.
    #[inline(always)]
    pub(super) fn checked(self, shape: &[usize]) -> Result<(View, Option<Box<Rows>>)> {
        let (index, values, depth) = match self {
            Self::Dense(grad) => {
                ensure!(
                    same_shape(grad.shape, shape),
                    "it has shape {} but its gradient has shape {}",
                    shape_text(shape),
                    shape_text(grad.shape)
                );
                return Ok((grad.view, None));
            }
            Self::Rows { index, values, depth } => (index, values, depth),
        };
        ensure!(index.dtype == Dtype::I64, "the gradient's index must be int64");
        let (outer, row) = shape
            .split_at_checked(depth)
            .ok_or_else(|| invalid!("it has shape {}, so it has no rows", shape_text(shape)))?;
        ensure!(
            values.shape.split_first() == Some((&index.len, row)),
            "its gradient names {} rows of shape {}, but has values of shape {}",
            index.len,
            shape_text(row),
            shape_text(values.shape)
        );
        let (count, width) = (outer.iter().product(), row.iter().product());
        let [named, places, starts] = Default::default();
        let rows = Rows { index, count, width, named, places, starts, sums: None };
        Ok((values.view, Some(Box::new(rows))))
    }
}

impl Rows {
    /// Finds the rows that are named, and refuses any that the parameter lacks.
    ///
    /// # Safety
    /// The index must be live.
    pub unsafe fn sort(&mut self) -> Result<()> {
        // A key is a row and, below it, a place in the index. So repeats stay in their order.
        let place_bits = usize::BITS - self.index.len.leading_zeros();
        ensure!(self.count.leading_zeros() >= place_bits, "its gradient names too many rows");
        let (mut keys, mut stray) = (vec![0; self.index.len], None);
        self.index.walk(0..self.index.len, |place, address| {
            // SAFETY: the caller's promise; the index holds int64.
            let row = unsafe { address.cast::<i64>().read_unaligned() };
            if row as u64 >= self.count as u64 {
                stray.get_or_insert((place, row));
            }
            keys[place] = (row as usize) << place_bits | place;
        });
        if let Some((place, row)) = stray {
            let count = self.count;
            return Err(invalid!("it has {count} rows, but its gradient's index {place} is {row}"));
        }
        match u32::try_from(self.count) {
            Ok(_) if keys.len() >= RADIX_FROM => {
                radsort::sort_by_key(&mut keys, |key| (key >> place_bits) as u32)
            }
            _ => keys.sort_unstable(),
        }
        // No branch on whether a row repeats, since that cannot be predicted.
        let (mut starts, mut found, mut last) = (vec![0; keys.len() + 1], 0, usize::MAX);
        self.named = vec![0; keys.len()];
        for (at, key) in keys.iter_mut().enumerate() {
            let row = *key >> place_bits;
            (self.named[found], starts[found]) = (row, at);
            found += usize::from(std::mem::replace(&mut last, row) != row);
            *key &= (1 << place_bits) - 1;
        }
        starts[found] = keys.len();
        self.named.truncate(found);
        (self.places, self.starts) = (keys, starts);
        Ok(())
    }

    pub fn is_added_up(&self) -> bool {
        self.sums.is_some()
    }

    /// One row of sums for each of `named`, in the arithmetic type. The view lives as long as `self`.
    ///
    /// # Safety
    /// `values`, as `Gradient::checked` gave them, must be live, and `sort` must have succeeded.
    pub unsafe fn add_up(&mut self, values: &View) -> Result<View> {
        let (dtype, len) = (values.dtype.arithmetic(), self.named.len() * self.width);
        let per_task = (2 * PIECE).div_ceil(self.width.max(1));
        let mut sums = Vec::<f64>::new();
        memory::reserve(&mut sums, (len * dtype.size()).div_ceil(size_of::<f64>()))?;
        let view = View::dense(sums.as_mut_ptr().cast(), dtype, len);
        parallel::for_each(self.named.len().div_ceil(per_task), |task| {
            let numbers = task * per_task..self.named.len().min((task + 1) * per_task);
            let to = view.address(numbers.start * self.width);
            // SAFETY: the caller's promise, and each task has its own rows of the room.
            unsafe { self.write_sums(values, numbers, to) };
        });
        self.sums = Some(Box::new(sums));
        Ok(view)
    }

    /// Gives `work` the sum of one named row, which is at most a block, and where in the view it is.
    ///
    /// # Safety
    /// As for `add_up`.
    #[inline(always)]
    pub unsafe fn with_sum(&self, values: &View, number: usize, work: impl FnOnce(&View, usize)) {
        if let [place] = self.places[self.starts[number]..self.starts[number + 1]] {
            return work(values, place * self.width);
        }
        let stage = &mut <Stage>::new();
        let sum = View::dense(stage.room(self.width), values.dtype.arithmetic(), self.width);
        // SAFETY: the caller's promise, and the stage has room.
        unsafe { self.write_sums(values, number..number + 1, sum.start) };
        work(&sum, 0);
    }

    /// # Safety
    /// As for `add_up`, and `to` must be aligned room for these rows in the arithmetic type.
    unsafe fn write_sums(&self, values: &View, numbers: Range<usize>, to: *mut u8) {
        // Half-precision sums are rounded as they go, as those of the dense gradient would be.
        // SAFETY: the caller's promise; each type is read as its arithmetic type.
        unsafe {
            match values.dtype {
                Dtype::F64 => self.sum::<f64>(values, numbers, to.cast(), |sum| sum),
                Dtype::Bf16 => self.sum(values, numbers, to.cast(), nearest::<Bf16>),
                Dtype::F16 => self.sum(values, numbers, to.cast(), nearest::<F16>),
                _ => self.sum::<f32>(values, numbers, to.cast(), |sum| sum),
            }
        }
    }

    /// # Safety
    /// As for `write_sums`, and `R` must be the arithmetic type.
    unsafe fn sum<R: Real>(
        &self,
        values: &View,
        numbers: Range<usize>,
        to: *mut R,
        round: impl Fn(R) -> R,
    ) {
        let (width, len) = (self.width, numbers.len() * self.width);
        // SAFETY: the caller's promise, and zero bits are a valid number.
        let all = unsafe {
            to.write_bytes(0, len);
            std::slice::from_raw_parts_mut(to, len)
        };
        simd::dispatch(
            #[inline(always)]
            || {
                let ends = self.starts[numbers.start..].windows(2);
                for (row, ends) in all.chunks_mut(width.max(1)).zip(ends) {
                    for place in &self.places[ends[0]..ends[1]] {
                        let pieces = blocks(place * width..(place + 1) * width, PIECE);
                        for (sums, piece) in row.chunks_mut(PIECE).zip(pieces) {
                            // SAFETY: the caller's promise.
                            unsafe {
                                values.read(
                                    &piece,
                                    #[inline(always)]
                                    |terms| add(sums, terms, &round),
                                )
                            };
                        }
                    }
                }
            },
        );
    }

    /// Gives `work` at most a piece of the gradient's dense form, or `None` where that is all zeros.
    ///
    /// # Safety
    /// `sums` must be what `add_up` gave.
    #[inline(never)]
    pub unsafe fn with_piece<T>(
        &self,
        sums: &View,
        range: &Range<usize>,
        work: impl FnOnce(Option<&View>) -> T,
    ) -> T {
        let (width, size) = (self.width, sums.dtype.size());
        let from = self.named.partition_point(|row| (row + 1) * width <= range.start);
        let rows =
            (from..).zip(&self.named[from..]).take_while(|(_, row)| *row * width < range.end);
        let mut rows = rows.peekable();
        if rows.peek().is_none() {
            return work(None);
        }
        let stage = &mut Stage::<PIECE>::new();
        let start = stage.room::<u8>(range.len());
        // SAFETY: the stage has room for the range, to which each copy is cut, and `sums` has a
        // row for each named one.
        unsafe {
            start.write_bytes(0, range.len() * size);
            for (number, row) in rows {
                let part = range.start.max(row * width)..range.end.min((row + 1) * width);
                let from = sums.start.add((number * width + part.start - row * width) * size);
                start.add((part.start - range.start) * size).copy_from(from, part.len() * size);
            }
        }
        work(Some(&View::dense(start, sums.dtype, range.len())))
    }
}

#[inline(always)]
fn add<R: Real>(sums: &mut [R], terms: &[R], round: impl Fn(R) -> R) {
    for (sum, &term) in sums.iter_mut().zip(terms) {
        *sum = round(*sum + term);
    }
}

/// A piece of zeros, to be read only.
pub(super) fn zeros(dtype: Dtype) -> View {
    #[repr(align(64))]
    struct Zeros([f64; PIECE]);
    static ZEROS: Zeros = Zeros([0.0; PIECE]);
    View::dense(ZEROS.0.as_ptr().cast_mut().cast(), dtype, PIECE)
}

#[inline(always)]
fn nearest<H: Half>(sum: f32) -> f32 {
    H::nearest(Portable([sum])).0[0]
}
