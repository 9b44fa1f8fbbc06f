//! Reads one rank's records into its history. This is where a wait finds its op.

use commtrace_schemas::{
    Done, End, EndState, Entry, GraphId, GraphLaunch, Op, OpKey, Rank, Reached, Record, StackId, StepSource, StreamId,
    ThreadId, Waited,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::{Action, Call, Completion, GraphRun, History, Issue, Return, Seen, StepMark, WaitCall, steps};
use crate::{CallId, LaneId, OpId};

pub(super) fn read(rank: Rank, entries: Vec<Entry>) -> History {
    let mut reader = Reader::default();
    reader.history.rank = rank;
    reader.lanes.insert(ThreadId(0), LaneId(0));
    for Entry { t_ns, record } in entries {
        if let Record::Lost(lost) = record {
            let reason = format!("its records are cut off: {}", lost.reason);
            reader.history.notes.push(reason.clone());
            reader.history.end = End::unknown(reason);
            break;
        }
        reader.add(t_ns, record);
    }
    steps::settle(&mut reader.history, reader.marks);
    reader.history
}

#[derive(Default)]
struct Reader {
    history: History,
    by_key: FxHashMap<OpKey, CallId>,
    captured_keys: FxHashSet<OpKey>,
    graphs: FxHashMap<GraphId, Graph>,
    /// The calls of each graph launch.
    launches: Vec<std::ops::Range<usize>>,
    callers: FxHashMap<ThreadId, ThreadId>,
    lanes: FxHashMap<ThreadId, LaneId>,
    /// The calls that each thread has entered since it last returned.
    open: FxHashMap<ThreadId, Vec<usize>>,
    /// Each thread's last call, if more members of a batch may join it.
    batches: FxHashMap<ThreadId, usize>,
    marks: Vec<(StepSource, StepMark)>,
    /// The waits that a `waited` record may yet speak of.
    untimed_waits: FxHashMap<OpKey, SmallVec<[CallId; 2]>>,
}

#[derive(Default)]
struct Graph {
    stream: Option<StreamId>,
    body: Vec<(Action, Option<StackId>)>,
}

impl Reader {
    fn add(&mut self, t_ns: Option<u64>, record: Record) {
        let (action, thread, stack, graph) = match record {
            Record::Op(op) => return self.add_op(t_ns, op),
            Record::GraphLaunch(launch) => return self.launch_graph(t_ns, launch),
            Record::Wait(wait) => {
                let (key, member, stream, blocks) = (wait.key, wait.member, wait.stream, wait.blocks);
                let call = WaitCall { key, target: None, member, stream, blocks, by_future: wait.by_future };
                (Action::Wait(call), wait.thread, wait.stack, wait.graph)
            }
            Record::NewGroup(call) => (Action::NewGroup(call.pg_id), call.thread, call.stack, None),
            Record::DestroyGroup(call) => (Action::DestroyGroup(call.pg_id), call.thread, call.stack, None),
            Record::EventRecord(call) => {
                (Action::EventRecord { event: call.event, stream: call.stream }, call.thread, None, call.graph)
            }
            Record::StreamWait(call) => {
                (Action::StreamWait { event: call.event, stream: call.stream }, call.thread, None, call.graph)
            }
            Record::Compute(call) => {
                (Action::Compute { stream: call.stream, duration_ns: call.duration_ns }, call.thread, None, None)
            }
            Record::HostSync(call) => {
                (Action::HostSync { stream: call.stream, event: call.event }, call.thread, call.stack, None)
            }
            other => return self.add_fact(t_ns, other),
        };
        match graph {
            Some(graph) => self.graphs.entry(graph).or_default().body.push((action, stack)),
            None => self.push(action, thread, t_ns, stack, None),
        }
    }

    /// Takes in a record that is no call.
    fn add_fact(&mut self, t_ns: Option<u64>, record: Record) {
        let history = &mut self.history;
        match record {
            Record::Process(process) => history.process = process,
            Record::Device(device) => history.device = Some(device),
            Record::Stack(stack) => drop(history.stacks.insert(stack.id, stack)),
            Record::Thread(thread) => drop(self.callers.insert(thread.id, thread.caller.unwrap_or(thread.id))),
            Record::Note(note) if !history.notes.contains(&note.text) => history.notes.push(note.text),
            Record::GraphCapture(capture) => {
                self.graphs.insert(capture.graph, Graph { stream: Some(capture.stream), body: Vec::new() });
            }
            Record::Return(back) => {
                for index in self.open.entry(back.thread).or_default().drain(..) {
                    history.calls[index].returned =
                        if back.failed { Return::Failed(t_ns) } else { Return::Returned(t_ns) };
                }
            }
            Record::Step(step) => {
                let (calls, lane) = (history.calls.len(), self.lane(step.thread));
                let mark = StepMark { calls, lane, t_ns, stream: step.stream, seen: Seen::Never };
                self.marks.push((step.source, mark));
            }
            Record::Done(done) => self.complete(&done),
            Record::Waited(waited) => drop(self.time_wait(&waited)),
            Record::Reached(reached) => self.time_call(&reached),
            Record::Stream(stream) if stream.priority != 0 => _ = history.priorities.insert(stream.id, stream.priority),
            Record::Clock(clock) => history.clocks.push((t_ns, clock)),
            Record::Source(source) => {
                let issue = self.by_key.get(&source.key).and_then(|&call| history.call(call).issue());
                if let Some(&op) = issue.and_then(|issue| issue.ops.get(source.member.unwrap_or(0) as usize)) {
                    history.ops[op.index()].peer.get_or_insert(source.peer);
                }
            }
            Record::Communicator(communicator) => history.communicators.push((t_ns, communicator)),
            Record::Stall(stall) => history.stall = Some(stall),
            Record::End(end) => {
                history.stall.take_if(|_| end.state == EndState::Finished);
                (history.end, history.end_ns) = (end, t_ns);
            }
            _ => {}
        }
    }

    fn add_op(&mut self, t_ns: Option<u64>, op: Op) {
        let id = OpId::new(self.history.ops.len());
        let Op { key, stream, thread, stack, graph, .. } = op;
        self.history.ops.push(op);
        let alone = Action::Issue(Issue { key, ops: smallvec![id], stream, done: None });
        if let Some(graph) = graph {
            self.captured_keys.insert(key);
            let body = &mut self.graphs.entry(graph).or_default().body;
            if !body.last_mut().is_some_and(|(last, _)| join(last, key, id)) {
                body.push((alone, stack));
            }
            return;
        }
        match self.batches.get(&thread) {
            Some(&index) if join(&mut self.history.calls[index].action, key, id) => {
                self.history.calls[index].returned = Return::Open;
                self.open.entry(thread).or_default().push(index);
            }
            _ => {
                self.push(alone, thread, t_ns, stack, None);
                self.batches.insert(thread, self.history.calls.len() - 1);
            }
        }
    }

    fn launch_graph(&mut self, t_ns: Option<u64>, launch: GraphLaunch) {
        let number = self.launches.len() as u64 + 1;
        let run = GraphRun { graph: launch.graph, number, stack: launch.stack, stream: launch.stream };
        let start = self.history.calls.len();
        if let Some(graph) = self.graphs.remove(&launch.graph) {
            let captured_on = graph.stream.or_else(|| graph.body.first()?.0.stream());
            for (mut action, stack) in graph.body.iter().cloned() {
                if let Some(stream) = stream_of(&mut action).filter(|stream| Some(**stream) == captured_on) {
                    *stream = launch.stream;
                }
                self.push(action, launch.thread, t_ns, stack, Some(run));
            }
            self.graphs.insert(launch.graph, graph);
        } else {
            let text = format!("it launches graph {}, whose capture is not in the trace", launch.graph);
            self.add_fact(t_ns, commtrace_schemas::Note { text }.into());
        }
        self.launches.push(start..self.history.calls.len());
        self.history.graph_runs.push(None);
    }

    fn push(
        &mut self,
        mut action: Action,
        thread: ThreadId,
        t_ns: Option<u64>,
        stack: Option<StackId>,
        run: Option<GraphRun>,
    ) {
        let index = self.history.calls.len();
        match &mut action {
            Action::Issue(issue) => drop(self.by_key.insert(issue.key, CallId::new(index))),
            Action::Wait(wait) => {
                wait.target = wait.key.and_then(|key| self.by_key.get(&key).copied());
                // The op has been captured and has not run, so there is nothing to wait for.
                if wait.target.is_none() && wait.key.is_some_and(|key| self.captured_keys.contains(&key)) {
                    return;
                }
                if let Some(key) = wait.key.filter(|_| run.is_none()) {
                    self.untimed_waits.entry(key).or_default().push(CallId::new(index));
                }
            }
            _ => {}
        }
        let instant = action.is_instant() && run.is_none();
        if !instant {
            self.open.entry(thread).or_default().push(index);
            self.batches.remove(&thread);
        }
        let (lane, returned) = (self.lane(thread), if instant { Return::Returned(t_ns) } else { Return::Open });
        self.history.stall = None;
        self.history.calls.push(Call { action, lane, t_ns, returned, stack, graph_run: run, seen: Seen::Never });
    }

    fn complete(&mut self, done: &Done) {
        let number = done.launch.and_then(|number| usize::try_from(number.checked_sub(1)?).ok());
        let whole = Completion { done_ns: done.done_ns, duration_ns: done.duration_ns, queued_ns: done.queued_ns };
        if let Some(run) = number.filter(|_| done.key.is_none()).and_then(|at| self.history.graph_runs.get_mut(at)) {
            *run = Some(whole);
        }
        // A whole launch's duration is not that of any op in it.
        let this =
            if done.key.is_some() { whole } else { Completion { done_ns: done.done_ns, ..Completion::default() } };
        let launch = number.and_then(|at| self.launches.get(at));
        let by_key = || done.key.and_then(|key| self.by_key.get(&key)).map(|call| call.index()..call.index() + 1);
        for call in &mut self.history.calls[launch.cloned().or_else(by_key).unwrap_or_default()] {
            if let Action::Issue(issue) = &mut call.action
                && done.key.is_none_or(|key| key == issue.key)
            {
                issue.done =
                    Some(issue.done.map_or(this, |other| if done.key.is_some() { other.joined(this) } else { other }));
            }
        }
    }

    fn time_wait(&mut self, waited: &Waited) -> Option<()> {
        let (key, mut waits) = self.untimed_waits.remove_entry(&waited.key?)?;
        self.history.calls[waits.remove(0).index()].seen = waited.reached_ns.map_or(Seen::Never, Seen::Reaching);
        self.untimed_waits.extend((!waits.is_empty()).then_some((key, waits)));
        Some(())
    }

    fn time_call(&mut self, &Reached { call_ns, lag_ns, passed }: &Reached) {
        let seen = if passed { Seen::Past } else { Seen::Reaching }(call_ns.saturating_add(lag_ns));
        if let Ok(at) = self.history.calls.binary_search_by_key(&Some(call_ns), |call| call.t_ns) {
            self.history.calls[at].seen = seen;
        } else if let Ok(at) = self.marks.binary_search_by_key(&Some(call_ns), |(_, mark)| mark.t_ns) {
            self.marks[at].1.seen = seen;
        }
    }

    fn lane(&mut self, thread: ThreadId) -> LaneId {
        let next = LaneId::new(self.lanes.len());
        *self.lanes.entry(self.callers.get(&thread).copied().unwrap_or(thread)).or_insert(next)
    }
}

impl Completion {
    /// Of two members of a batch, the one that completed later.
    fn joined(self, other: Self) -> Self {
        if other.done_ns >= self.done_ns { other } else { self }
    }
}

/// Adds an op to `action` if that is the batch with its key.
fn join(action: &mut Action, key: OpKey, op: OpId) -> bool {
    match action {
        Action::Issue(issue) if issue.key == key => issue.ops.push(op),
        _ => return false,
    }
    true
}

fn stream_of(action: &mut Action) -> Option<&mut StreamId> {
    match action {
        Action::Issue(Issue { stream, .. })
        | Action::Wait(WaitCall { stream, .. })
        | Action::EventRecord { stream, .. }
        | Action::StreamWait { stream, .. } => Some(stream),
        _ => None,
    }
}
