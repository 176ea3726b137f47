//! A model that threads use while one of them trains or updates it.
//!
//! Learning works on a copy and publishes it whole, so a reader never waits for it and never sees it
//! half done.

use std::sync::{Arc, MutexGuard, TryLockError};
use std::thread::{self, ThreadId};

use ferrostep_core::data::ExampleSet;
use ferrostep_core::models::Model;
use ferrostep_core::records::TrainingConfig;
use ferrostep_core::storage::Archive;
use ferrostep_core::train::Learner;
use ferrostep_core::{Error, Poll, Result};

use crate::locks::{Lock, Published};

const POISON: &str = "an earlier call on this model panicked";

pub struct Shared {
    current: Published<Arc<Model>>,
    /// Locked during an update, and while the model that goes with it is replaced or saved.
    learner: Lock<Learner>,
    /// The thread that is in a long update, where a signal handler may call back in.
    updater: Published<Option<ThreadId>>,
    /// Locked while training. It holds the last run's `Outcome::origin`.
    origin: Lock<Option<String>>,
}

fn busy(doing: &str) -> Error {
    Error::Caller(format!("the model is already being {doing}").into())
}

impl Shared {
    pub fn new((model, learner): (Model, Learner)) -> Self {
        let (current, learner) = (Published::new(Arc::new(model)), Lock::new(learner));
        Self { current, learner, updater: Published::default(), origin: Lock::default() }
    }

    pub fn current(&self) -> Arc<Model> {
        self.current.get()
    }

    fn publish(&self, model: Model) {
        self.current.set(Arc::new(model));
    }

    /// Waits for any update, so the GIL must not be held.
    fn learner(&self) -> Result<MutexGuard<'_, Learner>> {
        if self.updater.get() == Some(thread::current().id()) {
            return Err(busy("updated"));
        }
        Ok(self.learner.usable()?.lock().expect(POISON))
    }

    /// The learner, if that needs no wait.
    pub fn idle_learner(&self) -> Option<MutexGuard<'_, Learner>> {
        match self.learner.usable().ok()?.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            locked => Some(locked.expect(POISON)),
        }
    }

    /// Keeps other runs and updates out while the guard lives. Call it without the GIL.
    pub fn begin_training(&self) -> Result<MutexGuard<'_, Option<String>>> {
        let _no_update = self.learner()?;
        self.origin.usable()?.try_lock().map_err(|_| busy("trained"))
    }

    /// Training starts the updates' state afresh. Call it without the GIL.
    pub fn publish_trained(&self, model: Model) {
        let mut learner = self.learner.usable().map(|learner| learner.lock().expect(POISON));
        learner.iter_mut().for_each(|learner| **learner = Learner::default());
        self.publish(model);
    }

    /// Updates the model, after any other update. Call it without the GIL.
    pub fn update(
        &self,
        data: &ExampleSet,
        config: Option<&TrainingConfig>,
        poll: Poll,
    ) -> Result<Option<f64>> {
        let mut learner = self.learner()?;
        self.updater.set(Some(thread::current().id()));
        let loss = self.update_with(&mut learner, data, config, poll);
        self.updater.set(None);
        loss
    }

    /// As [`update`](Self::update), for a caller that holds the learner.
    pub fn update_with(
        &self,
        learner: &mut Learner,
        data: &ExampleSet,
        config: Option<&TrainingConfig>,
        poll: Poll,
    ) -> Result<Option<f64>> {
        let mut origin = self.origin.usable()?.try_lock().map_err(|_| busy("trained"))?;
        Ok(learner.update(&self.current(), data, config, poll)?.map(|(model, loss)| {
            self.publish(model);
            *origin = None;
            loss
        }))
    }

    /// Hands the model's file to `use_it`. Call it without the GIL.
    pub fn with_archive<T>(&self, use_it: impl FnOnce(Archive) -> Result<T>) -> Result<T> {
        let learner = self.learner()?;
        use_it(learner.archive(&self.current())?)
    }
}
