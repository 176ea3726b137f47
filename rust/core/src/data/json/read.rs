//! Reads JSON files into a set.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::gunzip::Gunzip;
use super::piece::{Piece, Rules};
use super::split::Splitter;
use crate::data::{ExampleSet, Intake, Kind, OnError, Skipped, Storage};
use crate::error::invalid;
use crate::records::Keys;
use crate::runtime::parallel;
use crate::{Error, Poll, Result, storage};

/// Reads the files, in order, as one set with no extras.
pub fn read_json(
    paths: &[PathBuf],
    on_error: OnError,
    poll: Poll,
) -> Result<(ExampleSet, Skipped)> {
    let mut intake = Intake::new(Storage::Auto, on_error, Vec::new());
    for path in paths {
        intake.add_json_file(path, &Keys::default(), None, poll)?;
    }
    intake.finish()
}

impl Intake {
    /// Adds the file's examples, and returns which of the [`Keys::texts`] any of them had.
    /// `total_bytes` is a hint, for the first file, of the size of them all.
    pub fn add_json_file(
        &mut self,
        path: &Path,
        keys: &Keys,
        total_bytes: Option<u64>,
        poll: Poll,
    ) -> Result<Vec<bool>> {
        self.add_json(File::open(path).map_err(Error::io(path))?, path, keys, total_bytes, poll)
    }

    /// As [`add_json_file`](Self::add_json_file), for a stream that messages call `path`.
    pub fn add_json(
        &mut self,
        bytes: impl Read + Send,
        path: &Path,
        keys: &Keys,
        total_bytes: Option<u64>,
        poll: Poll,
    ) -> Result<Vec<bool>> {
        let mut bytes = BufReader::with_capacity(64 << 10, bytes);
        let is_gzip = bytes.fill_buf().map_err(Error::io(path))?.starts_with(&[0x1f, 0x8b]);
        let bytes: Box<dyn Read + Send> =
            if is_gzip { Box::new(Gunzip::new(bytes)) } else { Box::new(bytes) };
        let mut splitter = Splitter::new(storage::text_reader(bytes), path);
        let has_key = vec![false; keys.texts().count()];
        let mut file = Progress { intake: self, path, lines: 0, records: 0, has_key };

        // Pieces can be parsed apart only once valid records have set the width and the extras'
        // kinds. A small file ends here too, without waking a thread.
        let (mut piece, mut bytes_read) = (Piece::default(), 0);
        while (bytes_read == 0 || !file.intake.is_settled()) && splitter.load(&mut piece)? {
            poll()?;
            piece.parse(&file.intake.rules(keys))?;
            file.store(&mut piece)?;
            bytes_read += piece.len;
        }
        if !piece.is_last {
            if let Some(total) = total_bytes {
                file.intake.builder.expect_growth(1.05 * total as f64 / bytes_read as f64);
            }
            let rules = file.intake.rules(keys);
            parallel::pipeline(
                poll,
                |piece| splitter.load(piece),
                |piece| piece.parse(&rules),
                |piece| file.store(piece),
            )?;
        }
        Ok(file.has_key)
    }

    fn is_settled(&self) -> bool {
        self.width.is_some() && self.extras.iter().all(|(_, kind)| *kind != Kind::Null)
    }

    fn rules<'a>(&self, keys: &'a Keys) -> Rules<'a> {
        Rules { keys, on_error: self.on_error, width: self.width, extras: self.extras.clone() }
    }
}

/// How far into a file the stored pieces reach.
struct Progress<'a> {
    intake: &'a mut Intake,
    path: &'a Path,
    lines: usize,
    records: usize,
    has_key: Vec<bool>,
}

impl Progress<'_> {
    fn store(&mut self, piece: &mut Piece) -> Result<()> {
        let place =
            |at| format!("{}, {}", self.path.display(), piece.locate(at, self.lines, self.records));
        for fault in &piece.faults {
            let on_error = if fault.is_fatal { OnError::Raise } else { self.intake.on_error };
            self.intake
                .skipped
                .handle(on_error, invalid!("{}: {}", place(fault.at), fault.cause))?;
        }
        self.intake.skipped.count += piece.unlisted_faults;
        self.intake.add_valid(&piece.rows, |row| place(piece.starts[row]))?;
        self.has_key.iter_mut().zip(&piece.has_key).for_each(|(ours, theirs)| *ours |= theirs);
        self.lines += piece.line_breaks;
        self.records += piece.records;
        // Freed now, the memory serves the next piece while it is still in cache.
        piece.rows = Default::default();
        Ok(())
    }
}
