//! The end of a shard, packed so that it can be sent to another host. Unpacked, it is a shard whose oldest records
//! have been dropped.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{BLOCK, Kind, Writer, chain, header, read_header, segment};
use crate::shard::layout::HEADER_COPIES;

/// No tail is larger when it is unpacked, whatever its lasting records take.
const MOST_BYTES: u64 = 64 << 20;
const PAGE: usize = 4 << 10;

/// Packs a shard's status, its lasting records, and whole segments with about its last `bytes` of records.
pub fn pack_tail(shard: &File, bytes: u64) -> io::Result<Vec<u8>> {
    // In the order in which a copy takes them, and for the same reasons.
    let mut words = read_header(shard)?.0;
    let newest = chain(shard, &words, Kind::Records, u64::MAX)?.pop().ok_or(ErrorKind::Interrupted)?;
    let first = newest.ordinal().saturating_sub(bytes.div_ceil(BLOCK as u64)).max(words[header::FIRST]);
    let records = chain(shard, &words, Kind::Records, first)?;
    let lasting = chain(shard, &read_header(shard)?.0, Kind::Lasting, 0)?;
    words[header::FIRST] = records.first().ok_or(ErrorKind::Interrupted)?.ordinal();

    let mut image = vec![0; BLOCK];
    for (kind, heads) in [(Kind::Records, records), (Kind::Lasting, lasting)] {
        let mut previous = 0;
        for mut head in heads {
            let (offset, size) = (image.len(), head.extent().size);
            if size.saturating_add(offset as u64) > MOST_BYTES {
                return Err(ErrorKind::FileTooLarge.into());
            }
            head.words[segment::PREVIOUS] = std::mem::replace(&mut previous, offset as u64);
            image.extend(head.words.map(u64::to_le_bytes).as_flattened());
            image.resize(offset + size as usize, 0);
            let body =
                image.get_mut(offset + segment::HEAD_BYTES..).and_then(|it| it.get_mut(..head.commit().0 as usize));
            shard.read_exact_at(body.ok_or(ErrorKind::InvalidData)?, head.body())?;
        }
        words[kind.words().1] = previous;
    }
    // A small ring may have turned meanwhile.
    words[header::FIRST] = words[header::FIRST].max(read_header(shard)?.0[header::FIRST]);
    // It is not the file that the process writes, so no reader may ask the process whether it is alive.
    words[header::WRITER + Writer::PROCESS_WORDS..header::WRITER + 6].fill(0);
    let copies = words.map(u64::to_le_bytes).as_flattened().repeat(HEADER_COPIES);
    image[..copies.len()].copy_from_slice(&copies);
    zstd::bulk::compress(&image, 1)
}

/// Makes a shard of what [`pack_tail`] gave. The unused ends of its segments take no space.
pub fn unpack_tail(packed: &[u8], path: &Path) -> io::Result<()> {
    let mut image = Vec::new();
    zstd::Decoder::new(packed)?.take(MOST_BYTES).read_to_end(&mut image)?;
    let file = File::create_new(path)?;
    for (index, page) in image.chunks(PAGE).enumerate().filter(|(_, page)| page.iter().any(|&byte| byte != 0)) {
        file.write_all_at(page, (index * PAGE) as u64)?;
    }
    file.set_len(image.len() as u64)
}
