//! The two ways in which a model decides how far to fit.

use super::Chosen;
use super::course::Folds;
use super::meeting::{Flow, Stop};
use super::progress::Progress;
use super::run::Run;
use super::search;
use crate::adamw::AdamW;
use crate::error::invalid;
use crate::network::Objective;
use crate::runtime::peers;

impl Run<'_> {
    /// Trains on each fold in turn from the first weights, and leaves the run at its start.
    pub fn search(&mut self) -> Flow {
        let folds = Folds::new(self.request, &self.setup.course, self.state.model.features())?;
        let is_linear = self.state.model.linear().is_some();
        while self.state.search.folds < folds.count {
            let whole = (&self.setup.course, &self.setup.measured);
            let course = folds.course(self.request, whole, self.state.search.folds)?;
            let held_out = course.validation.clone().expect("a fold has held-out rows");
            self.fold = Some(course);
            while !search::is_long_enough(&self.state.progress.history.validation_loss, is_linear) {
                self.epoch()?;
            }
            let first = self.state.first_weights.as_ref();
            let first =
                first.ok_or_else(|| invalid!("the checkpoint is damaged: first is missing"))?;
            self.state.model.weights_mut().copy_from_slice(first);
            let mut losses = vec![self.measure(&held_out)?];
            losses.extend(&self.state.progress.history.validation_loss);
            let sums = held_out.weight_sums(&self.state.model);
            let [rows, weight, squares] = peers::total(self.request.shards(), Ok(sums))?;
            // Uneven weights make rows count as fewer. A log loss is in nats already.
            let per_row = if self.state.model.network().objective == Objective::Squared {
                0.5 / losses[0]
            } else {
                1.0
            };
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

    /// Fits the model at one go. An epoch of no steps then reports on it.
    pub fn solve(&mut self) -> Flow {
        let (request, poll) = (self.request, || self.observer.poll());
        let mut model = peers::together(request.peers, self.state.model.try_clone())?;
        let solved = model.solve(&self.setup.measured, request.shards(), &poll);
        let penalty = peers::together(request.peers, solved).map_err(Stop::Interrupted)?;
        self.state.model = model;
        self.check_weights()?;
        self.state.progress.history.chosen = Some(Chosen::Ridge { penalty });
        Ok(())
    }
}
