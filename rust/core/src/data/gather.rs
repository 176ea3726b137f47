//! Copies chosen rows into a matrix, at the speed of memory.

use super::{ExampleSet, Extra, VectorField};
use crate::Result;
use crate::runtime::{memory, parallel, simd};

const LINE: usize = memory::CACHE_LINE / size_of::<f32>();
/// From this width on, rows are copied [`STREAMS`] at a time.
const WIDE: usize = 1536;
pub(super) const STREAMS: usize = 4;
/// About how much memory one task reads of an extra.
const EXTRA_TASK_BYTES: usize = 256 << 10;

impl ExampleSet {
    /// Copies columns `from..` of the rows' vectors into `out`, `width` values a row. A short vector
    /// leaves the rest of its row as it was. Rows past the end of `out` are only prefetched.
    pub fn copy_rows(
        &self,
        field: VectorField,
        rows: &[usize],
        from: usize,
        width: usize,
        out: &mut [f32],
    ) {
        simd::dispatch(
            #[inline(always)]
            || match self.embedding_matrix().filter(|_| field == VectorField::Embedding) {
                Some((values, stride)) => {
                    copy_each(|row| &values[row * stride..][from..self.width()], rows, width, out)
                }
                None => copy_each(|row| &self.vector(field, row)[from..], rows, width, out),
            },
        );
    }

    /// The rows' vectors as a matrix, padded with zeros to `width`.
    pub fn gather(&self, field: VectorField, rows: &[usize], width: usize) -> Result<Vec<f32>> {
        let task = Self::rows_per_task(width) * 8;
        parallel::build(rows.len().saturating_mul(width), task * width, |index, out| {
            self.copy_rows(field, &rows[index * task..], 0, width, out);
        })
    }

    /// Copies the rows' values of an extra of numbers into `out`, which they must fill.
    pub fn gather_extra(&self, extra: &Extra, rows: &[usize], out: &mut [u8]) {
        let size = out.len() / rows.len().max(1);
        let task = (EXTRA_TASK_BYTES / (size + memory::CACHE_LINE)).max(1);
        parallel::for_each_chunk(out, task * size, |index, out| {
            self.copy_extra(extra, &rows[index * task..], size, out);
        });
    }

    pub(super) fn prefetch_extra(&self, extra: &Extra, rows: &[usize]) {
        if let Some((bytes, _, stride)) = extra.values.matrix(0..extra.values.rows()) {
            let start = |row| bytes.as_ptr().wrapping_add(self.stored(row) * stride);
            rows.iter().for_each(|&row| memory::prefetch(start(row)));
        }
    }

    /// Copies `size` bytes a row until `out` is full.
    pub(super) fn copy_extra(&self, extra: &Extra, rows: &[usize], size: usize, out: &mut [u8]) {
        // With a size known here, a copy is one move, and many loads are in flight at once.
        match size {
            1 => self.copy_sized(extra, rows, 1, out),
            4 => self.copy_sized(extra, rows, 4, out),
            8 => self.copy_sized(extra, rows, 8, out),
            _ => self.copy_sized(extra, rows, size, out),
        }
    }

    #[inline(always)]
    fn copy_sized(&self, extra: &Extra, rows: &[usize], size: usize, out: &mut [u8]) {
        let pairs = rows.iter().zip(out.chunks_exact_mut(size));
        match extra.values.matrix(0..extra.values.rows()) {
            Some((bytes, _, stride)) => pairs.for_each(|(&row, out)| {
                out.copy_from_slice(&bytes[self.stored(row) * stride..][..size]);
            }),
            None => pairs.for_each(|(&row, out)| {
                out.copy_from_slice(self.extra_bytes(extra, row).expect("numbers are never null"));
            }),
        }
    }
}

/// The hardware's prefetcher follows long rows by itself, and several at once go faster than one.
/// Returns how many rows it has copied.
#[inline(always)]
fn copy_in_step<'a>(
    vector: impl Fn(usize) -> &'a [f32],
    rows: &[usize],
    width: usize,
    out: &mut [f32],
) -> usize {
    let mut done = 0;
    for (rows, out) in
        rows.as_chunks::<STREAMS>().0.iter().zip(out.chunks_exact_mut(STREAMS * width))
    {
        let sources = rows.map(&vector);
        if sources.iter().any(|source| source.len() < width) {
            break;
        }
        // The last line may overlap the one before.
        for start in (0..width).step_by(LINE).map(|start| start.min(width - LINE)) {
            for (row, source) in sources.iter().enumerate() {
                out[row * width + start..][..LINE].copy_from_slice(&source[start..][..LINE]);
            }
        }
        done += STREAMS;
    }
    done
}

/// Random rows defeat the hardware's prefetcher, so each line copied asks for one of a later row.
#[inline(always)]
fn copy_each<'a>(
    vector: impl Fn(usize) -> &'a [f32],
    rows: &[usize],
    width: usize,
    out: &mut [f32],
) {
    let done = if width >= WIDE { copy_in_step(&vector, rows, width, out) } else { 0 };
    let (rows, out) = (&rows[done..], &mut out[done * width..]);
    let ahead = (1024 / width.max(1)).clamp(1, 32);
    for (at, (&row, out)) in rows.iter().zip(out.chunks_exact_mut(width.max(1))).enumerate() {
        let (source, later) = (vector(row), vector(*rows.get(at + ahead).unwrap_or(&row)).as_ptr());
        let len = source.len().min(width);
        let ((source, source_rest), (out, out_rest)) =
            (source[..len].as_chunks::<LINE>(), out[..len].as_chunks_mut::<LINE>());
        for (line, (out, source)) in out.iter_mut().zip(source).enumerate() {
            memory::prefetch(later.wrapping_add(line * LINE));
            *out = *source;
        }
        memory::prefetch(later.wrapping_add(len).wrapping_sub(1));
        if !out_rest.is_empty() {
            memory::prefetch(later.wrapping_add(len - out_rest.len()));
            out_rest.copy_from_slice(source_rest);
        }
    }
}
