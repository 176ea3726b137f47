//! Parses a run of whole records.

use serde::de::IgnoredAny;

use super::JsonLayout;
use super::cells::CellReader;
use crate::data::buffer::Space;
use crate::data::builder::Cell;
use crate::data::columns::Columns;
use crate::data::{Builder, Kind, OnError, Skipped, Storage};
use crate::records::{Draft, Field, Keys, skip_space};
use crate::{Error, Result};

/// What to read, and what the rows before the piece have settled.
pub(super) struct Rules<'a> {
    pub keys: &'a Keys,
    pub on_error: OnError,
    pub width: Option<usize>,
    pub extras: Vec<(String, Kind)>,
}

/// A place in a piece.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// Where the record starts.
    start: usize,
    lines_below: usize,
    /// How many of the piece's records come before it.
    record: usize,
}

/// A bad record.
pub(super) struct Fault {
    pub at: Place,
    pub cause: String,
    /// Whether what follows is lost too, so that skipping is no remedy.
    pub is_fatal: bool,
}

#[derive(Default)]
pub(super) struct Piece {
    /// The text is the first `len` bytes.
    pub buffer: Vec<u8>,
    pub len: usize,
    pub layout: JsonLayout,
    pub is_first: bool,
    pub is_last: bool,
    pub rows: Columns,
    /// Where each of the rows came from, if they have extras.
    pub starts: Vec<Place>,
    /// Which of the keys any record has.
    pub has_key: Vec<bool>,
    pub faults: Vec<Fault>,
    /// Faults past those that anyone will be shown.
    pub unlisted_faults: usize,
    pub records: usize,
    pub line_breaks: usize,
}

fn line_breaks(text: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', text).count()
}

/// Where the broken record at the start of `text` ends: before the next line that cannot continue it.
fn end_of_broken_record(text: &[u8]) -> usize {
    let continues = |at: usize| {
        text[0] == b'{' && text.get(at).is_some_and(|byte| b" \t\r\n\"}]".contains(byte)) && {
            // Records may all be indented, but no line of one starts with a brace and ends with one.
            let line =
                text[at..].split(|&byte| byte == b'\n').next().unwrap_or_default().trim_ascii();
            !(line.starts_with(b"{") && line.ends_with(b"}"))
        }
    };
    memchr::memchr_iter(b'\n', text)
        .map(|at| at + 1)
        .find(|&at| !continues(at))
        .unwrap_or(text.len())
}

fn advice(missing: Field) -> &'static str {
    match missing {
        Field::Quality => {
            "; name its key with columns={'quality': ...}, or {'quality': None} for all 1"
        }
        _ => "; name its key with columns={'embedding': ...}",
    }
}

impl Piece {
    pub fn parse(&mut self, rules: &Rules) -> Result<()> {
        let buffer = std::mem::take(&mut self.buffer);
        (self.records, self.unlisted_faults, self.line_breaks) =
            (0, 0, line_breaks(&buffer[..self.len]));
        self.faults.clear();
        self.starts.clear();
        self.has_key = vec![false; rules.keys.texts().count()];
        let mut parser = Parser {
            text: &buffer[..self.len],
            piece: self,
            rules,
            draft: Draft::new(rules.keys),
            cell_reader: CellReader::default(),
            cells: rules.extras.iter().map(|_| Cell::default()).collect(),
            rows: Builder::new(&Space::new(Storage::Memory), &rules.extras),
        };
        parser.rows.width = rules.width;
        if parser.piece.layout == JsonLayout::Array { parser.array() } else { parser.lines() }?;
        self.rows = parser.rows.into_columns()?;
        self.buffer = buffer;
        Ok(())
    }

    /// A place in words, for a piece that follows so many lines and records.
    pub fn locate(&self, at: Place, lines: usize, records: usize) -> String {
        let line = lines + line_breaks(&self.buffer[..at.start]) + at.lines_below + 1;
        match self.layout {
            JsonLayout::Array => format!("line {line}, example {}", records + at.record + 1),
            JsonLayout::Lines => format!("line {line}"),
        }
    }
}

struct Parser<'a> {
    text: &'a [u8],
    piece: &'a mut Piece,
    rules: &'a Rules<'a>,
    draft: Draft<'a>,
    cell_reader: CellReader,
    cells: Vec<Cell>,
    rows: Builder,
}

