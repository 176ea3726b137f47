//! Routes, each stored once and referred to by number, and lists of labels.

use indexmap::IndexSet;

/// Ends each label of a list. No UTF-8 text holds this byte.
const END: u8 = 0xff;

/// Distinct strings, numbered in order of arrival.
#[derive(Clone, Default)]
pub struct Names(IndexSet<Box<str>>);

impl Names {
    /// The name's code, which is made if need be.
    pub fn intern(&mut self, name: &str) -> u32 {
        self.code(name).unwrap_or_else(|| self.0.insert_full(name.into()).0 as u32)
    }

    /// The name's code, if it has one.
    pub fn code(&self, name: &str) -> Option<u32> {
        self.0.get_index_of(name).map(|code| code as u32)
    }

    /// The name that has this code.
    pub fn get(&self, code: u32) -> Option<&str> {
        self.0.get_index(code as usize).map(|name| &**name)
    }

    /// The names, in order of code.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(|name| &**name)
    }
}

/// Adds a label to the bytes of a row's list.
pub(super) fn pack(label: &str, list: &mut Vec<u8>) {
    list.extend_from_slice(label.as_bytes());
    list.push(END);
}

/// The labels in the bytes of a row's list.
pub(super) fn unpack(list: Option<&[u8]>) -> impl Iterator<Item = &str> {
    let labels = list.unwrap_or_default().split_inclusive(|&byte| byte == END);
    labels.map(|label| std::str::from_utf8(&label[..label.len() - 1]).expect("packed from text"))
}
