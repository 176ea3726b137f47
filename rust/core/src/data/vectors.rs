//! A column of optional f32 vectors, kept in the buffers that it arrived in.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::error::ensure;
use crate::runtime::memory;

/// Shared values, ours or a host's (a NumPy array, a mapped file).
#[derive(Clone)]
pub struct Floats {
    values: *const [f32],
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the values are only read, and their owner may be used from any thread.
unsafe impl Send for Floats {}
// SAFETY: as for `Send`.
unsafe impl Sync for Floats {}

impl Floats {
    /// # Safety
    /// `values` must be aligned and stay readable for as long as `owner` lives.
    pub unsafe fn borrowed(values: *const [f32], owner: impl Send + Sync + 'static) -> Self {
        Self { values, _owner: Arc::new(owner) }
    }

    #[inline]
    fn get(&self) -> &[f32] {
        // SAFETY: `_owner` keeps the values alive.
        unsafe { &*self.values }
    }
}

impl From<Vec<f32>> for Floats {
    fn from(values: Vec<f32>) -> Self {
        // SAFETY: moving a vector does not move its elements.
        unsafe { Self::borrowed(values.as_slice(), values) }
    }
}

#[derive(Clone)]
enum Shape {
    Uniform { width: usize, stride: usize },
    Ragged(Vec<Option<Range<usize>>>),
}

impl Shape {
    #[inline]
    fn span(&self, row: usize) -> Option<Range<usize>> {
        match self {
            Self::Uniform { width, stride } => Some(row * stride..row * stride + width),
            Self::Ragged(spans) => spans[row].clone(),
        }
    }
}

#[derive(Clone)]
struct Chunk {
    rows: Range<usize>,
    values: Floats,
    shape: Shape,
}

/// A row that no chunk covers has no vector.
#[derive(Clone, Default)]
pub struct Vectors {
    chunks: Vec<Chunk>,
    rows: usize,
}

impl Vectors {
    /// `rows` vectors of `width` values, whose starts are `stride` apart.
    pub fn uniform(values: Floats, rows: usize, width: usize, stride: usize) -> Result<Self> {
        let needed = rows.saturating_sub(1).saturating_mul(stride).saturating_add(width);
        ensure!(
            rows == 0 || needed <= values.get().len(),
            "too few values for {rows} rows of {width}"
        );
        Ok(Self::single(values, rows, Shape::Uniform { width, stride }))
    }

    /// Row `i` is `values[offsets[i]..offsets[i + 1]]`, where `present[i]`.
    pub fn ragged(values: Floats, offsets: &[i64], present: &[bool]) -> Result<Self> {
        super::labels::check_offsets(offsets, present.len(), values.get().len())?;
        let width = offsets.get(1).map_or(0, |end| end - offsets[0]);
        if offsets[0] == 0
            && !present.contains(&false)
            && offsets.windows(2).all(|pair| pair[1] - pair[0] == width)
        {
            return Self::uniform(values, present.len(), width as usize, width as usize);
        }
        let spans = offsets
            .windows(2)
            .zip(present)
            .map(|(pair, &is)| is.then_some(pair[0] as usize..pair[1] as usize));
        Ok(Self::single(values, present.len(), Shape::Ragged(spans.collect())))
    }

    pub fn absent(rows: usize) -> Self {
        Self { chunks: Vec::new(), rows }
    }

    fn single(values: Floats, rows: usize, shape: Shape) -> Self {
        let chunk = (rows > 0).then_some(Chunk { rows: 0..rows, values, shape });
        Self { chunks: chunk.into_iter().collect(), rows }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn is_absent(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Adds `other`'s rows without copying their values.
    pub fn append(&mut self, other: &Self) {
        let shift = |chunk: &Chunk| Chunk {
            rows: chunk.rows.start + self.rows..chunk.rows.end + self.rows,
            ..chunk.clone()
        };
        self.chunks.extend(other.chunks.iter().map(shift));
        self.rows += other.rows;
    }

    #[inline]
    pub fn get(&self, row: usize) -> Option<&[f32]> {
        let chunk = match &self.chunks[..] {
            [only] => only,
            many => many.get(many.partition_point(|chunk| chunk.rows.end <= row))?,
        };
        if !chunk.rows.contains(&row) {
            return None;
        }
        Some(&chunk.values.get()[chunk.shape.span(row - chunk.rows.start)?])
    }

    /// The values and the stride between rows, if the whole column is one matrix.
    pub fn as_matrix(&self) -> Option<(&[f32], usize)> {
        match &self.chunks[..] {
            [Chunk { rows, values, shape: Shape::Uniform { stride, .. } }]
                if rows.len() == self.rows =>
            {
                Some((values.get(), *stride))
            }
            _ => None,
        }
    }
}

/// Grows a column row by row. It stores no per-row data until the rows differ.
#[derive(Default)]
pub struct VectorsBuilder {
    values: Vec<f32>,
    rows: usize,
    /// While `spans` is empty: the length of every row, or none if all are absent.
    width: Option<usize>,
    spans: Vec<Option<Range<usize>>>,
}

impl VectorsBuilder {
    fn span(&self, row: usize) -> Option<Range<usize>> {
        match self.spans.get(row) {
            Some(span) => span.clone(),
            None => self.width.map(|width| row * width..(row + 1) * width),
        }
    }

    /// Whether the column stays uniform with more rows of this width.
    fn accepts(&mut self, width: Option<usize>) -> bool {
        if self.rows == 0 {
            self.width = width;
        }
        self.spans.is_empty() && self.width == width
    }

    pub fn push(&mut self, vector: Option<&[f32]>) -> Result<()> {
        if !self.accepts(vector.map(<[f32]>::len)) {
            if self.spans.is_empty() {
                self.spans = (0..self.rows).map(|row| self.span(row)).collect();
            }
            let start = self.values.len();
            self.spans.push(vector.map(|vector| start..start + vector.len()));
        }
        self.extend(vector.unwrap_or_default(), 1)
    }

    fn extend(&mut self, values: &[f32], rows: usize) -> Result<()> {
        memory::reserve(&mut self.values, values.len())?;
        self.values.extend_from_slice(values);
        self.rows += rows;
        Ok(())
    }

    /// Moves `other`'s rows here, and leaves it its capacity.
    pub(super) fn take_from(&mut self, other: &mut Self) -> Result<()> {
        if other.spans.is_empty() && self.accepts(other.width) {
            self.extend(&other.values, other.rows)?;
        } else {
            (0..other.rows)
                .try_for_each(|row| self.push(other.span(row).map(|span| &other.values[span])))?;
        }
        other.values.clear();
        other.spans.clear();
        other.rows = 0;
        Ok(())
    }

    /// A hint that the column will grow to this many times its size.
    pub(super) fn expect_growth(&mut self, factor: f64) {
        let more = self.values.len() as f64 * (factor - 1.0);
        let _ = memory::reserve(&mut self.values, more as usize);
    }

    pub fn finish(mut self) -> Vectors {
        self.values.shrink_to_fit();
        match self.width {
            _ if !self.spans.is_empty() => {
                Vectors::single(self.values.into(), self.rows, Shape::Ragged(self.spans))
            }
            Some(width) => Vectors::single(
                self.values.into(),
                self.rows,
                Shape::Uniform { width, stride: width },
            ),
            None => Vectors::absent(self.rows),
        }
    }
}
