//! The loop itself.

use super::checkpoint::{Folder, State};
use super::course::{Course, Folds};
use super::pace::Pace;
use super::progress::Progress;
use super::search::{self, Search, Verdict};
use super::setup::{Method, Setup};
use super::{Chosen, History, Observer, Outcome, Request, peers};
use crate::adamw::AdamW;
use crate::error::invalid;
use crate::models::{Loss, Model, Pass, Task, Workspace, copied};
use crate::runtime::memory::Aligned;
use crate::runtime::simd;
use crate::{Error, Result};

/// After the gradient, peers also add up the loss, its weight, and two kinds of wish to stop.
const TRAILER: usize = 4;

/// Trains `model` with a fresh optimizer, or resumes from the request's checkpoint.
///
/// A refused request leaves the model as it was, an interruption leaves it at a whole step, and
/// divergence puts it back to the start of the epoch.
pub fn train(model: &mut Model, request: &Request, observer: &dyn Observer) -> Outcome {
    let (trained, outcome) = trained(model, request, observer);
    if let Some(trained) = trained {
        *model = trained;
    }
    outcome
}

/// As [`train`], for a model that others are using: gives a trained copy, unless it is refused.
pub fn trained(
    model: &Model,
    request: &Request,
    observer: &dyn Observer,
) -> (Option<Model>, Outcome) {
    match Run::new(model, request, observer) {
        Err(error) => (None, Outcome { history: Err(error), origin: request.origin.clone() }),
        Ok(mut run) => {
            let history = run.finish();
            let origin = request.checkpoint.and(Some(run.state.origin));
            (Some(run.state.model), Outcome { history, origin })
        }
    }
}

/// Why a run ends before its last epoch.
enum Stop {
    /// The observer has seen enough.
    Satisfied,
    /// The state is sound and worth saving.
    Interrupted(Error),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

type Flow<T = ()> = std::result::Result<T, Stop>;

struct Run<'a> {
    request: &'a Request<'a>,
    observer: &'a dyn Observer,
    setup: Setup,
    /// The course of the search's present fold, in place of the setup's.
    fold: Option<Course>,
    state: State,
    folder: Option<Folder>,
    work: Workspace,
    gradient: Aligned<f32>,
    order: Vec<usize>,
    /// The weights at the start of the epoch.
    last_good: Aligned<f32>,
    /// A wish to stop that the peers have yet to hear of.
    pending: Option<Stop>,
}

impl<'a> Run<'a> {
    fn new(model: &Model, request: &'a Request, observer: &'a dyn Observer) -> Result<Self> {
        let mut model = peers::together(request.peers, model.try_clone())?;
        let setup = Setup::new(&mut model, request, &|| observer.poll())?;
        let (mut run, mut saved) =
            peers::together(request.peers, Self::prepare(model, setup, request, observer))?;
        // Hosts need not share a disk: rank 0 keeps the folder and tells the others what it holds.
        if let Some(peers) = request.peers {
            let shared = peers.exchange(saved.as_deref().unwrap_or_default())?.into_iter().next();
            saved = saved.or(shared.filter(|bytes| !bytes.is_empty()));
        }
        if let Some(bytes) = saved {
            let place = (run.folder.as_ref())
                .map_or("rank 0's checkpoint".into(), |folder| folder.file.display().to_string());
            let resumed = run.state.resume(&bytes, &run.setup, request.origin.as_deref());
            peers::together(request.peers, resumed.map_err(|error| error.within(place)))?;
            run.setup.course.reorder(run.state.model.routes());
            run.setup.measured.outputs.clone_from(&run.setup.course.training.outputs);
            run.last_good.copy_from_slice(run.state.model.weights());
        }
        if run.setup.method == Method::Search && request.choose.learning_rate {
            let pace = Pace::new(&run.state.model, request, &run.setup.course, &|| observer.poll());
            run.setup.pace = Some(pace?);
        }
        Ok(run)
    }

