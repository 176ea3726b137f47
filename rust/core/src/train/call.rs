//! How a run begins, from a model or a checkpoint, and which weights it ends with.

use super::checkpoint::{Folder, State};
use super::meeting::{Flow, Meeting, Stop};
use super::pace::Pace;
use super::progress::Progress;
use super::run::{MEASURED_ROWS, Run};
use super::search::Search;
use super::setup::{Method, Setup};
use super::step::Stepper;
use super::{History, Observer, Outcome, Request};
use crate::adamw::AdamW;
use crate::models::Model;
use crate::network::Workspace;
use crate::runtime::memory::copied;
use crate::runtime::peers;
use crate::{Error, Result};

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
            run.setup.pace = pace?;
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
        let last_good = copied(model.weights())?;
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
        let is_paced = setup.method == Method::Search && request.choose.learning_rate;
        let is_fused = state.optimizer.can_fuse()
            && request.peers.is_none()
            && !(is_paced && state.model.linear().is_some());
        let (network, batch_size) = (state.model.network(), setup.course.sampler.span(0..1).len());
        let run = Self {
            request,
            observer,
            meeting: Meeting::new(request.peers),
            stepper: Stepper::new(network, batch_size, is_fused)?,
            measuring: Workspace::forward_only(network.clone(), MEASURED_ROWS, false)?,
            setup,
            fold: None,
            state,
            folder,
            order: Vec::new(),
            last_good,
        };
        Ok((run, saved))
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
}
