//! Writes a trace file front to back, so that a pipe will do. Ranks are read and encoded on all cores, and the bytes do
//! not depend on how many there are.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::mpsc::{SyncSender, sync_channel};

use rustc_hash::FxHashMap;

use super::IndexRow;
use super::chunker::{Buffers, Chunker, Found, Output};
use super::frame::{CHUNK, FOOTER, Frame, INDEX, LEANS, SIGNATURE, STACK, START};
use super::stack_table::TableWriter;
use crate::block::Block;
use crate::rows::RowReader;
use crate::{EndState, Entry, FORMAT_VERSION, Rank, Trace};

/// A thread hands over ranks whole, unless one has more stored bytes than this.
const LONG_RANK: u64 = 32 << 20;
/// Then so many threads take turns, with so many chunks each.
const THREADS_FOR_LONG_RANKS: usize = 8;
const CHUNKS_A_TURN: usize = 16;
/// Short ranks are handed over together, up to so many stored bytes, since a hand-over costs more than such a rank.
const BATCH_BYTES: u64 = 2 << 20;
/// So many, if their size is not known.
const UNKNOWN_BATCH: u64 = 8;
/// Chunks are held back up to so many bytes, so that their new stacks can be compressed together and come before them.
const MOST_HELD: usize = 256 << 10;

/// What a trace file was found to hold as it was written.
#[derive(Debug, Default)]
pub struct Written {
    /// Over all ranks, graph launches expanded.
    pub ops: u64,
    /// By rank.
    pub ends: Vec<EndState>,
    /// The ranks whose records have a hole.
    pub holed: BTreeSet<Rank>,
    /// What a reader should be told about their records, in the order of the ranks.
    pub caveats: Vec<(Rank, String)>,
}

impl Written {
    /// Whether every rank ran to its end.
    pub fn is_finished(&self) -> bool {
        self.ends.iter().all(|&end| end == EndState::Finished)
    }
}

pub(crate) fn write(trace: &Trace, out: impl Write) -> io::Result<Written> {
    let mut writer = FileWriter::new(out)?;
    let (mut buffers, mut outputs) = (Buffers::default(), Vec::new());
    let mut world = Chunker::new(trace, None, &mut buffers, |output| outputs.push(output));
    world.record(Entry::untimed(trace.run.clone()));
    trace.groups.iter().for_each(|group| world.record(Entry::untimed(group.clone())));
    world.finish();
    outputs.into_iter().try_for_each(|output| writer.add(output))?;
    writer.flush()?;

    let (ranks, cores) = (trace.run.world_size as usize, rayon::current_num_threads());
    let longest = trace.ranks().map(|rank| trace.store.bytes(rank)).max().unwrap_or(0);
    let (threads, turn) =
        if longest > LONG_RANK { (THREADS_FOR_LONG_RANKS, CHUNKS_A_TURN) } else { (cores, usize::MAX) };
    let batch = (BATCH_BYTES.checked_div(longest).unwrap_or(UNKNOWN_BATCH) as usize).min(ranks / (8 * cores)).max(1);
    // These threads wait for their turns, which rayon's must not.
    let written = std::thread::scope(|scope| {
        let start = |first: usize| {
            let (sender, receiver) = sync_channel(1);
            let batches = (first * batch..ranks).step_by(threads * batch).map(move |it| it..ranks.min(it + batch));
            (scope.spawn(move || encode(trace, batches, turn, &sender)), receiver)
        };
        let (workers, receivers): (Vec<_>, Vec<_>) = (0..threads.min(ranks)).map(start).unzip();
        loop {
            let mut turns = receivers.iter().filter_map(|receiver| receiver.recv().ok()).peekable();
            if turns.peek().is_none() {
                break;
            }
            turns.flatten().try_for_each(|output| writer.add(output))?;
        }
        let mut all = Written { ends: vec![EndState::Unknown; ranks], ..Written::default() };
        for worker in workers {
            for (rank, found) in worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                (all.ops, all.ends[rank.index()]) = (all.ops.saturating_add(found.ops), found.end);
                all.holed.extend(found.has_hole.then_some(rank));
                all.caveats.extend(found.caveats.into_iter().map(|text| (rank, text)));
            }
        }
        all.caveats.sort_by_key(|&(rank, _)| rank);
        io::Result::Ok(all)
    })?;
    writer.finish().map(|()| written)
}

/// Sends each batch of ranks, in turns of at most `most` outputs.
fn encode(
    trace: &Trace,
    batches: impl Iterator<Item = Range<usize>>,
    most: usize,
    sender: &SyncSender<Vec<Output>>,
) -> Vec<(Rank, Found)> {
    let (mut written, mut buffers) = (Vec::new(), Buffers::default());
    for batch in batches {
        let mut turn = Vec::new();
        for rank in batch.map(|rank| Rank(rank as u32)) {
            let mut chunker = Chunker::new(trace, Some(rank), &mut buffers, |output| {
                if turn.len() == most {
                    let _ = sender.send(std::mem::take(&mut turn));
                }
                turn.push(output);
            });
            trace.read_rows(rank, &mut chunker);
            written.push((rank, chunker.finish()));
        }
        if sender.send(turn).is_err() {
            break;
        }
    }
    written
}

