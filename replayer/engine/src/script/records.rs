//! The records that a rank writes for each of its calls.

use commtrace_plan::{Action, CallId, History, Issue, Plan, WaitCall};
use commtrace_schemas::{
    DestroyGroup, Entry, EventRecord, HostSync, NewGroup, Op, OpKey, Record, StreamWait, ThreadId, Wait,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

/// The records of one call, as they are in the first round.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Logged {
    pub entries: Vec<Entry>,
    pub key: Option<OpKey>,
    /// How much the key's `seq` grows from one round to the next.
    pub stride: u64,
    /// Whether a `return` follows them.
    pub returns: bool,
}

impl Logged {
    pub fn key_in(&self, round: u32) -> Option<OpKey> {
        self.key.map(|key| OpKey { seq: key.seq.wrapping_add(self.stride.wrapping_mul(round.into())), ..key })
    }
}

/// The records of each call in the plan. An op keeps its key, unless that was used before, as by an earlier launch.
pub(super) fn log(history: &History, plan: &Plan) -> FxHashMap<CallId, Logged> {
    let launches = plan.program(history.rank).launches.iter();
    let launched: FxHashSet<_> = launches.flat_map(|it| it.parts.iter().map(|part| (it.call, part.op))).collect();
    let (mut last_seq, mut calls) = (FxHashMap::<_, u64>::default(), FxHashMap::<CallId, Logged>::default());
    for call in plan.selection.of(history).flat_map(|selected| history.calls.range(selected.calls)) {
        let (thread, stack, mut key) = (ThreadId(call.lane().0), call.stack(), None);
        let (pg_id, event) = (call.group().unwrap_or_default(), call.event().unwrap_or_default());
        let records: Vec<Record> = match *call.action() {
            Action::Issue(Issue { pg_id, is_p2p, stream, .. }) => {
                let seq = last_seq.entry((pg_id, is_p2p)).or_default();
                *seq = call.key().map_or(0, |key| key.seq).max(seq.saturating_add(1));
                let own = OpKey { seq: *seq, is_p2p, pg_id };
                let ops = history.op_records(call).filter(|&(id, _)| launched.contains(&(call.id, id)));
                let ops = Vec::from_iter(ops.map(|(_, op)| Op { key: own, stream, thread, graph: None, ..op }.into()));
                key = ops.first().map(|_| own);
                ops
            }
            Action::Wait(WaitCall { blocks, stream, member, .. }) => {
                key = call.target_id().and_then(|target| calls.get(&target)?.key);
                key.iter()
                    .map(|_| Wait { key, blocks, stack, stream, thread, member, ..Wait::default() }.into())
                    .collect()
            }
            Action::NewGroup => vec![NewGroup { pg_id, stack, thread }.into()],
            Action::DestroyGroup => vec![DestroyGroup { pg_id, stack, thread }.into()],
            Action::EventRecord { stream } => vec![EventRecord { event, stream, thread, graph: None }.into()],
            Action::StreamWait { stream } => vec![StreamWait { event, stream, thread, graph: None }.into()],
            // It is written when its time is spent, if it is.
            Action::Compute { .. } => Vec::new(),
            Action::HostSync { stream, .. } => vec![HostSync { stack, stream, thread, event: call.event() }.into()],
        };
        let (returns, entries) =
            (!records.is_empty() && !call.action().is_instant(), records.into_iter().map(Entry::untimed));
        calls.insert(call.id, Logged { entries: entries.collect(), key, stride: 0, returns });
    }
    for logged in calls.values_mut() {
        logged.stride = logged.key.map_or(0, |key| last_seq[&(key.pg_id, key.is_p2p)]);
    }
    calls
}
