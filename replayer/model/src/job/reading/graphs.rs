//! Keeps the graphs' bodies, and compiles each into a block once, however often it is launched.

use commtrace_schemas::{EventId, GraphId, OpKey, StackId, StreamId};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::{SmallVec, smallvec};

use super::keys::Key;
use super::prepare::Caller;
use super::{Reader, Row, Sort, Target};
use crate::job::calls::BlockEntry;
use crate::job::template::{Captured, State, Template};
use crate::{Action, Addresses, CallId, GraphRun, Issue, OpId, WaitCall};

pub(super) const MOST_BODY_CALLS: usize = 1 << 26;
/// How many bodies are searched for one key or event. A recorder never gives two the same key.
const MOST_OWNERS: usize = 4;

#[derive(Default)]
pub(super) struct Graphs {
    /// Places in `bodies`, which also has those that a new capture has replaced.
    by_id: FxHashMap<GraphId, usize>,
    bodies: Vec<Body>,
    key_owners: FxHashMap<Key, SmallVec<[usize; 1]>>,
    event_owners: FxHashMap<EventId, SmallVec<[usize; 1]>>,
    pub compiled: IndexSet<Compiled, FxBuildHasher>,
    launch_rows: Vec<u32>,
    /// By a launch's row, what later records say of single calls in it: their offsets, and flags.
    pub flags: FxHashMap<u32, Vec<(u32, u8)>>,
    /// The op of the last `done` record about one in a launch.
    pub last_done: Option<(Key, CallId)>,
}

#[derive(Default)]
struct Body {
    stream: Option<StreamId>,
    calls: Vec<BodyCall>,
    /// Places in `calls`.
    by_key: FxHashMap<Key, usize>,
    /// Places in [`Graphs::compiled`]. A body that waits for something outside itself is compiled at each launch.
    compiled: FxHashMap<GraphRun, u32>,
    last_launch: Option<Target>,
    offsets: Offsets,
}

struct BodyCall {
    action: Action,
    stack: Option<StackId>,
    key: Option<Key>,
    captured: Captured,
}

/// Where a launch issues each key, and records each event.
#[derive(Default)]
struct Offsets {
    issues: FxHashMap<Key, u32>,
    events: FxHashMap<EventId, u32>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Compiled {
    body: Option<usize>,
    pub run: GraphRun,
    pub entries: Vec<BlockEntry>,
}

impl Graphs {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bodies.is_empty()
    }

    pub fn begin(&mut self, id: GraphId, stream: StreamId) {
        self.by_id.insert(id, self.bodies.len());
        self.bodies.push(Body { stream: Some(stream), ..Body::default() });
    }

    pub fn has_captured(&self, key: Key) -> bool {
        self.key_owners.contains_key(&key)
    }

    pub fn launch_row(&self, index: u64) -> Option<u32> {
        self.launch_rows.get(usize::try_from(index).ok()?).copied()
    }

    /// The latest launch of a captured op.
    pub fn find_op(&self, key: Key) -> Option<Target> {
        let launched = self.key_owners.get(&key).into_iter().flatten().filter_map(|&owner| {
            let Body { last_launch, offsets, .. } = &self.bodies[owner];
            last_launch
                .zip(offsets.issues.get(&key))
                .map(|(launch, offset)| Target { call: launch.call + offset, ..launch })
        });
        launched.max_by_key(|target| target.call)
    }

    /// An op of one launch.
    pub fn find_op_in(&self, row: u32, launch: Row, key: Key) -> Option<Target> {
        let Compiled { body, entries, .. } = &self.compiled[launch.template as usize];
        let &offset =
            self.bodies[(*body)?].offsets.issues.get(&key).filter(|&&offset| (offset as usize) < entries.len())?;
        Some(Target { call: launch.call + offset, row })
    }

    pub fn find_event(&self, event: EventId) -> Option<u32> {
        let call_in = |&owner: &usize| {
            Some(self.bodies[owner].last_launch?.call + self.bodies[owner].offsets.events.get(&event)?)
        };
        self.event_owners.get(&event)?.iter().filter_map(call_in).max()
    }

    /// A member of what has this key in a graph, or in the last graph that has the key.
    pub fn captured_op(&self, graph: Option<GraphId>, key: Key, member: u32) -> Option<OpId> {
        let owner = graph.map_or_else(|| self.key_owners.get(&key)?.last(), |id| self.by_id.get(&id))?;
        let body = &self.bodies[*owner];
        let Action::Issue(issue) = &body.calls[*body.by_key.get(&key)?].action else { return None };
        issue.ops.get(member as usize).copied()
    }

    pub fn add_flags(&mut self, row: u32, offset: u32, flags: u8) {
        self.flags.entry(row).or_default().push((offset, flags));
    }

    /// The place of a graph's body, for adding to it.
    fn open(&mut self, id: GraphId) -> usize {
        let index = *self.by_id.entry(id).or_insert(self.bodies.len());
        self.bodies.resize_with(self.bodies.len().max(index + 1), Body::default);
        self.bodies[index].compiled.clear();
        index
    }
}

fn add_owner(owners: &mut SmallVec<[usize; 1]>, body: usize) {
    if !owners.contains(&body) {
        owners.drain(..owners.len().saturating_sub(MOST_OWNERS - 1));
        owners.push(body);
    }
}