impl Parser<'_> {
    fn lines(&mut self) -> Result<()> {
        let mut at = skip_space(self.text, 0);
        while at < self.text.len() {
            let Some(end) = self.record(at)? else { break };
            at = skip_space(self.text, end);
        }
        Ok(())
    }

    /// The first piece starts at the opening bracket, and the others just after a record.
    fn array(&mut self) -> Result<()> {
        let (text, mut at) = (self.text, skip_space(self.text, 0));
        let mut separator = b',';
        if self.piece.is_first {
            let inside = skip_space(text, at + 1);
            if text.get(inside) == Some(&b']') { at = inside } else { separator = b'[' }
        }
        while text.get(at) == Some(&separator) {
            let Some(end) = self.record(skip_space(text, at + 1))? else { return Ok(()) };
            (at, separator) = (skip_space(text, end), b',');
        }
        let cause = match text.get(at) {
            None if !self.piece.is_last => return Ok(()),
            None => "the file ends before the array's closing `]`; it may be truncated",
            Some(b']') if skip_space(text, at + 1) == text.len() => return Ok(()),
            Some(b']') => "there is more text after the array's closing `]`",
            Some(_) => "expected `,` or `]`",
        };
        self.note(at, 0, cause.into(), true);
        Ok(())
    }

    /// Reads the record at `start`. Returns where it ends, or none if parsing must stop.
    fn record(&mut self, start: usize) -> Result<Option<usize>> {
        let rest = &self.text[start..];
        let len = match self.draft.parse(rest) {
            Ok(len) => match self.keep(start, len) {
                Ok(()) => Some(len),
                Err(Error::Value(cause)) => self.note(start, 0, cause, false).then_some(len),
                Err(other) => return Err(other),
            },
            Err(fault) if self.piece.layout == JsonLayout::Array => {
                // Only a record that is sound JSON has an end that can be trusted.
                let mut values =
                    serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
                let is_sound = matches!(values.next(), Some(Ok(_)));
                self.note(start, fault.line - 1, fault.cause, !is_sound)
                    .then_some(values.byte_offset())
            }
            Err(fault) => {
                // Read alone, a line that was cut short is not blamed on the next.
                let len = end_of_broken_record(rest);
                let fault = self.draft.parse(rest[..len].trim_ascii_end()).err().unwrap_or(fault);
                let is_truncated = self.piece.is_last
                    && len == rest.len()
                    && !rest.ends_with(b"\n")
                    && fault.cause.contains("EOF while");
                let hint = if is_truncated { "; the file may be truncated" } else { "" };
                self.note(start, fault.line - 1, fault.cause + hint, is_truncated).then_some(len)
            }
        };
        self.piece.records += 1;
        Ok(len.map(|len| start + len))
    }

    /// Adds the record that has just been read to the rows.
    fn keep(&mut self, start: usize, len: usize) -> Result<()> {
        self.draft.complete(advice)?;
        for (at, (cell, &json)) in self.cells.iter_mut().zip(&self.draft.extras).enumerate() {
            let read = self.cell_reader.read(json, cell);
            read.map_err(|error| error.within(&self.rules.extras[at].0))?;
        }
        self.rows.push_with(&self.draft.example, &self.cells)?;
        self.piece.has_key.iter_mut().zip(&self.draft.has_key).for_each(|(any, has)| *any |= has);
        if !self.cells.is_empty() {
            self.piece.starts.push(Place { start, lines_below: 0, record: self.piece.records });
        }
        if self.rows.rows() == 1 {
            self.rows.expect_growth(1.1 * self.text.len() as f64 / len as f64);
        }
        Ok(())
    }

    /// Notes a fault some lines below `start`, and returns whether to go on.
    fn note(&mut self, start: usize, lines_below: usize, cause: String, is_fatal: bool) -> bool {
        if is_fatal || self.piece.faults.len() < Skipped::MAX_REASONS {
            let at = Place { start, lines_below, record: self.piece.records };
            self.piece.faults.push(Fault { at, cause, is_fatal });
        } else {
            self.piece.unlisted_faults += 1;
        }
        !is_fatal && self.rules.on_error == OnError::Skip
    }
}
