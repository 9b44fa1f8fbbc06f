//! Reads a trace file: by its index if that is whole, and else by looking for chunks.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::IndexRow;
use super::frame::{CHUNK, FOOTER, Frame, HEAD_LEN, INDEX};
use crate::{Entry, Rank, stream};

/// Where chunks are read from. A file is read and not mapped, so that what has been decoded takes no memory.
pub(crate) enum Source {
    File(File),
    /// What came from a pipe.
    Bytes(Vec<u8>),
}

impl Source {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> Option<()> {
        match self {
            Self::File(file) => file.read_exact_at(into, offset).ok(),
            Self::Bytes(bytes) => bytes.get(offset as usize..)?.get(..into.len()).map(|it| into.copy_from_slice(it)),
        }
    }
}

pub(crate) struct TraceFile {
    source: Source,
    len: u64,
    /// The offset of each chunk by its ordinal, for each rank and for the world.
    chunks: BTreeMap<Option<Rank>, BTreeMap<u32, u64>>,
    pub has_index: bool,
}

impl TraceFile {
    /// `map` is the whole of `file`, and is needed only for finding the chunks.
    pub fn mapped(file: File, map: &[u8]) -> Self {
        Self { source: Source::File(file), ..Self::find_chunks(map) }
    }

    pub fn in_memory(bytes: Vec<u8>) -> Self {
        let found = Self::find_chunks(&bytes);
        Self { source: Source::Bytes(bytes), ..found }
    }

    fn find_chunks(bytes: &[u8]) -> Self {
        let index = read_index(bytes);
        let has_index = index.is_some();
        let mut chunks = BTreeMap::<_, BTreeMap<_, _>>::new();
        for row in index.unwrap_or_else(|| scan(bytes)) {
            chunks.entry(row.rank).or_default().insert(row.ordinal, row.offset);
        }
        Self { source: Source::Bytes(Vec::new()), len: bytes.len() as u64, chunks, has_index }
    }

    /// The highest rank that has a chunk.
    pub fn last_rank(&self) -> Option<Rank> {
        self.chunks.keys().next_back().copied().flatten()
    }

    /// Gives the records of one rank, or of the world, with a `lost` record for each hole.
    pub fn read(&self, rank: Option<Rank>, mut visit: impl FnMut(Entry)) {
        let (mut entries, mut buffer, mut expected) = (Vec::new(), Vec::new(), 0);
        for (&ordinal, &offset) in self.chunks.get(&rank).into_iter().flatten() {
            if ordinal != expected {
                entries.push(Entry::lost(format!("chunk {expected} is missing or damaged")));
            }
            expected = ordinal.wrapping_add(1);
            match self.frame(offset, &mut buffer).filter(|frame| (frame.rank, frame.ordinal) == (rank, ordinal)) {
                Some(frame) => stream::decode(frame.elements, &mut entries),
                None => entries.push(Entry::lost(format!("chunk {ordinal}, at byte {offset}, fails its checksum"))),
            }
            entries.drain(..).for_each(&mut visit);
        }
    }

    fn frame<'a>(&self, offset: u64, buffer: &'a mut Vec<u8>) -> Option<Frame<'a>> {
        let mut head = [0; HEAD_LEN];
        self.source.read_at(offset, &mut head)?;
        buffer.resize(Some(Frame::size_of(&head)).filter(|&size| size as u64 <= self.len)?, 0);
        self.source.read_at(offset, buffer)?;
        Frame::parse(CHUNK, buffer)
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
