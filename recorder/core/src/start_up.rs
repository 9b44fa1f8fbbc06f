//! What creating and connecting communicators costs, in time and in device memory that torch's allocator never sees.
//!
//! NCCL does that work inside a call: an eager group's creation, a group's first collective, and the first send to or
//! receive from each peer.

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Communicator, PgId, Rank, ThreadId};
use rustc_hash::FxHashSet;

use crate::Recorder;
use crate::groups::GroupState;

/// What a group has been used for.
#[derive(Default)]
pub(crate) struct Used {
    for_collectives: bool,
    /// Each peer, by its rank within the group, and whether that was on a two-rank communicator.
    peers: FxHashSet<(Rank, bool)>,
}

/// Such a call, which a thread is in.
pub(crate) struct Connecting {
    thread: ThreadId,
    pg_id: PgId,
    peer: Option<Rank>,
    since_ns: u64,
    /// The device, and the bytes that were in use on it.
    memory: Option<(u32, u64)>,
}

impl GroupState {
    /// If an op is such a first use, the `peer` of its communicator's record.
    pub fn first_use(&mut self, peer: Option<Rank>, batched: bool) -> Option<Option<Rank>> {
        if self.on_host {
            return None;
        }
        let Some(peer) = peer else {
            return (!std::mem::replace(&mut self.used.for_collectives, true)).then_some(None);
        };
        let is_pair = !batched && self.record.has_pairs();
        self.used.peers.insert((peer, is_pair)).then(|| self.global(peer).filter(|_| is_pair))
    }
}

impl Recorder {
    pub(crate) fn begin_connecting(&self, thread: ThreadId, pg_id: PgId, peer: Option<Rank>, device: Option<u32>) {
        let memory = device.and_then(|device| Some((device, self.used_memory(device)?)));
        let connecting = &mut self.state().connecting;
        // The members of a batch are one call.
        if !connecting.iter().any(|call| (call.thread, call.pg_id) == (thread, pg_id)) {
            connecting.push(Connecting { thread, pg_id, peer, since_ns: now_ns(), memory });
        }
    }

    pub(crate) fn end_connecting(&self, thread: ThreadId, failed: bool) {
        let (now, calls) = (now_ns(), Vec::from_iter(self.state().connecting.extract_if(.., |it| it.thread == thread)));
        for Connecting { pg_id, peer, since_ns, memory, .. } in calls.into_iter().filter(|_| !failed) {
            let memory_bytes =
                memory.and_then(|(device, before)| Some(self.used_memory(device)?.saturating_sub(before)));
            let record = Communicator { pg_id, duration_ns: Some(now - since_ns), memory_bytes, peer };
            let state = &mut *self.state();
            state.log.write(state.groups[pg_id.index()].world, Some(now), &record.into());
        }
    }

    fn used_memory(&self, device: u32) -> Option<u64> {
        self.settings.driver.as_ref()?.used_memory(device)
    }
}
