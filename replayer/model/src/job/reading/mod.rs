//! Reads one rank's records into its history. This is where a wait finds its op.
//!
//! `prepare` turns each template of records into ids, once. Each row then costs a few stores, here for calls and in
//! `outcomes` for what became of them. `finish` folds the rows into blocks.

mod facts;
mod finish;
mod graphs;
mod keys;
mod outcomes;
mod prepare;
mod tables;
mod threads;

use std::sync::Arc;

use commtrace_schemas::rows::RowReader;
use commtrace_schemas::{Entry, EventId, Frame, GraphLaunch, Op, PgId, Rank, Record, StackId, Step};
use graphs::Graphs;
use keys::{Key, Keys};
use prepare::{Caller, Kind, Prepared};
use rustc_hash::FxHashMap;
use tables::{OpTable, Templates};
use threads::{ThreadIndex, Threads};

use super::calls::{Columns, to_relative};
use super::column::ColumnBuilder;
use super::creations::CreationRow;
use super::template::State;
use super::{Addresses, RankData, Seen, Shared, StepMark};
use crate::{CallId, OpId};

/// A call, or a graph launch.
#[derive(Clone, Copy)]
struct Row {
    /// For a launch, its place among the compiled graphs.
    template: u32,
    /// The id of its call, or of a launch's first.
    call: u32,
    /// Its row in the columns of issues and launches, or else in those of other calls.
    column_row: u32,
    state: State,
    sort: Sort,
}

#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Issue,
    Launch,
    /// It creates or destroys a group.
    Creation,
    Other,
}

/// An op that a wait or a `done` record can be about.
#[derive(Clone, Copy)]
struct Target {
    call: u32,
    row: u32,
}

/// A member of a batch other than its first.
struct Member {
    row: u32,
    op: OpId,
    addresses: Addresses,
}

/// Memory that one rank's reader hands on to the next.
#[derive(Default)]
pub(super) struct Buffers {
    rows: Vec<Row>,
    columns: Columns<ColumnBuilder>,
}

pub(super) struct Reader<'a> {
    shared: &'a Shared,
    rank: Rank,
    rows: &'a mut Vec<Row>,
    columns: &'a mut Columns<ColumnBuilder>,
    data: RankData,
    /// How many calls the rows stand for.
    calls: u32,

    /// Whether it has a record that is no call, and says more than how it ended.
    has_facts: bool,
    /// Whether its records begin with counts, even empty ones.
    has_counts: bool,
    ops: OpTable,
    templates: Templates,
    keys: Keys,
    threads: Threads,
    graphs: Graphs,
    /// The latest call outside a graph that recorded each event.
    events: FxHashMap<EventId, u32>,
    members: Vec<Member>,
    /// What `source` records say: a row, a member and its peer.
    sources: Vec<(u32, u32, Rank)>,
    has_incomplete_ops: bool,
    created: Vec<PgId>,
    marks: Vec<(Step, StepMark)>,
    split_shapes: Vec<Arc<Op>>,
    launches: Vec<(GraphLaunch, ThreadIndex)>,
    steps: Vec<(Step, ThreadIndex)>,
}

impl<'a> Reader<'a> {
    pub fn new(shared: &'a Shared, rank: Rank, Buffers { rows, columns }: &'a mut Buffers) -> Self {
        rows.clear();
        let (data, ops, templates, keys, threads, graphs, events, members, sources) = Default::default();
        let (calls, has_facts, has_incomplete_ops, created, marks, split_shapes, launches, steps) = Default::default();
        Self {
            shared,
            rank,
            rows,
            columns,
            data,
            calls,
            has_facts,
            has_counts: false,
            ops,
            templates,
            keys,
            threads,
            graphs,
            events,
            members,
            sources,
            has_incomplete_ops,
            created,
            marks,
            split_shapes,
            launches,
            steps,
        }
    }

    #[inline]
    fn add_op(&mut self, caller: Caller, t_ns: Option<u64>, op: OpId, key: Key, addresses: Addresses) {
        if let Some(graph) = caller.graph {
            return self.capture_op(graph, caller, op, key, addresses);
        }
        let thread = self.threads.get(caller.thread);
        if let Some((_, row)) = thread.batch.filter(|&(last, _)| last == key) {
            thread.open.push(row);
            self.rows[row as usize].state.set_return(0);
            self.columns.returned.set(row as usize, None);
            return self.members.push(Member { row, op, addresses });
        }
        let row = self.add_call(caller, t_ns, 0, Sort::Issue, false);
        self.add_issue_row(Some(key.seq), addresses);
        self.keys.add_issue(key, row);
        self.threads.get(caller.thread).batch = Some((key, row));
    }

