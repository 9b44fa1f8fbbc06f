//! Turns one rank's records into blocks: its chunks, and for a long rank the checkpoints at which its tail can be read.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::IndexRow;
use crate::block::{Block, BlockWriter, may_be_shared, may_be_template};
use crate::digest::is_pairwise;
use crate::rows::{self, RowReader};
use crate::stream::Encoder;
use crate::tally::Tally;
use crate::{EndState, Entry, Frame, Lost, Rank, Record, Stack, StackId, Trace, credentials};

/// A chunk is closed once its records weigh this much, as 8,192 rows do. It is what one flipped bit can cost.
pub(super) const CHUNK_WEIGHT: usize = 128 << 10;
/// A rank with fewer chunks gets no checkpoints.
const LONG_CHUNKS: u32 = 4;
/// A checkpoint must spare its reader so many times the weight of the lasting records that it reads instead.
const WORTHWHILE: usize = 4;

/// Blocks for the file.
pub(super) enum Output {
    /// A chunk, and its row without an offset.
    Chunk(Block, IndexRow),
    /// A rank's last output. It has none unless it is long.
    Checkpoints { rank: Option<Rank>, leans: Vec<Block>, starts: Vec<Checkpoint> },
}

pub(super) struct Checkpoint {
    /// Of the chunk that follows it.
    pub ordinal: u32,
    pub lasting_before: u64,
    pub counts: Block,
}

/// What a rank's records were found to hold.
#[derive(Default)]
pub(super) struct Found {
    pub ops: u64,
    /// Its counts and its end are unknown from then on.
    pub has_hole: bool,
    pub end: EndState,
    pub caveats: Vec<String>,
}

impl Found {
    fn add(&mut self, record: &Record) {
        let caveat = match record {
            _ if self.has_hole => None,
            Record::Note(note) => Some(note.text.clone()),
            Record::Lost(lost) => Some(Lost::caveat(&lost.reason)),
            Record::End(end) if end.is_end_of_range() => return self.end = EndState::Finished,
            Record::End(end) => {
                self.end = end.state;
                end.caveat(&self.caveats)
            }
            _ => None,
        };
        self.has_hole |= matches!(record, Record::Lost(_));
        self.caveats.extend(caveat.map(credentials::stripped_message));
    }
}

/// The second copies of a rank's lasting records.
#[derive(Default)]
struct Lasting {
    writer: BlockWriter,
    blocks: Vec<Block>,
    count: u64,
}

struct Template {
    /// As it was given.
    blank: Record,
    /// With the values of its last row.
    filled: Record,
    is_lasting: bool,
    is_stored_whole: bool,
}

/// What a thread keeps from one rank to the next.
#[derive(Default)]
pub(super) struct Buffers {
    chunk: BlockWriter,
    lasting: Lasting,
    templates: Vec<Template>,
    /// The places of those, by their bytes.
    places: FxHashMap<Box<[u8]>, usize>,
    bytes: Vec<u8>,
}

pub(super) struct Chunker<'a, F> {
    buffers: &'a mut Buffers,
    trace: &'a Trace,
    put: F,
    row: IndexRow,
    tally: Tally,
    checkpoints: Vec<Checkpoint>,
    has_begun: bool,
    found: Found,
    /// The ops before its first record.
    ops_before: u64,
}

