//! A column that gives each row a run of values, or none: vectors, extras and lists of labels.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use indexmap::IndexMap;

use super::buffer::{Buffer, Owner, Space, Values};
use crate::Result;
use crate::error::ensure;
use crate::runtime::memory;

/// Marks the end of a row that has no values.
const ABSENT: u64 = 1 << 63;

#[derive(Clone)]
enum Layout<T> {
    Matrix {
        values: *const [T],
        width: usize,
        stride: usize,
    },
    /// Row `i` lies between bounds `i` and `i + 1`.
    Ragged {
        values: *const [T],
        bounds: Values<u64>,
    },
    /// Rows of other columns.
    Picked(Arc<Vec<Option<std::ptr::NonNull<[T]>>>>),
}

#[derive(Clone)]
struct Chunk<T> {
    rows: Range<usize>,
    layout: Layout<T>,
}

/// Runs of values, kept in the buffers that they arrived in. A row that no chunk covers has none.
#[derive(Clone, Default)]
pub struct Column<T> {
    chunks: Vec<Chunk<T>>,
    /// Of everything that the chunks point to, by address.
    owners: IndexMap<usize, Owner>,
    rows: usize,
}

// SAFETY: the values are only read, and their owners may be used from any thread.
unsafe impl<T: Sync> Send for Column<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Column<T> {}

/// Refuses offsets in Arrow's layout that do not fit their rows and values.
pub(super) fn check_offsets(offsets: &[i64], rows: usize, values: usize) -> Result<()> {
    ensure!(
        offsets.len() == rows + 1
            && offsets[0] >= 0
            && offsets.is_sorted()
            && offsets[rows] as usize <= values,
        "the list offsets are damaged"
    );
    Ok(())
}

impl<T: Pod> Column<T> {
    /// `rows` runs of `width` values, whose starts are `stride` apart.
    pub fn uniform(values: Values<T>, rows: usize, width: usize, stride: usize) -> Result<Self> {
        let needed = rows.saturating_sub(1).saturating_mul(stride).saturating_add(width);
        ensure!(rows == 0 || needed <= values.len(), "too few values for {rows} rows of {width}");
        Ok(Self::single(rows, Layout::Matrix { values: &*values, width, stride }, values.owner))
    }

    /// Row `i` is `values[offsets[i]..offsets[i + 1]]`, where `present[i]`.
    pub fn ragged(values: Values<T>, offsets: &[i64], present: &[bool]) -> Result<Self> {
        check_offsets(offsets, present.len(), values.len())?;
        let width = offsets.get(1).map_or(0, |end| end - offsets[0]);
        if offsets[0] == 0
            && !present.contains(&false)
            && offsets.windows(2).all(|pair| pair[1] - pair[0] == width)
        {
            return Self::uniform(values, present.len(), width as usize, width as usize);
        }
        let marks = [&true].into_iter().chain(present).map(|&is| if is { 0 } else { ABSENT });
        let bounds = Vec::from_iter(offsets.iter().zip(marks).map(|(&at, mark)| at as u64 | mark));
        let layout = Layout::Ragged { values: &*values, bounds: bounds.into() };
        Ok(Self::single(present.len(), layout, values.owner))
    }

    /// Rows that have no values.
    pub fn absent(rows: usize) -> Self {
        Self { chunks: Vec::new(), owners: IndexMap::new(), rows }
    }