    #[inline]
    fn add_wait(&mut self, caller: Caller, t_ns: Option<u64>, key: Option<Key>, flags: u8) {
        let target = key.and_then(|key| self.find_op(key));
        match (target, key) {
            (Some(target), _) => self.add_flags(target, flags),
            // The op has been captured and has not run, so there is nothing to wait for.
            (None, Some(key)) if self.graphs.has_captured(key) => return,
            _ => {}
        }
        let row = self.add_call(caller, t_ns, target.map_or(0, |it| self.calls - it.call), Sort::Other, false);
        self.add_other_row(key.filter(|_| target.is_none()).map(|key| key.seq));
        key.into_iter().for_each(|key| self.keys.add_wait(key, row));
    }

    fn add_new_group(&mut self, caller: Caller, t_ns: Option<u64>, pg_id: PgId) {
        let (is_defined, call, place) = (self.shared.is_defined(pg_id), self.calls as usize, self.created.len());
        self.add_call(caller, t_ns, 0, Sort::Creation, false);
        self.add_other_row((!is_defined).then_some(pg_id.0.into()));
        if is_defined {
            self.created.push(pg_id);
            match self.data.calls.creations.rows.last_mut().filter(|row| row.calls().end == call) {
                Some(row) => row.places.end += 1,
                None => self.data.calls.creations.rows.push(CreationRow { places: place..place + 1, first_call: call }),
            }
        }
    }

    /// Adds a call that is no issue, and has a number or none.
    #[inline]
    fn add_other(&mut self, caller: Caller, t_ns: Option<u64>, number: Option<u64>, distance: u32, is_instant: bool) {
        self.add_call(caller, t_ns, distance, Sort::Other, is_instant);
        self.add_other_row(number);
    }

    /// Returns its row. The caller adds to the columns of its sort.
    #[inline(always)]
    fn add_call(&mut self, caller: Caller, t_ns: Option<u64>, distance: u32, sort: Sort, is_instant: bool) -> u32 {
        let template = self.templates.variant(caller.template, self.threads.lane(caller.thread), distance);
        self.add_row(template, caller.thread, t_ns, sort, is_instant, 1)
    }

    #[inline(always)]
    fn add_row(
        &mut self,
        template: u32,
        thread: ThreadIndex,
        t_ns: Option<u64>,
        sort: Sort,
        is_instant: bool,
        calls: u32,
    ) -> u32 {
        let (row, Columns { called, returned, seq, seen, .. }) = (self.rows.len() as u32, &mut *self.columns);
        let column_row = if matches!(sort, Sort::Issue | Sort::Launch) { seq.len() } else { seen.len() } as u32;
        let state = State(if is_instant { State::RETURNED } else { 0 });
        self.rows.push(Row { template, call: self.calls, column_row, state, sort });
        called.push(t_ns);
        returned.push(t_ns.filter(|_| is_instant).map(|t_ns| to_relative(t_ns, Some(t_ns))));
        if !is_instant {
            let thread = self.threads.get(thread);
            thread.open.push(row);
            thread.batch = None;
        }
        if self.data.stall.is_some() {
            self.data.stall = None;
        }
        self.calls += calls;
        if self.calls > MOST_CALLS {
            self.cut_off("it has more calls than one rank can have");
        }
        row
    }

    #[inline(always)]
    fn add_issue_row(&mut self, seq: Option<u64>, Addresses { input, output }: Addresses) {
        let columns = &mut *self.columns;
        columns.seq.push(seq);
        columns.in_addr.push(input);
        columns.out_addr.push(output);
        [&mut columns.done, &mut columns.duration, &mut columns.queued]
            .into_iter()
            .for_each(|column| column.push(None));
    }

    #[inline(always)]
    fn add_other_row(&mut self, number: Option<u64>) {
        self.columns.seen.push(None);
        self.columns.number.push(number);
    }

    /// The latest call that issued a key.
    #[inline]
    fn find_op(&self, key: Key) -> Option<Target> {
        let eager = self.keys.issue(key).map(|row| Target { call: self.rows[row as usize].call, row });
        if self.graphs.is_empty() {
            eager
        } else {
            eager.into_iter().chain(self.graphs.find_op(key)).max_by_key(|it| it.call)
        }
    }

    /// The latest call that recorded an event.
    fn find_event(&self, event: EventId) -> Option<u32> {
        self.events.get(&event).copied().max(self.graphs.find_event(event))
    }

