//! The records that a rank writes for each of its calls.

use std::ops::Range;
use std::sync::Arc;

use commtrace_model::{Action, CallId, History, Instr, Issue, LaneId, Line, Plan, StepRange, StepWork, WaitCall};
use commtrace_schemas::{
    DestroyGroup, Entry, EventRecord, HostSync, NewGroup, Op, OpKey, Record, Step, StreamId, StreamWait, ThreadId, Wait,
};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

/// A clone is cheap, and has templates of its own.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CallRecords {
    runs: Runs,
    calls: Arc<[Call]>,
    /// The records of the calls that differ in more than their keys.
    templates: Vec<Vec<Entry>>,
    /// By lane. It is empty unless the job's marks say what its steps work on.
    marks: Vec<Marks>,
}

/// A lane's step marks, which come in their order, round after round.
#[derive(Clone, Serialize, Deserialize)]
struct Marks {
    steps: Arc<[Step]>,
    next: usize,
    /// The first of each later round.
    restart: usize,
}

impl Marks {
    fn of(history: &History, lane: LaneId, lines: &[Line], steps: StepRange, is_soak: bool) -> Self {
        let marks = history.steps[history.window(steps).1].iter().filter(|mark| mark.lane == lane);
        let steps = marks.map(|mark| StepWork::stated_in(mark.work, Step::default())).collect();
        let has_opening = lines.iter().any(|line| matches!(line.instr, Instr::FirstStep(_)));
        Self { steps, next: 0, restart: usize::from(has_opening && !is_soak) }
    }

    fn next(&mut self) -> Option<Step> {
        let at = if self.next < self.steps.len() { self.next } else { self.restart };
        self.next = at + 1;
        self.steps.get(at).cloned()
    }
}

#[derive(Serialize, Deserialize)]
struct Call {
    template: u32,
    /// In the first round.
    key: Option<OpKey>,
    /// How much the key's `seq` grows from one round to the next.
    stride: u64,
    returns: bool,
}

/// The runs of consecutive calls that a plan has: the ids of each, and the index of its first call among all.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Runs(Vec<(Range<usize>, usize)>);

impl Runs {
    /// Ids come in their order.
    fn push(&mut self, id: CallId, index: usize) {
        match self.0.last_mut() {
            Some((ids, _)) if ids.end == id.index() => ids.end += 1,
            _ => self.0.push((id.index()..id.index() + 1, index)),
        }
    }

    fn index(&self, id: CallId) -> Option<usize> {
        let (ids, first) = self.0.get(self.0.partition_point(|(ids, _)| ids.end <= id.index()))?;
        Some(first + id.index().checked_sub(ids.start)?)
    }
}

impl CallRecords {
    fn call(&self, id: CallId) -> &Call {
        &self.calls[self.runs.index(id).expect("a script has the records of all its calls")]
    }

    pub fn key_in(&self, call: CallId, round: u32) -> Option<OpKey> {
        let Call { key, stride, .. } = *self.call(call);
        key.map(|key| OpKey { seq: key.seq.wrapping_add(stride.wrapping_mul(round.into())), ..key })
    }

    /// Whether a `return` follows its records.
    pub fn returns(&self, call: CallId) -> bool {
        self.call(call).returns
    }

    /// The record of a lane's next step mark.
    pub fn next_step(&mut self, lane: LaneId, stream: StreamId) -> Step {
        let step = self.marks.get_mut(lane.index()).and_then(Marks::next).unwrap_or_default();
        Step { thread: ThreadId(lane.0), stream, ..step }
    }

    /// A call's records in a round. The keys are rewritten in place, so that no round allocates.
    pub fn in_round(&mut self, call: CallId, round: u32) -> &mut [Entry] {
        let (key, template) = (self.key_in(call, round), self.call(call).template);
        let entries = &mut self.templates[template as usize];
        for entry in entries.iter_mut() {
            match (&mut entry.record, key) {
                (Record::Op(op), Some(key)) => op.key = key,
                (Record::Wait(wait), _) => wait.key = key,
                _ => {}
            }
        }
        entries
    }
}

/// The records of each call in the plan. An op keeps its key, unless that was used before, as by an earlier launch. In a
/// soak each round is a trace of its own with the first one's keys, and each op has its own template, whose splits may
/// change.
pub(super) fn of(history: &History, plan: &Plan, steps: StepRange, is_soak: bool) -> CallRecords {
    let mut templates = IndexSet::<Vec<Record>, FxBuildHasher>::default();
    let (mut launches, mut launched) = (plan.program(history.rank).launches.iter().peekable(), Vec::new());
    let (mut last_seq, mut calls, mut runs) = (FxHashMap::<_, u64>::default(), Vec::<Call>::new(), Runs::default());
    for call in plan.selection.of(history).flat_map(|selected| history.calls.range(selected.calls)) {
        let (thread, stack, mut key) = (ThreadId(call.lane().0), call.stack(), None);
        let (pg_id, event) = (call.group().unwrap_or_default(), call.event().unwrap_or_default());
        let records: Vec<Record> = match *call.action() {
            Action::Issue(Issue { pg_id, is_p2p, stream, .. }) => {
                // Launches are in the order of their calls.
                launched.clear();
                while let Some(launch) = launches.next_if(|launch| launch.call <= call.id) {
                    launched.extend(launch.parts.iter().map(|part| part.op.index()));
                }
                launched.sort_unstable();
                let seq = last_seq.entry((pg_id, is_p2p)).or_default();
                *seq = call.key().map_or(0, |key| key.seq).max(seq.saturating_add(1));
                key = (!launched.is_empty()).then_some(OpKey { seq: *seq, is_p2p, pg_id });
                let key = key.filter(|_| is_soak).unwrap_or_default();
                let ops = history.op_records(call).filter(|(id, _)| launched.binary_search(&id.index()).is_ok());
                ops.map(|(_, op)| Op { key, stream, thread, graph: None, ..op }.into()).collect()
            }
            Action::Wait(WaitCall { blocks, stream, member, .. }) => {
                key = call.target_id().and_then(|target| calls[runs.index(target)?].key);
                key.iter().map(|_| Wait { blocks, stack, stream, thread, member, ..Wait::default() }.into()).collect()
            }
            Action::NewGroup => vec![NewGroup { pg_id, stack, thread }.into()],
            Action::DestroyGroup => vec![DestroyGroup { pg_id, stack, thread }.into()],
            Action::EventRecord { stream } => vec![EventRecord { event, stream, thread, graph: None }.into()],
            Action::StreamWait { stream } => vec![StreamWait { event, stream, thread, graph: None }.into()],
            // It is written when its time is spent, if it is.
            Action::Compute { .. } => Vec::new(),
            Action::HostSync { stream, .. } => vec![HostSync { stack, stream, thread, event: call.event() }.into()],
        };
        let returns = !records.is_empty() && !call.action().is_instant();
        runs.push(call.id, calls.len());
        calls.push(Call { template: templates.insert_full(records).0 as u32, key, stride: 0, returns });
    }
    for call in calls.iter_mut().filter(|_| !is_soak) {
        call.stride = call.key.map_or(0, |key| last_seq[&(key.pg_id, key.is_p2p)]);
    }
    let templates = templates.into_iter().map(|records| records.into_iter().map(Entry::untimed).collect());
    let lanes = plan.program(history.rank).lanes.iter().enumerate().take_while(|_| history.has_step_works());
    let marks = lanes.map(|(lane, lines)| Marks::of(history, LaneId::new(lane), lines, steps, is_soak)).collect();
    CallRecords { runs, calls: calls.into(), templates: templates.collect(), marks }
}
