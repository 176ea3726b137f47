//! A private file on a real disk. It has no name, so it goes with the process, however that ends.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use memmap2::MmapMut;

use crate::{Error, Result};

const FOLDER_VARIABLE: &str = "FERROSTEP_TMPDIR";

pub(super) struct Scratch {
    file: File,
    folder: PathBuf,
}

#[cfg(target_os = "linux")]
fn is_in_memory(file: &File) -> bool {
    const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    // SAFETY: the descriptor is open, and zeros are a valid `statfs` for the call to fill.
    unsafe {
        let mut system: libc::statfs = std::mem::zeroed();
        libc::fstatfs(std::os::fd::AsRawFd::as_raw_fd(file), &mut system) == 0
            && TMPFS_AND_RAMFS.contains(&(system.f_type as u32))
    }
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &File) -> bool {
    false
}

impl Scratch {
    /// In the folder that the user chose, or else the first usual one that is on a disk.
    pub fn new() -> Result<Self> {
        if let Some(folder) = std::env::var_os(FOLDER_VARIABLE).filter(|name| !name.is_empty()) {
            return Self::inside(Path::new(&folder));
        }
        let usual = [Some(std::env::temp_dir()), Some("/var/tmp".into()), std::env::home_dir()];
        let mut made = usual.iter().flatten().flat_map(|folder| Self::inside(folder));
        made.find(|scratch| !is_in_memory(&scratch.file)).ok_or_else(|| {
            let problem = format!("not a writable folder on a disk; set {FOLDER_VARIABLE} to one");
            Error::io(&std::env::temp_dir())(io::Error::other(problem))
        })
    }

    fn inside(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(Error::io(folder))?;
        Ok(Self { file, folder: folder.into() })
    }

    /// Writing, unlike storing into a map, meets a full disk with an error and not a signal.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(Error::io(&self.folder))
    }

    /// Writable, so that a host that ignores an array's read-only flag does not crash.
    pub fn map(self) -> Result<MmapMut> {
        // SAFETY: the file has no name, so nothing else can change or shorten it.
        unsafe { MmapMut::map_mut(&self.file) }.map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => Error::Memory("no address space is left".into()),
            _ => Error::io(&self.folder)(error),
        })
    }
}