    /// Allocates all that the run needs, and reads the checkpoint if this rank keeps one.
    fn prepare(
        model: Model,
        setup: Setup,
        request: &'a Request,
        observer: &'a dyn Observer,
    ) -> Result<(Self, Option<Vec<u8>>)> {
        let count = model.weights().len();
        let stops_early = setup.batch_config.early_stopping_patience.is_some();
        let goes_back = stops_early || setup.method == Method::Search;
        let (gradient, last_good) = (Aligned::zeroed(count + TRAILER)?, copied(model.weights())?);
        let work = model.workspace(setup.course.sampler.span(0..1).len())?;
        let state = State {
            optimizer: AdamW::for_slices(&[count], setup.options(&setup.course, None, 0))?,
            progress: Progress::new(setup.skipped),
            best_weights: None,
            first_weights: goes_back.then(|| copied(model.weights())).transpose()?,
            search: Search::new(setup.start),
            origin: setup.origin.clone(),
            model,
        };
        let folder =
            request.checkpoint.filter(|_| request.place().0 == 0).map(Folder::open).transpose()?;
        let saved = folder.as_ref().map(Folder::read).transpose()?.flatten();
        let (fold, order, pending) = (None, Vec::new(), None);
        let run = Self {
            request,
            observer,
            setup,
            fold,
            state,
            folder,
            work,
            gradient,
            order,
            last_good,
            pending,
        };
        Ok((run, saved))
    }

    fn course(&self) -> &Course {
        self.fold.as_ref().unwrap_or(&self.setup.course)
    }

    /// What the search found, once it is over.
    fn verdict(&self) -> Option<Verdict> {
        let chosen = &self.state.progress.history.chosen;
        matches!(chosen, Some(Chosen::HeldOut { .. })).then(|| self.state.search.verdict())
    }

    fn finish(&mut self) -> Result<History> {
        let flow = self.run();
        let saved = if matches!(flow, Err(Stop::Failed(_))) { Ok(()) } else { self.save() };
        let ending = match flow {
            Err(Stop::Failed(error)) => Err(error),
            Err(Stop::Interrupted(error)) => saved.and(Err(error)),
            flow => peers::together(self.request.peers, saved).and_then(|()| {
                self.state.progress.history.stopped_early |= flow.is_err();
                self.keep_best()
            }),
        };
        let kept = match &ending {
            Err(_) if self.fold.is_some() => self.state.first_weights.as_ref(),
            Err(Error::NotFinite(_)) => Some(&self.last_good),
            _ => None,
        };
        if let Some(weights) = kept {
            self.state.model.weights_mut().copy_from_slice(weights);
        }
        ending
    }

    fn run(&mut self) -> Flow {
        match (self.setup.method, &self.state.progress.history.chosen) {
            (Method::Search, None) => self.search()?,
            (Method::Ridge, None) => self.solve()?,
            _ => {}
        }
        while self.state.progress.epochs() < self.setup.epochs(self.verdict())
            && !self.state.progress.history.stopped_early
        {
            self.epoch()?;
        }
        Ok(())
    }

    /// After early stopping, takes the best epoch's weights, or the first if they were better still.
    fn keep_best(&mut self) -> Result<History> {
        let mut history = self.state.progress.history.clone();
        let Some(best) = self.state.best_weights.take() else { return Ok(history) };
        let watched =
            self.setup.course.validation.clone().unwrap_or_else(|| self.setup.measured.clone());
        let first = self.state.first_weights.take();
        let mut loss_of = |weights: &[f32]| {
            self.state.model.weights_mut().copy_from_slice(weights);
            self.measure(&watched)
        };
        let losses =
            first.iter().chain([&best]).map(|weights| loss_of(weights)).collect::<Flow<Vec<_>>>();
        let is_first = losses.as_ref().is_ok_and(|losses| losses[0] < losses[losses.len() - 1]);
        self.state
            .model
            .weights_mut()
            .copy_from_slice(first.as_ref().filter(|_| is_first).unwrap_or(&best));
        history.best_epoch = if is_first { Some(0) } else { history.best_epoch };
        match losses {
            Err(Stop::Failed(error) | Stop::Interrupted(error)) => Err(error),
            _ => Ok(history),
        }
    }

