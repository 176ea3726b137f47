//! What the engine asks of the machine: threads, vector instructions and memory.

pub(crate) mod lanes;
pub mod memory;
pub mod openmp;
pub mod parallel;
pub mod peers;
pub mod pool;
pub mod simd;

/// Refuses a `FERROSTEP_*` variable that makes no sense. Until then it counts as unset.
pub fn check_environment() -> crate::Result<()> {
    simd::requested_ceiling()?;
    pool::requested_threads().map(drop)
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_lowercase();
    (!value.is_empty()).then_some(value)
}
