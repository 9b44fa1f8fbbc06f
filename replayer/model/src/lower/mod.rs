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
mod completions;
mod pacing;

use builder::{Builder, Point, Queue};
use commtrace_schemas::{PgId, StreamId};
use completions::Completions;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use crate::custom::{is_custom, stops_host};
use crate::matching::{Matching, RankRoutes};
use crate::{
    Action, Call, CallId, CommId, GraphGaps, History, Instr, Issue, Job, LaneId, Launch, LaunchId, MatchedOp, Moment,
    OpId, Options, Part, Program, Selection, WaitCall,
};

/// The most urgent that a stream can be. A driver takes it for the most that it has.
const HIGH_PRIORITY: i32 = -100;

/// `arrivals` is the rank's share of [`crate::time::last_arrivals`], if it is paced.
pub(crate) fn lower(
    job: &Job,
    history: &History,
    matching: &Matching,
    selection: &Selection,
    arrivals: Option<&FxHashMap<CallId, u64>>,
    options: &Options,
) -> Program {
    let routes = &matching.routes[history.rank.index()];
    let mut lowering = Lowering {
        job,
        history,
        matching,
        options,
        routes,
        out: Builder::new(),
        ordinals: vec![0; routes.places.len()],
        comms: FxHashMap::default(),
        uncreated: FxHashSet::default(),
        completions: Completions::default(),
        in_flight: FxHashMap::default(),
        graph_start: None,
        graph_gaps: options.pace.as_ref().map(|_| GraphGaps::of(history)).unwrap_or_default(),
    };
    lowering.create_older_groups();
    let (calls, marks) = history.window(options.steps);
    // The step before the first chosen one shows what the streams are doing as that begins.
    let mut gaps = arrivals.map(|arrivals| crate::time::gaps(job, history, arrivals, marks.start).peekable());
    let opens =
        |index| index == marks.start && (options.steps.start > history.steps_before() || history.first_step() > 0);
    let mut take = |moment: Moment<'_>| {
        let is_chosen = match moment {
            Moment::Call(call) => calls.contains(&call.id.index()),
            Moment::Step(index) => marks.contains(&index) && !opens(index),
        };
        let lane = match moment {
            Moment::Call(call) => call.lane(),
            Moment::Step(index) => history.steps[index].lane,
        };
        lowering.out.begin(lane, None);
        if let Some((gaps, pace)) = gaps.as_mut().zip(options.pace.as_ref()).filter(|_| is_chosen) {
            let place = history.place_in_order(moment);
            while gaps.next_if(|&(other, _)| history.place_in_order(other) < place).is_some() {}
            let own = gaps.next_if(|&(other, _)| history.place_in_order(other) == place);
            own.into_iter().for_each(|(_, gap)| lowering.spend(gap, pace));
        }
        match moment {
            Moment::Call(call) if is_chosen => lowering.lower_call(call),
            Moment::Call(call) => lowering.pass_over(call, call.id.index() < calls.start),
            Moment::Step(index) if is_chosen => lowering.out.emit(Instr::Step(history.steps[index].stream)),
            Moment::Step(index) if opens(index) => lowering.out.emit(Instr::FirstStep(history.steps[index].stream)),
            Moment::Step(_) => {}
        }
    };
    // A mark changes nothing about what can move.
    let mut steps = marks.clone().filter(|_| matching.is_for_backend).peekable();
    selection.of(history).flat_map(|selected| history.calls.range(selected.calls)).for_each(|call| {
        while let Some(index) = steps.next_if(|&index| history.steps[index].calls <= call.id.index()) {
            take(Moment::Step(index));
        }
        take(Moment::Call(call));
    });
    steps.for_each(|index| take(Moment::Step(index)));
    let is_urgent = |group| crate::tuning::has_high_priority(group, &history.process);
    lowering.out.finish(history.rank, |queue| match queue {
        Queue::Stream(stream) => history.priorities.get(&stream).copied().unwrap_or(0),
        Queue::Comm(comm) if is_urgent(&job.groups[&matching.comms[comm.index()].pg_id]) => HIGH_PRIORITY,
        Queue::Comm(_) | Queue::Host(_) => 0,
    })
}

struct Lowering<'a> {
    job: &'a Job,
    history: &'a History,
    matching: &'a Matching,
    options: &'a Options,
    out: Builder,
    routes: &'a RankRoutes,
    /// By route, how many of the rank's ops have taken it.
    ordinals: Vec<usize>,
    /// For each communicator in use: the lane that used it last, how many lines that had then, and the launch.
    comms: FxHashMap<CommId, (LaneId, u32, Option<LaunchId>)>,
    /// Those among them that have only had custom ops, and that a simulation has yet to create.
    uncreated: FxHashSet<CommId>,
    completions: Completions,
    /// For each lane, the group that it launched on last, and those launches.
    in_flight: FxHashMap<LaneId, (PgId, Vec<Point>)>,
    /// Where in `completions` the graph launch begins that is being lowered.
    graph_start: Option<usize>,
    graph_gaps: GraphGaps,
}

