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
use indexmap::IndexSet;
use keys::{Counter, Key, Keys};
use prepare::{Caller, Kind, Prepared};
use rustc_hash::{FxBuildHasher, FxHashMap};
use tables::{OpTable, Templates};
use threads::{ThreadIndex, Threads};

use super::call::Algorithm;
use super::calls::{RETURNED, to_relative};
use super::creations::CreationRow;
use super::table::TableBuilder;
use super::template::State;
use super::{Addresses, Completion, RankData, Seen, Shared, StepMark, StepWork};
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
    columns: ColumnBuilders,
}

/// As in [`super::calls::Columns`].
#[derive(Default)]
struct ColumnBuilders {
    calls: TableBuilder<2>,
    issues: TableBuilder<6>,
    others: TableBuilder<2>,
}

pub(super) struct Reader<'a> {
    shared: &'a Shared,
    rank: Rank,
    rows: &'a mut Vec<Row>,
    columns: &'a mut ColumnBuilders,
    data: RankData,
    /// How many calls the rows stand for.
    calls: u32,

    /// Whether it has a record that is no call, and says more than how it ended.
    has_facts: bool,
    /// Whether its records begin with counts, even empty ones.
    has_counts: bool,
    /// How many rows came before its last `stall` record.
    stalled_after: usize,
    kinds: Vec<Kind>,
    ops: OpTable,
    templates: Templates,
    keys: Keys,
    threads: Threads,
    graphs: Graphs,
    /// The latest call outside a graph that recorded each event.
    events: FxHashMap<EventId, u32>,
    members: Vec<Member>,
    /// What `source` records say: a row, a member and what it is.
    sources: Vec<(u32, u32, facts::Message)>,
    has_incomplete_ops: bool,
    created: Vec<PgId>,
    marks: Vec<(Step, StepMark)>,
    split_shapes: Vec<Arc<Op>>,
    launches: Vec<(GraphLaunch, ThreadIndex)>,
    steps: Vec<(Step, ThreadIndex)>,
    algorithms: IndexSet<Algorithm, FxBuildHasher>,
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
            stalled_after: 0,
            kinds: Vec::new(),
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
            algorithms: IndexSet::default(),
        }
    }

    #[inline(always)]
    fn add_op(&mut self, caller: Caller, t_ns: Option<u64>, op: OpId, key: Key, addresses: Addresses) {
        if let Some(graph) = caller.graph {
            return self.capture_op(graph, caller, op, key, addresses);
        }
        let thread = self.threads.get(caller.thread);
        if let Some((_, row)) = thread.batch.filter(|&(last, _)| last == key) {
            thread.open.push(row);
            self.rows[row as usize].state.set_return(0);
            self.columns.calls.set(row, RETURNED, [None]);
            return self.members.push(Member { row, op, addresses });
        }
        let row = self.add_call(caller, t_ns, 0, Sort::Issue, false);
        self.add_issue_row(Some(key.seq), addresses);
        self.keys.add_issue(key, row);
        self.threads.get(caller.thread).batch = Some((key, row));
    }

    #[inline(always)]
    fn add_wait(&mut self, caller: Caller, t_ns: Option<u64>, key: Option<Key>, flags: u8) {
        let target = if let Some(key) = key { self.find_op(key) } else { None };
        match (target, key) {
            (Some(target), _) => self.add_flags(target, flags),
            // The op has been captured and has not run, so there is nothing to wait for.
            (None, Some(key)) if self.graphs.has_captured(key) => return,
            _ => {}
        }
        let row = self.add_call(caller, t_ns, target.map_or(0, |it| self.calls - it.call), Sort::Other, false);
        self.add_other_row(key.filter(|_| target.is_none()).map(|key| key.seq));
        if let Some(key) = key {
            self.keys.add_wait(key, row);
        }
    }

    pub(super) fn end_batches(&mut self) {
        self.threads.end_batches();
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
        let ColumnBuilders { calls: times, issues, others } = &mut *self.columns;
        let column_row = if matches!(sort, Sort::Issue | Sort::Launch) { issues.len() } else { others.len() } as u32;
        let state = State(if is_instant { State::RETURNED } else { 0 });
        self.rows.push(Row { template, call: self.calls, column_row, state, sort });
        let row = times.push([t_ns, t_ns.filter(|_| is_instant).map(|t_ns| to_relative(t_ns, Some(t_ns)))]);
        if !is_instant {
            let thread = self.threads.get(thread);
            thread.open.push(row);
            thread.batch = None;
        }

        self.calls += calls;
        if self.calls > MOST_CALLS {
            self.cut_off("it has more calls than one rank can have");
        }
        row
    }

    #[inline(always)]
    fn add_issue_row(&mut self, seq: Option<u64>, Addresses { input, output }: Addresses) {
        self.columns.issues.push([input, output, seq, None, None, None]);
    }

    #[inline(always)]
    fn add_other_row(&mut self, number: Option<u64>) {
        self.columns.others.push([None, number]);
    }

    /// The latest call that issued a key.
    #[inline(always)]
    fn find_op(&self, key: Key) -> Option<Target> {
        let eager = self.keys.issue(key).map(|row| Target { call: self.rows[row as usize].call, row });
        if self.graphs.is_empty() {
            return eager;
        }
        self.graphs.find_op(key).filter(|it| eager.is_none_or(|eager| eager.call < it.call)).or(eager)
    }

    /// The latest call that recorded an event.
    fn find_event(&self, event: EventId) -> Option<u32> {
        self.events.get(&event).copied().max(self.graphs.find_event(event))
    }

    #[inline(always)]
    fn add_flags(&mut self, target: Target, flags: u8) {
        match &mut self.rows[target.row as usize] {
            Row { sort: Sort::Launch, call, .. } => self.graphs.add_flags(target.row, target.call - *call, flags),
            row => row.state.add(flags),
        }
    }
}

