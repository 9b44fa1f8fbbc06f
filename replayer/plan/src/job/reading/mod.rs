//! Reads one rank's records into its history. This is where a wait finds its op.

mod graphs;
mod keys;
mod outcomes;
mod threads;

use commtrace_schemas::{End, EndState, Entry, Lost, Op, OpKey, Rank, Record, StackId, StepSource, ThreadId};
use graphs::Graphs;
use keys::Keys;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use threads::Threads;

use super::abridge::{Brevity, Survey};
use super::creations::Creating;
use super::{Action, Call, History, Issue, Members, Return, Row, Seen, Shared, StepMark, WaitCall, steps};
use crate::{CallId, OpId};

pub(super) struct Reader<'a> {
    shared: &'a Shared<'a>,
    brevity: &'a Brevity,
    history: History,
    /// Whether a hole has ended the history.
    is_cut_off: bool,
    by_key: Keys,
    graphs: Graphs,
    creating: Creating,
    threads: Threads,
    marks: Vec<(StepSource, StepMark)>,
    /// The waits that a `waited` record may yet speak of.
    untimed_waits: FxHashMap<OpKey, SmallVec<[CallId; 2]>>,
}

impl<'a> Reader<'a> {
    pub fn new(shared: &'a Shared<'a>, rank: Rank, brevity: &'a Brevity) -> Self {
        let (by_key, graphs, creating, threads, marks, untimed_waits) = Default::default();
        let history = History { rank, ..History::default() };
        Self { shared, brevity, history, is_cut_off: false, by_key, graphs, creating, threads, marks, untimed_waits }
    }

    pub fn finish(mut self) -> (History, Survey) {
        let survey = self.graphs.survey(&self.history);
        let history = &mut self.history;
        history.creations = self.creating.finish(self.shared);
        steps::settle(history, self.marks);
        history.ops.shrink();
        history.calls.shrink_to_fit();
        history.completions.shrink_to_fit();
        (self.history, survey)
    }

    /// Takes in the rank's next record, and may leave it gutted. It is lent because it is large, and most of it unused.
    pub fn take(&mut self, &mut Entry { t_ns, ref mut record }: &mut Entry) {
        let (action, thread, stack, graph) = match record {
            _ if self.is_cut_off => return,
            Record::Return(back) => return self.come_back(t_ns, back),
            Record::Done(done) => return self.complete(done),
            Record::Waited(waited) => return self.time_wait(waited).unwrap_or(()),
            Record::Reached(reached) => return self.time_call(reached),
            Record::Op(op) => return self.add_op(t_ns, op),
            Record::GraphLaunch(launch) => return self.launch_graph(t_ns, launch),
            Record::Wait(wait) => {
                let (key, member, stream, blocks) = (wait.key, wait.member, wait.stream, wait.blocks);
                let call = WaitCall { key, target: None, member, stream, blocks, by_future: wait.by_future };
                (Action::Wait(call), wait.thread, wait.stack, wait.graph)
            }
            Record::NewGroup(call) => {
                let last_mark = self.marks.last().map_or(0, |(_, mark)| mark.calls);
                self.creating.add(call.pg_id, &mut self.history, last_mark, self.shared, self.brevity);
                (Action::NewGroup(call.pg_id), call.thread, call.stack, None)
            }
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
            other => return self.add_fact(t_ns, std::mem::replace(other, Lost::default().into())),
        };
        match graph {
            Some(graph) => self.graphs.body_of(graph).push((action, stack)),
            None => self.push(action, thread, t_ns, stack, None),
        }
    }

    /// Takes in one of the rarer records that are no call.
    fn add_fact(&mut self, t_ns: Option<u64>, record: Record) {
        let history = &mut self.history;
        match record {
            Record::Process(process) => history.process = process,
            Record::Device(device) => history.device = Some(device),
            Record::Stack(stack) => drop(history.stacks.insert(stack.id, self.shared.stack(stack))),
            Record::Thread(thread) => self.threads.set_caller(thread.id, thread.caller),
            Record::Note(note) if !history.notes.contains(&note.text) => history.notes.push(note.text),
            Record::GraphCapture(capture) => self.graphs.begin(capture.graph, capture.stream),
            // Only a first one says anything that the records do not.
            Record::Counts(counts)
                if self.by_key.is_empty() && history.graph_runs.is_empty() && self.marks.is_empty() =>
            {
                history.before = counts;
            }
            Record::Step(step) => {
                let (calls, lane) = (history.calls.len(), self.threads.lane(step.thread));
                let mark = StepMark { calls, lane, t_ns, stream: step.stream, seen: Seen::Never };
                self.marks.push((step.source, mark));
            }
            Record::Lost(lost) => {
                let reason = format!("its records are cut off: {}", lost.reason);
                history.notes.push(reason.clone());
                (history.end, self.is_cut_off) = (End::unknown(reason), true);
            }
            Record::Stream(stream) if stream.priority != 0 => _ = history.priorities.insert(stream.id, stream.priority),
            Record::Clock(clock) => history.clocks.push((t_ns, clock)),
            Record::Source(source) => {
                let issue = match source.graph {
                    Some(graph) => self.graphs.captured(graph, source.key),
                    None => self.by_key.get(source.key).and_then(|call| history.call(call).issue()),
                };
                if let Some(&op) = issue.and_then(|issue| issue.ops.get(source.member.unwrap_or(0) as usize)) {
                    history.ops.set_peer(op, history.form(op).peer.or(Some(source.peer)));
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

    fn add_op(&mut self, t_ns: Option<u64>, op: &mut Op) {
        let Op { key, stream, thread, stack, graph, .. } = *op;
        let id = self.history.ops.push(op);
        self.graphs.note(key, self.history.form(id));
        let alone = Action::Issue(Issue { key, ops: Members::One(id), stream, done: None });
        if let Some(graph) = graph {
            let body = self.graphs.body_of(graph);
            if !body.last_mut().is_some_and(|(last, _)| join(last, key, id)) {
                body.push((alone, stack));
            }
            return;
        }
        match self.threads.get(thread).batch {
            Some(index) if join(&mut self.history.calls[index].action, key, id) => {
                self.history.calls[index].returned = Return::Open;
                self.threads.get(thread).open.push(index);
            }
            _ => {
                self.push(alone, thread, t_ns, stack, None);
                self.threads.get(thread).batch = Some(self.history.calls.len() - 1);
            }
        }
    }

    #[inline]
    fn push(
        &mut self,
        mut action: Action,
        thread: ThreadId,
        t_ns: Option<u64>,
        stack: Option<StackId>,
        run: Option<Row>,
    ) {
        let index = self.history.calls.len();
        match &mut action {
            Action::Issue(issue) => self.by_key.insert(issue.key, CallId::new(index)),
            Action::Wait(wait) => {
                wait.target = wait.key.and_then(|key| self.by_key.get(key));
                // The op has been captured and has not run, so there is nothing to wait for.
                if wait.target.is_none() && wait.key.is_some_and(|key| self.graphs.has_captured(key)) {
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
            self.threads.get(thread).open.push(index);
            self.threads.get(thread).batch = None;
        }
        let (lane, returned) =
            (self.threads.lane(thread), if instant { Return::Returned(t_ns.into()) } else { Return::Open });
        self.history.stall = None;
        self.history.calls.push(Call {
            action,
            lane,
            made: t_ns.into(),
            returned,
            stack,
            graph_run: run,
            seen: Seen::Never,
        });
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
