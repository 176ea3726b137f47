//! Unpacks a gzip file as `gzip -d` does, and refuses one that expands beyond reason.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

/// Past its first 256 MiB, a gzip stream may expand this much. Embeddings expand about 3 times.
const MAX_EXPANSION: u64 = 200;
const FREE_EXPANSION: u64 = 256 << 20;

pub(super) struct Gunzip<R> {
    /// The member being read, until the last has ended. `Take` counts the packed bytes.
    member: Option<GzDecoder<io::Take<R>>>,
    unpacked: u64,
}

impl<R: BufRead> Gunzip<R> {
    pub fn new(packed: R) -> Self {
        Self { member: Some(GzDecoder::new(packed.take(u64::MAX))), unpacked: 0 }
    }
}

/// Passes the zeros with which tapes and archives pad a file, and says whether anything follows.
fn skip_padding(packed: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let buffered = packed.fill_buf()?;
        match buffered.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!buffered.is_empty()),
            zeros => packed.consume(zeros),
        }
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = self.member.as_mut().filter(|_| !buffer.is_empty()) {
            let count = member.read(buffer)?;
            self.unpacked += count as u64;
            let packed = u64::MAX - member.get_ref().limit();
            if self.unpacked > FREE_EXPANSION.max(packed * MAX_EXPANSION) {
                return Err(io::Error::other(format!(
                    "it expands more than the limit of {MAX_EXPANSION} times; if that is right, unpack it first"
                )));
            }
            if count > 0 {
                return Ok(count);
            }
            let has_more = skip_padding(member.get_mut())?;
            let ended = self.member.take().filter(|_| has_more);
            self.member = ended.map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}
