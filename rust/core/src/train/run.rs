//! The loop itself: epochs of steps, and what is measured and saved between them.

use super::checkpoint::{Folder, State};
use super::course::Course;
use super::meeting::{Flow, Meeting, Stop};
use super::search::Verdict;
use super::setup::{Method, Setup};
use super::step::Stepper;
use super::{Chosen, Observer, Request};
use crate::models::Task;
use crate::network::{Loss, Workspace};
use crate::runtime::memory::{Aligned, copied};
use crate::runtime::simd;
use crate::{Error, Result};

/// Rows are measured this many at a time.
pub(super) const MEASURED_ROWS: usize = 256;

pub(super) struct Run<'a> {
    pub request: &'a Request<'a>,
    pub observer: &'a dyn Observer,
    pub meeting: Meeting<'a>,
    pub setup: Setup,
    /// The course of the search's present fold, in place of the setup's.
    pub fold: Option<Course>,
    pub state: State,
    pub folder: Option<Folder>,
    pub stepper: Stepper,
    pub measuring: Workspace,
    pub order: Vec<usize>,
    /// The weights at the start of the epoch.
    pub last_good: Aligned<f32>,
}

impl Run<'_> {
    fn course(&self) -> &Course {
        self.fold.as_ref().unwrap_or(&self.setup.course)
    }

    /// What the search found, once it is over.
    fn verdict(&self) -> Option<Verdict> {
        let chosen = &self.state.progress.history.chosen;
        matches!(chosen, Some(Chosen::HeldOut { .. })).then(|| self.state.search.verdict())
    }

    pub fn run(&mut self) -> Flow {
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

    pub fn epoch(&mut self) -> Flow {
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
                self.meeting.heed(watched.err().map(Stop::Interrupted))?;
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
            self.meeting.heed(wish)?;
        }
        self.meeting.meet(None, Loss::default()).map(drop)
    }

    fn step(&mut self) -> Flow {
        let Course { sampler, training, .. } = self.fold.as_ref().unwrap_or(&self.setup.course);
        let batch = self.state.progress.batch;
        let span = sampler.span(batch..batch + 1);
        let divisor = match self.setup.pace {
            // At a high learning rate, a last batch of a few rows must not count as a full one.
            Some(_) => sampler.rows_before(1),
            None => sampler.rows_before(batch + 1) - sampler.rows_before(batch),
        };
        let is_plain = self.state.model.averages_batches();
        let epoch_weight =
            if is_plain { sampler.batches() } else { sampler.rows_before(usize::MAX) };
        let poll = || self.meeting.defer(self.observer.poll());
        let loss =
            self.stepper.backward(&self.state.model, training, (&self.order[span], divisor), &poll);
        let loss = self.meeting.meet(self.stepper.gradient(), loss.map_err(Stop::Interrupted)?)?;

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
            let State { model, optimizer, .. } = &mut self.state;
            let stepped = self.stepper.update(model, optimizer, self.setup.pace.as_mut());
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
    pub fn measure(&mut self, task: &Task) -> Flow<f64> {
        let (rank, world_size) =
            if self.request.is_sharded { (0, 1) } else { self.request.place() };
        let (mut loss, rows) =
            (Loss::default(), task.set.len().saturating_sub(rank).div_ceil(world_size));
        for start in (0..rows).step_by(MEASURED_ROWS) {
            self.meeting.heed(self.observer.poll().err().map(Stop::Interrupted))?;
            let block: [usize; MEASURED_ROWS] =
                std::array::from_fn(|at| rank + (start + at) * world_size);
            let block = &block[..block.len().min(rows - start)];
            loss += task.pass(&*self.state.model, (block, 1), |weights, batch| {
                self.measuring.loss(weights, batch, &|| Ok(()))
            })?;
        }
        let Loss { sum, weight } = self.meeting.meet(None, loss)?;
        if !sum.is_finite() {
            return Err(self.diverged("the validation loss is not finite".into()).into());
        }
        Ok(if weight > 0.0 { sum / weight } else { 0.0 })
    }

    /// Saves during the run. If that fails, the peers hear why at their next meeting.
    fn keep(&mut self) -> Flow {
        match self.save() {
            Err(error) if self.request.peers.is_some() => {
                self.meeting.heed(Some(Stop::Interrupted(error)))
            }
            saved => Ok(saved?),
        }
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

    pub fn check_weights(&self) -> Result<()> {
        match simd::first_not_finite(self.state.model.weights()) {
            Some(_) => Err(self.diverged("the weights are not finite".into())),
            None => Ok(()),
        }
    }

    pub fn save(&mut self) -> Result<()> {
        self.check_weights()?;
        self.folder.as_mut().map_or(Ok(()), |folder| folder.save(&self.state, &self.setup.identity))
    }
}
