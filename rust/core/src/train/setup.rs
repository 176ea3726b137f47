//! Turns a request into what the loop needs, and into the identity of its run.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::course::Course;
use super::pace::{self, Pace};
use super::search::{self, MOST_EPOCHS, Start, Verdict};
use super::{Choose, Request};
use crate::adamw::{AdamW, Decay, Options, Schedule};
use crate::data::{Batching, ExampleSet, Sampling};
use crate::error::{ensure, invalid};
use crate::models::{Beginning, Model, Survey, Task};
use crate::network::Objective;
use crate::records::{BatchConfig, Record, TrainingConfig};
use crate::runtime::peers;
use crate::{Poll, Result, storage};

/// An epoch's loss this many times that of a model that knows nothing counts as divergence.
const DIVERGENCE: f64 = 1e8;

/// How a run decides when it is done.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// The request says.
    Given,
    /// Held-out rows do.
    Search,
    /// There are no steps: the scorer is solved for.
    Ridge,
}

pub(super) struct Setup {
    pub method: Method,
    /// Over all the rows.
    pub course: Course,
    /// The training rows, weighted in the loss as the sampler draws them.
    pub measured: Task,
    pub batch_config: BatchConfig,
    options: Options,
    /// If the learning rate is ours to choose. It is made once any checkpoint has been read.
    pub pace: Option<Pace>,
    pub start: Start,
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

/// Rank 0's report, with all the shards' data added in. Refuses ranks that disagree.
fn agree(request: &Request, ours: Report) -> Result<Report> {
    let mut reports = peers::exchange(request.peers, ours)?.into_iter();
    let mut all = reports.next().ok_or_else(|| invalid!("there are no ranks"))?;
    for (rank, other) in (1..).zip(reports) {
        let data = (!request.is_sharded)
            .then(|| storage::difference(&all.fingerprints, &other.fingerprints));
        if let Some(difference) =
            storage::difference(&all.settings, &other.settings).or(data.flatten())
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

/// The request's batching and the optimizer's options, checked.
pub(super) fn settings(model: &Model, request: &Request) -> Result<(BatchConfig, Options)> {
    let Request { config, choose, schedule, max_grad_norm, .. } = request;
    config.validate()?;
    let batch_config =
        request.batching.clone().unwrap_or_else(BatchConfig::blank).following(config);
    batch_config.validate()?;
    if *choose != Choose::default() {
        ensure!(model.chooses_settings(), "only a router or a scorer chooses its own settings");
        ensure!(choose.num_epochs, "a model that chooses any setting must also choose num_epochs");
        ensure!(
            batch_config.early_stopping_patience.is_none(),
            "a model that chooses num_epochs has no use for early_stopping_patience"
        );
    }
    let options = Options {
        schedule: *schedule,
        max_grad_norm: *max_grad_norm,
        // A gradient that is not finite spoils the weights, which the next loss shows and the run
        // undoes. That saves a pass over the gradient, and a meeting of the threads.
        check_finite: false,
        ..Options::new(config.into())
    };
    let endless = Schedule { total_steps: schedule.total_steps.or(Some(u64::MAX)), ..*schedule };
    AdamW::for_slices(&[1], Options { schedule: endless, ..options.clone() })?;
    Ok((batch_config, options))
}

fn method(model: &Model, request: &Request, batching: &BatchConfig, survey: &Survey) -> Method {
    let (config, plain) = (&request.config, TrainingConfig::default());
    let TrainingConfig { num_epochs, learning_rate, batch_size, .. } = *config;
    let says_nothing_of_steps = request.choose.learning_rate
        && request.choose.batch_size
        && *config == TrainingConfig { num_epochs, learning_rate, batch_size, ..plain }
        && (batching.shuffle, batching.drop_last) == (true, false)
        && (request.schedule, request.max_grad_norm) == (Schedule::default(), None);
    match request.choose.num_epochs {
        false => Method::Given,
        true if says_nothing_of_steps && model.can_solve(survey, request.is_sharded) => {
            Method::Ridge
        }
        true => Method::Search,
    }
}

fn validation_task(model: &Model, request: &Request, mut survey: Survey) -> Result<Task> {
    let (width, expected) = (survey.width.unwrap_or(0), model.shape().0);
    ensure!(survey.width.is_some(), "there are no validation examples");
    ensure!(
        width == expected,
        "the validation data has {width} values a row, but the model takes {expected}"
    );
    let routes = model.routes();
    survey.routes.retain(|route, _| routes.is_empty() || routes.position(route).is_some());
    let mean_weight = model.mean_weight(&survey, true);
    ensure!(
        mean_weight > 0.0,
        "no validation example has both a weight above 0 and a route that the model knows"
    );
    let set = request.validation.cloned().unwrap_or_else(|| ExampleSet::empty(width));
    Ok(Task::new(model, &set, true, mean_weight))
}

impl Report {
    fn new(model: &Model, request: &Request, poll: Poll) -> Result<Self> {
        let (batch_config, options) = settings(model, request)?;
        // Hashing costs a pass over the data, and only checkpoints and peers look at the result.
        let is_identified = request.checkpoint.is_some() || request.peers.is_some();
        let fingerprint = |set: &ExampleSet| {
            if is_identified { set.fingerprint(poll) } else { Ok(String::new()) }
        };
        let survey = |set| Survey::of(set, model.features(), poll);
        Ok(Self {
            settings: json!({
                "run": {
                    "model": model.kind(),
                    "features": model.features(),
                    "optimizer": options.settings,
                    "max_grad_norm": options.max_grad_norm,
                    "batching": Batching::new(&batch_config, request.sampling, model.seed()),
                    "early_stopping_patience": batch_config.early_stopping_patience,
                    "min_quality_improvement": batch_config.min_quality_improvement,
                    "choose": request.choose.num_epochs.then_some(request.choose),
                },
                "schedule": options.schedule,
                "epochs": batch_config.epochs,
                "weights": if is_identified { model.checksum()? } else { String::new() },
                "sharded": request.is_sharded,
            }),
            fingerprints: json!({
                "data": fingerprint(request.data)?,
                "validation": request.validation.map(fingerprint).transpose()?,
            }),
            training: survey(request.data)?,
            validation: (request.validation.map(survey).transpose())
                .map_err(|error| error.within("validation"))?,
        })
    }
}

impl Setup {
    /// Also adapts `model` to the data.
    pub fn new(model: &mut Model, request: &Request, poll: Poll) -> Result<Self> {
        let mut report =
            agree(request, peers::together(request.peers, Report::new(model, request, poll))?)?;
        let (mut batch_config, mut options) = settings(model, request)?;
        let (survey, before) = (&report.training, model.shape());
        ensure!(survey.width.is_some(), "there are no examples to train on");
        peers::together(request.peers, model.adapt(survey))?;
        let (is_new, absent) =
            (before.0 == 0, model.routes().len().saturating_sub(survey.routes.len()));
        let start = match model.network().objective {
            Objective::Softmax if 2 * absent > before.1 => Start::OneSided,
            _ if before == model.shape() => Start::Trained,
            _ => Start::Untrained,
        };
        let method = method(model, request, &batch_config, survey);
        let is_balanced = request.sampling == Sampling::Balanced;
        let (set, shards, is_searched) = (request.data, request.shards(), method == Method::Search);
        let beginning = Beginning { set, survey, shards, is_new, is_searched, is_balanced, poll };
        peers::together(request.peers, model.begin(&beginning))?;
        if method != Method::Ridge {
            model.count_rows(survey);
        }

        let total_rows = survey.totals(!model.routes().is_empty()).rows;
        if request.choose.batch_size {
            batch_config.batch_size = pace::batch_size(total_rows);
        }
        if !model.hidden().is_empty() {
            search::suit_hidden_layers(
                model.hidden(),
                request.choose,
                &mut options,
                &mut batch_config,
            );
        }
        let batching = Batching::new(&batch_config, request.sampling, model.seed());
        let uses_weights = request.sampling == Sampling::Uniform;
        let training =
            Task::new(model, request.data, uses_weights, model.mean_weight(survey, uses_weights));
        let mut measured = Task { uses_weights: true, ..training.clone() };
        if is_balanced {
            let weight = |route| survey.routes.get(route).map_or(0.0, |totals| totals.weight);
            let routes = training.set.annotations().routes.iter();
            measured.route_scales = routes.map(|route| 1.0 / weight(route).max(1e-30)).collect();
        }
        let validation = report.validation.map(|survey| validation_task(model, request, survey));
        let course = Course::new(request, (training, validation.transpose()?), batching)?;
        ensure!(
            course.sampler.batches() > 0,
            "drop_last leaves no batch: there are {total_rows} rows and batch_size is {}",
            batching.batch_size
        );

        if method == Method::Given && options.schedule.decay != Decay::Constant {
            let steps =
                (course.sampler.batches() as u64).saturating_mul(batch_config.epochs as u64);
            options.schedule.total_steps.get_or_insert(steps);
        }
        if method != Method::Given {
            batch_config.epochs = if method == Method::Ridge { 1 } else { 2 * MOST_EPOCHS };
        }
        let mut identity = report.settings["run"].take();
        identity["schedule"] = json!(options.schedule);
        identity["examples"] = report.fingerprints;
        Ok(Self {
            origin: report.settings["weights"].as_str().unwrap_or_default().into(),
            skipped: survey.totals(false).rows - total_rows,
            loss_limit: DIVERGENCE * model.baseline_loss(survey),
            method,
            course,
            measured,
            batch_config,
            options,
            pace: None,
            start,
            identity,
        })
    }

    /// A decay that ends with the run cannot be searched under, as the run has no end yet. It halves
    /// the mean learning rate, so the run that follows is twice as long as the search found.
    fn stretch(&self) -> usize {
        let Schedule { decay, total_steps, .. } = self.options.schedule;
        if decay != Decay::Constant && total_steps.is_none() { 2 } else { 1 }
    }

    /// The length of the run on all the rows.
    pub fn epochs(&self, verdict: Option<Verdict>) -> usize {
        verdict.map_or(self.batch_config.epochs, |verdict| verdict.epochs * self.stretch())
    }

    /// The optimizer's options for an epoch, counted from 0, of `course`.
    pub fn options(&self, course: &Course, verdict: Option<Verdict>, epoch: usize) -> Options {
        let (mut options, sampler) = (self.options.clone(), &course.sampler);
        if let Some(pace) = &self.pace {
            let steps = sampler.rows_before(usize::MAX) as f64 / sampler.batching.batch_size as f64;
            let stretch = verdict.map_or(1, |_| self.stretch());
            pace.apply(&mut options.settings, epoch as f64 / stretch as f64, steps);
        }
        options.settings.learning_rate *= verdict.map_or(1.0, |verdict| verdict.damping);
        if self.stretch() > 1 {
            let steps =
                verdict.map_or(u64::MAX, |_| (self.epochs(verdict) * sampler.batches()) as u64);
            options.schedule.total_steps = Some(steps.max(options.schedule.warmup_steps + 1));
        }
        options
    }
}
