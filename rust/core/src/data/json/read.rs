use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

use super::JsonLayout;
use super::piece::Piece;
use super::split::Splitter;
use crate::data::{Builder, ExampleSet, OnError, Skipped};
use crate::error::{ensure, invalid};
use crate::runtime::parallel;
use crate::{Error, Poll, Result, storage};

/// Past its first 256 MiB, a gzip stream may expand this much. Embeddings expand about 3 times.
const MAX_EXPANSION: u64 = 200;
const FREE_EXPANSION: u64 = 256 << 20;

/// Reads the files, in order, as one set.
pub fn read_json(
    paths: &[PathBuf],
    on_error: OnError,
    poll: Poll,
) -> Result<(ExampleSet, Skipped)> {
    let sizes = paths
        .iter()
        .map(|path| std::fs::metadata(path).map(|file| file.len()).map_err(Error::io(path)));
    let mut reader = Reader { expected_bytes: sizes.sum::<Result<_>>()?, ..Reader::default() };
    for path in paths {
        reader.read(File::open(path).map_err(Error::io(path))?, path, on_error, poll)?;
    }
    reader.finish()
}

/// Reads one stream, which messages call `name`.
pub fn read_json_from(
    bytes: impl Read + Send,
    name: &Path,
    on_error: OnError,
    poll: Poll,
) -> Result<(ExampleSet, Skipped)> {
    let mut reader = Reader::default();
    reader.read(bytes, name, on_error, poll)?;
    reader.finish()
}

#[derive(Default)]
struct Reader {
    rows: Builder,
    skipped: Skipped,
    /// The size of all the input, until it has been used to reserve memory.
    expected_bytes: u64,
    /// How far into the present file the stored pieces reach.
    lines: usize,
    records: usize,
}

impl Reader {
    fn read(
        &mut self,
        bytes: impl Read + Send,
        path: &Path,
        on_error: OnError,
        poll: Poll,
    ) -> Result<()> {
        let mut bytes = BufReader::with_capacity(64 << 10, bytes);
        let is_gzip = bytes.fill_buf().map_err(Error::io(path))?.starts_with(&[0x1f, 0x8b]);
        let bytes: Box<dyn Read + Send> =
            if is_gzip { Box::new(Gunzip::new(bytes)) } else { Box::new(bytes) };
        let mut splitter = Splitter::new(storage::text_reader(bytes), path);
        (self.lines, self.records) = (0, 0);

        // Pieces can be parsed apart only once the first valid record has set the width.
        let mut piece = Piece::default();
        while (self.rows.width.is_none() || self.records == 0) && splitter.load(&mut piece)? {
            poll()?;
            piece.rows.width = self.rows.width;
            piece.parse(on_error)?;
            self.store(&mut piece, path, on_error)?;
        }
        if !piece.is_last {
            self.rows.expect_growth(
                1.05 * std::mem::take(&mut self.expected_bytes) as f64 / piece.len as f64,
            );
            let width = self.rows.width;
            let parse = |piece: &mut Piece| {
                piece.rows.width = width;
                piece.parse(on_error)
            };
            parallel::pipeline(
                poll,
                |piece| splitter.load(piece),
                parse,
                |piece| self.store(piece, path, on_error),
            )?;
        }
        self.expected_bytes = 0;
        ensure!(self.records > 0, "{}: the file is empty: it holds no examples", path.display());
        Ok(())
    }

    fn store(&mut self, piece: &mut Piece, path: &Path, on_error: OnError) -> Result<()> {
        for fault in &piece.faults {
            let example = match piece.layout {
                JsonLayout::Array => format!(", example {}", self.records + fault.record + 1),
                JsonLayout::Lines => String::new(),
            };
            let error = invalid!(
                "{}, line {}{example}: {}",
                path.display(),
                self.lines + fault.line + 1,
                fault.cause
            );
            self.skipped.handle(if fault.is_fatal { OnError::Raise } else { on_error }, error)?;
        }
        self.skipped.count += piece.unlisted_faults;
        self.lines += piece.line_breaks;
        self.records += piece.records;
        self.rows.take_from(&mut piece.rows)
    }

    fn finish(self) -> Result<(ExampleSet, Skipped)> {
        if let (0, Some(reason)) = (self.rows.rows(), self.skipped.reasons.first()) {
            return Err(invalid!("no example is valid; {reason}"));
        }
        Ok((self.rows.finish()?, self.skipped))
    }
}

/// Refuses a stream that expands beyond reason.
struct Gunzip<R> {
    /// `Take` counts the packed bytes.
    decoder: MultiGzDecoder<io::Take<R>>,
    unpacked: u64,
}

impl<R: BufRead> Gunzip<R> {
    fn new(packed: R) -> Self {
        Self { decoder: MultiGzDecoder::new(packed.take(u64::MAX)), unpacked: 0 }
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.unpacked += count as u64;
        let packed = u64::MAX - self.decoder.get_ref().limit();
        if self.unpacked > FREE_EXPANSION.max(packed * MAX_EXPANSION) {
            return Err(io::Error::other(format!(
                "it expands more than the limit of {MAX_EXPANSION} times; if that is right, unpack it first"
            )));
        }
        Ok(count)
    }
}