    fn single(rows: usize, layout: Layout<T>, owner: Owner) -> Self {
        let chunks = Vec::from_iter((rows > 0).then_some(Chunk { rows: 0..rows, layout }));
        Self { chunks, owners: [(Arc::as_ptr(&owner).addr(), owner)].into(), rows }
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn is_absent(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Adds `other`'s rows without copying their values.
    pub fn append(&mut self, other: &Self) {
        let shift = |chunk: &Chunk<T>| Chunk {
            rows: chunk.rows.start + self.rows..chunk.rows.end + self.rows,
            layout: chunk.layout.clone(),
        };
        self.chunks.extend(other.chunks.iter().map(shift));
        self.owners.extend(other.owners.clone());
        self.rows += other.rows;
    }

    /// These rows as a column of their own, which shares the values.
    pub(super) fn pick(&self, rows: impl ExactSizeIterator<Item = usize>) -> Result<Self> {
        let (mut picked, count) = (Vec::new(), rows.len());
        if self.is_absent() || count == 0 {
            return Ok(Self::absent(count));
        }
        memory::reserve(&mut picked, count)?;
        picked.extend(rows.map(|row| self.get(row).map(std::ptr::NonNull::from)));
        let chunks = vec![Chunk { rows: 0..count, layout: Layout::Picked(Arc::new(picked)) }];
        Ok(Self { chunks, owners: self.owners.clone(), rows: count })
    }

    #[inline]
    pub(super) fn get(&self, row: usize) -> Option<&[T]> {
        let chunk = match &self.chunks[..] {
            [only] => only,
            many => many.get(many.partition_point(|chunk| chunk.rows.end <= row))?,
        };
        if !chunk.rows.contains(&row) {
            return None;
        }
        let row = row - chunk.rows.start;
        // SAFETY: `owners` keeps alive whatever a chunk points to.
        unsafe {
            match &chunk.layout {
                Layout::Matrix { values, width, stride } => {
                    Some(&(&**values)[row * stride..][..*width])
                }
                Layout::Ragged { values, bounds } => {
                    let (start, end) = (bounds[row] & !ABSENT, bounds[row + 1]);
                    (end < ABSENT).then(|| &(&**values)[start as usize..end as usize])
                }
                Layout::Picked(rows) => rows[row].map(|values| values.as_ref()),
            }
        }
    }

    /// These rows as one matrix, if they lie so: its values, its width and the stride between rows.
    #[inline]
    pub(super) fn matrix(&self, rows: Range<usize>) -> Option<(&[T], usize, usize)> {
        let chunk =
            self.chunks.get(self.chunks.partition_point(|chunk| chunk.rows.end <= rows.start))?;
        let Layout::Matrix { values, width, stride } = chunk.layout else { return None };
        let first = rows.start.checked_sub(chunk.rows.start)?;
        let len = rows.len().checked_sub(1)? * stride + width;
        // SAFETY: `owners` keeps alive whatever a chunk points to.
        let values = unsafe { &*values };
        (rows.end <= chunk.rows.end).then(|| (&values[first * stride..][..len], width, stride))
    }
}

/// Grows a column. It stores nothing for each row until the rows differ in length.
pub(super) struct ColumnBuilder<T> {
    values: Buffer<T>,
    rows: usize,
    /// While `bounds` is empty: the length of every row, or none if all are absent.
    width: Option<usize>,
    bounds: Buffer<u64>,
}

impl<T: Pod + Send + Sync> ColumnBuilder<T> {
    pub fn new(space: &Arc<Space>) -> Self {
        Self { values: Buffer::new(space), rows: 0, width: None, bounds: Buffer::new(space) }
    }

    #[inline]
    pub fn push(&mut self, values: Option<&[T]>) -> Result<()> {
        self.extend(values.unwrap_or_default(), 1, values.map(<[T]>::len))
    }

    /// Adds rows of one width, whose values lie end to end.
    #[inline]
    fn extend(&mut self, values: &[T], rows: usize, width: Option<usize>) -> Result<()> {
        if self.rows == 0 {
            self.width = width;
        }
        if self.bounds.len() == 0 && self.width != width {
            self.bounds.extend(&[0])?;
            self.mark(0, self.rows, self.width)?;
        }
        if self.bounds.len() > 0 {
            self.mark(self.values.len(), rows, width)?;
        }
        self.rows += rows;
        if values.is_empty() { Ok(()) } else { self.values.extend(values) }
    }

    fn mark(&mut self, start: usize, rows: usize, width: Option<usize>) -> Result<()> {
        let end = |row| width.map_or(start as u64 | ABSENT, |width| (start + row * width) as u64);
        (1..=rows).try_for_each(|row| self.bounds.extend(&[end(row)]))
    }

    /// Adds copies of these rows of `column`.
    pub fn copy(&mut self, column: &Column<T>, mut rows: Range<usize>) -> Result<()> {
        match column.matrix(rows.clone()) {
            Some((values, width, stride)) if stride == width => {
                self.extend(values, rows.len(), Some(width))
            }
            _ if column.is_absent() => self.extend(&[], rows.len(), None),
            _ => rows.try_for_each(|row| self.push(column.get(row))),
        }
    }

    /// A hint that the column will grow to this many times its size.
    pub fn expect_growth(&mut self, factor: f64) {
        self.values.expect_growth(factor);
    }

    pub fn finish(self) -> Result<Column<T>> {
        if self.bounds.len() == 0 {
            let Some(width) = self.width else { return Ok(Column::absent(self.rows)) };
            return Column::uniform(self.values.finish()?, self.rows, width, width);
        }
        let values = self.values.finish()?;
        let layout = Layout::Ragged { values: &*values, bounds: self.bounds.finish()? };
        Ok(Column::single(self.rows, layout, values.owner))
    }
}
