//! The records that a rank writes for each of its calls.

use commtrace_plan::{Action, CallId, History, Program};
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

/// The records of each call. An op keeps its key, unless that was used before, as by an earlier launch of its graph.
pub(super) fn log(history: &History, program: &Program) -> Vec<Logged> {
    let launched = program.launches.iter().flat_map(|launch| launch.parts.iter().map(|part| (launch.call, part.op)));
    let launched: FxHashSet<_> = launched.collect();
    let (mut last_seq, mut calls) = (FxHashMap::<_, u64>::default(), Vec::<Logged>::new());
    for (index, call) in history.calls.iter().enumerate() {
        let (thread, stack, mut key) = (ThreadId(call.lane.0), call.stack, None);
        let records: Vec<Record> = match call.action {
            Action::Issue(ref issue) => {
                let ops = issue.ops.iter().filter(|&&op| launched.contains(&(CallId::new(index), op)));
                let seq = last_seq.entry((issue.key.pg_id, issue.key.is_p2p)).or_default();
                *seq = issue.key.seq.max(seq.saturating_add(1));
                let (own, stream) = (OpKey { seq: *seq, ..issue.key }, issue.stream);
                key = ops.clone().next().map(|_| own);
                let ops = ops.map(|&op| history.op(op));
                ops.map(|op| Op { key: own, stream, thread, graph: None, ..op }.into()).collect()
            }
            Action::Wait(ref wait) => {
                key = wait.target.and_then(|target| calls[target.index()].key);
                let (blocks, stream, member) = (wait.blocks, wait.stream, wait.member);
                key.iter()
                    .map(|_| Wait { key, blocks, stack, stream, thread, member, ..Wait::default() }.into())
                    .collect()
            }
            Action::NewGroup(pg_id) => vec![NewGroup { pg_id, stack, thread }.into()],
            Action::DestroyGroup(pg_id) => vec![DestroyGroup { pg_id, stack, thread }.into()],
            Action::EventRecord { event, stream } => vec![EventRecord { event, stream, thread, graph: None }.into()],
            Action::StreamWait { event, stream } => vec![StreamWait { event, stream, thread, graph: None }.into()],
            // It is written when its time is spent, if it is.
            Action::Compute { .. } => Vec::new(),
            Action::HostSync { stream, event } => vec![HostSync { stack, stream, thread, event }.into()],
        };
        let returns = !records.is_empty() && !call.action.is_instant();
        calls.push(Logged { entries: records.into_iter().map(Entry::untimed).collect(), key, stride: 0, returns });
    }
    for logged in &mut calls {
        logged.stride = logged.key.map_or(0, |key| last_seq[&(key.pg_id, key.is_p2p)]);
    }
    calls
}
