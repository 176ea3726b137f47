//! Strings, each stored once and referred to by number.

use indexmap::IndexSet;

use crate::Result;
use crate::error::ensure;

#[derive(Clone, Default)]
pub struct Names(IndexSet<Box<str>>);

impl Names {
    /// The name's code, which is made if need be.
    pub fn intern(&mut self, name: &str) -> u32 {
        self.code(name).unwrap_or_else(|| self.0.insert_full(name.into()).0 as u32)
    }

    /// The code here of each of `names`.
    pub fn intern_all<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Vec<u32> {
        names.into_iter().map(|name| self.intern(name)).collect()
    }

    pub fn code(&self, name: &str) -> Option<u32> {
        self.0.get_index_of(name).map(|code| code as u32)
    }

    pub fn get(&self, code: u32) -> Option<&str> {
        self.0.get_index(code as usize).map(|name| &**name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(|name| &**name)
    }
}

/// A column of lists of strings.
#[derive(Clone, Default)]
pub struct Labels {
    pub names: Names,
    codes: Vec<u32>,
    /// Where each row's codes end. Rows past the last that has any are left out.
    ends: Vec<usize>,
}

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

impl Labels {
    /// Row `i` has the `names` that `codes[offsets[i]..offsets[i + 1]]` point to.
    pub fn from_lists(
        names: &[String],
        codes: &[i32],
        offsets: &[i64],
        rows: usize,
    ) -> Result<Self> {
        check_offsets(offsets, rows, codes.len())?;
        ensure!(
            codes.iter().all(|&code| (code as usize) < names.len()),
            "a list holds a null instead of a string"
        );
        let mut labels = Self::default();
        let ours = labels.names.intern_all(names.iter().map(String::as_str));
        for (row, pair) in offsets.windows(2).enumerate() {
            labels.push_codes(
                row,
                codes[pair[0] as usize..pair[1] as usize].iter().map(|&code| ours[code as usize]),
            );
        }
        Ok(labels)
    }

    fn push_codes(&mut self, row: usize, codes: impl ExactSizeIterator<Item = u32>) {
        if codes.len() > 0 {
            self.ends.resize(row, self.codes.len());
            self.codes.extend(codes);
            self.ends.push(self.codes.len());
        }
    }

    /// Sets `row`, which must come after all earlier ones.
    pub fn push(&mut self, row: usize, names: &[String]) {
        let codes: smallvec::SmallVec<[u32; 8]> =
            names.iter().map(|name| self.names.intern(name)).collect();
        self.push_codes(row, codes.into_iter());
    }

    /// Adds `other`'s rows from `first_row` on.
    pub(super) fn append(&mut self, first_row: usize, other: &Self) {
        let ours = self.names.intern_all(other.names.iter());
        for row in 0..other.ends.len() {
            self.push_codes(
                first_row + row,
                other.codes(row).iter().map(|&code| ours[code as usize]),
            );
        }
    }

    pub fn codes(&self, row: usize) -> &[u32] {
        let Some(&end) = self.ends.get(row) else { return &[] };
        &self.codes[row.checked_sub(1).map_or(0, |before| self.ends[before])..end]
    }

    pub fn get(&self, row: usize) -> impl Iterator<Item = &str> {
        self.codes(row).iter().filter_map(|&code| self.names.get(code))
    }
}
