//! The options of an optimizer that owns its state.

use serde::{Deserialize, Serialize};

use super::schedule::Schedule;
use super::settings::{Overrides, Settings};
use super::state::{Layout, Moments};
use super::step::Guards;
use super::view::Dtype;
use crate::Result;

/// What some of the parameters have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// Where their settings differ from the optimizer's.
    pub overrides: Overrides,
    /// Whether to divide by the largest second moment so far.
    pub amsgrad: bool,
    /// The moments' format.
    pub moments: Moments,
    /// Whether a sparse gradient changes only the rows that it names. Version 1 lacks it.
    #[serde(default)]
    pub lazy: bool,
}

impl Group {
    pub(super) fn layout(&self, dtype: Dtype) -> Layout {
        Layout { dtype, moments: self.moments, amsgrad: self.amsgrad, lazy: self.lazy }
    }
}

/// Every choice that an optimizer is made with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// For every group that does not have its own.
    pub settings: Settings,
    /// At least one.
    pub groups: Vec<Group>,
    /// A factor on every group's learning rate.
    pub schedule: Schedule,
    /// The limit on the gradients' joint norm.
    pub max_grad_norm: Option<f64>,
    /// Whether a NaN or infinite gradient is refused.
    pub check_finite: bool,
}

impl Options {
    /// One group, full moments, no schedule and no clipping.
    pub fn new(settings: Settings) -> Self {
        let group = Group {
            overrides: Overrides::default(),
            amsgrad: false,
            moments: Moments::Full,
            lazy: false,
        };
        Self {
            settings,
            groups: vec![group],
            schedule: Schedule::default(),
            max_grad_norm: None,
            check_finite: true,
        }
    }

    pub(super) fn guards(&self) -> Guards {
        Guards {
            check_finite: self.check_finite,
            max_grad_norm: self.max_grad_norm,
            known_norm: None,
            loss_scale: 1.0,
        }
    }

    /// Also turns an infinite `max_grad_norm`, which JSON cannot hold, into the largest finite one.
    pub(super) fn validated(mut self) -> Result<Self> {
        self.settings.validate()?;
        self.groups
            .iter()
            .try_for_each(|group| group.overrides.apply(&self.settings).validate())?;
        self.schedule.validate()?;
        self.schedule.factor(0)?;
        self.guards().validate()?;
        self.max_grad_norm = self.max_grad_norm.map(|limit| limit.min(f64::MAX));
        Ok(self)
    }
}
