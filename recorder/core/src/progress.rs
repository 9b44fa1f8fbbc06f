//! Judges, group by group, whether the rank is stuck.

use std::collections::VecDeque;

use commtrace_schemas::shard::prefetch_after;
use commtrace_schemas::{Done, GraphId, OpKey, PgId};

use crate::WorldId;
use crate::groups::GroupState;
use crate::log::Log;
use crate::recorder::State;
use crate::threads::Blocker;

/// Something that completes on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Op(OpKey),
    Launch { graph: GraphId, world: WorldId, number: u64 },
}

/// What is on the device and not known to be complete.
///
/// It is kept in lanes, each in the order of issue: two for each group's counters, and one for each world's launches.
/// The job works at a lane's back and the polling thread at its front, so that they seldom touch the same memory.
#[derive(Default)]
pub(crate) struct Flights(Vec<VecDeque<(Subject, Flight)>>);

impl Subject {
    fn lane(self) -> usize {
        match self {
            Self::Op(key) => 3 * key.pg_id.index() + usize::from(key.is_p2p),
            Self::Launch { world, .. } => 3 * world.0 + 2,
        }
    }

    fn number(self) -> u64 {
        match self {
            Self::Op(key) => key.seq,
            Self::Launch { number, .. } => number,
        }
    }
}

pub(crate) struct Flight {
    /// Since when something has needed it to be complete.
    pub needed_ns: Option<u64>,
    /// Whether it is in the range of steps that are recorded.
    pub is_written: bool,
}

impl Flights {
    /// Its place in its lane, or else where it would go.
    #[inline]
    fn find(&self, subject: Subject) -> Result<usize, usize> {
        let (lane, number) = (self.0.get(subject.lane()).ok_or(0usize)?, subject.number());
        match lane.back().ok_or(0usize)?.0.number() {
            last if last < number => Err(lane.len()),
            last if last == number => Ok(lane.len() - 1),
            _ if lane[0].0 == subject => Ok(0),
            _ => lane.binary_search_by_key(&number, |(other, _)| other.number()),
        }
    }

    #[inline]
    pub fn add(&mut self, subject: Subject, flight: Flight) {
        if self.0.len() <= subject.lane() {
            self.0.resize_with(subject.lane() + 1, VecDeque::new);
        }
        let lane = &mut self.0[subject.lane()];
        if lane.back().is_none_or(|(last, _)| last.number() < subject.number()) {
            lane.push_back((subject, flight));
            return lane.back().into_iter().for_each(|last| prefetch_after(last));
        }
        self.insert(subject, flight);
    }

    #[cold]
    fn insert(&mut self, subject: Subject, flight: Flight) {
        if let Err(at) = self.find(subject) {
            self.0[subject.lane()].insert(at, (subject, flight));
        }
    }

    #[inline]
    pub fn need(&mut self, subject: Subject, now: u64) {
        if let Ok(at) = self.find(subject) {
            self.0[subject.lane()][at].1.needed_ns.get_or_insert(now);
        }
    }

    pub fn has(&self, subject: Subject) -> bool {
        self.find(subject).is_ok()
    }

    fn remove(&mut self, subject: Subject) -> Option<Flight> {
        let at = self.find(subject).ok()?;
        self.0[subject.lane()].remove(at).map(|(_, flight)| flight)
    }
}

impl GroupState {
    pub fn advance(&mut self, now: u64, log: &Log) {
        self.progress_ns = now;
        if let Some(shard) = log.shard(self.world) {
            shard.writer.status().add_progress(1);
        }
    }
}

impl State {
    /// Stops following `subject`, which has completed with these times, or of which the driver can say no more.
    pub fn land(&mut self, subject: Subject, times: Option<Done>, now: u64) {
        let Some((flight, times)) = self.flights.remove(subject).zip(times) else { return };
        let (world, mut done) = match subject {
            Subject::Op(key) => (self.groups[key.pg_id.index()].world, Done { key: Some(key), ..times }),
            Subject::Launch { world, number, .. } => (world, Done { launch: Some(number), ..times }),
        };
        self.tunings.add_to(&mut done);
        if flight.is_written {
            self.log.write(world, Some(now), &done.into());
        }
        for pg_id in self.graphs.groups_of(&subject) {
            self.groups[pg_id.index()].advance(now, &self.log);
        }
    }

    /// Each group of which the rank needs something, and since when. A group can come several times.
    fn outstanding(&self) -> impl Iterator<Item = (PgId, u64)> {
        let calls = self.threads.all_calls().filter_map(|call| Some((call.on.group()?, call.since_ns)));
        let draining = self.threads.all_calls().filter(|call| call.on == Blocker::Device);
        let draining_ns = draining.map(|call| call.since_ns).min();
        let flights = self
            .flights
            .0
            .iter()
            .flatten()
            .filter_map(move |(subject, it)| Some((subject, it.needed_ns.or(draining_ns)?)));
        let flights =
            flights.flat_map(|(subject, since)| self.graphs.groups_of(subject).iter().map(move |&id| (id, since)));
        // DDP can wait for these where the hook cannot see it, as in the first step of a static graph.
        let futures =
            self.passes.iter().flat_map(|pass| &pass.futures).map(|(ticket, since)| (ticket.key.pg_id, *since));
        calls.chain(flights).chain(futures.filter(|(pg_id, _)| self.groups[pg_id.index()].on_host))
    }

    /// Those of them that are of `world`, and neither idle nor in the background.
    pub fn awaited(&self, world: WorldId) -> impl Iterator<Item = (&GroupState, u64)> {
        let groups = self.outstanding().map(|(pg_id, since)| (&self.groups[pg_id.index()], since));
        groups.filter(move |(group, _)| group.world == world && !group.record.idle && !group.is_in_background)
    }

    /// The time since which some group of `world` that is neither idle nor in the background has owed the rank something and not moved.
    pub fn stuck_since(&self, world: WorldId) -> Option<u64> {
        self.awaited(world).map(|(group, since)| since.max(group.progress_ns)).min()
    }

    /// Whether the rank waits, and only on groups on which it is meant to.
    pub fn is_idling(&self) -> bool {
        let groups = self.outstanding().map(|(pg_id, _)| &self.groups[pg_id.index()]);
        let mut idle = groups.filter(|it| it.record.idle || !it.is_in_background).map(|it| it.record.idle).peekable();
        idle.peek().is_some() && idle.all(|idle| idle)
    }
}
