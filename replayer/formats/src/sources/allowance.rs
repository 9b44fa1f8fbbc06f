//! Bounds what one file may unpack to, over all its layers of compression.

use std::cell::Cell;
use std::io::{self, Read};

const FREE_BYTES: u64 = 256 << 20;
/// gzip cannot do better than 1032, so no file that it has packed once is refused.
const BYTES_A_BYTE: u64 = 1100;

#[derive(Default)]
pub struct Allowance {
    packed: Cell<u64>,
    unpacked: Cell<u64>,
}

impl Allowance {
    /// The file's own bytes, each of which adds to the allowance. So a pipe needs no size.
    pub fn earning<R: Read>(&self, bytes: R) -> impl Read {
        Counted { bytes, count: &self.packed, allowance: self }
    }

    /// What comes out of a decoder.
    pub fn spending<R: Read>(&self, bytes: R) -> impl Read {
        Counted { bytes, count: &self.unpacked, allowance: self }
    }

    /// Once it fails, so does every read.
    pub fn check(&self) -> io::Result<()> {
        if self.unpacked.get() <= self.packed.get().saturating_mul(BYTES_A_BYTE).saturating_add(FREE_BYTES) {
            return Ok(());
        }
        let problem = format!(
            "it unpacks to more than {} MiB and {BYTES_A_BYTE} times its size, which is the limit; if you trust it, \
             unpack it first",
            FREE_BYTES >> 20
        );
        Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
    }
}

struct Counted<'a, R> {
    bytes: R,
    count: &'a Cell<u64>,
    allowance: &'a Allowance,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.allowance.check()?;
        self.bytes.read(into).inspect(|&len| self.count.set(self.count.get() + len as u64))
    }
}
