//! Where things are in a shard. Every field is a little-endian 64-bit word, named here by its index.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub(crate) const MAGIC: &[u8; 16] = b"commtrace shard\n";
/// The size of the header, and the unit of every segment's size. It is a multiple of every common page size.
pub(super) const BLOCK: usize = 64 << 10;
/// How many words at the start of the header are in use or reserved.
pub(super) const HEADER_WORDS: usize = 32;
/// Those words are there so many times, end to end.
pub(super) const HEADER_COPIES: usize = 3;

pub(super) mod header {
    pub const VERSION: usize = 2;
    pub const RANK: usize = 3;
    /// The first of the six words of a `Writer`.
    pub const WRITER: usize = 4;
    pub const HEARTBEAT_NS: usize = 16;
    pub const STUCK_SINCE_NS: usize = 17;
    /// It changes with every op and no diagnosis goes by it, so only the first copy has it.
    pub const PROGRESS: usize = 18;
    pub const SIGNAL: usize = 19;
    pub const SIGNAL_NS: usize = 20;
    pub const STOPPED_ERRNO: usize = 21;
    pub const GONE_NS: usize = 22;
    /// The offset of the newest record segment, or 0 in a shard without links or lasting segments.
    pub const NEWEST: usize = 23;
    pub const NEWEST_LASTING: usize = 24;
    /// The lowest ordinal of a record segment that has not been dropped.
    pub const FIRST: usize = 25;
    /// In a copy that may be behind its spool, when it was taken.
    pub const COPIED_NS: usize = 26;
    pub const QUIET_SINCE_NS: usize = 27;
    pub const IDLE_SINCE_NS: usize = 28;
}

pub(super) mod segment {
    pub const MAGIC_VALUE: u64 = u64::from_le_bytes(*b"segment\n");
    /// The magic of a lasting segment, which holds second copies of lasting records and is never dropped.
    pub const LASTING_MAGIC_VALUE: u64 = u64::from_le_bytes(*b"lasting\n");
    pub const MAGIC: usize = 0;
    pub const SIZE: usize = 1;
    pub const ORDINAL: usize = 2;
    pub const FLAGS: usize = 3;
    /// The length of the committed records in its low half, and their CRC-32 in its high half.
    pub const COMMIT: usize = 4;
    /// The offset of the segment of the same kind with the ordinal before.
    pub const PREVIOUS: usize = 5;
    /// How many lasting records came before this segment.
    pub const LASTING_BEFORE: usize = 6;
    pub const WORDS: usize = 8;
    pub const HEAD_BYTES: usize = WORDS * 8;

    /// The flag of a segment that holds a record which later ones lean on.
    pub const LASTING: u64 = 1;
    /// The flag of a segment that begins with a `counts` record.
    pub const COUNTED: u64 = 2;
    /// The flag of a segment before which records were left out, so that all earlier ones are dropped.
    pub const DETACHED: u64 = 4;
}

pub(super) fn read_words<const N: usize>(file: &File, offset: u64) -> io::Result<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    file.read_exact_at(bytes.as_flattened_mut(), offset)?;
    Ok(bytes.map(u64::from_le_bytes))
}
