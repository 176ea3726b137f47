//! Chooses the instruction set at run time.
//!
//! [`dispatch`] compiles a plain loop once for each level. Rust neither fuses
//! nor reorders floating-point operations, so every level gives the same bits.

use std::sync::LazyLock;

use super::memory;
use crate::Result;
use crate::error::choice;

choice! {
    /// An instruction set. `Scalar` is the architecture's baseline.
    #[allow(missing_docs, reason = "each is the instruction set that it names")]
    Level for "FERROSTEP_SIMD" {
        Scalar = "scalar",
        Neon = "neon",
        Avx2 = "avx2",
        Avx512 = "avx512",
    }
}

pub(super) fn requested_ceiling() -> Result<Option<Level>> {
    super::variable("FERROSTEP_SIMD").map(|name| name.parse()).transpose()
}

fn is_available(level: Level) -> bool {
    match level {
        Level::Scalar => true,
        Level::Neon => cfg!(target_arch = "aarch64"),
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => pulp::x86::V3::is_available() && is_x86_feature_detected!("f16c"),
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => pulp::x86::V4::is_available() && is_available(Level::Avx2),
        #[cfg(not(target_arch = "x86_64"))]
        _ => false,
    }
}

/// The best level that this CPU has and `FERROSTEP_SIMD` allows.
pub fn level() -> Level {
    static LEVEL: LazyLock<Level> = LazyLock::new(|| {
        let ceiling = requested_ceiling().ok().flatten().unwrap_or(Level::Avx512);
        [Level::Avx512, Level::Avx2, Level::Neon]
            .into_iter()
            .find(|&level| level as u8 <= ceiling as u8 && is_available(level))
            .unwrap_or(Level::Scalar)
    });
    *LEVEL
}

/// Runs `kernel` at [`level`]. Only code that is inlined into it is vectorized for that level.
#[inline(always)]
pub fn dispatch<R>(kernel: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    match level() {
        Level::Avx512 => return pulp::x86::V4::try_new().expect("detected").vectorize(kernel),
        Level::Avx2 => return pulp::x86::V3::try_new().expect("detected").vectorize(kernel),
        _ => {}
    }
    kernel()
}

/// Sums `term(x)` in a fixed order that vectorizes at every level.
#[inline(always)]
pub fn sum_by<T: num_traits::Float>(values: &[T], term: impl Fn(T) -> T) -> T {
    const LANES: usize = 32;
    let mut lanes = [T::zero(); LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for chunk in whole {
        // One stream of reads does not fill the memory bus by itself.
        for line in (0..size_of_val(chunk)).step_by(memory::CACHE_LINE) {
            memory::prefetch(chunk.as_ptr().wrapping_byte_add(line + 2048));
        }
        for lane in 0..LANES {
            lanes[lane] = lanes[lane] + term(chunk[lane]);
        }
    }
    let mut sum = rest.iter().fold(T::zero(), |sum, &x| sum + term(x));
    if !whole.is_empty() {
        for lane in 0..8 {
            sum = sum + ((lanes[lane] + lanes[lane + 8]) + (lanes[lane + 16] + lanes[lane + 24]));
        }
    }
    sum
}

/// The position of the first NaN or infinity.
pub fn first_not_finite(values: &[f32]) -> Option<usize> {
    // The bits of magnitudes sort as the magnitudes do, with infinity and NaN on top.
    let largest = dispatch(
        #[inline(always)]
        || values.iter().fold(0, |top, x| x.abs().to_bits().max(top)),
    );
    if largest < f32::INFINITY.to_bits() {
        None
    } else {
        values.iter().position(|x| !x.is_finite())
    }
}
