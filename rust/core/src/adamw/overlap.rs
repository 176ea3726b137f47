//! Exact tests for shared memory. Interleaved slices of one buffer share none.

use super::view::View;

/// The address of every element, in order. The slow answer, for layouts that no rule settles.
fn addresses(view: &View) -> Vec<usize> {
    let mut all = Vec::with_capacity(view.len);
    view.walk(0..view.len, |_, address| all.push(address.addr()));
    all.sort_unstable();
    all
}

fn overlaps_itself(view: &View) -> bool {
    if view.is_dense() {
        return false;
    }
    let (size, axes) = (view.dtype.size(), view.sorted_axes());
    let nested = axes.iter().try_fold(size, |reach, axis| {
        let stride = axis.stride as usize;
        (stride >= reach).then_some(reach + stride * (axis.len - 1))
    });
    nested.is_none()
        && (view.len * size > view.span().len()
            || addresses(view).windows(2).any(|pair| pair[1] - pair[0] < size))
}

/// How many bytes a view covers if addresses are taken modulo `period`.
fn reach(view: &View, period: usize) -> usize {
    let axes = view
        .sorted_axes()
        .into_iter()
        .filter(|axis| !(axis.stride as usize).is_multiple_of(period));
    view.dtype.size() + axes.map(|axis| axis.stride as usize * (axis.len - 1)).sum::<usize>()
}

/// Whether two views have a byte in common.
fn overlap(a: &View, b: &View) -> bool {
    let do_spans_meet = a.span().start < b.span().end && b.span().start < a.span().end;
    if !do_spans_meet || (a.is_dense() && b.is_dense()) {
        return do_spans_meet;
    }
    // Columns of one matrix keep to separate parts of each row, however many rows there are.
    let apart_within = |period: usize| {
        let gap = (b.span().start % period + period - a.span().start % period) % period;
        reach(a, period) <= gap && gap + reach(b, period) <= period
    };
    let mut periods = a.axes.iter().chain(&b.axes).map(|axis| axis.stride.unsigned_abs());
    if periods.any(|period| period > 0 && apart_within(period)) {
        return false;
    }
    let (ours, mut found) = (addresses(a), false);
    b.walk(0..b.len, |_, address| {
        let next = ours.partition_point(|&start| start + a.dtype.size() <= address.addr());
        found |= ours.get(next).is_some_and(|&start| start < address.addr() + b.dtype.size());
    });
    found
}

/// An array's place in memory, and the caller's means of finding the array again.
pub(super) struct Span<Key> {
    start: usize,
    end: usize,
    is_written: bool,
    key: Key,
}

impl<Key: Copy> Span<Key> {
    pub fn of(view: &View, is_written: bool, key: Key) -> Self {
        let span = view.span();
        Self { start: span.start, end: span.end, is_written, key }
    }

    /// Two arrays that share memory and are not both read-only; or a written one, twice, if its own
    /// elements do.
    pub fn find_clash<'a>(
        spans: &mut Vec<Self>,
        view: impl Fn(Key) -> &'a View,
    ) -> Option<(Key, Key)> {
        spans.retain(|span| span.start < span.end);
        if let Some(span) =
            spans.iter().find(|span| span.is_written && overlaps_itself(view(span.key)))
        {
            return Some((span.key, span.key));
        }
        spans.sort_by_key(|span| span.start);
        let mut rest = &mut spans[..];
        while let Some(first) = rest.first() {
            let mut end = first.end;
            let joins =
                |span: &&Self| (span.start < end).then(|| end = end.max(span.end)).is_some();
            let count = rest.iter().take_while(joins).count();
            let cluster = rest.split_off_mut(..count).expect("counted above");
            if count > 2 {
                Self::fold(cluster, &view);
            }
            if let Some(clash) = Self::sweep(cluster, &view) {
                return Some(clash);
            }
        }
        None
    }

    /// The spans of a matrix's columns all meet, which would make a test for each pair. Taken modulo
    /// the length of a row they do not, and spans that are apart there are apart in memory.
    fn fold<'a>(cluster: &mut [Self], view: impl Fn(Key) -> &'a View) {
        let strides = cluster.iter().flat_map(|span| &view(span.key).axes);
        let period = strides.map(|axis| axis.stride.unsigned_abs()).max().unwrap_or(0).max(1);
        let origin = cluster[0].start;
        let folded = |span: &Self| {
            let start = (span.start - origin) % period;
            (start, start + reach(view(span.key), period))
        };
        if cluster.iter().all(|span| folded(span).1 <= period) {
            cluster.iter_mut().for_each(|span| (span.start, span.end) = folded(span));
            cluster.sort_unstable_by_key(|span| span.start);
        }
    }

    /// Tests the pairs that meet among sorted spans.
    fn sweep<'a>(spans: &[Self], view: impl Fn(Key) -> &'a View) -> Option<(Key, Key)> {
        let mut next_written = 0;
        for (index, a) in spans.iter().enumerate() {
            // One gradient may serve many parameters; those pairs need no look.
            next_written = next_written.max(index);
            while spans.get(next_written).is_some_and(|span| !span.is_written) {
                next_written += 1;
            }
            let later = &spans[next_written.max(index + 1)..];
            for b in later.iter().take_while(|b| b.start < a.end) {
                if (a.is_written || b.is_written) && overlap(view(a.key), view(b.key)) {
                    return Some((a.key, b.key));
                }
            }
        }
        None
    }
}
