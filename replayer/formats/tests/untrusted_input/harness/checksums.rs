//! Gives changed bytes the checksums that their author could, from what `SPEC.md` says.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const TAGS: [&[u8]; 5] = [b"\x96\xa5stack", b"\x96\xa5chunk", b"\x96\xa5index", b"\x96\xa5start", b"\x96\xa5leans"];
const FRAME_HEAD: usize = 27;
const CHECKED_HEAD: usize = 22;

const BLOCK: usize = 64 << 10;
const HEADER: usize = 256;
const SEGMENT_HEAD: usize = 64;
/// Where a segment's head has the length of its records, and then their checksum.
const COMMIT: usize = 32;

pub fn mend_file(bytes: &[u8]) -> Vec<u8> {
    let mut mended = bytes.to_vec();
    for (at, head) in bytes.windows(FRAME_HEAD).enumerate().filter(|(_, head)| TAGS.contains(&&head[..7])) {
        let length = u32::from_be_bytes(*head[..CHECKED_HEAD].last_chunk().unwrap()) as usize;
        if let Some(body) = bytes[at + FRAME_HEAD..].get(..length) {
            let crc = crc32fast::hash(&[&head[..CHECKED_HEAD], body].concat());
            mended[at + FRAME_HEAD - 4..at + FRAME_HEAD].copy_from_slice(&crc.to_be_bytes());
        }
    }
    mended
}

/// A shard whose segments are one block each, without the zeros that are nearly all of it.
pub fn squeeze_shard(shard: &[u8]) -> Vec<u8> {
    let segments = shard.chunks(BLOCK).skip(1).flat_map(|block| &block[..segment_len(block)]);
    shard[..HEADER].iter().chain(segments).copied().collect()
}

/// The reverse of [`squeeze_shard`].
pub fn spread_shard(bytes: &[u8], file: &File) -> io::Result<()> {
    let (header, mut rest) = bytes.split_at(HEADER.min(bytes.len()));
    file.write_all_at(header, 0)?;
    let mut offset = BLOCK as u64;
    while rest.len() >= SEGMENT_HEAD {
        let mut segment = rest.split_off(..segment_len(rest)).unwrap().to_vec();
        let (head, records) = segment.split_at_mut(SEGMENT_HEAD);
        let commit = u64::from(crc32fast::hash(records)) << 32 | records.len() as u64;
        head[COMMIT..COMMIT + 8].copy_from_slice(&commit.to_le_bytes());
        file.write_all_at(&segment, offset)?;
        offset += BLOCK as u64;
    }
    file.set_len(offset)
}

fn segment_len(bytes: &[u8]) -> usize {
    let records = u32::from_le_bytes(*bytes[COMMIT..].first_chunk().unwrap()) as usize;
    (SEGMENT_HEAD + records).min(bytes.len()).min(BLOCK)
}
