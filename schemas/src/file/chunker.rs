//! Turns one rank's records into frames: its chunks, and for a long rank the checkpoints at which its tail can be read.

use super::IndexRow;
use super::frame::{CHUNK, Frame, LEANS, START};
use crate::stream::Encoder;
use crate::tally::Tally;
use crate::{Counts, Entry, Rank, Record};

/// A chunk is closed once it has this many bytes. It is what one flipped bit can cost.
pub(super) const CHUNK_BYTES: usize = 64 << 10;
/// A rank with fewer chunks gets no checkpoints.
const LONG_CHUNKS: u32 = 8;
/// A checkpoint must spare its reader so many times the bytes of the lasting records that it reads instead.
const WORTHWHILE: usize = 4;

/// Frames for the file.
pub(super) enum Output {
    /// A chunk, and its row without an offset.
    Chunk(Vec<u8>, IndexRow),
    /// A rank's last output, if it is long.
    Checkpoints { rank: Option<Rank>, leans: Vec<u8>, starts: Vec<(Checkpoint, Vec<u8>)> },
}

pub(super) struct Checkpoint {
    /// Of the chunk that follows it.
    pub ordinal: u32,
    pub lasting_before: u64,
    counts: Counts,
}

/// Records that have been encoded.
#[derive(Default)]
struct Elements {
    encoder: Encoder,
    bytes: Vec<u8>,
    count: u32,
}

impl Elements {
    fn push(&mut self, t_ns: Option<u64>, record: &Record) {
        self.encoder.encode(t_ns, record, &mut self.bytes);
        self.count += 1;
    }

    fn frame(&self, tag: &[u8; 7], rank: Option<Rank>, ordinal: u32) -> Vec<u8> {
        Frame { rank, ordinal, elements: &self.bytes }.to_bytes(tag, self.count)
    }
}

#[derive(Default)]
pub(super) struct Chunker {
    row: IndexRow,
    chunk: Elements,
    lasting: Elements,
    tally: Tally,
    checkpoints: Vec<Checkpoint>,
    has_begun: bool,
    /// Why the rank's first hole is there. Its counts are unknown from then on.
    pub hole: Option<String>,
    /// The ops before its first record.
    ops_before: u64,
}

impl Chunker {
    pub fn new(rank: Option<Rank>) -> Self {
        Self { row: IndexRow { rank, ..IndexRow::default() }, ..Self::default() }
    }

    pub fn push(&mut self, Entry { t_ns, record }: &Entry, put: &mut impl FnMut(Output)) {
        if self.chunk.bytes.len() >= CHUNK_BYTES {
            self.close_chunk(put);
            let is_worthwhile = self.row.ordinal as usize * CHUNK_BYTES >= WORTHWHILE * self.lasting.bytes.len();
            if is_worthwhile && self.row.rank.is_some() && self.hole.is_none() {
                self.add_checkpoint();
            }
        }
        self.chunk.push(*t_ns, record);
        if record.is_lasting() {
            self.row.lasting = true;
            self.lasting.push(*t_ns, record);
        }
        match record {
            Record::Counts(_) if self.has_begun => return,
            Record::Counts(counts) => {
                (self.has_begun, self.row.begins_late, self.ops_before) = (true, true, counts.ops())
            }
            Record::Lost(lost) => drop(self.hole.get_or_insert_with(|| lost.reason.clone())),
            _ => self.has_begun |= record.is_counted(),
        }
        self.tally.observe_at(*t_ns, record);
    }

    /// Gives what is left, and returns how many ops the rank's records hold.
    pub fn finish(&mut self, put: &mut impl FnMut(Output)) -> u64 {
        self.close_chunk(put);
        let rank = self.row.rank;
        if self.row.ordinal >= LONG_CHUNKS && !self.checkpoints.is_empty() {
            let start = |mut checkpoint: Checkpoint| {
                let mut elements = Elements::default();
                elements.push(None, &std::mem::take(&mut checkpoint.counts).into());
                let frame = elements.frame(START, rank, checkpoint.ordinal);
                (checkpoint, frame)
            };
            let starts = self.checkpoints.drain(..).map(start).collect();
            put(Output::Checkpoints { rank, leans: self.lasting.frame(LEANS, rank, 0), starts });
        }
        self.tally.counts().ops().saturating_sub(self.ops_before)
    }

    fn close_chunk(&mut self, put: &mut impl FnMut(Output)) {
        let next = IndexRow { rank: self.row.rank, ordinal: self.row.ordinal + 1, ..IndexRow::default() };
        let row = std::mem::replace(&mut self.row, next);
        put(Output::Chunk(self.chunk.frame(CHUNK, row.rank, row.ordinal), row));
        self.chunk.bytes.clear();
        (self.chunk.encoder, self.chunk.count) = Default::default();
    }

    /// The older the checkpoints, the further apart they are kept: a tail is then at most twice as long as it need be.
    fn add_checkpoint(&mut self) {
        let now = self.row.ordinal;
        self.checkpoints.retain(|old| (now - old.ordinal).ilog2() <= old.ordinal.trailing_zeros() + 1);
        let lasting_before = self.lasting.count.into();
        self.checkpoints.push(Checkpoint { ordinal: now, lasting_before, counts: self.tally.counts() });
    }
}
