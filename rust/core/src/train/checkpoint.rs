//! A run's whole state, as one file in a folder that one run at a time may use.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::progress::Progress;
use super::search::Search;
use super::setup::Setup;
use crate::adamw::AdamW;
use crate::error::{ensure, invalid};
use crate::models::{Description, Model};
use crate::runtime::memory::{self, Aligned, copied};
use crate::storage::{self, Archive, Format, Tensor};
use crate::{Error, Result};

/// The checkpoint's name within its folder.
pub const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
const OPTIMIZER_PREFIX: &str = "optimizer.";
/// Saves are at least this far apart, and take at most one part in `PATIENCE` of the time.
const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: u32 = 50;

/// All that changes as a run goes.
pub(super) struct State {
    pub model: Model,
    pub optimizer: AdamW,
    pub progress: Progress,
    /// Kept for early stopping.
    pub best_weights: Option<Aligned<f32>>,
    /// Kept for early stopping, and for each fold of a search.
    pub first_weights: Option<Aligned<f32>>,
    pub search: Search,
    pub origin: String,
}

#[derive(Serialize, Deserialize)]
struct Content {
    model: Description,
    run: Value,
    origin: String,
    progress: Progress,
    #[serde(default)]
    search: Search,
    optimizer: Box<RawValue>,
}

/// Adds the optimizer's tensors to `archive`, and returns the rest of its state.
pub(super) fn store_optimizer<'a>(
    optimizer: &'a AdamW,
    archive: &mut Archive<'a>,
) -> Box<RawValue> {
    let Archive { content, tensors, .. } = optimizer.archive();
    let renamed = |(name, tensor)| (format!("{OPTIMIZER_PREFIX}{name}"), tensor);
    archive.tensors.extend(tensors.into_iter().map(renamed));
    RawValue::from_string(content).expect("content is JSON")
}

/// The inverse of [`store_optimizer`].
pub(super) fn restore_optimizer(
    optimizer: &mut AdamW,
    content: &RawValue,
    archive: &Archive,
) -> Result<()> {
    let tensors = archive.tensors.iter().filter_map(|(name, tensor)| {
        Some((name.strip_prefix(OPTIMIZER_PREFIX)?.into(), tensor.clone()))
    });
    let (content, tensors) = (content.get().into(), tensors.collect());
    optimizer.restore(&Archive { format: Format::Optimizer, content, tensors })
}

impl State {
    fn archive(&self, identity: &Value) -> Result<Archive<'_>> {
        let mut archive = self.model.try_archive()?;
        for (name, weights) in [("best", &self.best_weights), ("first", &self.first_weights)] {
            let tensor =
                weights.as_ref().map(|weights| Tensor::borrowed(&[weights.len()], weights));
            archive.tensors.extend(tensor.map(|tensor| (name.into(), tensor)));
        }
        let content = Content {
            model: self.model.description(),
            run: identity.clone(),
            origin: self.origin.clone(),
            progress: self.progress.clone(),
            search: self.search.clone(),
            optimizer: store_optimizer(&self.optimizer, &mut archive),
        };
        Ok(Archive { tensors: archive.tensors, ..Archive::new(Format::Checkpoint, &content) })
    }

    /// Continues from a checkpoint's bytes, if they are of this same run.
    pub fn resume(
        &mut self,
        bytes: &[u8],
        setup: &Setup,
        earlier_origin: Option<&str>,
    ) -> Result<()> {
        let archive = Archive::from_bytes(bytes)?;
        archive.expect(Format::Checkpoint)?;
        let (content, model): (Content, _) = (archive.content()?, Model::from_archive(&archive)?);
        let another_run = |why: String| {
            invalid!("this is the checkpoint of another run: {why}; use a new folder")
        };
        ensure!(
            !content.run["choose"].is_null() || setup.identity["choose"].is_null(),
            "this is the checkpoint of a run with a given number of epochs; to resume it, give that \
             too, as with TrainingConfig() or --num-epochs 100, or else use a new folder"
        );
        if let Some(difference) = storage::difference(&content.run, &setup.identity) {
            return Err(another_run(difference));
        }
        let is_ours = content.origin == setup.origin
            || Some(&*content.origin) == earlier_origin
            || model.checksum()? == setup.origin;
        if !is_ours
            || (model.shape(), model.hidden()) != (self.model.shape(), self.model.hidden())
            || !model.routes().has_same_names(self.model.routes())
            || model.kind() != self.model.kind()
        {
            return Err(another_run("it began from a model with other weights or sizes".into()));
        }
        let (progress, epochs) = (content.progress, setup.batch_config.epochs);
        if progress.epochs() + usize::from(progress.batch > 0) > epochs {
            return Err(another_run(format!("it has gone past the {epochs} epochs asked for")));
        }
        ensure!(
            progress.batch <= setup.course.sampler.batches(),
            "damaged: the position is past the end of an epoch"
        );

        restore_optimizer(&mut self.optimizer, &content.optimizer, &archive)?;
        self.model = model.try_clone()?;
        let weights = |name| {
            let saved = archive.tensors.contains_key(name).then_some(name);
            saved
                .map(|name| copied(&archive.floats(name, &[self.model.weights().len()])?))
                .transpose()
        };
        (self.best_weights, self.first_weights) = (weights("best")?, weights("first")?);
        (self.progress, self.search, self.origin) = (progress, content.search, content.origin);
        Ok(())
    }
}

pub(super) struct Folder {
    pub file: PathBuf,
    /// Held, and released by the system if we are killed.
    lock: File,
    next_save: Instant,
}

impl Folder {
    pub fn open(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        // Unix locks the folder itself, which leaves no file behind.
        let lock = if cfg!(unix) { File::open(folder) } else { File::create(folder.join(".lock")) };
        let lock = lock.map_err(Error::io(folder))?;
        match lock.try_lock() {
            Ok(()) => storage::remove_leftovers(folder),
            Err(TryLockError::WouldBlock) => {
                return Err(invalid!(
                    "{}: another run is using this checkpoint folder",
                    folder.display()
                ));
            }
            // Some network file systems have no locks. Each save is still atomic.
            Err(TryLockError::Error(_)) => {}
        }
        Ok(Self { file: folder.join(CHECKPOINT_FILE), lock, next_save: Instant::now() + INTERVAL })
    }

    /// The last checkpoint, if there is one.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        let copy = |bytes: &[u8]| {
            let mut copy = memory::zeroed(bytes.len())?;
            copy.copy_from_slice(bytes);
            Ok(copy)
        };
        match storage::parse_file(&self.file, copy) {
            Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next_save
    }

    pub fn save(&mut self, state: &State, identity: &Value) -> Result<()> {
        let started = Instant::now();
        state.archive(identity)?.save(&self.file)?;
        self.next_save = Instant::now() + INTERVAL.max(started.elapsed() * PATIENCE);
        Ok(())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // A child forked meanwhile shares the lock, and would keep it past our closing the file.
        let _ = self.lock.unlock();
    }
}
