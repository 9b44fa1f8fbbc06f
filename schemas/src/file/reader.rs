//! Reads a trace file: by its index if that is whole, and else by looking for chunks.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::Deserialize;

use super::IndexRow;
use super::chunker::CHUNK_WEIGHT;
use super::frame::{CHUNK, FOOTER, Frame, INDEX, LEANS, STACK, START};
use super::stack_table::{Table, TableReader, tables};
use crate::block::{BlockReader, StackSource};
use crate::decode::{Decoder, PlainReader};
use crate::sink::Sink;
use crate::stacks::{SharedStack, Stacks};
use crate::store::{Piece, Reading, Stretch};
use crate::unpack::Input;
use crate::{Entry, MAX_RANKS, Rank};

/// So much of a frame is read with its head. That is all of a short rank's.
const FIRST_READ: u64 = 4 << 10;
/// About how many times larger a file's records are in format 1.
const COMPRESSION: u64 = 4;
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
    pub version: u32,
    /// The world's chunks and then each rank's, by their ordinals.
    chunks: Vec<IndexRow>,
    tables: Vec<Table>,
    /// The first that no thread has begun to read.
    next_table: AtomicUsize,
    /// Where frames begin, in order. None reaches past the next, so that no byte is read for two of them.
    starts: Vec<u64>,
    /// For the world and each rank up to the last with a chunk, the place of its first in `chunks`.
    firsts: Vec<u32>,
    pub has_index: bool,
}

/// A rank's place in `TraceFile::firsts`.
fn slot(rank: Option<Rank>) -> usize {
    rank.map_or(0, |rank| rank.index() + 1)
}

impl TraceFile {
    /// `map` is the whole of `file`, and is needed only for finding the chunks.
    pub fn mapped(file: File, map: &[u8], version: u32) -> Self {
        Self { source: Source::File(file), ..Self::find_chunks(map, version) }
    }

    pub fn in_memory(bytes: Vec<u8>, version: u32) -> Self {
        let found = Self::find_chunks(&bytes, version);
        Self { source: Source::Bytes(bytes), ..found }
    }

    fn find_chunks(bytes: &[u8], version: u32) -> Self {
        let index = read_index(bytes);
        let has_index = index.is_some();
        let mut chunks = index.unwrap_or_else(|| scan(bytes));
        let frames = chunks.iter().flat_map(|row| [row.offset, row.start, row.leans]);
        let mut starts = Vec::from_iter(frames.filter(|&offset| offset != 0));
        starts.sort();
        let tables = tables(chunks.extract_if(.., |row| row.is_stack_table).collect());
        chunks.sort_by_key(|row| (row.rank, row.ordinal));
        chunks.dedup_by_key(|row| (row.rank, row.ordinal));
        let mut firsts = Vec::new();
        for (place, row) in (0..).zip(&chunks) {
            firsts.resize(slot(row.rank.min(Some(Rank(MAX_RANKS)))) + 1, place);
        }
        let (source, len) = (Source::Bytes(Vec::new()), bytes.len() as u64);
        Self { source, len, version, chunks, tables, next_table: AtomicUsize::new(0), starts, firsts, has_index }
    }

    /// About what they would be in format 1.
    pub fn bytes_on_disk(&self) -> u64 {
        match self.source {
            Source::File(_) if self.version == 1 => self.len,
            Source::File(_) => self.len * COMPRESSION,
            Source::Bytes(_) => 0,
        }
    }

    /// The highest rank that has a chunk.
    pub fn last_rank(&self) -> Option<Rank> {
        self.chunks.last()?.rank
    }

    fn rows(&self, rank: Option<Rank>) -> &[IndexRow] {
        let first = |slot: usize| self.firsts.get(slot).map_or(self.chunks.len(), |&first| first as usize);
        &self.chunks[first(slot(rank))..first(slot(rank) + 1)]
    }

    /// About how many bytes the records of a full chunk take in a shard. All sizes of ranks are in those.
    fn chunk_bytes(&self) -> u64 {
        if self.version == 1 { 64 << 10 } else { CHUNK_WEIGHT as u64 }
    }

    /// The last chunk is taken as half full.
    pub fn bytes(&self, rank: Rank) -> u64 {
        (self.rows(Some(rank)).len() as u64 * self.chunk_bytes()).saturating_sub(self.chunk_bytes() / 2)
    }

    pub fn skippable_bytes(&self, rank: Rank) -> u64 {
        self.rows(Some(rank)).iter().rposition(|row| row.start != 0).unwrap_or(0) as u64 * self.chunk_bytes()
    }

    pub fn may_begin_late(&self, rank: Rank) -> bool {
        !self.has_index || self.rows(Some(rank)).first().is_some_and(|row| row.begins_late)
    }

    pub fn stretch(&self, rank: Option<Rank>, bytes: u64) -> Stretch {
        let rows = self.rows(rank);
        let whole_chunks = usize::try_from(bytes.div_ceil(self.chunk_bytes())).unwrap_or(usize::MAX);
        let from = rows[..rows.len().saturating_sub(whole_chunks)].iter().rposition(|row| row.start != 0);
        let piece = |row: &IndexRow| Piece { offset: row.offset, ordinal: row.ordinal.into(), ..Piece::default() };
        let pieces = rows[from.unwrap_or(0)..].iter().map(piece).collect();
        Stretch { pieces, first: from.map_or(0, |at| rows[at].ordinal.into()), is_tail: from.is_some() }
    }

