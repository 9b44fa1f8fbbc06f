//! What the recorder does for calls that are seen inside NCCL, which tells some things only after the call.

use commtrace_schemas::{Done, OpKey, PgId, Rank, Source};
use rustc_hash::FxHashMap;

use crate::device::Stream;
use crate::{Recorder, Ticket, WorldId};

/// More than can be in flight. What is left beyond that belongs to ops that failed.
const MOST_TUNINGS: usize = 1 << 16;

/// The algorithm and protocol of the ops that have not completed yet.
#[derive(Default)]
pub(crate) struct Tunings(FxHashMap<OpKey, [Option<String>; 2]>);

impl Tunings {
    #[inline]
    pub fn add_to(&mut self, done: &mut Done) {
        if !self.0.is_empty() {
            [done.algorithm, done.protocol] = done.key.and_then(|key| self.0.remove(&key)).unwrap_or_default();
        }
    }
}

impl Recorder {
    /// The largest world that the process is in, which is where a communicator's other members are likeliest to be.
    pub fn largest_world(&self) -> Option<WorldId> {
        let log = &self.state().log;
        log.worlds().filter_map(|world| Some((log.shard(world)?.world_size, !world.0))).max().map(|it| WorldId(!it.1))
    }

    /// Says that the job makes direct calls on a communicator, which is otherwise left out of the trace. Returns
    /// whether that is news.
    pub fn mark_used(&self, pg_id: PgId) -> bool {
        self.redefine(pg_id, |group| group.seat.as_mut().is_some_and(|seat| !std::mem::replace(&mut seat.used, true)))
    }

    /// Follows a sync op, or a batch of them, that has just been put on the caller's stream.
    pub fn launched(&self, ticket: &mut Ticket) {
        if let Some(stream) = ticket.stream.filter(|_| std::mem::take(&mut ticket.needs_marker)) {
            let start = ticket.start.take();
            self.follow(ticket, start, stream, true);
        }
    }

    /// Follows an op that is complete once `stream` has done all that it holds, which may be more. It gets no times.
    pub fn launched_earlier(&self, ticket: Ticket, stream: Stream) {
        self.discard(stream, ticket.start);
        if !ticket.is_captured() {
            self.follow(&ticket, None, stream, true);
        }
    }

    /// Keeps NCCL's choices for an op's `done` record. Of a batch's, the first count.
    pub fn tuned(&self, key: OpKey, algorithm: Option<String>, protocol: Option<String>) {
        if self.is_in_range() && self.settings.driver.is_some() {
            let tunings = &mut self.state().tunings.0;
            if tunings.len() == MOST_TUNINGS {
                tunings.clear();
            }
            tunings.entry(key).or_insert([algorithm, protocol]);
        }
    }

    /// Writes the peer of an op that was written without one. `peer` is a rank within the group.
    pub fn peer_found(&self, ticket: &Ticket, member: Option<u32>, peer: Rank) {
        let state = &mut *self.state();
        let group = &state.groups[ticket.key.pg_id.index()];
        if let Some((peer, shard)) = group.global(peer).zip(state.log.shard(group.world)) {
            let mut source = Source { key: ticket.key, peer, member, graph: ticket.graph, ..Source::default() };
            shard.writer.tally().complete(&mut source);
            state.log.write(group.world, None, &source.into());
        }
    }
}
