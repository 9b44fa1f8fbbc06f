//! The fixed-width values of a trace file. Fixed widths let a reader find the next frame after damage.

use crate::Rank;

/// The start of `["commtrace", version]`.
pub(crate) const SIGNATURE: &[u8] = b"\x92\xa9commtrace";
/// The start of `["chunk", rank, ordinal, length, crc, records]`.
pub(super) const CHUNK: &[u8; 7] = b"\x96\xa5chunk";
/// The start of `["index", -1, 0, length, crc, rows]`.
pub(super) const INDEX: &[u8; 7] = b"\x96\xa5index";
/// The start of `["start", rank, ordinal, length, crc, [counts]]`.
pub(super) const START: &[u8; 7] = b"\x96\xa5start";
/// The start of `["leans", rank, 0, length, crc, records]`.
pub(super) const LEANS: &[u8; 7] = b"\x96\xa5leans";
/// The start of `["stack", -1, first, length, crc, records]`.
pub(super) const STACK: &[u8; 7] = b"\x96\xa5stack";
/// The start of `["end", offset]`, up to the offset's eight bytes.
pub(super) const FOOTER: &[u8; 6] = b"\x92\xa3end\xcf";

const INT32: u8 = 0xd2;
const UINT32: u8 = 0xce;
const ARRAY32: u8 = 0xdd;
/// A marker and four bytes.
const FIELD_LEN: usize = 5;
/// The checksum covers this much of the head, and the body.
const CHECKED_HEAD_LEN: usize = CHUNK.len() + 3 * FIELD_LEN;
pub(super) const HEAD_LEN: usize = CHECKED_HEAD_LEN + FIELD_LEN;

/// A chunk, the index, or what a reader of a tail needs.
pub(super) struct Frame<'a> {
    pub rank: Option<Rank>,
    pub ordinal: u32,
    /// The elements of the body's array, without the array's own head.
    pub elements: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes`, if it is there, whole and unchanged.
    pub fn parse(tag: &[u8; 7], bytes: &'a [u8]) -> Option<Self> {
        let fields = bytes.strip_prefix(tag)?;
        let field = |index: usize, marker: u8| {
            let [found, value @ ..]: [u8; FIELD_LEN] = *fields.get(index * FIELD_LEN..)?.first_chunk()?;
            (found == marker).then_some(u32::from_be_bytes(value))
        };
        let (rank, ordinal, length, crc) = (field(0, INT32)?, field(1, UINT32)?, field(2, UINT32)?, field(3, UINT32)?);
        let body = bytes[HEAD_LEN..].get(..length as usize)?;
        let elements = body.strip_prefix(&[ARRAY32])?.get(4..)?;
        (checksum(&bytes[..CHECKED_HEAD_LEN], body) == crc).then_some(Self {
            rank: (rank != u32::MAX).then_some(Rank(rank)),
            ordinal,
            elements,
        })
    }

    /// Whether a head begins as that of this frame would.
    pub fn is_head_of(head: &[u8; HEAD_LEN], tag: &[u8; 7], rank: Option<Rank>, ordinal: u64) -> bool {
        let field = |index: usize| &head[tag.len() + index * FIELD_LEN..][1..FIELD_LEN];
        let has_ordinal = u32::try_from(ordinal).is_ok_and(|ordinal| field(1) == ordinal.to_be_bytes());
        head.starts_with(tag) && field(0) == rank.map_or(u32::MAX, |rank| rank.0).to_be_bytes() && has_ordinal
    }

    /// The size that a frame's head claims for it.
    pub fn size_of(head: &[u8; HEAD_LEN]) -> usize {
        let length = head[..CHECKED_HEAD_LEN].last_chunk().copied().map_or(0, u32::from_be_bytes);
        HEAD_LEN + length as usize
    }

    /// Its size in the file.
    pub fn size(&self) -> usize {
        HEAD_LEN + FIELD_LEN + self.elements.len()
    }

    /// The frame as bytes, given how many elements it has.
    pub fn to_bytes(&self, tag: &[u8; 7], count: u32) -> Vec<u8> {
        let rank = self.rank.map_or(u32::MAX, |rank| rank.0);
        let length = (self.size() - HEAD_LEN) as u32;
        let mut bytes = Vec::with_capacity(self.size());
        bytes.extend(tag);
        for (marker, value) in [(INT32, rank), (UINT32, self.ordinal), (UINT32, length), (UINT32, 0), (ARRAY32, count)]
        {
            bytes.push(marker);
            bytes.extend(value.to_be_bytes());
        }
        bytes.extend(self.elements);
        let crc = checksum(&bytes[..CHECKED_HEAD_LEN], &bytes[HEAD_LEN..]);
        bytes[CHECKED_HEAD_LEN + 1..HEAD_LEN].copy_from_slice(&crc.to_be_bytes());
        bytes
    }
}

fn checksum(head: &[u8], body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(head);
    hasher.update(body);
    hasher.finalize()
}