    /// Trains on each fold in turn from the first weights, and leaves the run at its start.
    fn search(&mut self) -> Flow {
        let folds = Folds::new(self.request, &self.setup.course, self.state.model.features())?;
        while self.state.search.folds < folds.count {
            let whole = (&self.setup.course, &self.setup.measured);
            let course = folds.course(self.request, whole, self.state.search.folds)?;
            let held_out = course.validation.clone().expect("a fold has held-out rows");
            self.fold = Some(course);
            while !search::is_long_enough(&self.state.progress.history.validation_loss) {
                self.epoch()?;
            }
            let first = self.state.first_weights.as_ref();
            let first =
                first.ok_or_else(|| invalid!("the checkpoint is damaged: first is missing"))?;
            self.state.model.weights_mut().copy_from_slice(first);
            let mut losses = vec![self.measure(&held_out)?];
            losses.extend(&self.state.progress.history.validation_loss);
            let sums = self.state.model.weight_sums(&held_out);
            let [rows, weight, squares] = peers::total(self.request.shards(), Ok(sums))?;
            // Uneven weights make rows count as fewer. A log loss is in nats already.
            let per_row =
                if matches!(self.state.model, Model::Scorer(_)) { 0.5 / losses[0] } else { 1.0 };
            let nats = Some(per_row * weight * weight / squares).filter(|nats| nats.is_finite());
            let options = self.state.optimizer.options().clone();
            self.state.optimizer = AdamW::for_slices(&[self.last_good.len()], options)?;
            self.state.progress = Progress::new(self.setup.skipped);
            self.state.search.add(&losses, rows as usize, nats.unwrap_or(0.0));
        }
        (self.fold, self.state.first_weights) = (None, None);
        let (search, setup) = (&self.state.search, &self.setup);
        let num_epochs = setup.epochs(Some(search.verdict()));
        let options = setup.options(&setup.course, Some(search.verdict()), num_epochs - 1);
        self.state.progress.history.chosen = Some(Chosen::HeldOut {
            num_epochs,
            learning_rate: options.settings.learning_rate,
            batch_size: setup.batch_config.batch_size,
            held_out_rows: search.rows,
            held_out_loss: search.losses.clone(),
        });
        Ok(())
    }

    /// Fits the scorer at one go. An epoch of no steps then reports on it.
    fn solve(&mut self) -> Flow {
        let (request, poll) = (self.request, || self.observer.poll());
        let mut model = peers::together(request.peers, self.state.model.try_clone())?;
        let Model::Scorer(scorer) = &mut model else { unreachable!("only a scorer is solved for") };
        let solved = scorer.solve(&self.setup.measured, request.shards(), &poll);
        let penalty = peers::together(request.peers, solved).map_err(Stop::Interrupted)?;
        self.state.model = model;
        self.check_weights()?;
        self.state.progress.history.chosen = Some(Chosen::Ridge { penalty });
        Ok(())
    }