impl<F: FnMut(Output)> RowReader for Chunker<'_, F> {
    type Template = usize;

    fn template(&mut self, record: &Record) -> usize {
        if let (Record::Op(op), Some(rank)) = (record, self.row.rank)
            && let Some(group) = is_pairwise(op).then(|| self.trace.group(op.key.pg_id)).flatten()
        {
            self.tally.join(group, rank);
        }
        let Buffers { templates, places, bytes, .. } = self.buffers;
        bytes.clear();
        Encoder::default().encode(None, record, bytes);
        places.get(&bytes[..]).copied().unwrap_or_else(|| {
            let (is_lasting, is_stored_whole) = (record.is_lasting(), !may_be_template(record));
            templates.push(Template { blank: record.clone(), filled: record.clone(), is_lasting, is_stored_whole });
            *places.entry(bytes[..].into()).or_insert(templates.len() - 1)
        })
    }

    #[inline(always)]
    fn row(&mut self, number: usize, t_ns: Option<u64>, values: &[u64]) {
        let Template { blank, is_lasting, is_stored_whole, .. } = &self.buffers.templates[number];
        if *is_stored_whole {
            return self.record(Entry { t_ns, record: rows::join(blank, values) });
        }
        self.add(*is_lasting, |writer, templates| writer.row(number, &templates[number].blank, t_ns, values));
        let record = &mut self.buffers.templates[number].filled;
        match record {
            Record::Op(_) => rows::fill(record, values),
            Record::Return(_) | Record::Done(_) | Record::Waited(_) | Record::Reached(_) => return,
            _ => {}
        }
        self.has_begun = self.has_begun || record.is_counted();
        self.tally.observe_at(t_ns, record);
    }

    fn stack(&mut self, id: StackId, frames: &Arc<[Frame]>) {
        self.timed_stack(None, id, frames);
    }

    fn timed_stack(&mut self, t_ns: Option<u64>, id: StackId, frames: &Arc<[Frame]>) {
        if may_be_shared(frames) {
            self.add(true, |writer, _| writer.stack(t_ns, id, frames));
        } else {
            self.record(Entry { t_ns, record: Stack { id, frames: frames.to_vec() }.into() });
        }
    }

    fn record(&mut self, Entry { t_ns, record }: Entry) {
        self.add(record.is_lasting() && self.row.rank.is_some(), |writer, _| writer.whole(t_ns, &record));
        match &record {
            Record::Counts(_) if self.has_begun => return,
            Record::Counts(counts) => {
                (self.has_begun, self.row.begins_late, self.ops_before) = (true, true, counts.ops())
            }
            _ => self.has_begun |= record.is_counted(),
        }
        self.found.add(&record);
        self.tally.observe_at(t_ns, &record);
    }

    fn forget_templates(&mut self) {
        let Buffers { chunk, lasting, templates, places, .. } = self.buffers;
        templates.clear();
        places.clear();
        chunk.forget_templates();
        lasting.writer.forget_templates();
    }
}

impl<'a, F: FnMut(Output)> Chunker<'a, F> {
    pub fn new(trace: &'a Trace, rank: Option<Rank>, buffers: &'a mut Buffers, put: F) -> Self {
        let (tally, checkpoints, has_begun, found, ops_before) = Default::default();
        let row = IndexRow { rank, ..IndexRow::default() };
        Self { buffers, trace, put, row, tally, checkpoints, has_begun, found, ops_before }
    }

    /// Has `write` add a record to the chunk, and to the lasting records if it is one.
    #[inline(always)]
    fn add(&mut self, is_lasting: bool, write: impl Fn(&mut BlockWriter, &[Template])) {
        if self.buffers.chunk.weight() >= CHUNK_WEIGHT {
            self.close_chunk();
            self.add_checkpoint();
        }
        let Buffers { chunk, lasting, templates, .. } = self.buffers;
        write(chunk, templates);
        if is_lasting {
            if lasting.writer.weight() >= CHUNK_WEIGHT {
                lasting.blocks.push(lasting.writer.finish());
            }
            write(&mut lasting.writer, templates);
            (self.row.lasting, lasting.count) = (true, lasting.count + 1);
        }
    }

    /// Gives what is left.
    pub fn finish(mut self) -> Found {
        self.close_chunk();
        let Lasting { writer, blocks, count } = &mut self.buffers.lasting;
        let starts = if self.row.ordinal >= LONG_CHUNKS { std::mem::take(&mut self.checkpoints) } else { Vec::new() };
        let leans = if starts.is_empty() { Vec::new() } else { blocks.drain(..).chain([writer.finish()]).collect() };
        (self.put)(Output::Checkpoints { rank: self.row.rank, leans, starts });
        writer.clear();
        (*blocks, *count) = Default::default();
        self.forget_templates();
        Found { ops: self.tally.counts().ops().saturating_sub(self.ops_before), ..self.found }
    }

    #[inline(never)]
    fn close_chunk(&mut self) {
        let next = IndexRow { rank: self.row.rank, ordinal: self.row.ordinal + 1, ..IndexRow::default() };
        (self.put)(Output::Chunk(self.buffers.chunk.finish(), std::mem::replace(&mut self.row, next)));
    }

    /// The older the checkpoints, the further apart they are kept: a tail is then at most twice as long as it need be.
    #[inline(never)]
    fn add_checkpoint(&mut self) {
        let (now, Buffers { chunk, lasting, .. }) = (self.row.ordinal, &mut *self.buffers);
        let lasting_weight = lasting.blocks.len() * CHUNK_WEIGHT + lasting.writer.weight();
        if now as usize * CHUNK_WEIGHT < WORTHWHILE * lasting_weight || self.row.rank.is_none() || self.found.has_hole {
            return;
        }
        self.checkpoints.retain(|old| (now - old.ordinal).ilog2() <= old.ordinal.trailing_zeros() + 1);

        chunk.whole(None, &self.tally.counts().into());
        self.checkpoints.push(Checkpoint { ordinal: now, lasting_before: lasting.count, counts: chunk.finish() });
    }
}
