//! Someone else's tensor: an address, an element type and a layout.

use std::ops::Range;
use std::slice;

use smallvec::SmallVec;

use super::formats::format::ValueFormat;
use super::formats::master::{Bf16, F16, Mastered};
use super::stage::{PIECE, Stage};
use crate::error::choice;
use crate::runtime::lanes::{AtPosition, Lanes, OnLanes, Real, sweep};

choice! {
    /// An element type, by its NumPy name. The integers hold codes and row numbers.
    #[allow(missing_docs, reason = "each is the type that it names")]
    Dtype for "dtype" {
        F32 = "float32",
        F64 = "float64",
        Bf16 = "bfloat16",
        F16 = "float16",
        I8 = "int8",
        U8 = "uint8",
        I16 = "int16",
        I32 = "int32",
        I64 = "int64",
    }
}

impl Dtype {
    /// In bytes.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::Bf16 | Self::F16 | Self::I16 => 2,
            Self::I8 | Self::U8 => 1,
        }
    }

    /// Whether it is float16 or bfloat16.
    pub fn is_half(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16)
    }

    /// Whether parameters and gradients may have this type.
    pub fn is_float(self) -> bool {
        self.is_half() || matches!(self, Self::F32 | Self::F64)
    }

    /// The type in which parameters of this type are updated.
    pub fn arithmetic(self) -> Self {
        if self == Self::F64 { self } else { Self::F32 }
    }
}

/// `==` would call `memcmp`, which takes longer than a shape does.
#[inline(always)]
pub(super) fn same_shape(a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}

/// A shape as Python prints it.
pub fn shape_text(shape: &[usize]) -> String {
    let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
    format!("({}{})", sizes.join(", "), if sizes.len() == 1 { "," } else { "" })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Axis {
    pub len: usize,
    /// In bytes.
    pub stride: isize,
}

/// A block holds at least ten runs of this length.
const SHORT_RUN: usize = 25;

/// Elements are numbered in row-major order, whatever their order in memory.
#[derive(Clone, Debug)]
pub struct View {
    pub(super) start: *mut u8,
    pub(super) len: usize,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Innermost first. Empty when the elements lie in order, aligned and with no gaps.
    pub(super) axes: Box<[Axis]>,
}

/// A view with the shape that its owner sees.
#[derive(Clone, Debug)]
pub struct Shaped<'a> {
    /// Where the elements are.
    pub view: View,
    /// The sizes of the dimensions, whose product is the view's length.
    pub shape: &'a [usize],
}

// SAFETY: a view only describes memory; every function that touches it is unsafe.
unsafe impl Send for View {}
// SAFETY: as for `Send`.
unsafe impl Sync for View {}

impl View {
    /// `len` aligned elements side by side.
    #[inline(always)]
    pub fn dense(start: *mut u8, dtype: Dtype, len: usize) -> Self {
        Self { start, len, dtype, axes: Box::default() }
    }

    /// `axes` gives each dimension's length and stride in bytes, outermost first.
    #[inline(always)]
    pub fn new(
        start: *mut u8,
        dtype: Dtype,
        axes: impl DoubleEndedIterator<Item = (usize, isize)> + Clone,
    ) -> Self {
        let size = dtype.size();
        let in_order = axes.clone().try_rfold(1, |inner, (len, stride)| {
            (len == 1 || stride == (inner * size) as isize).then_some(inner * len)
        });
        match in_order {
            Some(len) if start.addr() & (size - 1) == 0 => Self::dense(start, dtype, len),
            _ => Self::strided(start, dtype, axes),
        }
    }

    #[inline(never)]
    fn strided(
        start: *mut u8,
        dtype: Dtype,
        axes: impl DoubleEndedIterator<Item = (usize, isize)>,
    ) -> Self {
        let mut merged = SmallVec::<[Axis; 4]>::new();
        let mut total = 1;
        for (len, stride) in axes.rev().filter(|axis| axis.0 != 1) {
            total *= len;
            match merged.last_mut() {
                Some(inner) if inner.stride * inner.len as isize == stride => inner.len *= len,
                _ => merged.push(Axis { len, stride }),
            }
        }
        if merged.is_empty() {
            merged.push(Axis { len: total, stride: dtype.size() as isize });
        }
        if total == 0 {
            return Self::dense(start, dtype, total);
        }
        Self { start, len: total, dtype, axes: merged[..].into() }
    }

