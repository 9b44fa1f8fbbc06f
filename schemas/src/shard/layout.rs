//! Where things are in a shard. Every field is a little-endian 64-bit word, named here by its index.

pub(crate) const MAGIC: &[u8; 16] = b"commtrace shard\n";
/// The size of the header, and the unit of every segment's size. It is a multiple of every common page size.
pub(super) const BLOCK: usize = 64 << 10;
/// How many words at the start of the header are in use or reserved.
pub(super) const HEADER_WORDS: usize = 32;

pub(super) mod header {
    pub const VERSION: usize = 2;
    pub const RANK: usize = 3;
    /// The first of the six words of a `Writer`.
    pub const WRITER: usize = 4;
    pub const HEARTBEAT_NS: usize = 16;
    pub const STUCK_SINCE_NS: usize = 17;
    pub const PROGRESS: usize = 18;
    pub const SIGNAL: usize = 19;
    pub const SIGNAL_NS: usize = 20;
    pub const STOPPED_ERRNO: usize = 21;
    pub const GONE_NS: usize = 22;
}

pub(super) mod segment {
    pub const MAGIC_VALUE: u64 = u64::from_le_bytes(*b"segment\n");
    pub const MAGIC: usize = 0;
    pub const SIZE: usize = 1;
    pub const ORDINAL: usize = 2;
    pub const FLAGS: usize = 3;
    /// The length of the committed records in its low half, and their CRC-32 in its high half.
    pub const COMMIT: usize = 4;
    pub const WORDS: usize = 8;
    pub const HEAD_BYTES: usize = WORDS * 8;

    /// The flag of a segment that holds a record which later ones lean on.
    pub const LASTING: u64 = 1;
}
