//! AdamW: one fused kernel over any number of tensors.
//!
//! [`AdamW`] owns its state. [`Step`] is the step alone, for hosts that keep the state themselves;
//! [`Layout`] tells them which arrays to keep, and [`Conversion`] fills those.

mod convert;
mod elements;
mod formats;
mod fused;
mod gradients;
mod kernel;
mod norm;
mod optimizer;
mod options;
mod overlap;
mod rule;
mod saved;
mod schedule;
mod settings;
mod slot;
mod stage;
mod state;
mod step;
mod tasks;
mod view;

pub use convert::{Conversion, join_master};
pub use fused::{FusedRule, Trained};
pub use gradients::Gradient;
pub use optimizer::{AdamW, Parameter, Stepping};
pub use options::{Group, Options};
pub use rule::Rule;
pub use schedule::{Decay, Schedule};
pub use settings::{Overrides, Settings};
pub use slot::Entry;
pub use state::{Array, Field, Layout, Moments};
pub use step::{Guards, Step};
pub use view::{Dtype, Shaped, View, shape_text};