    /// The address of the first element, if the others follow it in order.
    pub fn contiguous(&self) -> Option<*mut u8> {
        self.is_dense().then_some(self.start)
    }

    /// The address of the only element, if there is exactly one.
    pub fn single(&self) -> Option<*mut u8> {
        (self.len == 1).then_some(self.start)
    }

    #[inline(always)]
    pub(super) fn is_dense(&self) -> bool {
        self.axes.is_empty()
    }

    /// The axes in memory order, with positive strides.
    pub(super) fn sorted_axes(&self) -> SmallVec<[Axis; 4]> {
        if self.is_dense() {
            return smallvec::smallvec![Axis { len: self.len, stride: self.dtype.size() as isize }];
        }
        let mut axes: SmallVec<[Axis; 4]> =
            self.axes.iter().map(|axis| Axis { stride: axis.stride.abs(), ..*axis }).collect();
        axes.sort_unstable_by_key(|axis| axis.stride);
        axes
    }

    /// Whether the elements fill one aligned run of memory from `start` on, in some order.
    pub(super) fn is_permuted_dense(&self) -> bool {
        let size = self.dtype.size();
        let packed = self.sorted_axes().iter().try_fold(size as isize, |stride, axis| {
            (axis.stride == stride).then_some(stride * axis.len as isize)
        });
        packed.is_some()
            && self.start.addr().is_multiple_of(size)
            && self.axes.iter().all(|axis| axis.stride > 0)
    }

    /// Whether each element has the same place in both, counted in elements.
    pub(super) fn is_laid_out_like(&self, other: &Self) -> bool {
        let place = |view: &Self, axis: &Axis| (axis.len, axis.stride / view.dtype.size() as isize);
        let theirs = other.axes.iter().map(|axis| place(other, axis));
        self.axes.iter().map(|axis| place(self, axis)).eq(theirs)
    }

    /// The addresses from the lowest byte to the highest.
    #[inline]
    pub fn span(&self) -> Range<usize> {
        let (mut low, size) = (self.start.addr(), self.dtype.size());
        if self.is_dense() {
            return low..low + self.len * size;
        }
        let mut high = low + size;
        for axis in &self.axes {
            let reach = axis.stride.unsigned_abs() * (axis.len - 1);
            if axis.stride < 0 { low -= reach } else { high += reach }
        }
        low..high
    }

    /// Calls `visit(i, address)` for the elements `first + i` of `range`. With one axis, that is in order.
    #[inline(always)]
    pub(super) fn walk(&self, range: Range<usize>, mut visit: impl FnMut(usize, *mut u8)) {
        if range.is_empty() {
            return;
        }
        let whole = [Axis { len: self.len, stride: self.dtype.size() as isize }];
        let axes = if self.is_dense() { &whole } else { &*self.axes };
        let (mut rest, mut address) = (range.start, self.start);
        let mut position = SmallVec::<[usize; 8]>::new();
        for axis in axes {
            position.push(rest % axis.len);
            address = address.wrapping_offset((rest % axis.len) as isize * axis.stride);
            rest /= axis.len;
        }
        let (position, mut done) = (&mut position[..], 0);
        while done < range.len() {
            let (inner, left) = (axes[0], range.len() - done);
            // Runs as short as a convolution's kernel are taken side by side, for a longer loop.
            let is_short = position[0] == 0 && inner.len <= SHORT_RUN && 2 * inner.len <= left;
            let (level, across) = if is_short { (1, inner.len) } else { (0, 1) };
            let mut advance = (axes[level].len - position[level]).min(left / across);
            for offset in 0..across {
                let first = address.wrapping_offset(offset as isize * inner.stride);
                for step in 0..advance {
                    let address = first.wrapping_offset(step as isize * axes[level].stride);
                    visit(done + step * across + offset, address);
                }
            }
            done += advance * across;
            for (axis, at) in axes.iter().zip(&mut *position).skip(level) {
                *at += advance;
                address = address.wrapping_offset(advance as isize * axis.stride);
                if *at < axis.len {
                    break;
                }
                address = address.wrapping_offset(-(axis.len as isize) * axis.stride);
                (*at, advance) = (0, 1);
            }
        }
    }

    /// Where element `at` of a dense view is.
    #[inline(always)]
    pub(super) fn address(&self, at: usize) -> *mut u8 {
        self.start.wrapping_add(at * self.dtype.size())
    }

