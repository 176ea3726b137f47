//! The loop itself.

use super::checkpoint::{Folder, State};
use super::progress::Progress;
use super::setup::Setup;
use super::{History, Observer, Outcome, Request};
use crate::adamw::AdamW;
use crate::models::{Loss, Model, Pass, Workspace};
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
    match Run::new(model.clone(), request, observer) {
        Err(error) => Outcome { history: Err(error), origin: request.origin.clone() },
        Ok(mut run) => {
            let history = run.finish();
            *model = run.state.model;
            Outcome { history, origin: request.checkpoint.and(Some(run.state.origin)) }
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
    state: State,
    folder: Option<Folder>,
    work: Workspace,
    gradient: Aligned<f32>,
    order: Vec<usize>,
    /// The weights at the start of the epoch.
    last_good: Vec<f32>,
    /// A wish to stop that the peers have yet to hear of.
    pending: Option<Stop>,
}

impl<'a> Run<'a> {
    fn new(mut model: Model, request: &'a Request, observer: &'a dyn Observer) -> Result<Self> {
        let setup = Setup::new(&mut model, request, &|| observer.poll())?;
        let count = model.weights().len();
        let work = Workspace::new(model.shape(), setup.sampler.span(0..1).len())?;
        let optimizer = AdamW::for_slices(&[count], setup.options.clone())?;
        let mut state = State {
            model,
            optimizer,
            progress: Progress::default(),
            best_weights: None,
            origin: setup.origin.clone(),
        };
        state.progress.history.skipped = setup.skipped;

        // Hosts need not share a disk: rank 0 keeps the folder and tells the others what it holds.
        let is_keeper = request.peers.is_none_or(|peers| peers.rank() == 0);
        let folder = request.checkpoint.filter(|_| is_keeper).map(Folder::open).transpose()?;
        let mut saved = folder.as_ref().map(Folder::read).transpose()?.flatten();
        if let Some(peers) = request.peers {
            let shared = peers.exchange(saved.as_deref().unwrap_or_default())?.into_iter().next();
            saved = saved.or(shared.filter(|bytes| !bytes.is_empty()));
        }
        if let Some(bytes) = saved {
            let place = folder
                .as_ref()
                .map_or("rank 0's checkpoint".into(), |folder| folder.file.display().to_string());
            state
                .resume(&bytes, &setup, request.origin.as_deref())
                .map_err(|error| error.within(place))?;
        }
        let (gradient, last_good) =
            (Aligned::zeroed(count + TRAILER)?, state.model.weights().to_vec());
        Ok(Self {
            request,
            observer,
            setup,
            state,
            folder,
            work,
            gradient,
            order: Vec::new(),
            last_good,
            pending: None,
        })
    }

    fn finish(&mut self) -> Result<History> {
        let mut flow = Ok(());
        while flow.is_ok()
            && self.state.progress.epochs() < self.setup.batch_config.epochs
            && !self.state.progress.history.stopped_early
        {
            flow = self.epoch();
        }
        let is_failure = matches!(flow, Err(Stop::Failed(_)));
        let saved = if is_failure { Ok(()) } else { self.save() };
        let ending = match (saved, flow) {
            (Err(error), _) | (_, Err(Stop::Failed(error) | Stop::Interrupted(error))) => {
                Err(error)
            }
            (_, flow) => {
                self.state.progress.history.stopped_early |= flow.is_err();
                Ok(self.state.progress.history.clone())
            }
        };
        let kept = match &ending {
            Ok(_) => self.state.best_weights.as_ref(),
            Err(Error::NotFinite(_)) => Some(&self.last_good),
            Err(_) => None,
        };
        if let Some(weights) = kept {
            self.state.model.weights_mut().copy_from_slice(weights);
        }
        ending
    }

    fn epoch(&mut self) -> Flow {
        self.setup.sampler.order(self.state.progress.epochs() as u64, &mut self.order)?;
        self.last_good.copy_from_slice(self.state.model.weights());
        let batches = self.setup.sampler.batches();
        let total = (batches as u64).saturating_mul(self.setup.batch_config.epochs as u64);
        while self.state.progress.batch < batches {
            self.step()?;
            let watched =
                self.observer.on_step(self.steps_done(), total, &self.state.progress.history);
            self.heed(watched.err().map(Stop::Interrupted))?;
        }

        let validation_loss = self.validate()?;
        self.check_weights()?;
        let State { progress, best_weights, model, .. } = &mut self.state;
        if progress.end_epoch(validation_loss, &self.setup.batch_config)
            && self.setup.batch_config.early_stopping_patience.is_some()
        {
            model.weights().clone_into(best_weights.get_or_insert_default());
        }
        if progress.epochs() == 1 {
            self.save()?;
        }
        let wish = match self.observer.on_epoch(&self.state.model, &self.state.progress.history) {
            Ok(goes_on) => (!goes_on).then_some(Stop::Satisfied),
            Err(error) => Some(Stop::Interrupted(error)),
        };
        self.heed(wish)?;
        self.meet(0, Loss::default()).map(drop)
    }

    fn step(&mut self) -> Flow {
        let (sampler, count) = (&self.setup.sampler, self.state.model.weights().len());
        let batch = self.state.progress.batch;
        let span = sampler.span(batch..batch + 1);
        let scale = 1.0 / (sampler.rows_before(batch + 1) - sampler.rows_before(batch)) as f32;
        let mut loss = Loss::default();
        if span.is_empty() {
            self.gradient.fill(0.0);
        }
        for start in span.clone().step_by(Workspace::MAX_ROWS) {
            let adds = start > span.start;
            if adds {
                self.heed(self.observer.poll().err().map(Stop::Interrupted))?;
            }
            let rows = &self.order[start..span.end.min(start + Workspace::MAX_ROWS)];
            let pass = Pass { gradient: &mut self.gradient[..count], scale, adds };
            loss +=
                self.state.model.accumulate(&self.setup.training, rows, &mut self.work, Some(pass));
        }
        let loss = self.meet(count, loss)?;

        if loss.weight == 0.0 {
            // A batch that weighs nothing has nothing to teach, so momentum and decay wait too.
            self.state.optimizer.skip_step();
        } else {
            let is_plain = self.state.model.averages_batches();
            let mut running = self.state.progress.running;
            running +=
                if is_plain { Loss { sum: loss.sum / loss.weight, weight: 1.0 } } else { loss };
            let sampler = &self.setup.sampler;
            let epoch_weight =
                if is_plain { sampler.batches() } else { sampler.rows_before(usize::MAX) };
            if !loss.sum.is_finite() || running.sum > self.setup.loss_limit * epoch_weight as f64 {
                return Err(self
                    .diverged(format!("the loss is {:e}", (loss.sum / loss.weight) as f32))
                    .into());
            }
            // The weights have just given a sound loss, so now is the time to keep them.
            if self.folder.as_ref().is_some_and(Folder::is_due) {
                self.save()?;
            }
            match self
                .state
                .optimizer
                .step_slices(&mut [self.state.model.weights_mut()], &[&self.gradient[..count]])
            {
                Err(Error::NotFinite(_)) => {
                    return Err(self.diverged("the gradient is not finite".into()).into());
                }
                other => other?,
            };
            self.state.progress.running = running;
        }
        self.state.progress.batch += 1;
        Ok(())
    }

    fn validate(&mut self) -> Flow<Option<f64>> {
        let Some(rows) = self.setup.validation.as_ref().map(|task| task.set.len()) else {
            return Ok(None);
        };
        let mut loss = Loss::default();
        for start in (0..rows).step_by(Workspace::MAX_ROWS) {
            self.heed(self.observer.poll().err().map(Stop::Interrupted))?;
            let block: [usize; Workspace::MAX_ROWS] = std::array::from_fn(|at| start + at);
            let (task, block) = (
                self.setup.validation.as_ref().expect("checked above"),
                &block[..block.len().min(rows - start)],
            );
            loss += self.state.model.accumulate(task, block, &mut self.work, None);
        }
        let Loss { sum, weight } = self.meet(0, loss)?;
        if !sum.is_finite() {
            return Err(self.diverged("the validation loss is not finite".into()).into());
        }
        Ok(Some(sum / weight))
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
        Err(match self.pending.take() {
            Some(Stop::Interrupted(error)) => Stop::Interrupted(error),
            _ if satisfied == stopping => Stop::Satisfied,
            _ => Stop::Interrupted(Error::Caller("another rank was interrupted".into())),
        })
    }

    fn steps_done(&self) -> u64 {
        (self.state.progress.epochs() * self.setup.sampler.batches() + self.state.progress.batch)
            as u64
    }

    fn diverged(&self, cause: String) -> Error {
        let is_within_epoch = self.state.progress.batch < self.setup.sampler.batches();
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
