//! Reads a trace file: by its index if that is whole, and else by looking for chunks.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::Deserialize;

use super::IndexRow;
use super::chunker::CHUNK_BYTES;
use super::frame::{CHUNK, FOOTER, Frame, HEAD_LEN, INDEX, LEANS, START};
use crate::decode::decode;
use crate::decode::decode_some;
use crate::store::{Piece, Stretch};
use crate::unpack::Input;
use crate::{Entry, Rank};

/// The search for chunks ends once it has checked so many times the file's bytes in vain.
const MOST_VAIN_PASSES: usize = 64;

/// Where chunks are read from. A file is read and not mapped, so that what has been decoded takes no memory.
enum Source {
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
    /// The chunks of each rank and of the world, by their ordinals.
    chunks: BTreeMap<Option<Rank>, Vec<IndexRow>>,
    /// Where frames begin, in order. None reaches past the next, so that no byte is read for two of them.
    starts: Vec<u64>,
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
        let mut chunks = BTreeMap::<_, Vec<_>>::new();
        for rows in index.unwrap_or_else(|| scan(bytes)).chunk_by(|a, b| a.rank == b.rank) {
            chunks.entry(rows[0].rank).or_default().extend_from_slice(rows);
        }
        for rows in chunks.values_mut() {
            rows.sort_by_key(|row| row.ordinal);
            rows.dedup_by_key(|row| row.ordinal);
        }
        let frames = chunks.values().flatten().flat_map(|row| [row.offset, row.start, row.leans]);
        let mut starts = Vec::from_iter(frames.filter(|&offset| offset != 0));
        starts.sort_unstable();
        Self { source: Source::Bytes(Vec::new()), len: bytes.len() as u64, chunks, starts, has_index }
    }

    pub fn bytes_on_disk(&self) -> u64 {
        if matches!(self.source, Source::File(_)) { self.len } else { 0 }
    }

    /// The highest rank that has a chunk.
    pub fn last_rank(&self) -> Option<Rank> {
        self.chunks.keys().next_back().copied().flatten()
    }

    fn rows(&self, rank: Option<Rank>) -> &[IndexRow] {
        self.chunks.get(&rank).map_or(&[], Vec::as_slice)
    }

    /// The last chunk is taken as half full.
    pub fn bytes(&self, rank: Rank) -> u64 {
        (self.rows(Some(rank)).len() * CHUNK_BYTES).saturating_sub(CHUNK_BYTES / 2) as u64
    }

    pub fn skippable_bytes(&self, rank: Rank) -> u64 {
        (self.rows(Some(rank)).iter().rposition(|row| row.start != 0).unwrap_or(0) * CHUNK_BYTES) as u64
    }

    pub fn may_begin_late(&self, rank: Rank) -> bool {
        !self.has_index || self.rows(Some(rank)).first().is_some_and(|row| row.begins_late)
    }

    pub fn stretch(&self, rank: Option<Rank>, bytes: u64) -> Stretch {
        let rows = self.rows(rank);
        let whole_chunks = usize::try_from(bytes.div_ceil(CHUNK_BYTES as u64)).unwrap_or(usize::MAX);
        let from = rows[..rows.len().saturating_sub(whole_chunks)].iter().rposition(|row| row.start != 0);
        let piece = |row: &IndexRow| Piece { offset: row.offset, ordinal: row.ordinal.into(), ..Piece::default() };
        let pieces = rows[from.unwrap_or(0)..].iter().map(piece).collect();
        Stretch { pieces, first: from.map_or(0, |at| rows[at].ordinal.into()), is_tail: from.is_some() }
    }

    /// Gives records of one rank, or of the world, with a `lost` record for each hole.
    pub fn read(
        &self,
        rank: Option<Rank>,
        (stretch, parts): (&Stretch, Range<usize>),
        on_piece: &dyn Fn(u64),
        visit: &mut impl FnMut(Entry),
    ) {
        let mut buffer = Vec::new();
        if stretch.is_tail && parts.start == 0 && self.read_start(rank, stretch, &mut buffer, visit).is_none() {
            visit(Entry::lost(format!("the checkpoint before chunk {} fails its checksum", stretch.first)));
        }
        for (&Piece { offset, ordinal, .. }, missing) in stretch.with_gaps(parts) {
            if let Some(missing) = missing {
                visit(Entry::lost(format!("chunk {missing} is missing or damaged")));
            }
            match self.elements(CHUNK, (rank, ordinal), offset, &mut buffer) {
                Some(elements) => decode(elements, visit),
                None => visit(Entry::lost(format!("chunk {ordinal}, at byte {offset}, fails its checksum"))),
            }
            on_piece(buffer.len() as u64);
        }
    }

    /// Gives what a reader needs to begin with a stretch's first chunk.
    fn read_start(
        &self,
        rank: Option<Rank>,
        stretch: &Stretch,
        buffer: &mut Vec<u8>,
        visit: &mut impl FnMut(Entry),
    ) -> Option<()> {
        let row = self.rows(rank).iter().rfind(|row| u64::from(row.ordinal) == stretch.first)?;
        decode_some(self.elements(LEANS, (rank, 0), row.leans, buffer)?, true, &mut { row.lasting_before }, visit);
        decode(self.elements(START, (rank, stretch.first), row.start, buffer)?, visit);
        Some(())
    }

    /// The elements of the frame at `offset`, if it is whole and the one that is wanted.
    fn elements<'a>(
        &self,
        tag: &[u8; 7],
        (rank, ordinal): (Option<Rank>, u64),
        offset: u64,
        buffer: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let mut head = [0; HEAD_LEN];
        self.source.read_at(offset, &mut head)?;
        let next = self.starts.get(self.starts.partition_point(|&start| start <= offset));
        let room = next.map_or(self.len, |&next| next.min(self.len)).saturating_sub(offset);
        let size = Frame::is_head_of(&head, tag, rank, ordinal).then(|| Frame::size_of(&head));
        buffer.resize(size.filter(|&size| size as u64 <= room)?, 0);
        self.source.read_at(offset, buffer)?;
        Frame::parse(tag, buffer).map(|frame| frame.elements)
    }
}

fn read_index(bytes: &[u8]) -> Option<Vec<IndexRow>> {
    let (rest, offset) = bytes.split_last_chunk()?;
    let index = rest.strip_suffix(FOOTER)?.get(u64::from_be_bytes(*offset) as usize..)?;
    let (mut elements, mut rows) = (Input::new(Frame::parse(INDEX, index)?.elements), Vec::new());
    while !elements.rest.is_empty() {
        rows.push(Deserialize::deserialize(&mut elements).ok()?);
    }
    Some(rows)
}

fn scan(bytes: &[u8]) -> Vec<IndexRow> {
    let (mut rows, mut offset, mut in_vain) = (Vec::new(), 0, 0);
    while offset < bytes.len() && in_vain / MOST_VAIN_PASSES <= bytes.len() {
        let rest = &bytes[offset..];
        if let Some(frame @ Frame { rank, ordinal, .. }) = Frame::parse(CHUNK, rest) {
            rows.push(IndexRow { rank, ordinal, offset: offset as u64, ..IndexRow::default() });
            offset += frame.size();
        } else {
            let claimed = rest.first_chunk().filter(|head| head.starts_with(CHUNK)).map(Frame::size_of);
            in_vain += claimed.filter(|&size| size <= rest.len()).unwrap_or(0);
            offset += 1;
        }
    }
    rows
}