    /// Where the elements of `range` lie side by side: in place if dense, otherwise gathered.
    ///
    /// # Safety
    /// The view must be live, and `range` must lie within it.
    #[inline(always)]
    pub(super) unsafe fn open<const N: usize>(
        &self,
        range: &Range<usize>,
        stage: &mut Stage<N>,
    ) -> *mut u8 {
        if self.is_dense() {
            return self.address(range.start);
        }
        let staged = stage.room::<u8>(range.len());
        // SAFETY: the caller's promise; the stage has room.
        unsafe { self.exchange::<true>(range, staged) };
        staged
    }

    /// Writes back what [`open`](Self::open) gathered at `staged`.
    ///
    /// # Safety
    /// As for `open`, and nothing else may use those elements meanwhile.
    #[inline(always)]
    pub(super) unsafe fn close(&self, range: &Range<usize>, staged: *mut u8) {
        if !self.is_dense() {
            // SAFETY: the caller's promise.
            unsafe { self.scatter(range, staged) };
        }
    }

    /// Copies the elements at `staged` into `range`.
    ///
    /// # Safety
    /// As for `close`.
    pub(super) unsafe fn scatter(&self, range: &Range<usize>, staged: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { self.exchange::<false>(range, staged) }
    }

    /// # Safety
    /// As for `close`, and `staged` must have room for the range.
    unsafe fn exchange<const GATHER: bool>(&self, range: &Range<usize>, staged: *mut u8) {
        macro_rules! copy {
            ($size:literal) => {
                self.walk(range.clone(), |i, place| {
                    let staged = staged.wrapping_add(i * $size);
                    let (from, to) = if GATHER { (place, staged) } else { (staged, place) };
                    // SAFETY: by the caller's promise, both hold one element.
                    unsafe { to.copy_from_nonoverlapping(from, $size) }
                })
            };
        }
        match self.dtype.size() {
            1 => copy!(1),
            2 => copy!(2),
            4 => copy!(4),
            _ => copy!(8),
        }
    }

    /// Gives `work` at most a piece of the elements, as `R`.
    ///
    /// # Safety
    /// The view must be live, `R` must be its arithmetic type, and `range` must lie within it.
    #[inline(always)]
    pub(super) unsafe fn read<R: Real, T>(
        &self,
        range: &Range<usize>,
        work: impl FnOnce(&[R]) -> T,
    ) -> T {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_dense() && !self.dtype.is_half() {
                work(slice::from_raw_parts(self.address(range.start).cast(), range.len()))
            } else {
                self.read_staged(range, work)
            }
        }
    }

    /// Apart from `read`, because a call that has this much stack must touch each page of it.
    ///
    /// # Safety
    /// As for `read`.
    #[inline(never)]
    unsafe fn read_staged<R: Real, T>(
        &self,
        range: &Range<usize>,
        work: impl FnOnce(&[R]) -> T,
    ) -> T {
        let [gathered, widened] = &mut [Stage::<PIECE>::new(), Stage::new()];
        // SAFETY: the caller's promise.
        let (mut start, len) = (unsafe { self.open(range, gathered) }, range.len());
        if self.dtype.is_half() {
            let widen = Widen { from: start, dtype: self.dtype, to: widened.room(len), len };
            f32::on_widest_lanes(widen);
            start = widen.to.cast();
        }
        // SAFETY: `len` aligned values of the arithmetic type lie there.
        work(unsafe { slice::from_raw_parts(start.cast(), len) })
    }
}

/// Only `read_staged` makes one, with `len` values at `from` and as much room at `to`.
#[derive(Clone, Copy)]
struct Widen {
    from: *const u8,
    dtype: Dtype,
    to: *mut f32,
    len: usize,
}

impl AtPosition<f32> for Widen {
    #[inline(always)]
    unsafe fn at<V: Lanes<Real = f32>>(&self, at: usize) {
        // SAFETY: the position lies below `len`.
        unsafe {
            let values: V = match self.dtype {
                Dtype::F16 => Mastered::<F16, false>::gradient(self.from, true, at),
                _ => Mastered::<Bf16, false>::gradient(self.from, true, at),
            };
            values.store(self.to.add(at));
        }
    }
}

impl OnLanes<f32> for Widen {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes<Real = f32>>(self) {
        // SAFETY: see the type.
        unsafe { sweep::<V>(self.len, &self) }
    }
}
