//! Learning that goes on from call to call, and the model files that carry its state.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::CHECKPOINT_FILE;
use super::checkpoint::{restore_optimizer, store_optimizer};
use super::step::Stepper;
use crate::adamw::{AdamW, Options};
use crate::data::{Batching, ExampleSet, Sampler, Sampling, Share};
use crate::error::ensure;
use crate::models::{Description, Means, Model, Scout, Survey, Task};
use crate::network::Loss;
use crate::records::{BatchConfig, Record, TrainingConfig};
use crate::runtime::simd;
use crate::storage::{self, Archive, Format};
use crate::{Error, Poll, Result};

/// What a model's updates carry from one to the next.
#[derive(Default)]
pub struct Learner {
    tally: Tally,
    /// For a linear model that is given no settings.
    scout: Option<Scout>,
    /// For all other updates.
    optimizer: Option<AdamW>,
    /// With the batch size that it was made for.
    stepper: Option<(usize, Stepper)>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Tally {
    /// Updates so far. Each shuffles its rows as that epoch of a run would.
    calls: u64,
    /// Their rows, and those rows' weight. A row's weight counts against the mean of them all.
    rows: f64,
    weight: f64,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    tally: Tally,
    scout: Option<Means>,
    optimizer: Option<Box<RawValue>>,
}

#[derive(Serialize, Deserialize)]
struct Content {
    model: Description,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    updates: Option<Saved>,
}

fn diverged() -> Error {
    Error::NotFinite("the update diverged, and the model is as it was".into())
}

impl Learner {
    /// Makes one pass over `data`. Returns the updated model, and the mean of each row's loss before
    /// it was learnt; or nothing, if no row weighs anything. If it fails, nothing has changed.
    pub fn update(
        &mut self,
        model: &Model,
        data: &ExampleSet,
        config: Option<&TrainingConfig>,
        poll: Poll,
    ) -> Result<Option<(Model, f64)>> {
        config.map(Record::validate).transpose()?;
        ensure!(
            config.is_some() || model.hidden().is_empty(),
            "a model with hidden layers is updated by plain AdamW, so update needs a config, such as \
             TrainingConfig(learning_rate=1e-4)"
        );
        let survey = Survey::of(data, model.features(), poll)?;
        let (count, weight) = model.mass(&survey);
        if weight == 0.0 {
            return Ok(None);
        }
        let (shape, mut model) = (model.shape(), model.try_clone()?);
        model.adapt(&survey)?;
        let has_grown = model.shape() != shape;
        let Tally { calls, rows, weight: earlier } = self.tally;
        let tally = Tally {
            calls: calls.wrapping_add(1),
            rows: rows + count as f64,
            weight: earlier + weight,
        };
        let task = Task::new(&model, data, true, tally.weight / tally.rows);
        let batching = Batching::new(&BatchConfig::default(), Sampling::Uniform, model.seed());
        let mut order = Vec::new();
        Sampler::new(&task.set, batching, Share::ALL)?.order(calls, &mut order)?;

        let mut scout = self
            .scout
            .as_ref()
            .zip(model.linear())
            .map(|(scout, layer)| scout.adapted(layer))
            .transpose()?;
        let Loss { sum, weight } = match (config, model.linear()) {
            (None, Some(layer)) => {
                let scout = match &mut scout {
                    Some(scout) => scout,
                    none => none.insert(Scout::new(layer)?),
                };
                let mut loss = Loss::default();
                let between_polls = (1 << 22) / model.weights().len() + 1;
                for (at, rows) in order.chunks(between_polls).enumerate() {
                    if at > 0 {
                        poll()?;
                    }
                    rows.iter().for_each(|&row| loss += scout.learn(&mut model, &task, row));
                }
                if !scout.is_sound() || simd::first_not_finite(model.weights()).is_some() {
                    return Err(diverged());
                }
                self.optimizer.take_if(|_| has_grown);
                loss
            }
            _ => {
                let config = config.cloned().unwrap_or_default();
                let loss = self.step((&mut model, has_grown), &task, &order, &config, poll)?;
                model.count_rows(&survey);
                loss
            }
        };
        (self.tally, self.scout) = (tally, scout);
        Ok(Some((model, sum / weight)))
    }