    fn epoch(&mut self) -> Flow {
        let epoch = self.state.progress.epochs();
        self.last_good.copy_from_slice(self.state.model.weights());
        if self.setup.method == Method::Ridge {
            let sum = self.measure(&self.setup.measured.clone())?;
            self.state.progress.running = Loss { sum, weight: 1.0 };
        } else {
            let course = self.fold.as_ref().unwrap_or(&self.setup.course);
            course.sampler.order(epoch as u64, &mut self.order)?;
            self.state.optimizer.set_options(self.setup.options(course, self.verdict(), epoch))?;
            let batches = course.sampler.batches();
            let epochs = if self.fold.is_some() { 0 } else { self.setup.epochs(self.verdict()) };
            let total = (batches as u64).saturating_mul(epochs as u64);
            while self.state.progress.batch < batches {
                self.step()?;
                let watched =
                    self.observer.on_step(self.steps_done(), total, &self.state.progress.history);
                self.heed(watched.err().map(Stop::Interrupted))?;
            }
        }
        self.check_weights()?;

        let validation = self.course().validation.clone();
        let validation_loss = validation.map(|task| self.measure(&task)).transpose()?;
        let State { progress, best_weights, model, .. } = &mut self.state;
        if progress.end_epoch(validation_loss, &self.setup.batch_config)
            && self.setup.batch_config.early_stopping_patience.is_some()
        {
            match best_weights {
                Some(best) => best.copy_from_slice(model.weights()),
                None => *best_weights = Some(copied(model.weights())?),
            }
        }
        if epoch == 0 && (self.fold.is_none() || self.state.search.folds == 0) {
            self.keep()?;
        }
        if self.fold.is_none() {
            let wish = match self.observer.on_epoch(&self.state.model, &self.state.progress.history)
            {
                Ok(goes_on) => (!goes_on).then_some(Stop::Satisfied),
                Err(error) => Some(Stop::Interrupted(error)),
            };
            self.heed(wish)?;
        }
        self.meet(0, Loss::default()).map(drop)
    }

    fn step(&mut self) -> Flow {
        let (sampler, count) = (&self.course().sampler, self.last_good.len());
        let batch = self.state.progress.batch;
        let span = sampler.span(batch..batch + 1);
        let rows = match self.setup.pace {
            // At a high learning rate, a last batch of a few rows must not count as a full one.
            Some(_) => sampler.rows_before(1),
            None => sampler.rows_before(batch + 1) - sampler.rows_before(batch),
        };
        let is_plain = self.state.model.averages_batches();
        let epoch_weight =
            if is_plain { sampler.batches() } else { sampler.rows_before(usize::MAX) };
        let mut loss = Loss::default();
        if span.is_empty() {
            self.gradient.fill(0.0);
        }
        for start in span.clone().step_by(Workspace::MAX_ROWS) {
            let adds = start > span.start;
            if adds {
                self.heed(self.observer.poll().err().map(Stop::Interrupted))?;
            }
            let pass =
                Pass { gradient: &mut self.gradient[..count], scale: 1.0 / rows as f32, adds };
            let task = &self.fold.as_ref().unwrap_or(&self.setup.course).training;
            let part = &self.order[start..span.end.min(start + Workspace::MAX_ROWS)];
            loss += self.state.model.accumulate(task, part, &mut self.work, Some(pass));
        }
        let loss = self.meet(count, loss)?;

        if loss.weight == 0.0 {
            // A batch that weighs nothing has nothing to teach, so momentum and decay wait too.
            self.state.optimizer.skip_step();
        } else {
            let mut running = self.state.progress.running;
            running +=
                if is_plain { Loss { sum: loss.sum / loss.weight, weight: 1.0 } } else { loss };
            if !loss.sum.is_finite() || running.sum > self.setup.loss_limit * epoch_weight as f64 {
                return Err(self
                    .diverged(format!("the loss is {:e}", (loss.sum / loss.weight) as f32))
                    .into());
            }
            // The weights have just given a sound loss, so now is the time to keep them.
            if self.folder.as_ref().is_some_and(Folder::is_due) {
                self.keep()?;
            }
            let (optimizer, weights) = (&mut self.state.optimizer, self.state.model.weights_mut());
            let gradient = &mut self.gradient[..count];
            let stepped = match &mut self.setup.pace {
                Some(pace) => pace.step(optimizer, weights, gradient),
                None => optimizer.step_slices(&mut [weights], &[gradient]).map(drop),
            };
            if let Err(Error::NotFinite(_)) = stepped {
                return Err(self.diverged("the gradient is not finite".into()).into());
            }
            stepped?;
            self.state.progress.running = running;
        }
        self.state.progress.batch += 1;
        Ok(())
    }