impl Reader<'_> {
    #[inline(never)]
    fn add_rarer(&mut self, place: u32, t_ns: Option<u64>, values: Values<'_>) {
        let number = values.get(0);
        match self.kinds[place as usize] {
            Kind::OpWithSplits { caller, shape, in_len, counter, has_addresses, has_counts } => {
                let counts = [values.given(has_counts[0], 3), values.given(has_counts[1], 4)];
                let shape = &self.split_shapes[shape as usize];
                let op = self.ops.intern_with_splits(shape, counts, in_len as usize, &values.0[5..]);
                let caller = Caller { template: self.issue_template(op), ..caller };
                self.add_op(caller, t_ns, op, values.key(counter), values.addresses(has_addresses));
            }
            Kind::Wait { caller: caller @ Caller { graph: Some(graph), .. }, .. }
            | Kind::EventRecord(caller @ Caller { graph: Some(graph), .. })
            | Kind::EventWait { caller: caller @ Caller { graph: Some(graph), .. }, .. } => {
                self.capture(graph, caller, number)
            }
            Kind::Reached { passed } => self.time_call(number, values.get(1), passed),
            Kind::EventRecord(caller) => {
                self.events.insert(EventId(number as u32), self.calls);
                self.add_other(caller, t_ns, Some(number), 0, true);
            }
            Kind::EventWait { caller, is_instant } => {
                let distance = self.find_event(EventId(number as u32)).map_or(0, |call| self.calls - call);
                self.add_other(caller, t_ns, Some(number), distance, is_instant);
            }
            Kind::Sync(caller) => self.add_other(caller, t_ns, None, 0, false),
            Kind::Compute(caller) => self.add_other(caller, t_ns, Some(number), 0, true),
            Kind::NewGroup(caller) => self.add_new_group(caller, t_ns, PgId(number as u32)),
            Kind::DestroyGroup(caller) => {
                self.add_call(caller, t_ns, 0, Sort::Creation, false);
                self.add_other_row(Some(number));
            }
            Kind::Launch(launch) => self.launch_graph(launch as usize, t_ns),
            Kind::Step(step) => {
                let (step, thread) = &self.steps[step as usize];
                let (calls, lane) = (self.calls as usize, self.threads.lane(*thread));
                let work = StepWork::of(step);
                self.marks
                    .push((step.clone(), StepMark { calls, lane, t_ns, stream: step.stream, seen: Seen::Never, work }));
            }
            _ => {}
        }
    }
}

/// Those of a row, as [`commtrace_schemas::rows`] lays them out.
#[derive(Clone, Copy)]
struct Values<'a>(&'a [u64]);

impl Values<'_> {
    #[inline(always)]
    fn get(self, at: usize) -> u64 {
        self.0.get(at).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn given(self, is_there: bool, at: usize) -> Option<u64> {
        is_there.then_some(self.get(at))
    }

    #[inline(always)]
    fn key(self, counter: Counter) -> Key {
        Key { counter, seq: self.get(0) }
    }

    #[inline(always)]
    fn addresses(self, [input, output]: [bool; 2]) -> Addresses {
        Addresses { input: self.given(input, 1), output: self.given(output, 2) }
    }
}

/// Ids have 32 bits, and this leaves room for the largest graph that is launched.
const MOST_CALLS: u32 = u32::MAX - graphs::MOST_BODY_CALLS as u32 - 1;

impl RowReader for Reader<'_> {
    type Template = Prepared;

    /// It keeps about as much for each, whatever it is given again.
    const MOST_TEMPLATES: usize = 1 << 20;

    fn template(&mut self, record: &Record) -> Prepared {
        let kind = if self.data.is_cut_off { Kind::Ignored } else { self.prepare(record) };
        let is_outcome = matches!(kind, Kind::Return { .. } | Kind::Done { .. } | Kind::Waited { .. });
        self.kinds.push(kind);
        Prepared { place: self.kinds.len() as u32 - 1, is_outcome }
    }

    /// The commonest records are taken in line, and the rest by a call.
    #[inline(always)]
    fn row(&mut self, Prepared { place, is_outcome }: Prepared, t_ns: Option<u64>, values: &[u64]) {
        let (values, kind) = (Values(values), &self.kinds[place as usize]);
        if self.data.is_cut_off {
            return;
        }
        if is_outcome {
            return match *kind {
                Kind::Return { thread, flag } => self.come_back(thread, t_ns, flag),
                Kind::Done { counter, has_times: [done, duration, queued], has_launch, algorithm } => {
                    let (done_ns, duration_ns) = (values.given(done, 1), values.given(duration, 2));
                    let completion = Completion { done_ns, duration_ns, queued_ns: values.given(queued, 3) };
                    self.complete(counter.map(|counter| values.key(counter)), values.given(has_launch, 4), completion);
                    if let Some(algorithm) = algorithm {
                        self.add_algorithm(counter.map(|counter| values.key(counter)), algorithm);
                    }
                }
                Kind::Waited { counter, has_time } => self.time_wait(values.key(counter), values.given(has_time, 2)),
                _ => {}
            };
        }
        match *kind {
            Kind::Op { caller, op, counter, has_addresses } => {
                self.add_op(caller, t_ns, op, values.key(counter), values.addresses(has_addresses))
            }
            Kind::Wait { caller: caller @ Caller { graph: None, .. }, counter, flags } => {
                self.add_wait(caller, t_ns, counter.map(|counter| values.key(counter)), flags)
            }
            _ => self.add_rarer(place, t_ns, values),
        }
    }

    fn forget_templates(&mut self) {
        self.kinds.clear();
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
