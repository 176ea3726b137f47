//! Replaces a file whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Error, Result};

const PREFIX: &str = ".ferrostep-";
const SUFFIX: &str = ".tmp";
/// As many as Linux follows.
const MAX_LINKS: usize = 40;
const WRITEBACK_BYTES: u64 = 8 << 20;

/// A file that takes its target's place whole or, if dropped, not at all.
pub struct Replacement {
    temporary: NamedTempFile,
    target: PathBuf,
    written: u64,
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The name that `path` leads to, through any links, whether or not that file exists yet.
fn own_name(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let folder = fs::canonicalize(folder_of(&path))?;
        // Such as /dev/stdout. The file behind it is somebody's open log, not ours to replace.
        if folder == Path::new("/dev/fd") || (folder.starts_with("/proc") && folder.ends_with("fd"))
        {
            return Err(io::Error::other("this names an open stream, not a regular file"));
        }
        if !path.is_symlink() {
            return Ok(path);
        }
        path = folder.join(fs::read_link(&path)?);
    }
    Err(io::Error::other("the links form a loop"))
}

impl Replacement {
    /// Starts an empty file beside `path`, or beside the file that it links to.
    pub fn new(path: &Path) -> Result<Self> {
        Self::beside(path).map_err(Error::io(path))
    }

    fn beside(path: &Path) -> io::Result<Self> {
        let target = own_name(path)?;
        let existing = fs::metadata(&target).ok();
        match &existing {
            Some(old) if old.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            Some(old) if !old.is_file() => return Err(io::Error::other("not a regular file")),
            _ => {}
        }
        let mut builder = tempfile::Builder::new();
        let create = |path: &Path| File::create_new(path);
        let temporary =
            builder.prefix(PREFIX).suffix(SUFFIX).make_in(folder_of(&target), create)?;
        if let Some(old) = existing {
            temporary.as_file().set_permissions(old.permissions())?;
        }
        Ok(Self { temporary, target, written: 0 })
    }

    /// Where the content is until it is committed.
    pub fn temporary_path(&self) -> &Path {
        self.temporary.path()
    }

    /// Adds to the content.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.temporary.as_file().write_all(bytes)?;
        let before = self.written;
        self.written += bytes.len() as u64;
        if before / WRITEBACK_BYTES != self.written / WRITEBACK_BYTES {
            self.start_writeback();
        }
        Ok(())
    }

    /// Lets the disk work while we do, so that the final sync has little left to wait for.
    fn start_writeback(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: the descriptor is open, and the call touches no memory.
        unsafe {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(self.temporary.as_file());
            libc::sync_file_range(descriptor, 0, 0, libc::SYNC_FILE_RANGE_WRITE);
        }
    }

    /// Syncs the content, then renames it over the target.
    pub fn commit(self) -> Result<()> {
        let failed = Error::io(&self.target);
        self.temporary.as_file().sync_all().map_err(&failed)?;
        self.temporary.persist(&self.target).map_err(|refusal| failed(refusal.error))?;
        // Not every system can sync a folder, and the file is whole either way.
        let _ = File::open(folder_of(&self.target)).and_then(|folder| folder.sync_all());
        Ok(())
    }

    /// Replaces `path` with these byte strings, one after another.
    pub fn write<'a>(path: &Path, parts: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
        let mut replacement = Self::new(path)?;
        let mut pieces = parts.into_iter().flat_map(|part| part.chunks(WRITEBACK_BYTES as usize));
        pieces.try_for_each(|piece| replacement.append(piece)).map_err(Error::io(path))?;
        replacement.commit()
    }
}

/// Deletes what killed writers left in `folder`. Nobody else may be writing there.
pub fn remove_leftovers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name.to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
