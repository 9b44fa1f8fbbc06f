//! Judges, group by group, whether the rank is stuck.

use commtrace_schemas::{Done, GraphId, OpKey, PgId};
use rustc_hash::FxHashMap;

use crate::WorldId;
use crate::groups::GroupState;
use crate::log::Log;
use crate::recorder::State;
use crate::threads::Blocker;

/// Something that completes on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Op(OpKey),
    Launch { graph: GraphId, world: WorldId, number: u64 },
}

/// What is on the device and not known to be complete.
#[derive(Default)]
pub(crate) struct Flights(FxHashMap<Subject, Flight>);

pub(crate) struct Flight {
    /// Since when something has needed it to be complete.
    pub needed_ns: Option<u64>,
    /// Whether it is in the range of steps that are recorded.
    pub is_written: bool,
}

impl Flights {
    pub fn add(&mut self, subject: Subject, flight: Flight) {
        self.0.entry(subject).or_insert(flight);
    }

    pub fn need(&mut self, subject: Subject, now: u64) {
        if let Some(flight) = self.0.get_mut(&subject) {
            flight.needed_ns.get_or_insert(now);
        }
    }

    pub fn has(&self, subject: Subject) -> bool {
        self.0.contains_key(&subject)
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
        let Some((flight, times)) = self.flights.0.remove(&subject).zip(times) else { return };
        let (world, done) = match subject {
            Subject::Op(key) => (self.groups[key.pg_id.index()].world, Done { key: Some(key), ..times }),
            Subject::Launch { world, number, .. } => (world, Done { launch: Some(number), ..times }),
        };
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
        let flights =
            self.flights.0.iter().filter_map(move |(subject, it)| Some((subject, it.needed_ns.or(draining_ns)?)));
        let flights =
            flights.flat_map(|(subject, since)| self.graphs.groups_of(subject).iter().map(move |&id| (id, since)));
        // DDP can wait for these where the hook cannot see it, as in the first step of a static graph.
        let futures =
            self.passes.iter().flat_map(|pass| &pass.futures).map(|(ticket, since)| (ticket.key.pg_id, *since));
        calls.chain(flights).chain(futures.filter(|(pg_id, _)| self.groups[pg_id.index()].on_host))
    }

    /// The time since which some group of `world` that is not idle has owed the rank something and not moved.
    pub fn stuck_since(&self, world: WorldId) -> Option<u64> {
        let groups = self.outstanding().map(|(pg_id, since)| (&self.groups[pg_id.index()], since));
        let watched = groups.filter(|(group, _)| group.world == world && !group.record.idle);
        watched.map(|(group, since)| since.max(group.progress_ns)).min()
    }

    /// Whether the rank waits, and only on groups on which it is meant to.
    pub fn is_idling(&self) -> bool {
        let mut idle = self.outstanding().map(|(pg_id, _)| self.groups[pg_id.index()].record.idle).peekable();
        idle.peek().is_some() && idle.all(|idle| idle)
    }
}
