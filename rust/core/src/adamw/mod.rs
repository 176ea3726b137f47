//! AdamW: one fused kernel over any number of tensors.
//!
//! [`AdamW`] owns its state. [`Plan`] is the step alone, for hosts that keep the state themselves.

pub mod compact;
mod halves;
mod kernel;
mod norm;
mod optimizer;
mod overlap;
mod plan;
mod saved;
mod schedule;
mod settings;
mod slot;
mod stage;
mod view;

pub use optimizer::{AdamW, Group, Options, Parameter};
pub use plan::{Guards, Plan};
pub use schedule::{Decay, Schedule};
pub use settings::{Moments, Overrides, Settings};
pub use slot::{Slot, StateField};
pub use view::{Dtype, View, shape_text};
