//! Lowers one rank's calls to instructions. This is where torch's rules for streams and communicators live.
//!
//! - A sync op runs on the caller's stream. An async op runs on its communicator's stream, after what the caller's
//!   stream holds so far. A wait makes the caller's stream wait. The host runs ahead until a barrier or a sync.
//! - On gloo the host is the stream: every op runs on its communicator, and sync ops and waits block the host.
//! - A communicator is created with its group if that is eager, and else at its first use. That of a pair always
//!   is. A call that splits a group's communicator joins that split first, whether or not the rank is in the new group.
//! - A custom op is ordered like any other, but it is no use of the communicator and a first one stops no host.
//! - Lanes are independent, except that they use a communicator in the recorded order and may wait for each other's ops.

mod builder;
mod pacing;

use builder::{Builder, Point, Queue};
use commtrace_schemas::{EventId, PgId, StreamId};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use crate::custom::{is_custom, stops_host};
use crate::matching::Matching;
use crate::{
    Action, CallId, CommId, CommKind, History, Instr, Issue, Job, LaneId, Launch, LaunchId, MeetingId, Moment, Options,
    Part, Program, WaitCall,
};

/// The most urgent that a stream can be. A driver takes it for the most that it has.
const HIGH_PRIORITY: i32 = -100;

pub(crate) fn lower(
    job: &Job,
    history: &History,
    matching: &Matching,
    arrivals: &FxHashMap<CallId, u64>,
    options: &Options,
) -> Program {
    let mut lowering = Lowering {
        job,
        history,
        matching,
        options,
        out: Builder::sized(history.calls.len(), history.ops.len()),
        next_op: 0,
        comms: FxHashMap::default(),
        uncreated: FxHashSet::default(),
        completions: history.calls.iter().map(|_| SmallVec::new()).collect(),
        events: FxHashMap::default(),
        in_flight: FxHashMap::default(),
        graph_start: None,
    };
    lowering.create_older_groups();
    let mut gaps =
        options.pace.as_ref().map(|pace| crate::time::gaps(job, history, arrivals).map(move |gap| (gap, pace)));
    let (calls, marks) = history.window(options.steps);
    let opens =
        |index| index == marks.start && (options.steps.start > history.steps_before() || history.first_step() > 0);
    for moment in history.moments() {
        let is_chosen = match moment {
            Moment::Call(id) => calls.contains(&id.index()),
            Moment::Step(index) => marks.contains(&index) && !opens(index),
        };
        lowering.out.begin(history.place_of(moment).0, None);
        if let Some((gap, pace)) = gaps.as_mut().and_then(Iterator::next).filter(|_| is_chosen) {
            lowering.spend(gap, pace);
        }
        match moment {
            Moment::Call(id) if is_chosen => lowering.lower_call(id),
            Moment::Call(id) => lowering.pass_over(id, id.index() < calls.start),
            Moment::Step(index) if is_chosen => lowering.out.emit(Instr::Step(history.steps[index].stream)),
            Moment::Step(index) if opens(index) => lowering.out.emit(Instr::FirstStep(history.steps[index].stream)),
            Moment::Step(_) => {}
        }
    }
    lowering.out.finish(history.rank, |queue| match queue {
        Queue::Stream(stream) => history.priorities.get(&stream).copied().unwrap_or(0),
        Queue::Comm(comm) if job.groups[&matching.comms[comm.index()].pg_id].high_priority => HIGH_PRIORITY,
        Queue::Comm(_) | Queue::Host(_) => 0,
    })
}

struct Lowering<'a> {
    job: &'a Job,
    history: &'a History,
    matching: &'a Matching,
    options: &'a Options,
    out: Builder,
    /// The place in `matching.places` of the next op.
    next_op: usize,
    /// For each communicator in use: the lane that used it last, how many lines that had then, and the launch.
    comms: FxHashMap<CommId, (LaneId, u32, Option<LaunchId>)>,
    /// Those among them that have only had custom ops, and that a simulation has yet to create.
    uncreated: FxHashSet<CommId>,
    /// By call, the point at which each op of an issue is complete, or the one that a stream waited for.
    completions: Vec<SmallVec<[Option<Point>; 1]>>,
    events: FxHashMap<EventId, Point>,
    /// For each lane, the group that it launched on last, and those launches.
    in_flight: FxHashMap<LaneId, (PgId, Vec<Point>)>,
    /// The first call of the graph launch that is being lowered.
    graph_start: Option<CallId>,
}

