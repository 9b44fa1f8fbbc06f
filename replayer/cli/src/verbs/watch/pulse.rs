//! What the headers of a world's shards say: who lives, and who stands still.
//!
//! Hosts' clocks may differ, so a rank's times are only compared with each other, and its silence is timed here.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use commtrace_schemas::folder::{World, worlds_for_tails, worlds_of};
use commtrace_schemas::shard::StatusView;
use commtrace_schemas::{Rank, Trace};
use rayon::prelude::*;

/// A rank stands still after this long. It has saved its stack by then, and a spool's copy has had two heartbeats.
pub(super) const STILL: Duration = Duration::from_millis(2500);
/// Each read is an open on the file server.
const HEADERS_A_SECOND: f64 = 1024.0;
/// The longest pause between two polls. A longer one was a stall of this process, and says nothing of the ranks.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

struct Beat {
    rank: Rank,
    status: StatusView,
    /// For how long its heartbeat has been seen to stand.
    silence: Duration,
    has_moved: bool,
    is_late: bool,
}

/// The ranks that have stood for [`STILL`] or more.
#[derive(Clone, Copy, Default)]
pub(super) struct Standstill {
    pub stuck: usize,
    pub silent: usize,
    pub idle: usize,
    /// Whether every rank is stuck or silent.
    pub holds_all: bool,
    /// Of the ranks that are stuck, the longest time.
    pub waited: Duration,
    /// Of the ranks that are silent, the shortest.
    pub silence: Duration,
    /// The longest wait, or for how long all ranks have been quiet, or silent.
    pub age: Duration,
    /// It changes when a rank joins or leaves it.
    pub identity: u64,
}

/// A rank that has not joined its world writes a shard now and then, which has no heartbeat.
pub(super) fn is_latecomers(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains("-late-pid"))
}

pub(super) struct Pulse {
    shards: BTreeMap<PathBuf, Beat>,
    polled: Instant,
}

impl Pulse {
    pub fn new() -> Self {
        Self { shards: BTreeMap::new(), polled: Instant::now() }
    }

    /// Takes in the shards that are new.
    pub fn add(&mut self, world: &World) {
        // Each rank has one, so a latecomer's goes when its own comes.
        let own = BTreeMap::from_iter(world.shards().map(|shard| (shard.header.rank, &shard.path)));
        self.shards.retain(|path, beat| own.get(&beat.rank).is_none_or(|own| *own == path));
        for shard in world.shards() {
            let (rank, status) = (shard.header.rank, shard.header.status);
            let new =
                Beat { rank, status, silence: Duration::ZERO, has_moved: false, is_late: is_latecomers(&shard.path) };
            self.shards.entry(shard.path.clone()).or_insert(new).rank = rank;
        }
    }

    pub fn poll(&mut self) {
        let pause = self.polled.elapsed();
        if pause < Duration::from_secs_f64(self.shards.len() as f64 / HEADERS_A_SECOND).min(LONGEST_PAUSE) {
            return;
        }
        self.polled = Instant::now();
        let was_silent = self.is_silent();
        let poll = |(path, beat): (&PathBuf, &mut Beat)| {
            let status = StatusView::read(path).unwrap_or(beat.status);
            let has_moved = status.heartbeat_ns != beat.status.heartbeat_ns && !beat.is_late;
            beat.silence = if has_moved { Duration::ZERO } else { beat.silence + pause.min(LONGEST_PAUSE) };
            (beat.status, beat.has_moved) = (status, beat.has_moved || has_moved);
        };
        Vec::from_iter(&mut self.shards).into_par_iter().with_min_len(64).for_each(poll);
        if was_silent && !self.is_silent() {
            // The folder is written again, and the other ranks' copies may be about to come.
            self.shards.values_mut().for_each(|beat| beat.silence = beat.silence.min(STILL));
        }
    }

    /// Whether every rank is.
    pub fn is_silent(&self) -> bool {
        self.joined().all(|beat| beat.silence >= STILL)
    }

