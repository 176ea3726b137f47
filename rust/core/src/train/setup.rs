//! Turns a request into what the loop needs, and into the identity of its run.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Request, peers};
use crate::adamw::{Decay, Options};
use crate::data::{Batching, ExampleSet, Sampler, Share};
use crate::error::{ensure, invalid};
use crate::models::{Model, Survey, Task, outputs_for};
use crate::records::{BatchConfig, Record};
use crate::{Poll, Result, storage};

/// An epoch's loss this many times that of a model that knows nothing counts as divergence.
const DIVERGENCE: f64 = 1e8;

pub(super) struct Setup {
    pub training: Task,
    pub validation: Option<Task>,
    pub sampler: Sampler,
    pub batch_config: BatchConfig,
    pub options: Options,
    pub skipped: usize,
    pub loss_limit: f64,
    /// Everything that decides the run's bits, but for its starting weights and its length.
    pub identity: Value,
    /// A hash of the starting weights.
    pub origin: String,
}

/// What each rank tells the others.
#[derive(Serialize, Deserialize)]
struct Report {
    settings: Value,
    fingerprints: Value,
    training: Survey,
    validation: Option<Survey>,
}

fn task(model: &Model, set: &ExampleSet, uses_weights: bool, mean_weight: f64) -> Task {
    let is_usable = |&row: &usize| model.routes().is_empty() || set.route(row).is_some();
    let set = if (0..set.len()).all(|row| is_usable(&row)) {
        set.clone()
    } else {
        set.view((0..set.len()).filter(is_usable).collect())
    };
    Task {
        outputs: outputs_for(model.routes(), &set),
        set,
        uses_weights,
        weight_scale: 1.0 / mean_weight,
    }
}

/// Rank 0's report, with all the shards' data added in. Refuses ranks that disagree.
fn agree(request: &Request, ours: Report) -> Result<Report> {
    let mut reports = peers::exchange(request.peers, ours)?.into_iter();
    let mut all = reports.next().ok_or_else(|| invalid!("there are no ranks"))?;
    for (rank, other) in (1..).zip(reports) {
        let data = (!request.is_sharded)
            .then(|| storage::difference(&all.fingerprints, &other.fingerprints, &[]));
        if let Some(difference) =
            storage::difference(&all.settings, &other.settings, &[]).or(data.flatten())
        {
            return Err(invalid!("rank {rank} does not have rank 0's run: {difference}"));
        }
        if request.is_sharded {
            all.fingerprints = json!({"shards": [all.fingerprints, other.fingerprints]});
            all.training.merge(other.training)?;
            if let Some(theirs) = other.validation {
                all.validation.get_or_insert_default().merge(theirs)?;
            }
        }
    }
    Ok(all)
}

impl Setup {
    /// Also adapts `model` to the data.
    pub fn new(model: &mut Model, request: &Request, poll: Poll) -> Result<Self> {
        let Request { data, config, peers, is_sharded, .. } = request;
        config.validate()?;
        let default = BatchConfig {
            batch_size: config.batch_size,
            epochs: config.num_epochs,
            ..BatchConfig::default()
        };
        let batch_config = request.batching.clone().unwrap_or(default);
        batch_config.validate()?;
        let batching = Batching::new(&batch_config, request.sampling, model.seed());
        let mut options = Options {
            schedule: request.schedule,
            max_grad_norm: request.max_grad_norm,
            ..Options::new(config.into())
        };

        // Hashing costs a pass over the data, and only checkpoints and peers look at the result.
        let is_identified = request.checkpoint.is_some() || peers.is_some();
        let fingerprint = |set: &ExampleSet| {
            if is_identified { set.fingerprint(poll) } else { Ok(String::new()) }
        };
        let origin = if is_identified { model.archive().checksum() } else { String::new() };
        let mut identity = json!({
            "model": model.kind(),
            "features": model.features(),
            "optimizer": options.settings,
            "max_grad_norm": options.max_grad_norm,
            "batching": batching,
            "early_stopping_patience": batch_config.early_stopping_patience,
            "min_quality_improvement": batch_config.min_quality_improvement,
        });
        let survey = |set| Survey::of(set, model.features(), poll);
        let report = agree(
            request,
            Report {
                settings: json!({"run": identity, "schedule": options.schedule, "epochs": batch_config.epochs, "weights": origin, "sharded": is_sharded}),
                fingerprints: json!({"data": fingerprint(data)?, "validation": request.validation.map(fingerprint).transpose()?}),
                training: survey(data)?,
                validation: request
                    .validation
                    .map(survey)
                    .transpose()
                    .map_err(|error| error.within("validation"))?,
            },
        )?;

        let survey = &report.training;
        ensure!(survey.width.is_some(), "there are no examples to train on");
        model.adapt(survey)?;
        let uses_weights = request.sampling == crate::data::Sampling::Uniform;
        let training = task(model, data, uses_weights, model.mean_weight(survey, uses_weights));
        let total_rows = survey.totals(!model.routes().is_empty()).rows;
        let (rank, world_size) = peers.map_or((0, 1), |peers| (peers.rank(), peers.world_size()));
        let share = if *is_sharded {
            Share::Shard { total_rows }
        } else {
            Share::Dealt { rank, world_size }
        };
        let sampler = Sampler::new(&training.set, batching, share)?;
        ensure!(
            sampler.batches() > 0,
            "drop_last leaves no batch: there are {total_rows} rows and batch_size is {}",
            batching.batch_size
        );

        let validation = report.validation.map(|survey| {
            let (width, expected) = (survey.width.unwrap_or(0), model.shape().0);
            ensure!(survey.width.is_some(), "there are no validation examples");
            ensure!(
                width == expected,
                "the validation data has {width} values a row, but the model takes {expected}"
            );
            let is_known = |route: &String| model.routes().binary_search(route).is_ok();
            let mut known = survey.clone();
            known.routes.retain(|route, _| model.routes().is_empty() || is_known(route));
            let mean_weight = model.mean_weight(&known, true);
            ensure!(
                mean_weight > 0.0,
                "no validation example has both a weight above 0 and a route that the model knows"
            );
            let set = request.validation.cloned().unwrap_or_else(|| ExampleSet::empty(width));
            let ours = if *is_sharded || world_size == 1 {
                set
            } else {
                set.view((rank..set.len()).step_by(world_size).collect())
            };
            Ok(task(model, &ours, true, mean_weight))
        });

        if options.schedule.decay != Decay::Constant {
            let steps = (sampler.batches() as u64).saturating_mul(batch_config.epochs as u64);
            options.schedule.total_steps.get_or_insert(steps);
        }
        identity["schedule"] = json!(options.schedule);
        identity["examples"] = report.fingerprints;
        Ok(Self {
            validation: validation.transpose()?,
            skipped: survey.totals(false).rows - total_rows,
            loss_limit: DIVERGENCE * model.baseline_loss(survey),
            training,
            sampler,
            batch_config,
            options,
            identity,
            origin,
        })
    }
}
