//! A few values at a time: the operations that the rule, the formats and the network are written in.
//!
//! Every operation but `mul_add` is exact or correctly rounded, so all implementations give the same
//! bits.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Div, Mul, Sub};

pub(crate) use portable::Portable;

use super::simd;

/// A type that the update is computed in.
pub(crate) trait Real: num_traits::Float + bytemuck::Pod + Into<f64> {
    fn round_from(value: f64) -> Self;

    /// Runs `work` on the widest lanes of this type that the machine allows.
    fn on_widest_lanes<W: OnLanes<Self>>(work: W) -> W::Output;
}

/// Work that is written once for lanes of any width. `run` must be `#[inline(always)]`.
pub(crate) trait OnLanes<R> {
    type Output;

    fn run<V: Lanes<Real = R>>(self) -> Self::Output;
}

macro_rules! real {
    ($real:ty, $avx2:ident, $avx512:ident) => {
        impl Real for $real {
            #[inline(always)]
            fn round_from(value: f64) -> Self {
                value as Self
            }

            #[inline]
            fn on_widest_lanes<W: OnLanes<Self>>(work: W) -> W::Output {
                match simd::level() {
                    // SAFETY: a level is only chosen on a CPU that has its features.
                    #[cfg(target_arch = "x86_64")]
                    simd::Level::Avx512 => unsafe { x86::with_avx512::<x86::$avx512, W>(work) },
                    // SAFETY: as above.
                    #[cfg(target_arch = "x86_64")]
                    simd::Level::Avx2 => unsafe { x86::with_avx2::<x86::$avx2, W>(work) },
                    _ => portable::with_baseline(work),
                }
            }
        }
    };
}

real!(f32, F32x8, F32x16);
real!(f64, F64x4, F64x8);

/// Floating-point values side by side.
pub(crate) trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Real: Real;
    /// As many values in f32, the type that the compact formats code from.
    type Singles: Tiles;
    const LEN: usize;

    fn splat(value: Self::Real) -> Self;
    /// # Safety
    /// `from` must point to `LEN` values. The same goes for every other load and store.
    unsafe fn load(from: *const Self::Real) -> Self;
    /// # Safety
    /// As for `load`.
    unsafe fn store(self, to: *mut Self::Real);
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
    /// `limit` where this is NaN, which makes it one instruction.
    fn at_most(self, limit: Self) -> Self;
    /// `limit` where this is NaN.
    fn at_least(self, limit: Self) -> Self;
    /// Zero where `key < limit`.
    fn zero_below(self, key: Self, limit: Self) -> Self;
    /// This where `a == b`, and `otherwise` elsewhere.
    fn if_equal(self, a: Self, b: Self, otherwise: Self) -> Self;
    fn to_singles(self) -> Self::Singles;
    fn from_singles(singles: Self::Singles) -> Self;
}

/// Lanes of f32, whose bits can also be treated as wrapping 32-bit integers.
pub(crate) trait Singles: Lanes<Real = f32> {
    fn from_bits(bits: u32) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn add_bits(self, other: Self) -> Self;
    fn sub_bits(self, other: Self) -> Self;
    fn min_bits(self, other: Self) -> Self;
    fn max_bits(self, other: Self) -> Self;
    fn max_signed(self, other: Self) -> Self;
    fn shift_left(self, count: u32) -> Self;
    fn shift_right(self, count: u32) -> Self;
    /// Zero where `key` has no bit set.
    fn zero_with(self, key: Self) -> Self;
    /// This where the bits of `key` are at most those of `limit`, and `otherwise` elsewhere.
    fn if_bits_at_most(self, key: Self, limit: Self, otherwise: Self) -> Self;
    /// Each 16 bits become the high half of a lane.
    ///
    /// # Safety
    /// As for [`Lanes::load`].
    unsafe fn load_high(from: *const u16) -> Self;
    /// # Safety
    /// As for [`Lanes::load`].
    unsafe fn store_high(self, to: *mut u16);
    /// # Safety
    /// As for [`Lanes::load`].
    unsafe fn load_i16(from: *const i16) -> Self;
    /// Saturates.
    ///
    /// # Safety
    /// As for [`Lanes::load`].
    unsafe fn store_i16(self, to: *mut i16);
    /// # Safety
    /// As for [`Lanes::load`].
    unsafe fn load_f16(from: *const u16) -> Self;
    /// Rounds to nearest.
    ///
    /// # Safety
    /// As for [`Lanes::load`].
    unsafe fn store_f16(self, to: *mut u16);
    /// The nearest values that float16 holds.
    fn nearest_f16(self) -> Self;
}

/// The most values that lanes hold.
pub(crate) const MAX_LEN: usize = 16;

/// What matrix products need besides. A product's bits may differ from one kind of CPU to another.
pub(crate) trait Tiles: Singles {
    /// How many of these the registers hold.
    const REGISTERS: usize;

    /// `self × factor + term`, rounded once if the CPU can do that.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// Fills the other lanes with zeros.
    ///
    /// # Safety
    /// `from` must point to `count` values, which are at most `LEN`.
    unsafe fn load_first(from: *const f32, count: usize) -> Self;
    /// # Safety
    /// As for `load_first`.
    unsafe fn store_first(self, to: *mut f32, count: usize);
    /// # Safety
    /// As for `load_first`.
    unsafe fn load_f64(from: *const f64, count: usize) -> Self;
    /// Transposes the square that the first `LEN` of these form.
    fn transpose(square: &mut [Self; MAX_LEN]);
}

/// Work on the values from one position on, as many as `V` holds. `at` must be `#[inline(always)]`.
pub(crate) trait AtPosition<R> {
    /// # Safety
    /// As the implementer says; at least, `V::LEN` values must exist from `position` on.
    unsafe fn at<V: Lanes<Real = R>>(&self, position: usize);
}

/// Does `work` at each position below `len`: in whole lanes, and then one value at a time.
///
/// # Safety
/// `work` must be safe at those positions.
#[inline(always)]
pub(crate) unsafe fn sweep<V: Lanes>(len: usize, work: &impl AtPosition<V::Real>) {
    for index in 0..len / V::LEN {
        // SAFETY: the caller's promise.
        unsafe { work.at::<V>(index * V::LEN) };
    }
    for position in len - len % V::LEN..len {
        // Left to vectorize these few values, the compiler spends longer on its checks than on them.
        // SAFETY: the caller's promise.
        unsafe { work.at::<Portable<V::Real, 1>>(std::hint::black_box(position)) };
    }
}