    fn joined(&self) -> impl Iterator<Item = &Beat> {
        self.shards.values().filter(|beat| !beat.is_late)
    }

    pub fn paths(&self) -> impl ExactSizeIterator<Item = &PathBuf> {
        self.shards.keys()
    }

    pub fn has_moved(&self) -> bool {
        self.shards.values().any(|beat| beat.has_moved)
    }

    /// Whether the first shard has a heartbeat that no poll has seen.
    pub fn has_woken(&self) -> bool {
        let is_new = |(path, beat): (&PathBuf, &Beat)| {
            StatusView::read(path).is_some_and(|status| status.heartbeat_ns != beat.status.heartbeat_ns)
        };
        self.shards.first_key_value().is_some_and(is_new)
    }

    /// Completed, over all ranks.
    pub fn ops(&self) -> u64 {
        self.shards.values().fold(0, |sum, beat| sum.saturating_add(beat.status.progress))
    }

    /// Each rank with its shard and its completed ops.
    pub fn ranks(&self) -> impl Iterator<Item = (Rank, &PathBuf, u64)> {
        self.shards.iter().map(|(path, beat)| (beat.rank, path, beat.status.progress))
    }

    pub fn silent_ranks(&self) -> impl Iterator<Item = Rank> {
        self.joined().filter(|beat| beat.silence >= STILL).map(|beat| beat.rank)
    }

    pub fn standstill(&self) -> Standstill {
        let (mut all, mut hasher) = (Standstill::default(), DefaultHasher::new());
        let (mut silence, mut quiet) = (Duration::MAX, Duration::MAX);
        let long = |ns: Option<u64>| ns.map(Duration::from_nanos).filter(|&time| time >= STILL);
        for Beat { rank, status, silence: own, .. } in self.joined() {
            if *own >= STILL {
                (all.silent, silence) = (all.silent + 1, silence.min(*own));
                rank.hash(&mut hasher);
                continue;
            }
            if let Some(waited) = long(status.stuck_ns()) {
                (all.stuck, all.waited) = (all.stuck + 1, all.waited.max(waited));
                (rank, status.stuck_since_ns).hash(&mut hasher);
            }
            all.idle += usize::from(long(status.idle_ns()).is_some());
            quiet = quiet.min(long(status.quiet_ns().or(status.idle_ns())).unwrap_or_default());
        }
        let (ranks, silence, quiet) = (self.joined().count(), finite(silence), finite(quiet));
        (quiet.is_zero(), all.idle, self.shards.len()).hash(&mut hasher);
        Standstill {
            holds_all: all.stuck + all.silent == ranks,
            silence,
            // Ranks that have finished hold nobody up while the others work.
            age: if all.silent == ranks { silence } else { all.waited.max(quiet) },
            identity: hasher.finish(),
            ..all
        }
    }

    /// The world as it stands now, and the ranks whose processes run. `is_whole` is for a reader of more than tails.
    pub fn open(&self, paths: &[PathBuf], is_whole: bool) -> Option<(Trace, Vec<Rank>)> {
        let worlds = if is_whole { worlds_of(paths) } else { worlds_for_tails(paths) };
        let mut world = worlds.ok()?.into_iter().max_by_key(|world| world.shards().count())?;
        world.set_silences(|path: &Path| {
            let beat = self.shards.get(path).filter(|beat| beat.has_moved)?;
            Some(if beat.silence < STILL { Duration::ZERO } else { beat.silence })
        });
        let alive = world.shards().filter(|shard| shard.is_alive()).map(|shard| shard.header.rank).collect();
        Some((world.into(), alive))
    }

    pub fn open_all(&self, is_whole: bool) -> Option<(Trace, Vec<Rank>)> {
        self.open(&Vec::from_iter(self.paths().cloned()), is_whole)
    }
}

fn finite(time: Duration) -> Duration {
    if time == Duration::MAX { Duration::ZERO } else { time }
}
