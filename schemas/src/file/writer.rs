//! Writes a trace file front to back, so that a pipe will do. Ranks are read and encoded on all cores.

use std::io::{self, Write};
use std::sync::mpsc::{SyncSender, sync_channel};

use rustc_hash::FxHashMap;

use super::IndexRow;
use super::chunker::{Chunker, Output};
use super::frame::{FOOTER, Frame, INDEX, SIGNATURE};
use crate::{FORMAT_VERSION, Rank, Trace};

/// A thread hands over a rank whole, or in turn with the other threads so many chunks at a time.
const CHUNKS_A_TURN: usize = 16;

/// What a trace file was found to hold as it was written.
#[derive(Debug, Default)]
pub struct Written {
    /// Over all ranks, graph launches expanded.
    pub ops: u64,
    /// Each rank whose records have a hole, and why the first is there.
    pub holes: Vec<(Rank, String)>,
}

pub(crate) fn write(trace: &Trace, out: impl Write) -> io::Result<Written> {
    let mut writer = FileWriter { out, offset: 0, index: Vec::new(), places: FxHashMap::default() };
    writer.put(SIGNATURE)?;
    writer.put(&rmp_serde::to_vec(&FORMAT_VERSION).map_err(io::Error::other)?)?;
    let (mut chunker, mut world) = (Chunker::new(None), Vec::new());
    trace.world_entries().iter().for_each(|entry| chunker.push(entry, &mut |output| world.push(output)));
    chunker.finish(&mut |output| world.push(output));
    world.into_iter().try_for_each(|output| writer.add(output))?;

    // These threads wait for their turns, which rayon's must not.
    let threads = rayon::current_num_threads().min(trace.ranks().count());
    let written = std::thread::scope(|scope| {
        let start = |first| {
            let (sender, receiver) = sync_channel(2);
            (scope.spawn(move || encode(trace, trace.ranks().skip(first).step_by(threads), &sender)), receiver)
        };
        let (workers, receivers): (Vec<_>, Vec<_>) = (0..threads).map(start).unzip();
        loop {
            let mut turns = receivers.iter().filter_map(|receiver| receiver.recv().ok()).peekable();
            if turns.peek().is_none() {
                break;
            }
            turns.flatten().try_for_each(|output| writer.add(output))?;
        }
        let mut all = Written::default();
        for worker in workers {
            let Written { ops, holes } = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            all.ops += ops;
            all.holes.extend(holes);
        }
        all.holes.sort();
        io::Result::Ok(all)
    })?;
    writer.finish().map(|()| written)
}

fn encode(trace: &Trace, ranks: impl Iterator<Item = Rank>, sender: &SyncSender<Vec<Output>>) -> Written {
    let mut written = Written::default();
    for rank in ranks {
        let (mut chunker, mut turn) = (Chunker::new(Some(rank)), Vec::new());
        let mut put = |output| {
            if turn.len() == CHUNKS_A_TURN {
                let _ = sender.send(std::mem::take(&mut turn));
            }
            turn.push(output);
        };
        trace.for_each_record(rank, |entry| chunker.push(&entry, &mut put));
        written.ops += chunker.finish(&mut put);
        written.holes.extend(chunker.hole.map(|reason| (rank, reason)));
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
    /// For each rank, the places of its rows in the index.
    places: FxHashMap<Option<Rank>, Vec<usize>>,
}

impl<W: Write> FileWriter<W> {
    fn add(&mut self, output: Output) -> io::Result<()> {
        match output {
            Output::Chunk(frame, row) => {
                let (places, begins_late) = (self.places.entry(row.rank).or_default(), row.begins_late);
                places.push(self.index.len());
                let first = places[0];
                let offset = self.put(&frame)?;
                self.index.push(IndexRow { offset, begins_late: false, ..row });
                self.index[first].begins_late |= begins_late;
            }
            Output::Checkpoints { rank, leans, starts } => {
                let leans = self.put(&leans)?;
                for (checkpoint, frame) in starts {
                    let start = self.put(&frame)?;
                    let row = &mut self.index[self.places[&rank][checkpoint.ordinal as usize]];
                    (row.start, row.leans, row.lasting_before) = (start, leans, checkpoint.lasting_before);
                }
            }
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<()> {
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