impl Lowering<'_> {
    fn lower_call(&mut self, id: CallId) {
        let call = self.history.call(id);
        let run = call.graph_run.filter(|_| self.options.graphs);
        if let Some(run) = run.and(self.history.graph_run(call)).filter(|_| self.graph_start.is_none()) {
            self.out.begin_graph(run.graph, run.stream);
            self.graph_start = Some(id);
        }
        self.out.begin(call.lane, Some(id));
        match call.action {
            Action::Issue(ref issue) => self.issue(id, issue),
            Action::Wait(ref wait) => self.wait(wait),
            Action::NewGroup(pg_id) => {
                self.join_split(id);
                self.create_if_eager(pg_id);
            }
            Action::DestroyGroup(_) | Action::Compute { .. } => {}
            Action::EventRecord { event, stream } => {
                self.events.insert(event, self.out.mark(Queue::Stream(stream)));
            }
            Action::StreamWait { event, stream } => {
                if let Some(&point) = self.events.get(&event) {
                    self.out.hold(Queue::Stream(stream), point);
                    self.completions[id.index()] = smallvec![Some(point)];
                }
            }
            Action::HostSync { stream, event } => self.sync(stream, event),
        }
        self.out.end();
        if run.is_some() && self.history.calls.get(id.index() + 1).is_none_or(|next| next.graph_run != run) {
            self.end_graph(id);
        }
    }

    fn end_graph(&mut self, last: CallId) {
        self.out.begin(self.out.lane(), None);
        let Some((first, end)) = self.graph_start.take().zip(self.out.end_graph()) else { return };
        for id in (first.0..=last.0).map(CallId) {
            self.completions[id.index()].iter_mut().flatten().for_each(|point| *point = end);
            if let Action::EventRecord { event, .. } = self.history.call(id).action {
                self.events.insert(event, end);
            }
        }
    }

    /// Leaves out a call that is not in the chosen steps. A group that was created before them is needed all the same.
    fn pass_over(&mut self, id: CallId, is_before: bool) {
        match &self.history.call(id).action {
            Action::Issue(issue) => self.next_op += issue.ops.len(),
            Action::NewGroup(_) if is_before => self.lower_call(id),
            _ => {}
        }
    }

    /// Creates the communicators whose creation came before the trace began.
    fn create_older_groups(&mut self) {
        let (history, matching) = (self.history, self.matching);
        self.out.begin(LaneId(0), None);
        matching.older[history.rank.index()].iter().for_each(|&comm| _ = self.take_turn(comm));
        for pg_id in self.job.groups_of(history.rank).filter(|pg_id| !matching.created.contains(pg_id)) {
            self.create_if_eager(pg_id);
        }
    }

    fn join_split(&mut self, call: CallId) {
        if let Some((id, split)) = self.matching.splits.joined_in(self.history.rank, call) {
            let previous = self.take_turn(split.parent);
            self.out.emit(Instr::Connect(id));
            self.comms.insert(split.parent, (self.out.lane(), self.out.lines(), previous));
        }
    }

    fn create_if_eager(&mut self, pg_id: PgId) {
        let (matching, rank) = (self.matching, self.history.rank);
        if self.job.position(pg_id, rank).is_some() && self.options.is_eager(&self.job.groups[&pg_id]) {
            for (id, comm) in matching.comms_of(pg_id).map(|id| (id, &matching.comms[id.index()])) {
                if comm.kind != CommKind::Pair && comm.ranks.contains(&rank) {
                    self.take_turn(id);
                }
            }
        }
    }

    /// Makes a communicator ready for this lane: created, and done with by other lanes. Returns its last launch.
    fn take_turn(&mut self, comm: CommId) -> Option<LaunchId> {
        if let Some(&(lane, lines, previous)) = self.comms.get(&comm) {
            self.out.after(lane, lines);
            if !self.uncreated.is_empty() && self.uncreated.remove(&comm) {
                self.out.emit(Instr::Connect(comm));
            }
            return previous;
        }
        self.out.emit(Instr::Connect(comm));
        self.comms.insert(comm, (self.out.lane(), self.out.lines(), None));
        None
    }

    /// The same for a custom op in a simulation, which creates nothing.
    fn take_custom_turn(&mut self, comm: CommId) -> Option<LaunchId> {
        let Some(&(lane, lines, previous)) = self.comms.get(&comm) else {
            self.uncreated.insert(comm);
            return None;
        };
        self.out.after(lane, lines);
        previous
    }

    fn issue(&mut self, call: CallId, issue: &Issue) {
        let places = &self.matching.places[self.history.rank.index()][self.next_op..][..issue.ops.len()];
        self.next_op += places.len();
        let Some(group) = self.job.groups.get(&issue.key.pg_id) else { return };
        let on_host = self.options.runs_on_host(group);
        let first = self.history.form(issue.ops[0]);
        let blocks = !first.is_async && (on_host || stops_host(first));
        let meetings = &self.matching.meetings;
        let part = |op, place: &Option<(MeetingId, u32)>| {
            let (id, position) = (*place)?;
            let meeting = Some(&meetings[id.index()]).filter(|meeting| !meeting.skipped)?;
            Some((meeting, Part { op, meeting: id, position, first_use: meeting.connects }))
        };
        if let [place] = places {
            let Some((meeting, part)) = part(issue.ops[0], place) else { return };
            let point = self.launch(call, issue, on_host, meeting.comm, SmallVec::from_buf([part]));
            blocks.then(|| self.out.block(point));
            self.completions[call.index()] = SmallVec::from_buf([Some(point)]);
            return;
        }
        // A batch is one launch, except on gloo, where each message goes its own way.
        let mut launches = SmallVec::<[(CommId, SmallVec<[Part; 1]>); 1]>::new();
        let mut launch_of = SmallVec::<[Option<usize>; 4]>::new();
        for (&op, place) in issue.ops.iter().zip(places) {
            launch_of.push(part(op, place).map(|(meeting, part)| {
                if launches
                    .last()
                    .is_none_or(|&(comm, _)| comm != meeting.comm || (on_host && meeting.message.is_some()))
                {
                    launches.push((meeting.comm, SmallVec::new()));
                }
                let last = launches.len() - 1;
                launches[last].1.push(part);
                last
            }));
        }
        let points: SmallVec<[Point; 1]> =
            launches.into_iter().map(|(comm, parts)| self.launch(call, issue, on_host, comm, parts)).collect();
        if blocks {
            points.iter().for_each(|&point| self.out.block(point));
        }
        self.completions[call.index()] = launch_of.into_iter().map(|launch| Some(points[launch?])).collect();
    }

    fn launch(
        &mut self,
        call: CallId,
        issue: &Issue,
        on_host: bool,
        comm: CommId,
        parts: SmallVec<[Part; 1]>,
    ) -> Point {
        let (lane, pg_id) = (self.out.lane(), issue.key.pg_id);
        if let Some((other, points)) = self.in_flight.get_mut(&lane).filter(|(other, _)| *other != pg_id) {
            *other = pg_id;
            points.drain(..).for_each(|point| self.out.block(point));
        }
        let first = self.history.form(issue.ops[0]);
        let needs_comm = self.matching.is_for_backend || !is_custom(first);
        let previous = if needs_comm { self.take_turn(comm) } else { self.take_custom_turn(comm) };
        let (is_async, caller) = (first.is_async, Queue::Stream(issue.stream));
        let queue = if on_host {
            Queue::Host(comm)
        } else if is_async {
            Queue::Comm(comm)
        } else {
            caller
        };
        if !on_host {
            let point = self.out.mark(caller);
            self.out.hold(queue, point);
        }
        let id = self.out.launch(queue, |queue| Launch { call, comm, queue, previous, parts });
        self.comms.insert(comm, (lane, self.out.lines(), Some(id)));
        let point = self.out.mark(queue);
        if self.options.serialize_groups {
            self.in_flight.entry(lane).or_insert((pg_id, Vec::new())).1.push(point);
        }
        point
    }

    fn wait(&mut self, wait: &WaitCall) {
        let Some((points, issue)) =
            wait.target.and_then(|id| Some((&self.completions[id.index()], self.history.call(id).issue()?)))
        else {
            return;
        };
        let Some(group) = self.job.groups.get(&issue.key.pg_id) else { return };
        // Where gloo is run as NCCL, its waits lose what made them block.
        let blocks = self.options.runs_on_host(group)
            || stops_host(self.history.form(issue.ops[0]))
            || (wait.blocks && !group.runs_on_host());
        let one = wait.member.and_then(|member| points.get(member as usize..=member as usize));
        for &point in one.unwrap_or(points).iter().flatten() {
            if blocks { self.out.block(point) } else { self.out.hold(Queue::Stream(wait.stream), point) }
        }
    }

    fn sync(&mut self, stream: Option<StreamId>, event: Option<EventId>) {
        let points: Vec<_> = match (stream, event) {
            (_, Some(event)) => self.events.get(&event).copied().into_iter().collect(),
            (Some(stream), None) => vec![self.out.mark(Queue::Stream(stream))],
            (None, None) => self.out.device_queues().into_iter().map(|queue| self.out.mark(queue)).collect(),
        };
        points.into_iter().for_each(|point| self.out.block(point));
    }
}