    /// Gives records of one rank, or of the world, with a `lost` record for each hole.
    pub fn read(&self, rank: Option<Rank>, reading: Reading<'_>, sink: &mut impl Sink) {
        let (Reading { stretch, stacks, on_piece }, mut buffer) = (reading, Vec::new());
        let (mut plain, mut blocks) =
            (PlainReader::new(stacks, true), BlockReader::new(Some(self), stretch.pieces.len() > 1));
        let mut read = |tag, ordinal, offset, mut most: u64, sink: &mut _| {
            let run = self.elements(tag, (rank, ordinal), offset, &mut buffer)?;
            match self.version {
                1 => plain.read(run, &mut most, sink),
                _ => Decoder::new(run, stacks).read(&mut blocks, &mut most, sink),
            }
            Some(())
        };
        if stretch.is_tail {
            let row = self.rows(rank).iter().rfind(|row| u64::from(row.ordinal) == stretch.first);
            let start = row.and_then(|row| {
                read(LEANS, 0, row.leans, row.lasting_before, sink)?;
                read(START, stretch.first, row.start, u64::MAX, sink)
            });
            if start.is_none() {
                sink.entry(Entry::lost(format!("the checkpoint before chunk {} fails its checksum", stretch.first)));
            }
        }
        let last = stretch.pieces.last().map(|piece| piece.ordinal);
        for (&Piece { offset, ordinal, .. }, missing) in stretch.with_gaps() {
            if let Some(missing) = missing {
                sink.entry(Entry::lost(format!("chunk {missing} is missing or damaged")));
            }
            if read(CHUNK, ordinal, offset, u64::MAX, sink).is_none() {
                sink.entry(Entry::lost(format!("chunk {ordinal}, at byte {offset}, fails its checksum")));
            }
            on_piece(self.chunk_bytes() / if Some(ordinal) == last { 2 } else { 1 });
        }
    }

    fn read_table(&self, table: &Table, stacks: &Stacks) -> Vec<SharedStack> {
        let (mut buffer, mut reader) = (Vec::new(), TableReader { first: table.first, stacks: Vec::new() });
        for &offset in &table.offsets {
            if let Some(elements) = self.elements(STACK, (None, table.first.into()), offset, &mut buffer) {
                let mut blocks = BlockReader::new(None, false);
                Decoder::new(elements, stacks).read(&mut blocks, &mut { u64::MAX }, &mut reader);
                break;
            }
        }
        reader.stacks
    }

    /// The elements of the frame at `offset`, if it is whole and the one that is wanted.
    fn elements<'a>(
        &self,
        tag: &[u8; 7],
        (rank, ordinal): (Option<Rank>, u64),
        offset: u64,
        buffer: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let next = self.starts.get(self.starts.partition_point(|&start| start <= offset));
        let room = next.map_or(self.len, |&next| next.min(self.len)).saturating_sub(offset);
        let first = room.min(FIRST_READ) as usize;
        buffer.resize(first.max(buffer.len()), 0);
        self.source.read_at(offset, &mut buffer[..first])?;
        let head = buffer[..first].first_chunk().filter(|head| Frame::is_head_of(head, tag, rank, ordinal))?;
        let size = Some(Frame::size_of(head)).filter(|&size| size as u64 <= room)?;
        buffer.resize(size.max(buffer.len()), 0);
        self.source.read_at(offset + first as u64, &mut buffer[first..size.max(first)])?;
        Frame::parse(tag, &buffer[..size]).map(|frame| frame.elements)
    }
}

impl StackSource for TraceFile {
    #[inline]
    fn stack(&self, number: u64, stacks: &Stacks) -> Option<&SharedStack> {
        let table = self.tables[..self.tables.partition_point(|table| u64::from(table.first) <= number)].last()?;
        // Ranks need the same tables at the same time, so a thread reads the next one rather than wait for this.
        while table.stacks.get().is_none()
            && let Some(next) = self.tables.get(self.next_table.fetch_add(1, Relaxed))
        {
            next.stacks.get_or_init(|| self.read_table(next, stacks));
        }
        table.stacks.get_or_init(|| self.read_table(table, stacks)).get((number - u64::from(table.first)) as usize)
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
        let tag = if rest.starts_with(STACK) { STACK } else { CHUNK };
        if let Some(frame @ Frame { rank, ordinal, .. }) = Frame::parse(tag, rest) {
            rows.push(IndexRow {
                rank,
                ordinal,
                offset: offset as u64,
                is_stack_table: tag == STACK,
                ..IndexRow::default()
            });
            offset += frame.size();
        } else {
            let claimed = rest.first_chunk().filter(|head| head.starts_with(tag)).map(Frame::size_of);
            in_vain += claimed.filter(|&size| size <= rest.len()).unwrap_or(0);
            offset += 1;
        }
    }
    rows
}
