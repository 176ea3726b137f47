//! How moments and parameters lie in memory. A format loads and stores values, and nothing else.

pub(super) mod bf16;
pub(super) mod bytes;
pub(super) mod bytes_v1;
pub(super) mod dither;
pub(super) mod format;
pub(super) mod full;
pub(super) mod master;