    /// The mean loss on the task's rows, which the peers share out.
    fn measure(&mut self, task: &Task) -> Flow<f64> {
        let (rank, world_size) =
            if self.request.is_sharded { (0, 1) } else { self.request.place() };
        let (mut loss, rows) =
            (Loss::default(), task.set.len().saturating_sub(rank).div_ceil(world_size));
        for start in (0..rows).step_by(Workspace::MAX_ROWS) {
            self.heed(self.observer.poll().err().map(Stop::Interrupted))?;
            let block: [usize; Workspace::MAX_ROWS] =
                std::array::from_fn(|at| rank + (start + at) * world_size);
            let block = &block[..block.len().min(rows - start)];
            loss += self.state.model.accumulate(task, block, &mut self.work, None);
        }
        let Loss { sum, weight } = self.meet(0, loss)?;
        if !sum.is_finite() {
            return Err(self.diverged("the validation loss is not finite".into()).into());
        }
        Ok(if weight > 0.0 { sum / weight } else { 0.0 })
    }

    /// Saves during the run. If that fails, the peers hear why at their next meeting.
    fn keep(&mut self) -> Flow {
        match self.save() {
            Err(error) if self.request.peers.is_some() => self.heed(Some(Stop::Interrupted(error))),
            saved => Ok(saved?),
        }
    }

    /// Stops now if alone. Peers must all stop at the same step, so they wait for their next meeting.
    fn heed(&mut self, wish: Option<Stop>) -> Flow {
        match wish {
            Some(stop) if self.request.peers.is_none() => return Err(stop),
            Some(stop) => drop(self.pending.get_or_insert(stop)),
            None => {}
        }
        Ok(())
    }

    /// Adds up `loss` and the first `count` values of the gradient over the peers.
    fn meet(&mut self, count: usize, loss: Loss) -> Flow<Loss> {
        let Some(peers) = self.request.peers else { return Ok(loss) };
        let is_satisfied = matches!(self.pending, Some(Stop::Satisfied));
        let trailer = [
            loss.sum as f32,
            loss.weight as f32,
            f32::from(self.pending.is_some()),
            f32::from(is_satisfied),
        ];
        let values = &mut self.gradient[..count + TRAILER];
        values[count..].copy_from_slice(&trailer);
        peers.sum(values)?;
        let [sum, weight, stopping, satisfied] = values[count..] else {
            unreachable!("the trailer has four values")
        };
        if stopping == 0.0 {
            return Ok(Loss { sum: sum.into(), weight: weight.into() });
        }
        if satisfied == stopping {
            self.pending = None;
            return Err(Stop::Satisfied);
        }
        let ours = match self.pending.take() {
            Some(Stop::Interrupted(error)) => Some(error),
            _ => None,
        };
        let cause = peers::complaint(Some(peers), ours.as_ref().map(ToString::to_string))?;
        let theirs = || format!("another rank was interrupted ({})", cause.unwrap_or_default());
        Err(Stop::Interrupted(ours.unwrap_or_else(|| Error::Caller(theirs().into()))))
    }

    fn steps_done(&self) -> u64 {
        (self.state.progress.epochs() * self.course().sampler.batches() + self.state.progress.batch)
            as u64
    }

    fn diverged(&self, cause: String) -> Error {
        let is_within_epoch = self.state.progress.batch < self.course().sampler.batches();
        let (step, epoch) =
            (self.steps_done() + u64::from(is_within_epoch), self.state.progress.epochs() + 1);
        Error::NotFinite(format!(
            "training diverged at step {step} (epoch {epoch}): {cause}; try a lower learning_rate"
        ))
    }

    fn check_weights(&self) -> Result<()> {
        match simd::first_not_finite(self.state.model.weights()) {
            Some(_) => Err(self.diverged("the weights are not finite".into())),
            None => Ok(()),
        }
    }

    fn save(&mut self) -> Result<()> {
        self.check_weights()?;
        self.folder.as_mut().map_or(Ok(()), |folder| folder.save(&self.state, &self.setup.identity))
    }
}
