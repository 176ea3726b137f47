//! An optimizer's options, from Python's values.

use ferrostep_core::adamw::{Group, Moments, Options, Overrides, Schedule, Settings};
use pyo3::prelude::*;

use crate::arguments::{Argument, choice, read};
use crate::errors::OrRaise;

fn item<T: Argument>(fields: &Bound<PyAny>, key: &str) -> PyResult<T> {
    read(key, &fields.get_item(key)?)
}

/// The `moments` argument: None, or the name of a format.
pub fn moments(value: &Bound<PyAny>) -> PyResult<Moments> {
    if value.is_none() { Ok(Moments::Full) } else { choice("moments", value) }
}

impl Argument for Schedule {
    fn read(_: &str, fields: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self {
            warmup_steps: item(fields, "warmup_steps")?,
            decay: choice("decay", &fields.get_item("decay")?)?,
            total_steps: item(fields, "total_steps")?,
            final_factor: item(fields, "final_factor")?,
        })
    }
}

/// Reads `Settings` or `Overrides`, which have the same fields.
macro_rules! settings {
    ($type:ident, $fields:expr) => {
        $type {
            learning_rate: item($fields, "learning_rate")?,
            weight_decay: item($fields, "weight_decay")?,
            beta1: item($fields, "beta1")?,
            beta2: item($fields, "beta2")?,
            eps: item($fields, "eps")?,
            maximize: item($fields, "maximize")?,
        }
    };
}

/// From nested dicts in the shape of their JSON.
pub fn options(fields: &Bound<PyAny>) -> PyResult<Options> {
    let group = |group: PyResult<Bound<PyAny>>| {
        let (overrides, group) =
            group.and_then(|group| Ok((group.get_item("overrides")?, group)))?;
        Ok(Group {
            overrides: settings!(Overrides, &overrides),
            amsgrad: item(&group, "amsgrad")?,
            moments: moments(&group.get_item("moments")?)?,
            lazy: item(&group, "lazy")?,
        })
    };
    let base = fields.get_item("settings")?;
    Ok(Options {
        settings: settings!(Settings, &base),
        groups: fields.get_item("groups")?.try_iter()?.map(group).collect::<PyResult<_>>()?,
        schedule: item(fields, "schedule")?,
        max_grad_norm: item(fields, "max_grad_norm")?,
        check_finite: item(fields, "check_finite")?,
    })
}

/// Validates a schedule and, given a step, returns its factor.
#[pyfunction]
pub fn schedule_factor(schedule: &Bound<PyAny>, step: &Bound<PyAny>) -> PyResult<Option<f64>> {
    let schedule: Schedule = read("schedule", schedule)?;
    schedule.validate().or_raise()?;
    read::<Option<u64>>("step", step)?.map(|step| schedule.factor(step).or_raise()).transpose()
}