    #[inline]
    fn add_flags(&mut self, target: Target, flags: u8) {
        match &mut self.rows[target.row as usize] {
            Row { sort: Sort::Launch, call, .. } => self.graphs.add_flags(target.row, target.call - *call, flags),
            row => row.state.add(flags),
        }
    }
}

/// Ids have 32 bits, and this leaves room for the largest graph that is launched.
const MOST_CALLS: u32 = u32::MAX - graphs::MOST_BODY_CALLS as u32 - 1;

impl RowReader for Reader<'_> {
    type Template = Prepared;

    fn template(&mut self, record: &Record) -> Prepared {
        Prepared(if self.data.is_cut_off { Kind::Ignored } else { self.prepare(record) })
    }

    #[inline]
    fn row(&mut self, Prepared(kind): Prepared, t_ns: Option<u64>, values: &[u64]) {
        let value = |at: usize| values.get(at).copied().unwrap_or(0);
        let given = |has: bool, at: usize| has.then(|| value(at));
        let addresses = |[input, output]: [bool; 2]| Addresses { input: given(input, 1), output: given(output, 2) };
        let key = |counter| Key { counter, seq: value(0) };
        match kind {
            _ if self.data.is_cut_off => {}
            Kind::Return { thread, flag } => self.come_back(thread, t_ns, flag),
            Kind::Op { caller, op, counter, has_addresses } => {
                self.add_op(caller, t_ns, op, key(counter), addresses(has_addresses))
            }
            Kind::OpWithSplits { caller, shape, in_len, counter, has_addresses, has_counts } => {
                let (shape, counts) =
                    (&self.split_shapes[shape as usize], [given(has_counts[0], 3), given(has_counts[1], 4)]);
                let op = self.ops.intern_with_splits(shape, counts, in_len as usize, &values[5..]);
                let caller = Caller { template: self.issue_template(op), ..caller };
                self.add_op(caller, t_ns, op, key(counter), addresses(has_addresses));
            }
            Kind::Wait { caller: caller @ Caller { graph: Some(graph), .. }, .. }
            | Kind::EventRecord(caller @ Caller { graph: Some(graph), .. })
            | Kind::EventWait { caller: caller @ Caller { graph: Some(graph), .. }, .. } => {
                self.capture(graph, caller, value(0))
            }
            Kind::Wait { caller, counter, flags } => self.add_wait(caller, t_ns, counter.map(key), flags),
            Kind::Done { counter, has_times: [done, duration, queued], has_launch } => {
                let (done_ns, duration_ns, queued_ns) = (given(done, 1), given(duration, 2), given(queued, 3));
                self.complete(
                    counter.map(key),
                    given(has_launch, 4),
                    super::Completion { done_ns, duration_ns, queued_ns },
                );
            }
            Kind::Waited { counter, has_time } => self.time_wait(key(counter), given(has_time, 2)),
            Kind::Reached { passed } => self.time_call(value(0), value(1), passed),
            Kind::EventRecord(caller) => {
                self.events.insert(EventId(value(0) as u32), self.calls);
                self.add_other(caller, t_ns, Some(value(0)), 0, true);
            }
            Kind::EventWait { caller, is_instant } => {
                let distance = self.find_event(EventId(value(0) as u32)).map_or(0, |call| self.calls - call);
                self.add_other(caller, t_ns, Some(value(0)), distance, is_instant);
            }
            Kind::Sync(caller) => self.add_other(caller, t_ns, None, 0, false),
            Kind::Compute(caller) => self.add_other(caller, t_ns, Some(value(0)), 0, true),
            Kind::NewGroup(caller) => self.add_new_group(caller, t_ns, PgId(value(0) as u32)),
            Kind::DestroyGroup(caller) => {
                self.add_call(caller, t_ns, 0, Sort::Creation, false);
                self.add_other_row(Some(value(0)));
            }
            Kind::Launch(launch) => self.launch_graph(launch as usize, t_ns),
            Kind::Step(step) => {
                let (step, thread) = &self.steps[step as usize];
                let (calls, lane) = (self.calls as usize, self.threads.lane(*thread));
                self.marks.push((step.clone(), StepMark { calls, lane, t_ns, stream: step.stream, seen: Seen::Never }));
            }
            Kind::Ignored => {}
        }
    }

    fn stack(&mut self, id: StackId, frames: &Arc<[Frame]>) {
        if !self.data.is_cut_off {
            self.data.stacks.insert(id, Arc::clone(frames));
            self.data.stack_definitions.push((id, CallId(self.calls)));
        }
    }

    fn record(&mut self, entry: Entry) {
        if !self.data.is_cut_off {
            self.add_fact(entry);
        }
    }
}
