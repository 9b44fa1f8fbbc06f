//! The process's open shards, and what happens when one cannot be written.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::shard::{errno_of, now_ns};
use commtrace_schemas::{End, Process, Rank, Record, Unseen};

use crate::range::Phase;
use crate::shard::Shard;
use crate::timing::Progress;

/// One of the worlds that the process is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorldId(pub usize);

/// What the hot path must know of the log without locking it.
pub(crate) struct Switches {
    /// Whether the recorder has neither finished nor stopped.
    pub active: AtomicBool,
    /// Whether the job is in the range of steps that are recorded.
    pub in_range: AtomicBool,
}

pub(crate) struct Log {
    /// Indexed by `WorldId`. A closed shard leaves a hole.
    shards: Vec<Option<Shard>>,
    ranks: Vec<Rank>,
    processes: Vec<Process>,
    unseen: Vec<Unseen>,
    /// What every shard must define, also one that is opened later.
    definitions: Vec<Record>,
    switches: Arc<Switches>,
    /// When the job last entered or left a call.
    pub moved_ns: u64,
    /// How often it has done so.
    ticks: u64,
}

impl Log {
    pub fn new(switches: Arc<Switches>) -> Self {
        let (shards, ranks, processes, unseen, definitions) = Default::default();
        Self { shards, ranks, processes, unseen, definitions, switches, moved_ns: now_ns(), ticks: 0 }
    }

    pub fn open(&mut self, shard: Shard, rank: Rank, process: Process) -> WorldId {
        let world = WorldId(self.shards.len());
        self.shards.push(Some(shard));
        self.ranks.push(rank);
        self.processes.push(process);
        self.write_process(world);
        for record in self.definitions.clone() {
            self.write(world, None, &record);
        }
        self.moved_ns = now_ns();
        self.follow_range();
        world
    }

    pub fn mark_unseen(&mut self, calls: Unseen) {
        if !self.unseen.contains(&calls) {
            self.unseen.push(calls);
            self.worlds().for_each(|world| self.write_process(world));
        }
    }

    fn write_process(&mut self, world: WorldId) {
        let process = Process { unseen: self.unseen.clone(), ..self.processes[world.0].clone() };
        self.write(world, None, &process.into());
    }

    /// Takes in that a shard may have entered or left the range of steps.
    pub fn follow_range(&self) {
        self.switches.in_range.store(self.shards().any(|shard| shard.phase == Phase::Inside), Relaxed);
    }

    pub fn is_past_range(&self) -> bool {
        self.shards().next().is_some() && self.shards().all(|shard| shard.phase == Phase::After)
    }

    /// The time of a call that the job enters or leaves now. No two are the same.
    #[inline]
    pub fn tick(&mut self) -> u64 {
        (self.moved_ns, self.ticks) = (now_ns().max(self.moved_ns + 1), self.ticks + 1);
        self.moved_ns
    }

    #[inline]
    pub fn progress(&self) -> Progress {
        Progress { t_ns: self.moved_ns, ticks: self.ticks }
    }

    #[inline]
    pub fn is_in_range(&self) -> bool {
        self.switches.in_range.load(Relaxed)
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
            && let Err(error) = shard.write(t_ns, record)
        {
            let path = shard.writer.path().to_owned();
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

    pub fn shard(&self, world: WorldId) -> Option<&Shard> {
        self.shards[world.0].as_ref()
    }

    #[inline]
    pub fn shard_mut(&mut self, world: WorldId) -> Option<&mut Shard> {
        self.shards[world.0].as_mut()
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().flatten()
    }

    pub fn close(&mut self, world: WorldId, end: End) {
        if let Some(mut shard) = self.shards[world.0].take()
            && let Err(error) = shard.end(self.ranks[world.0], end)
        {
            self.fail(shard.writer.path(), &error);
        }
    }

    #[cold]
    pub fn fail(&mut self, path: &Path, error: &io::Error) {
        self.stop(&format!("cannot write to {}: {error}", path.display()), errno_of(error));
    }

    pub fn stop(&mut self, reason: &str, errno: i32) {
        if self.switches.active.swap(false, Relaxed) {
            warn(&format!("{reason}; the job goes on unrecorded"));
        }
        for shard in self.shards.iter_mut().filter_map(Option::take) {
            shard.writer.status().set_stopped(errno);
        }
    }
}

/// Tells whoever runs the job.
pub fn warn(text: &str) {
    // One write, so that the warnings of ranks that share a terminal stay whole.
    let _ = io::stderr().write_all(format!("commtrace: {text}\n").as_bytes());
}
