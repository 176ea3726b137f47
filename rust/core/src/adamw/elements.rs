//! Reads and writes a view of any type as f64, for conversions.

use std::ops::Range;

use half::{bf16, f16};

use super::stage::{BLOCK, Stage};
use super::view::{Dtype, View};

/// An element of any type, through f64, which holds each value of a state exactly.
trait Element: Copy {
    fn widen(self) -> f64;
    /// Floats round to nearest, and integers saturate.
    fn narrow(value: f64) -> Self;
}

macro_rules! elements {
    ($($primitive:ty),*; $($half:ty),*) => {
        $(impl Element for $primitive {
            fn widen(self) -> f64 { self as f64 }
            fn narrow(value: f64) -> Self { value as Self }
        })*
        $(impl Element for $half {
            fn widen(self) -> f64 { self.to_f32().into() }
            fn narrow(value: f64) -> Self { Self::from_f32(value as f32) }
        })*
    };
}

elements!(f32, f64, i8, u8, i16, i32, i64; bf16, f16);

/// Runs `$body` with `$type` standing for the Rust type of `$dtype`.
macro_rules! as_element {
    ($dtype:expr, $type:ident => $body:expr) => {
        as_element!($dtype, $type => $body; F32 f32, F64 f64, Bf16 bf16, F16 f16, I8 i8, U8 u8, I16 i16, I32 i32, I64 i64)
    };
    ($dtype:expr, $type:ident => $body:expr; $($variant:ident $element:ty),*) => {
        match $dtype {
            $(Dtype::$variant => {
                type $type = $element;
                $body
            })*
        }
    };
}

/// Up to a block of elements.
///
/// # Safety
/// The view must be live, and `range` must lie within it.
pub(super) unsafe fn get(view: &View, range: &Range<usize>) -> [f64; BLOCK] {
    let (mut values, stage) = ([0.0; BLOCK], &mut <Stage>::new());
    // SAFETY: the caller's promise; `open` gives that many elements of the view's type.
    unsafe {
        let start = view.open(range, stage);
        as_element!(view.dtype, T => {
            let elements = std::slice::from_raw_parts(start.cast::<T>(), range.len());
            values.iter_mut().zip(elements).for_each(|(value, &element)| *value = element.widen());
        });
    }
    values
}

/// Writes the first of `values` to the elements of `range`.
///
/// # Safety
/// As for `get`, and nothing else may use those elements meanwhile.
pub(super) unsafe fn put(view: &View, range: Range<usize>, values: &[f64; BLOCK]) {
    as_element!(view.dtype, T => view.walk(range, |i, place| {
        // SAFETY: the caller's promise.
        unsafe { place.cast::<T>().write_unaligned(T::narrow(values[i])) }
    }));
}
