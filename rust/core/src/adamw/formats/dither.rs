//! What is added to a moment before its low bits are cut off.
//!
//! A moment often changes by less than one code in a step, and rounding to nearest would freeze it.
//! The dither depends on the step's number alone, so runs repeat and resume exactly.

/// One fraction of 2³² for each moment.
#[derive(Clone, Copy)]
pub struct Dither {
    pub first: u32,
    pub second: u32,
    /// The number of the step that they are for.
    pub count: u64,
}

impl Dither {
    /// For coding once, outside a step.
    pub const HALF: Self = Self { first: 1 << 31, second: 1 << 31, count: 0 };

    /// A Weyl sequence, whose errors cancel within a few steps. It jumps every 256 steps, or a row
    /// that comes at certain fixed intervals would always be rounded the same way.
    pub fn new(count: u64) -> Self {
        let jump = twox_hash::XxHash3_64::oneshot(&(count >> 8).to_le_bytes());
        let at =
            |stride: u32, start: u64| stride.wrapping_mul(count as u32).wrapping_add(start as u32);
        Self { first: at(0x6a09_e667, jump), second: at(0x9e37_79b9, jump >> 32), count }
    }
}