struct FileWriter<W> {
    out: W,
    offset: u64,
    index: Vec<IndexRow>,
    /// For each rank that has more to come, the places of its rows in the index.
    places: FxHashMap<Option<Rank>, Vec<usize>>,
    stacks: TableWriter,
    /// The `stack` values that have been written once, each with the number of its first stack.
    tables: Vec<(u32, Vec<u8>)>,
    /// Chunks that are not written yet, and the first of their rows. Those have offsets within these bytes.
    held: Vec<u8>,
    first_held: usize,
}

impl<W: Write> FileWriter<W> {
    fn new(out: W) -> io::Result<Self> {
        let (offset, index, places, stacks, tables, held, first_held) = Default::default();
        let mut writer = Self { out, offset, index, places, stacks, tables, held, first_held };
        writer.put(SIGNATURE)?;
        writer.put(&rmp_serde::to_vec(&FORMAT_VERSION).map_err(io::Error::other)?)?;
        Ok(writer)
    }

    fn add(&mut self, output: Output) -> io::Result<()> {
        match output {
            Output::Chunk(block, row) => {
                let (places, begins_late) = (self.places.entry(row.rank).or_default(), row.begins_late);
                places.push(self.index.len());
                let first = places[0];
                let frame = self.frame(CHUNK, row.rank, row.ordinal, &[block]);
                self.index.push(IndexRow { offset: self.held.len() as u64, begins_late: false, ..row });
                self.index[first].begins_late |= begins_late;
                self.held.extend(frame);
                if self.held.len() >= MOST_HELD {
                    self.flush()?;
                }
            }
            Output::Checkpoints { rank, leans, starts } => {
                let places = self.places.remove(&rank).unwrap_or_default();
                if starts.is_empty() {
                    return Ok(());
                }
                self.flush()?;
                let leans = self.frame(LEANS, rank, 0, &leans);
                let leans = self.put(&leans)?;
                for checkpoint in starts {
                    let start = self.frame(START, rank, checkpoint.ordinal, &[checkpoint.counts]);
                    let start = self.put(&start)?;
                    let row = &mut self.index[places[checkpoint.ordinal as usize]];
                    (row.start, row.leans, row.lasting_before) = (start, leans, checkpoint.lasting_before);
                }
            }
        }
        Ok(())
    }

    fn frame(&mut self, tag: &[u8; 7], rank: Option<Rank>, ordinal: u32, blocks: &[Block]) -> Vec<u8> {
        let mut elements = Vec::new();
        for block in blocks {
            block.write(&Vec::from_iter(block.stacks.iter().map(|frames| self.stacks.number(frames))), &mut elements);
        }
        Frame { rank, ordinal, elements: &elements }.to_bytes(tag, blocks.len() as u32)
    }

    /// Writes the new stacks, and then the chunks that were held back.
    fn flush(&mut self) -> io::Result<()> {
        let held_rows = self.first_held..self.index.len();
        for (first, block) in self.stacks.take_new() {
            let table = self.frame(STACK, None, first, &[block]);
            self.put_table(first, &table)?;
            self.tables.push((first, table));
        }
        let held = std::mem::take(&mut self.held);
        let start = self.put(&held)?;
        self.index[held_rows].iter_mut().for_each(|row| row.offset += start);
        self.first_held = self.index.len();
        Ok(())
    }

    fn put_table(&mut self, first: u32, table: &[u8]) -> io::Result<()> {
        let offset = self.put(table)?;
        self.index.push(IndexRow { ordinal: first, offset, is_stack_table: true, ..IndexRow::default() });
        Ok(())
    }

    fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        std::mem::take(&mut self.tables).iter().try_for_each(|(first, table)| self.put_table(*first, table))?;
        let mut rows = Vec::new();
        for row in &self.index {
            rmp_serde::encode::write(&mut rows, row).map_err(io::Error::other)?;
        }
        let index = Frame { rank: None, ordinal: 0, elements: &rows }.to_bytes(INDEX, self.index.len() as u32);
        let index_offset = self.put(&index)?;
        self.put(FOOTER)?;
        self.put(&index_offset.to_be_bytes())?;
        self.out.flush()
    }

    /// Returns where the bytes start.
    fn put(&mut self, bytes: &[u8]) -> io::Result<u64> {
        self.out.write_all(bytes)?;
        let end = self.offset + bytes.len() as u64;
        Ok(std::mem::replace(&mut self.offset, end))
    }
}
