//! The records of graph launches, and of the captures that they need.

use commtrace_schemas::rows::RowReader;
use commtrace_schemas::{GraphCapture, GraphId, GraphLaunch, Op, OpKey, Waited};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Writer;
use super::calls::{op_of, record_of};
use crate::job::custom::recorded_kind;
use crate::{Action, Call, CallId, GraphRun, Return, Segment};

/// The templates of a body's calls, each with the members that it loses.
type Body = Vec<(usize, Vec<u32>)>;

pub(super) struct Captures {
    by_body: FxHashMap<(GraphId, Body), GraphId>,
    /// For the blocks that are kept whole.
    by_block: FxHashMap<usize, GraphId>,
    used: FxHashSet<GraphId>,
    /// The number of the last launch.
    launches: u64,
}

impl Captures {
    pub fn new(launches: u64) -> Self {
        Self { by_body: FxHashMap::default(), by_block: FxHashMap::default(), used: FxHashSet::default(), launches }
    }
}

impl<'a, R: RowReader> Writer<'a, R> {
    pub(super) fn launch(&mut self, segment: Segment<'a>, run: GraphRun) {
        let (kept, calls) = (self.kept, segment.range());
        let is_whole = kept.covers(calls.clone())
            && kept.dropped.range(CallId::new(calls.start)..CallId::new(calls.end)).next().is_none();
        let known = self.captures.by_block.get(&segment.block_id()).copied().filter(|_| is_whole);
        let Some((graph, first)) = known.or_else(|| self.capture(segment, run, is_whole)).zip(segment.calls().next())
        else {
            return;
        };
        self.come_back();
        self.updates_up_to(calls.start);
        self.enter(run.thread, run.lane, run.stack);
        let launch = GraphLaunch { graph, stack: run.stack, stream: run.stream, thread: run.thread };
        self.row(("launch", segment.block_id(), graph.0.into()), || launch.into(), first.t_ns(), &[]);
        self.captures.launches = self.captures.launches.saturating_add(1);
        let number = Some(self.captures.launches);
        let timed = segment.calls().take_while(|_| !segment.is_opaque()).filter(|&call| kept.has(call));
        for (call, done) in timed.filter_map(|call| Some((call, call.own_completion()?))) {
            self.done(call.key(), number, None, done);
            if let Some(reached_ns) = call.first_wait_in_graph(call.id) {
                let stalled_ns = done.done_ns.map_or(0, |done_ns| done_ns.saturating_sub(reached_ns));
                self.put(None, Waited { key: call.key(), stalled_ns, reached_ns: Some(reached_ns) });
            }
        }
        if !self.history.values.ops.is_empty() {
            segment.calls().filter(|&call| kept.has(call)).for_each(|call| self.op_values(call, number));
        }
        first.launch_done().into_iter().for_each(|done| self.done(None, number, None, done));
        self.returning = Some(first).filter(|call| call.returned() != Return::Open);
    }

    /// Writes what is kept of a launch's calls as a graph, unless that has been written. There is none without calls.
    fn capture(&mut self, segment: Segment<'a>, run: GraphRun, is_whole: bool) -> Option<GraphId> {
        let (kept, history) = (self.kept, self.history);
        let calls = || segment.calls().filter(|&call| kept.has(call));
        let body = Body::from_iter(
            calls().map(|call| (call.template_id(), kept.dropped.get(&call.id).cloned().unwrap_or_default())),
        );
        calls().next()?;
        let (is_new, spare) = (
            !self.captures.by_body.contains_key(&(run.graph, body.clone())),
            u32::MAX - self.captures.by_body.len() as u32,
        );
        let id = if is_new && !self.captures.used.insert(run.graph) { GraphId(spare) } else { run.graph };
        let graph = *self.captures.by_body.entry((run.graph, body)).or_insert(id);
        let waits_outside =
            |call: Call<'_>| call.target_id().is_some_and(|target| target.index() < segment.range().start);
        if is_whole && !segment.calls().any(waits_outside) {
            self.captures.by_block.insert(segment.block_id(), graph);
        }
        if is_new {
            self.put(None, GraphCapture { graph, stream: run.stream, ..GraphCapture::default() });
            for call in calls() {
                self.name_stack(call.stack());
                let Action::Issue(issue) = call.action() else {
                    self.put(None, record_of(call, kept, Some(graph)));
                    continue;
                };
                for op in (0..issue.ops.len()).filter_map(|place| op_of(history, call, place, kept)) {
                    self.name_stack(op.stack);
                    self.put(None, Op { graph: Some(graph), stream: issue.stream, ..op });
                }
            }
        }
        Some(graph)
    }

    /// Of a graph that was never launched, a job has only the ops.
    pub(super) fn capture_unlaunched(&mut self) {
        let history = self.history;
        let launched: FxHashSet<_> =
            history.calls.blocks().filter_map(|(segment, _)| Some(segment.graph_run()?.graph)).collect();
        for &(key, id) in history
            .captured_ops
            .iter()
            .filter(|&&(_, id)| history.shape(id).graph.is_some_and(|it| !launched.contains(&it)))
        {
            let op = history.ops.recorded(id).into_owned();
            self.name_stack(op.stack);
            self.put(None, Op { key: OpKey { seq: key.seq, ..op.key }, kind: recorded_kind(&op), ..op });
        }
    }
}