    /// Takes AdamW's steps. New routes start it afresh, since its moments no longer fit the weights.
    fn step(
        &mut self,
        (model, has_grown): (&mut Model, bool),
        task: &Task,
        order: &[usize],
        config: &TrainingConfig,
        poll: Poll,
    ) -> Result<Loss> {
        let (size, count) = (config.batch_size.min(order.len()), model.weights().len());
        self.stepper.take_if(|(old, stepper)| *old != size || stepper.network() != model.network());
        let (_, stepper) = match &mut self.stepper {
            Some(stepper) => stepper,
            none => none.insert((size, Stepper::new(model.network(), size, false)?)),
        };
        // A step that fails changes nothing. Several steps need a copy to go back to.
        let mut fresh = None;
        let optimizer = match self.optimizer.as_mut().filter(|_| !has_grown) {
            Some(optimizer) if size == order.len() => optimizer,
            earlier => {
                let copy = fresh.insert(AdamW::for_slices(&[count], Options::new(config.into()))?);
                earlier.map(|earlier| copy.restore(&earlier.archive())).transpose()?;
                copy
            }
        };
        optimizer.set_options(Options::new(config.into()))?;
        let mut total = Loss::default();
        for batch in order.chunks(size) {
            poll()?;
            let loss = stepper.backward(model, task, (batch, batch.len()), poll)?;
            if !loss.sum.is_finite() {
                return Err(diverged());
            }
            if loss.weight > 0.0 {
                match stepper.update(model, optimizer, None) {
                    Err(Error::NotFinite(_)) => return Err(diverged()),
                    other => other?,
                }
            }
            total += loss;
        }
        if simd::first_not_finite(model.weights()).is_some() {
            return Err(diverged());
        }
        self.optimizer = fresh.or(self.optimizer.take());
        Ok(total)
    }

    /// The file of `model`, which this learner last updated.
    pub fn archive<'a>(&'a self, model: &'a Model) -> Result<Archive<'a>> {
        let mut archive = model.try_archive()?;
        let updates = (self.tally.calls > 0).then(|| {
            self.scout.iter().for_each(|scout| scout.store(&mut archive));
            Saved {
                tally: self.tally,
                scout: self.scout.as_ref().map(|scout| scout.means),
                optimizer: self
                    .optimizer
                    .as_ref()
                    .map(|optimizer| store_optimizer(optimizer, &mut archive)),
            }
        });
        let content = Content { model: model.description(), updates };
        Ok(Archive { tensors: archive.tensors, ..Archive::new(Format::Model, &content) })
    }

    /// Reads whatever [`Model::from_bytes`] does, with the state of the model's updates.
    pub fn from_bytes(bytes: &[u8]) -> Result<(Model, Self)> {
        let (model, archive) = Model::with_archive(bytes)?;
        let mut learner = Self::default();
        if let Some(archive) = archive
            && let Some(Saved { tally, scout, optimizer }) = archive.content::<Content>()?.updates
        {
            ensure!(
                tally.rows > 0.0 && tally.weight > 0.0 && model.shape().0 > 0,
                "the state of its updates is damaged"
            );
            learner.tally = tally;
            if let Some((means, layer)) = scout.zip(model.linear()) {
                learner.scout = Some(Scout::restore(layer, means, &archive)?);
            }
            if let Some(content) = optimizer {
                let count = model.network().array_len(0);
                let options = Options::new((&TrainingConfig::default()).into());
                let optimizer = learner.optimizer.insert(AdamW::for_slices(&[count], options)?);
                restore_optimizer(optimizer, &content, &archive)?;
            }
        }
        Ok((model, learner))
    }

    /// As [`from_bytes`](Self::from_bytes). `path` may also be a checkpoint folder.
    pub fn load(path: &Path) -> Result<(Model, Self)> {
        let checkpoint = path.join(CHECKPOINT_FILE);
        storage::parse_file(if path.is_dir() { &checkpoint } else { path }, Self::from_bytes)
    }
}
