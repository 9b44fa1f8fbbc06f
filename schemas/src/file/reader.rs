//! Reads a trace file from memory: by its index if that is whole, and else by looking for chunks.

use std::collections::BTreeMap;
use std::ops::Deref;

use super::IndexRow;
use super::frame::{CHUNK, FOOTER, Frame, INDEX};
use crate::{Entry, Rank, stream};

pub(crate) struct TraceFile {
    bytes: Box<dyn Deref<Target = [u8]> + Send + Sync>,
    /// The offset of each chunk by its ordinal, for each rank and for the world.
    chunks: BTreeMap<Option<Rank>, BTreeMap<u32, u64>>,
    pub has_index: bool,
}

impl TraceFile {
    pub fn new(bytes: Box<dyn Deref<Target = [u8]> + Send + Sync>) -> Self {
        let index = read_index(&bytes);
        let has_index = index.is_some();
        let mut chunks = BTreeMap::<_, BTreeMap<_, _>>::new();
        for row in index.unwrap_or_else(|| scan(&bytes)) {
            chunks.entry(row.rank).or_default().insert(row.ordinal, row.offset);
        }
        Self { bytes, chunks, has_index }
    }

    /// The highest rank that has a chunk.
    pub fn last_rank(&self) -> Option<Rank> {
        self.chunks.keys().next_back().copied().flatten()
    }

    /// The records of one rank, or of the world, with a `lost` record for each hole.
    pub fn read(&self, rank: Option<Rank>) -> Vec<Entry> {
        let (mut entries, mut expected) = (Vec::new(), 0);
        for (&ordinal, &offset) in self.chunks.get(&rank).into_iter().flatten() {
            if ordinal != expected {
                entries.push(Entry::lost(format!("chunk {expected} is missing or damaged")));
            }
            expected = ordinal.wrapping_add(1);
            let frame = self.bytes.get(offset as usize..).and_then(|bytes| Frame::parse(CHUNK, bytes));
            match frame.filter(|frame| (frame.rank, frame.ordinal) == (rank, ordinal)) {
                Some(frame) => stream::decode(frame.elements, &mut entries),
                None => entries.push(Entry::lost(format!("chunk {ordinal}, at byte {offset}, fails its checksum"))),
            }
        }
        entries
    }
}

fn read_index(bytes: &[u8]) -> Option<Vec<IndexRow>> {
    let (rest, offset) = bytes.split_last_chunk()?;
    let index = rest.strip_suffix(FOOTER)?.get(u64::from_be_bytes(*offset) as usize..)?;
    let (mut elements, mut rows) = (Frame::parse(INDEX, index)?.elements, Vec::new());
    while !elements.is_empty() {
        rows.push(rmp_serde::from_read(&mut elements).ok()?);
    }
    Some(rows)
}

fn scan(bytes: &[u8]) -> Vec<IndexRow> {
    let (mut rows, mut offset) = (Vec::new(), 0);
    while offset < bytes.len() {
        offset += Frame::parse(CHUNK, &bytes[offset..]).map_or(1, |frame| {
            rows.push(IndexRow { rank: frame.rank, ordinal: frame.ordinal, offset: offset as u64, lasting: true });
            frame.size()
        });
    }
    rows
}
