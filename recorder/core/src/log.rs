//! The process's open shards, and what happens when one cannot be written.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::shard::{ShardWriter, Status, now_ns};
use commtrace_schemas::{End, Process, Rank, Record, Run};

/// One of the worlds that the process is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorldId(pub usize);

pub(crate) struct Log {
    /// Indexed by `WorldId`. A closed shard leaves a hole.
    shards: Vec<Option<ShardWriter>>,
    ranks: Vec<Rank>,
    /// What every shard must define, also one that is opened later.
    definitions: Vec<Record>,
    active: Arc<AtomicBool>,
    /// When the job last entered or left a call.
    pub moved_ns: u64,
}

impl Log {
    pub fn new(active: Arc<AtomicBool>) -> Self {
        Self { shards: Vec::new(), ranks: Vec::new(), definitions: Vec::new(), active, moved_ns: now_ns() }
    }

    pub fn open(&mut self, folder: &Path, run: &Run, rank: Rank, process: Process) -> Option<(WorldId, Status)> {
        if !self.active.load(Relaxed) {
            return None;
        }
        let shard = ShardWriter::create(folder, run, rank).map_err(|error| self.fail(folder, &error)).ok()?;
        let opened = (WorldId(self.shards.len()), shard.status().clone());
        self.shards.push(Some(shard));
        self.ranks.push(rank);
        for record in std::iter::once(process.into()).chain(self.definitions.clone()) {
            self.write(opened.0, None, &record);
        }
        self.moved_ns = now_ns();
        Some(opened)
    }

    /// The time of a call that the job enters or leaves now. No two are the same.
    pub fn tick(&mut self) -> u64 {
        self.moved_ns = now_ns().max(self.moved_ns + 1);
        self.moved_ns
    }

    /// Writes a call that belongs to no one world and never blocks, and returns its time.
    pub fn write_call(&mut self, record: &Record) -> u64 {
        let now = self.tick();
        self.write_everywhere(Some(now), record);
        now
    }

    pub fn rank(&self, world: WorldId) -> Rank {
        self.ranks[world.0]
    }

    pub fn write(&mut self, world: WorldId, t_ns: Option<u64>, record: &Record) {
        if let Some(shard) = &mut self.shards[world.0]
            && let Err(error) = shard.append(t_ns, record)
        {
            let path = shard.path().to_owned();
            self.fail(&path, &error);
        }
    }

    /// Writes what is true of the process rather than of one world.
    pub fn write_everywhere(&mut self, t_ns: Option<u64>, record: &Record) {
        self.worlds().for_each(|world| self.write(world, t_ns, record));
    }

    pub fn define(&mut self, record: impl Into<Record>) {
        let record = record.into();
        self.write_everywhere(None, &record);
        if let Record::Thread(thread) = &record {
            self.definitions.retain(|earlier| !matches!(earlier, Record::Thread(earlier) if earlier.id == thread.id));
        }
        self.definitions.push(record);
    }

    pub fn worlds(&self) -> impl Iterator<Item = WorldId> + use<> {
        (0..self.shards.len()).map(WorldId)
    }

    pub fn shard(&self, world: WorldId) -> Option<&ShardWriter> {
        self.shards[world.0].as_ref()
    }

    pub fn close(&mut self, world: WorldId, end: End) {
        self.write(world, Some(now_ns()), &end.into());
        if let Some(shard) = self.shards[world.0].take() {
            shard.status().set_stuck_since(None);
        }
    }

    fn fail(&mut self, path: &Path, error: &io::Error) {
        self.stop(&format!("cannot write to {}: {error}", path.display()), error.raw_os_error().unwrap_or(libc::EIO));
    }

    pub fn stop(&mut self, reason: &str, errno: i32) {
        if self.active.swap(false, Relaxed) {
            // One write, so that the warnings of ranks that share a terminal stay whole.
            let _ = io::stderr().write_all(format!("commtrace: {reason}; the job goes on unrecorded\n").as_bytes());
        }
        for shard in self.shards.iter_mut().filter_map(Option::take) {
            shard.status().set_stopped(errno);
            // Nobody will clear this later, and a supervisor would take it for a hang.
            shard.status().set_stuck_since(None);
        }
    }
}
