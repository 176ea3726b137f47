//! A torch parameter group's settings.

use ferrostep_core::adamw::{Dtype, Layout, Moments, Rule, Settings};
use pyo3::exceptions::PyKeyError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::options::moments;

#[derive(Clone, Copy)]
pub struct Group {
    pub settings: Settings,
    pub rule: Rule,
    moments: Moments,
    amsgrad: bool,
    lazy: bool,
}

impl Group {
    /// `None` if the group asks for what only torch's own step does. A key that the group lacks, as
    /// when a framework has written it, comes from `defaults`.
    pub fn read<'py>(
        group: &Bound<'py, PyDict>,
        defaults: &Bound<'py, PyDict>,
        is_sparse_adam: bool,
    ) -> PyResult<Option<Self>> {
        let py = group.py();
        let find = |key: &Bound<'py, PyString>| match group.get_item(key)? {
            None => defaults.get_item(key),
            found => Ok(found),
        };
        let need = |key: &Bound<'py, PyString>| {
            find(key)?.ok_or_else(|| PyKeyError::new_err(key.to_string()))
        };
        let flag =
            |key: &Bound<'py, PyString>| find(key)?.map_or(Ok(false), |value| value.is_truthy());
        let adam_flag = |key| if is_sparse_adam { Ok(false) } else { flag(key) };
        if adam_flag(intern!(py, "capturable"))? || adam_flag(intern!(py, "differentiable"))? {
            return Ok(None);
        }
        let betas = need(intern!(py, "betas"))?;
        let settings = Settings {
            learning_rate: need(intern!(py, "lr"))?.extract()?,
            weight_decay: if is_sparse_adam {
                0.0
            } else {
                need(intern!(py, "weight_decay"))?.extract()?
            },
            beta1: betas.get_item(0)?.extract()?,
            beta2: betas.get_item(1)?.extract()?,
            eps: need(intern!(py, "eps"))?.extract()?,
            maximize: flag(intern!(py, "maximize"))?,
        };
        let rule = match flag(intern!(py, "decoupled_weight_decay"))? {
            _ if is_sparse_adam => Rule::SparseAdam,
            true => Rule::AdamW,
            false => Rule::AdamL2,
        };
        let moments =
            find(intern!(py, "moments"))?.map_or(Ok(Moments::Full), |name| moments(&name))?;
        let (amsgrad, lazy) =
            (adam_flag(intern!(py, "amsgrad"))?, is_sparse_adam || flag(intern!(py, "lazy"))?);
        Ok(settings.suit_the_rule().then_some(Self { settings, rule, moments, amsgrad, lazy }))
    }

    pub fn layout(&self, dtype: Dtype) -> Layout {
        Layout { dtype, moments: self.moments, amsgrad: self.amsgrad, lazy: self.lazy }
    }
}
