//! Floats travel as their bits, because the reading and writing of decimals is itself under test.

use serde::{Deserialize, Serialize};

/// The bits of an f64, which holds any f32 exactly.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Bits(u64);

impl Bits {
    pub fn of(value: impl Into<f64>) -> Self {
        Self(value.into().to_bits())
    }

    pub fn double(self) -> f64 {
        f64::from_bits(self.0)
    }

    pub fn single(self) -> f32 {
        self.double() as f32
    }
}

pub fn singles(bits: &[Bits]) -> Vec<f32> {
    bits.iter().map(|bits| bits.single()).collect()
}

pub fn of_all<T: Into<f64>>(values: impl IntoIterator<Item = T>) -> Vec<Bits> {
    values.into_iter().map(Bits::of).collect()
}
