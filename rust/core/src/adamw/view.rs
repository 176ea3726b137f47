//! Someone else's tensor: an address, an element type and a layout.

use std::ops::Range;

use smallvec::SmallVec;

use super::halves;
use super::kernel::Real;
use super::stage::Stage;
use crate::error::{choice, ensure};

choice! {
    /// An element type, by its NumPy name. The integers hold 8-bit moments.
    Dtype for "dtype" {
        F32 = "float32",
        F64 = "float64",
        Bf16 = "bfloat16",
        F16 = "float16",
        I8 = "int8",
        U8 = "uint8",
    }
}

impl Dtype {
    pub fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::I8 | Self::U8 => 1,
        }
    }

    pub fn is_half(self) -> bool {
        self.size() == 2
    }

    /// The type in which parameters of this type are updated.
    pub fn arithmetic(self) -> Self {
        if self == Self::F64 { self } else { Self::F32 }
    }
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

/// Elements are numbered in row-major order, whatever their order in memory.
#[derive(Clone, Debug)]
pub struct View {
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub dtype: Dtype,
    /// Innermost first. Empty when the elements lie in order, aligned and with no gaps.
    pub(super) axes: Box<[Axis]>,
}

// SAFETY: a view only describes memory; every function that touches it is unsafe.
unsafe impl Send for View {}
// SAFETY: as for `Send`.
unsafe impl Sync for View {}

impl View {
    /// `len` aligned elements side by side.
    pub fn dense(start: *mut u8, dtype: Dtype, len: usize) -> Self {
        Self { start, len, dtype, axes: Box::default() }
    }

    /// `axes` gives each dimension's length and stride in bytes, outermost first.
    #[inline]
    pub fn new(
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
        let whole = Axis { len: total, stride: dtype.size() as isize };
        if merged.is_empty() {
            merged.push(whole);
        }
        if total == 0 || (merged[..] == [whole] && start.addr() & (dtype.size() - 1) == 0) {
            return Self::dense(start, dtype, total);
        }
        Self { start, len: total, dtype, axes: merged[..].into() }
    }

    /// A step counter that is kept, as torch keeps it, in a tensor of one float.
    ///
    /// # Safety
    /// The view must be live.
    pub unsafe fn read_count(&self) -> crate::Result<u64> {
        // SAFETY: the caller's promise; each arm reads the one element as its own type.
        let count = unsafe {
            match (self.len, self.dtype) {
                (1, Dtype::F32) => self.start.cast::<f32>().read_unaligned().into(),
                (1, Dtype::F64) => self.start.cast::<f64>().read_unaligned(),
                _ => f64::NAN,
            }
        };
        ensure!(count >= 0.0, "step must be one float32 or float64 of at least 0");
        Ok(count as u64)
    }

    /// # Safety
    /// The view must be live, writable, and have passed [`read_count`](Self::read_count).
    pub unsafe fn write_count(&self, count: u64) {
        // SAFETY: the caller's promise; each arm writes the one element as its own type.
        unsafe {
            match self.dtype {
                Dtype::F64 => self.start.cast::<f64>().write_unaligned(count as f64),
                _ => self.start.cast::<f32>().write_unaligned(count as f32),
            }
        }
    }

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
    pub(super) fn span(&self) -> Range<usize> {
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

    /// Calls `visit(i, address)` for the elements `first + i` of `range`.
    #[inline(always)]
    pub(super) fn walk(&self, range: Range<usize>, mut visit: impl FnMut(usize, *mut u8)) {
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
            let mut advance = (axes[0].len - position[0]).min(range.len() - done);
            for step in 0..advance {
                visit(done + step, address.wrapping_offset(step as isize * axes[0].stride));
            }
            done += advance;
            for (axis, at) in axes.iter().zip(&mut *position) {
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

    /// The elements of `range`: in place if dense, otherwise at most a block of them, gathered.
    ///
    /// # Safety
    /// The view must be live, `T` must have its element size, and `range` must lie within it.
    #[inline(always)]
    pub(super) unsafe fn locate<T: Copy>(
        &self,
        range: &Range<usize>,
        stage: &mut Stage,
    ) -> *mut [T] {
        let mut start = self.start.cast::<T>().wrapping_add(range.start);
        if !self.is_dense() {
            start = stage.room(range.len());
            // SAFETY: by the caller's promise each address holds a `T`; the stage has room.
            self.walk(range.clone(), |i, address| unsafe {
                start.add(i).write(address.cast::<T>().read_unaligned())
            });
        }
        std::ptr::slice_from_raw_parts_mut(start, range.len())
    }

    /// The elements of `range`, to change and then [`close`](Self::close).
    ///
    /// # Safety
    /// As for `locate`, and nothing else may use those elements meanwhile.
    #[inline(always)]
    pub(super) unsafe fn open<'a, T: Copy>(
        &self,
        range: &Range<usize>,
        stage: &'a mut Stage,
    ) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.locate(range, stage) }
    }

    /// Writes back what [`open`](Self::open) gathered.
    ///
    /// # Safety
    /// As for `open`.
    #[inline(always)]
    pub(super) unsafe fn close<T: Copy>(&self, range: &Range<usize>, values: &[T]) {
        if !self.is_dense() {
            // SAFETY: by the caller's promise each address holds a `T` that is ours to write.
            self.walk(range.clone(), |i, address| unsafe {
                address.cast::<T>().write_unaligned(values[i])
            });
        }
    }

    /// Whether `read` copies nothing, and so takes a range of any length.
    pub(super) fn is_direct(&self) -> bool {
        self.is_dense() && !self.dtype.is_half()
    }

    /// The elements of `range` as `R`.
    ///
    /// # Safety
    /// The view must be live, `R` must be its arithmetic type, and `range` must lie within it.
    #[inline(always)]
    pub(super) unsafe fn read<'a, R: Real>(
        &self,
        range: &Range<usize>,
        stages: &'a mut [Stage; 2],
    ) -> &'a [R] {
        let [gathered, widened] = stages;
        if !self.dtype.is_half() {
            // SAFETY: the caller's promise.
            return unsafe { &*self.locate(range, gathered) };
        }
        // SAFETY: the caller's promise; half types are two bytes.
        let values: &[u16] = unsafe { &*self.locate(range, gathered) };
        bytemuck::cast_slice(halves::widen(self.dtype, values, widened))
    }
}
