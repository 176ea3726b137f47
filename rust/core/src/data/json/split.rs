//! Cuts a stream into pieces that hold whole records, so that threads can parse them apart.

use std::io::{self, Read};
use std::path::Path;

use super::JsonLayout;
use super::piece::Piece;
use crate::error::ensure;
use crate::records::{MAX_RECORD_BYTES, skip_space};
use crate::{Error, Result};

/// Tiny when fuzzing, so that short inputs get cut too.
const PIECE_BYTES: usize = if cfg!(fuzzing) { 96 } else { 512 << 10 };

pub(super) struct Splitter<'a, R> {
    text: R,
    path: &'a Path,
    layout: Option<JsonLayout>,
    /// What followed the last cut.
    carry: Vec<u8>,
    is_done: bool,
}

impl<'a, R: Read> Splitter<'a, R> {
    pub fn new(text: R, path: &'a Path) -> Self {
        Self { text, path, layout: None, carry: Vec::new(), is_done: false }
    }

    /// Fills `piece` with the next records, or returns false at the end.
    pub fn load(&mut self, piece: &mut Piece) -> Result<bool> {
        if self.is_done {
            return Ok(false);
        }
        piece.is_first = self.layout.is_none();
        let (buffer, mut len) = (&mut piece.buffer, self.carry.len());
        let mut goal = len + PIECE_BYTES;
        buffer.resize(buffer.len().max(len), 0);
        buffer[..len].copy_from_slice(&self.carry);
        piece.len = loop {
            buffer.resize(buffer.len().max(goal), 0);
            while len < goal && !self.is_done {
                match self.text.read(&mut buffer[len..goal]) {
                    Ok(0) => self.is_done = true,
                    Ok(count) => len += count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) if error.raw_os_error().is_some() => {
                        return Err(Error::io(self.path)(error));
                    }
                    Err(error) => {
                        return Err(Error::Value(format!(
                            "{}: cannot unpack the gzip stream: {error}",
                            self.path.display()
                        )));
                    }
                }
            }
            let text = &buffer[..len];
            let is_array = text.get(skip_space(text, 0)) == Some(&b'[');
            piece.layout =
                self.layout.unwrap_or(if is_array { JsonLayout::Array } else { JsonLayout::Lines });
            let cut = match piece.layout {
                _ if self.is_done => Some(len),
                JsonLayout::Lines => last_cut_in_lines(text),
                JsonLayout::Array => last_cut_in_array(text),
            };
            if let Some(cut) = cut {
                break cut;
            }
            let (path, limit) = (self.path.display(), MAX_RECORD_BYTES >> 20);
            ensure!(
                len <= MAX_RECORD_BYTES,
                "{path}: no JSON record ends within the limit of {limit} MiB"
            );
            goal = (2 * goal).min(MAX_RECORD_BYTES + 1);
        };
        self.carry.clear();
        self.carry.extend_from_slice(&buffer[piece.len..len]);
        (self.layout, piece.is_last) = (Some(piece.layout), self.is_done);
        Ok(true)
    }
}

/// A string holds no raw line break, so in valid JSON `}`, a line break and `{` part two records.
fn last_cut_in_lines(text: &[u8]) -> Option<usize> {
    memchr::memrchr_iter(b'}', text).find_map(|close| {
        let next = skip_space(text, close + 1);
        let has_break = memchr::memchr2(b'\n', b'\r', &text[close..next]).is_some();
        (has_break && text.get(next) == Some(&b'{')).then_some(next)
    })
}

/// An array may be one long line, so braces are counted, outside strings, from the piece's start.
fn last_cut_in_array(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth, mut cut) = (0, 0_usize, None);
    while let Some(found) = memchr::memchr3(b'"', b'{', b'}', &text[at..]) {
        at += found + 1;
        match text[at - 1] {
            b'{' => depth += 1,
            b'}' if depth > 1 => depth -= 1,
            b'}' => (depth, cut) = (0, Some(at)),
            _ => loop {
                match text.get(at) {
                    None => return cut,
                    Some(b'\\') => at += 2,
                    Some(b'"') => break at += 1,
                    Some(_) => at += 1,
                }
            },
        }
    }
    cut
}