impl<'a> Lowering<'a> {
    fn lower_call(&mut self, call: Call<'_>) {
        let run = call.graph_run().filter(|_| self.options.graphs);
        if let Some(run) = run.filter(|_| self.graph_start.is_none()) {
            self.out.begin_graph(run.graph, run.stream);
            self.graph_start = Some(self.completions.len());
        }
        self.compute_in_graph(call, false);
        self.out.begin(call.lane(), Some(call.id));
        self.completions.begin(call.id);
        match *call.action() {
            Action::Issue(ref issue) => self.issue(call.id, issue),
            Action::Wait(ref wait) => self.wait(call, wait),
            Action::NewGroup => {
                self.join_split(call.id);
                call.group().into_iter().for_each(|pg_id| self.create_if_eager(pg_id));
            }
            Action::DestroyGroup | Action::Compute { .. } => {}
            Action::EventRecord { stream } => self.completions.push(Some(self.out.mark(Queue::Stream(stream)))),
            Action::StreamWait { stream } => {
                let point = self.event_of(call);
                point.into_iter().for_each(|point| self.out.hold(Queue::Stream(stream), point));
                self.completions.push(point);
            }
            Action::HostSync { stream, has_event } => self.sync(call, stream, has_event),
        }
        self.out.end();
        if call.is_in_graph() && call.id.index() + 1 == call.segment.range().end {
            self.out.begin(self.out.lane(), None);
            self.compute_in_graph(call, true);
            if let Some((first, end)) = self.graph_start.take().zip(self.out.end_graph()) {
                self.completions.replace_from(first, end);
            }
        }
    }

    /// The point that the event holds for which a call waits.
    fn event_of(&self, call: Call<'_>) -> Option<Point> {
        *self.completions.of(call.target_id()?).first()?
    }

    /// Leaves out a call that is not in the chosen steps. A group that was created before them is needed all the same.
    fn pass_over(&mut self, call: Call<'_>, is_before: bool) {
        match call.action() {
            Action::Issue(issue) => issue.ops.iter().for_each(|&op| _ = self.next_part(op, issue)),
            Action::NewGroup if is_before => self.lower_call(call),
            _ => {}
        }
    }

    /// The rank's part in the next matched op of an op's sequence, unless that is left out.
    #[inline]
    fn next_part(&mut self, op: OpId, issue: &Issue) -> Option<(MatchedOp<'a>, Part)> {
        let route = self.routes.table.get(op, issue.ops.len() > 1)?;
        let ((sequence, position), matched_ops) = (self.routes.places[route], &self.matching.matched_ops);
        let matched = matched_ops.get(matched_ops.sequences[sequence as usize].ids()[self.ordinals[route]]);
        self.ordinals[route] += 1;
        (!matched.skipped).then_some((matched, Part { op, matched: matched.id, position, first_use: matched.connects }))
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
            self.take_turn(Matching::own_comm(self.job, pg_id));
            let channels = self.runs_on_host(pg_id).then(|| matching.channels_of(pg_id)).into_iter().flatten();
            channels
                .filter(|id| matching.comms[id.index()].ranks.contains(&rank))
                .for_each(|id| _ = self.take_turn(id));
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
        let on_host = self.runs_on_host(issue.pg_id);
        let blocks = !issue.is_async && (on_host || stops_host(self.history.shape(issue.ops[0])));
        if let [op] = issue.ops[..] {
            let Some((matched, part)) = self.next_part(op, issue) else { return };
            let point = self.launch(call, issue, on_host, matched.comm, SmallVec::from_buf([part]));
            blocks.then(|| self.out.block(point));
            return self.completions.push(Some(point));
        }
        // A batch is one launch, except on gloo, where each message goes its own way.
        let mut launches = SmallVec::<[(CommId, SmallVec<[Part; 1]>); 1]>::new();
        let mut launch_of = SmallVec::<[Option<usize>; 4]>::new();
        for &op in &issue.ops {
            launch_of.push(self.next_part(op, issue).map(|(matched, part)| {
                if launches
                    .last()
                    .is_none_or(|&(comm, _)| comm != matched.comm || (on_host && matched.message.is_some()))
                {
                    launches.push((matched.comm, SmallVec::new()));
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
        launch_of.into_iter().for_each(|launch| self.completions.push(launch.map(|launch| points[launch])));
    }

    fn launch(
        &mut self,
        call: CallId,
        issue: &Issue,
        on_host: bool,
        comm: CommId,
        parts: SmallVec<[Part; 1]>,
    ) -> Point {
        let (lane, pg_id) = (self.out.lane(), issue.pg_id);
        if let Some((other, points)) = self.in_flight.get_mut(&lane).filter(|(other, _)| *other != pg_id) {
            *other = pg_id;
            points.drain(..).for_each(|point| self.out.block(point));
        }
        let needs_comm = self.matching.is_for_backend || !is_custom(self.history.shape(issue.ops[0]));
        let previous = if needs_comm { self.take_turn(comm) } else { self.take_custom_turn(comm) };
        let (is_async, caller) = (issue.is_async, Queue::Stream(issue.stream));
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

    fn runs_on_host(&self, pg_id: PgId) -> bool {
        self.options.init.is_none() && self.job.runs_on_host(pg_id)
    }

    fn wait(&mut self, call: Call<'_>, wait: &WaitCall) {
        let Some((target, issue)) = call.target().and_then(|target| Some((target.id, target.issue()?))) else { return };
        // Where gloo is run as NCCL, its waits lose what made them block.
        let blocks = self.runs_on_host(issue.pg_id)
            || stops_host(self.history.shape(issue.ops[0]))
            || (wait.blocks && !self.job.runs_on_host(issue.pg_id));
        let points = self.completions.of(target);
        let one = wait.member.and_then(|member| points.get(member as usize..=member as usize));
        for &point in one.unwrap_or(points).iter().flatten() {
            if blocks { self.out.block(point) } else { self.out.hold(Queue::Stream(wait.stream), point) }
        }
    }

    fn sync(&mut self, call: Call<'_>, stream: Option<StreamId>, has_event: bool) {
        let points: SmallVec<[Point; 4]> = match stream {
            _ if has_event => self.event_of(call).into_iter().collect(),
            Some(stream) => smallvec![self.out.mark(Queue::Stream(stream))],
            None => self.out.device_queues().into_iter().map(|queue| self.out.mark(queue)).collect(),
        };
        points.into_iter().for_each(|point| self.out.block(point));
    }
}