impl Reader<'_> {
    pub(super) fn capture_op(&mut self, graph: GraphId, caller: Caller, op: OpId, key: Key, addresses: Addresses) {
        // It gets an id of its own, so that a `source` record can change it.
        let (op, index) = (self.ops.push(self.ops.ops.0[op.index()].clone()), self.graphs.open(graph));
        self.data.captured_ops.push((OpKey { seq: key.seq, ..self.ops.ops.shape(op).key }, op));
        add_owner(self.graphs.key_owners.entry(key).or_default(), index);
        let (body, Template { mut action, stack, .. }) =
            (&mut self.graphs.bodies[index], self.templates.get(caller.template).clone());
        if let Some(BodyCall { action: Action::Issue(batch), captured, .. }) =
            body.calls.last_mut().filter(|last| last.key == Some(key))
        {
            batch.ops.push(op);
            return captured.addresses.push(addresses);
        }
        if let Action::Issue(issue) = &mut action {
            issue.ops[0] = op;
        }
        body.by_key.entry(key).or_insert(body.calls.len());
        let captured = Captured { number: key.seq, addresses: smallvec![addresses] };
        body.calls.push(BodyCall { action, stack, key: Some(key), captured });
    }

    /// Adds a wait or a call about an event to a graph.
    pub(super) fn capture(&mut self, graph: GraphId, caller: Caller, number: u64) {
        let (index, Template { action, stack, .. }) =
            (self.graphs.open(graph), self.templates.get(caller.template).clone());
        let key = match action {
            Action::Wait(WaitCall { pg_id: Some(pg_id), is_p2p, .. }) => {
                Some(self.keys.key(OpKey { seq: number, is_p2p, pg_id }))
            }
            _ => None,
        };
        if let Action::EventRecord { .. } = action {
            add_owner(self.graphs.event_owners.entry(EventId(number as u32)).or_default(), index);
        }
        self.graphs.bodies[index].calls.push(BodyCall {
            action,
            stack,
            key,
            captured: Captured { number, ..Captured::default() },
        });
    }

    pub(super) fn launch_graph(&mut self, launch: usize, t_ns: Option<u64>) {
        let (launch, thread) = (&self.launches[launch].0, self.launches[launch].1);
        let run = GraphRun {
            graph: launch.graph,
            stack: launch.stack,
            stream: launch.stream,
            thread: launch.thread,
            lane: self.threads.lane(thread),
        };
        let body = self.graphs.by_id.get(&run.graph).copied();
        let compiled = match body {
            Some(body) if self.graphs.bodies[body].calls.len() > MOST_BODY_CALLS => {
                return self.cut_off("it launches a graph with more calls than one can have");
            }
            Some(body) => {
                self.graphs.bodies[body].compiled.get(&run).copied().unwrap_or_else(|| self.compile(body, run))
            }
            None => {
                self.add_note(format!("it launches graph {}, whose capture is not in the trace", run.graph));
                self.graphs.compiled.insert_full(Compiled { body, run, entries: Vec::new() }).0 as u32
            }
        };
        let (call, calls) = (self.calls, self.graphs.compiled[compiled as usize].entries.len() as u32);
        let row = self.add_row(compiled, thread, t_ns, Sort::Launch, false, calls);
        self.add_issue_row(None, Addresses::default());
        self.graphs.launch_rows.push(row);
        body.into_iter().for_each(|body| self.graphs.bodies[body].last_launch = Some(Target { call, row }));
    }

    fn compile(&mut self, index: usize, run: GraphRun) -> u32 {
        let calls = std::mem::take(&mut self.graphs.bodies[index].calls);
        let captured_on = self.graphs.bodies[index].stream.or_else(|| calls.first()?.action.stream());
        let (mut entries, mut offsets, mut issues_before) = (Vec::<BlockEntry>::new(), Offsets::default(), 0);
        let mut waits_outside = false;
        for BodyCall { action, stack, key, captured } in &calls {
            let (offset, event) = (entries.len() as u32, EventId(captured.number as u32));
            let target = match (action, *key) {
                (Action::Issue(_), Some(key)) => offsets.issues.insert(key, offset).and(None),
                (Action::EventRecord { .. }, _) => offsets.events.insert(event, offset).and(None),
                (Action::StreamWait { .. }, _) => offsets.events.get(&event).map(|at| self.calls + at).or_else(|| {
                    waits_outside = true;
                    self.find_event(event)
                }),
                (Action::Wait(wait), Some(key)) if offsets.issues.contains_key(&key) => {
                    entries[offsets.issues[&key] as usize].state.add(State::of_wait(wait));
                    Some(self.calls + offsets.issues[&key])
                }
                (Action::Wait(wait), Some(key)) => {
                    waits_outside = true;
                    match self.find_op(key) {
                        None if self.graphs.has_captured(key) => continue,
                        found => {
                            found.inspect(|&target| self.add_flags(target, State::of_wait(wait))).map(|it| it.call)
                        }
                    }
                }
                _ => None,
            };
            let mut action = action.clone();
            if let Some(stream) = stream_of(&mut action).filter(|stream| Some(**stream) == captured_on) {
                *stream = run.stream;
            }
            let (is_issue, distance) =
                (matches!(action, Action::Issue(_)), target.map_or(0, |call| self.calls + offset - call));
            let template = Template {
                action,
                thread: run.thread,
                lane: run.lane,
                stack: *stack,
                distance,
                captured: Some(captured.clone().into()),
            };
            entries.push(BlockEntry { template: self.templates.intern(template), state: State(0), issues_before });
            issues_before += u32::from(is_issue);
        }
        let compiled = self.graphs.compiled.insert_full(Compiled { body: Some(index), run, entries }).0 as u32;
        let body = &mut self.graphs.bodies[index];
        (body.calls, body.offsets) = (calls, offsets);
        body.compiled.extend((!waits_outside).then_some((run, compiled)));
        compiled
    }
}

fn stream_of(action: &mut Action) -> Option<&mut StreamId> {
    match action {
        Action::Issue(Issue { stream, .. })
        | Action::Wait(WaitCall { stream, .. })
        | Action::EventRecord { stream }
        | Action::StreamWait { stream } => Some(stream),
        _ => None,
    }
}
