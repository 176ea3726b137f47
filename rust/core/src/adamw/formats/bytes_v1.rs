//! Reads the 8-bit moments of format version 1: a byte for each moment, and three scales a block.

use crate::adamw::rule::Pair;

/// `scales` are the first moment's unit, and the origin and the log2 spacing of the second's grid.
pub fn decode(first: i8, second: u8, scales: [f32; 3]) -> Pair<f32> {
    let [unit, origin, spacing] = scales;
    let origin = origin.to_bits();
    let half_rise = u32::from(second) << ((spacing as u32).clamp(1, 23) - 1);
    let rough_root = f32::from_bits(half_rise.wrapping_add((origin >> 1) + 0x1fc0_0000));
    Pair {
        first: f32::from(first) * unit * rough_root,
        second: if second == 0 { 0.0 } else { f32::from_bits(origin.wrapping_add(half_rise << 1)) },
    }
}
