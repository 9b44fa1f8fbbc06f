//! Drives the model in virtual time.
//!
//! A gap takes its time. A matched op's data begins to move when its last rank is ready, or an eager message's when its
//! sender is and the one before has moved. A launch completes a while after all that it [needs](Needs). Whatever an
//! event lets go ahead was waiting for that event last, so following each event back to the one that set it off gives
//! the critical path.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use commtrace_schemas::{Rank, StreamId};
use rustc_hash::FxHashMap;

use super::links::{Links, Nodes};
use super::{Notice, SimState, Until};
use crate::time::{Needs, Transfers};
use crate::{CallId, Instr, LaneId, LaunchId, MatchedOpId, Plan, QueueId};

/// How long everything takes. The plan is one of [`Plan::new`].
#[derive(Clone, Copy)]
pub struct Scenario<'a> {
    pub plan: &'a Plan,
    pub transfers: &'a Transfers,
    /// By rank, in place of the plan's own: the time of each [gap](Instr::gap_ns), lane by lane.
    pub gaps: Option<&'a [Vec<u64>]>,
    /// With these, transfers that overlap share their links.
    pub nodes: Option<&'a Nodes>,
    /// By rank, if the plan is a stretch from a run that got through it. Then start-up stops no host, and where the
    /// model would hang, the ops that are ready complete.
    pub starts: Option<&'a [Start]>,
}

/// When a rank's host begins, and when its streams come free.
#[derive(Clone, Copy, Debug, Default)]
pub struct Start {
    pub host_ns: u64,
    pub streams_ns: u64,
}

/// What a rank does.
#[derive(Clone, Copy, Debug)]
pub enum Happening {
    Enter(LaneId, CallId),
    Leave(LaneId, CallId),
    /// Whether it only begins the first step.
    Step(LaneId, StreamId, bool),
    Compute(LaneId, StreamId, u64),
    /// With how long ago the launch became ready.
    Done(LaunchId, u64),
    /// All its lanes have run out.
    RanOut,
    /// And now its queues are empty too.
    Drained,
}

/// A piece of the critical path.
#[derive(Clone, Copy, Debug)]
pub struct Leg {
    pub rank: Rank,
    pub ns: u64,
    pub what: LegKind,
}

#[derive(Clone, Copy, Debug)]
pub enum LegKind {
    /// The rank's gap with this index.
    Gap(u32),
    Transfer(LaunchId),
}

pub struct TimedOutcome {
    pub completed: bool,
    /// The time of the last event.
    pub end_ns: u64,
    /// By rank, when it last marked a step, or its queues last did anything.
    pub ends_ns: Vec<u64>,
    legs: Vec<(Leg, u32)>,
    last_leg: u32,
}

impl TimedOutcome {
    /// From the end backwards.
    pub fn critical_path(&self) -> impl Iterator<Item = Leg> {
        let leg = |index: u32| self.legs.get(index as usize);
        std::iter::successors(leg(self.last_leg), move |&&(_, before)| leg(before)).map(|&(leg, _)| leg)
    }
}

const NO_LEG: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Resume(Rank, LaneId),
    Computed(Rank, QueueId),
    Moved(MatchedOpId),
    Complete(Rank, LaunchId),
}

#[derive(Clone, Default)]
struct Lane {
    line: usize,
    /// The index of its next gap.
    gap: usize,
    stopped_by: Option<Until>,
    is_paused: bool,
}

#[derive(Clone, Default)]
struct Queue {
    /// The gaps that it has been given and has not begun.
    gaps: VecDeque<u32>,
    /// The launch that is ready at its head, and since when.
    ready: Option<(LaunchId, u64)>,
}

struct Host {
    lanes: Vec<Lane>,
    queues: Vec<Queue>,
    /// By launch, how many things it still needs. Being ready is one.
    unmet: Vec<u32>,
    has_run_out: bool,
    is_drained: bool,
}

struct Clock<'a, F> {
    scenario: Scenario<'a>,
    sim: SimState<'a>,
    hosts: Vec<Host>,
    links: Option<Links<'a>>,
    /// By sequence, the eager messages that have been sent and have not moved. The first is under way.
    sent: FxHashMap<usize, VecDeque<MatchedOpId>>,
    events: BinaryHeap<Reverse<(u64, Event, u32)>>,
    observe: F,
    /// Its `end_ns` and `last_leg` are those of the event under way.
    outcome: TimedOutcome,
}

impl Scenario<'_> {
    /// `observe` is told each thing that happens, with its time.
    pub fn run(self, observe: impl FnMut(u64, Rank, Happening)) -> TimedOutcome {
        let Self { plan, transfers, .. } = self;
        let hosts = plan.programs.iter().map(|program| {
            let mut gap = 0;
            let lanes = program.lanes.iter().map(|lines| {
                let lane = Lane { gap, is_paused: true, ..Lane::default() };
                gap += self.gaps.map_or(0, |_| lines.iter().filter(|line| line.instr.gap_ns().is_some()).count());
                lane
            });
            let (queues, unmet) = (vec![Queue::default(); program.queues], transfers.need_counts(program.rank));
            Host { lanes: lanes.collect(), queues, unmet, has_run_out: false, is_drained: false }
        });
        let ends_ns = vec![0; plan.programs.len()];
        let mut clock = Clock {
            scenario: self,
            sim: SimState::new(plan),
            hosts: hosts.collect(),
            links: self.nodes.map(|nodes| Links::new(plan, nodes)),
            sent: FxHashMap::default(),
            events: BinaryHeap::new(),
            observe,
            outcome: TimedOutcome { completed: false, end_ns: 0, ends_ns, legs: Vec::new(), last_leg: NO_LEG },
        };
        clock.begin();
        while clock.run_events() {}
        TimedOutcome { completed: clock.hosts.iter().all(|host| host.is_drained), ..clock.outcome }
    }
}

impl<F: FnMut(u64, Rank, Happening)> Clock<'_, F> {
    fn begin(&mut self) {
        for program in &self.scenario.plan.programs {
            let (rank, starts) = (program.rank, self.scenario.starts);
            let Start { host_ns, streams_ns } = starts.map_or_else(Start::default, |starts| starts[rank.index()]);
            let resume = |lane| Reverse((host_ns, Event::Resume(rank, LaneId::new(lane)), NO_LEG));
            self.events.extend((0..program.lanes.len()).map(resume));
            for &queue in program.job_streams.iter().filter(|_| streams_ns > host_ns) {
                self.sim.compute(rank, queue, streams_ns);
            }
            self.outcome.ends_ns[rank.index()] = streams_ns;
            self.act_on_notices();
        }
    }

    /// Runs until nothing moves, and says whether it has then made anything move again.
    fn run_events(&mut self) -> bool {
        while let Some(Reverse((t_ns, event, leg))) = self.events.pop() {
            if let (Event::Moved(id), Some(links)) = (event, &self.links) {
                let alone_ns = self.scenario.transfers.wire_ns[id.index()];
                if links.flows.get(&id).is_none_or(|flow| flow.due_ns(alone_ns) != t_ns) {
                    continue;
                }
            }
            (self.outcome.end_ns, self.outcome.last_leg) = (t_ns, leg);
            match event {
                Event::Resume(rank, lane) => {
                    self.hosts[rank.index()].lanes[lane.index()].is_paused = false;
                    self.run_host(rank);
                }
                Event::Computed(rank, queue) => {
                    self.outcome.ends_ns[rank.index()] = t_ns;
                    self.sim.end_compute(rank, queue);
                }
                Event::Moved(id) => {
                    self.links.iter_mut().for_each(|links| _ = links.end(id, t_ns));
                    self.reschedule_flows();
                    self.meet(id, Needs::Data);
                    self.send_next(id);
                }
                Event::Complete(rank, launch) => self.sim.release(rank, launch),
            }
            self.act_on_notices();
        }
        for rank in (0..self.scenario.starts.map_or(0, <[_]>::len)).map(|rank| Rank(rank as u32)) {
            let stuck = self.hosts[rank.index()].queues.iter().filter_map(|queue| queue.ready);
            let (now, leg) = (self.outcome.end_ns, self.outcome.last_leg);
            self.events.extend(stuck.map(|(launch, _)| Reverse((now, Event::Complete(rank, launch), leg))));
        }
        !self.events.is_empty()
    }

    fn after(&mut self, leg: Leg, event: Event) {
        let TimedOutcome { end_ns, legs, last_leg, .. } = &mut self.outcome;
        // Nobody asks for the path of a whole run, which may be long.
        let is_kept = leg.ns > 0 && self.scenario.starts.is_some();
        legs.extend(is_kept.then_some((leg, *last_leg)));
        let index = if is_kept { legs.len() as u32 - 1 } else { *last_leg };
        self.events.push(Reverse((end_ns.saturating_add(leg.ns), event, index)));
    }

    fn tell(&mut self, rank: Rank, happening: Happening) {
        (self.observe)(self.outcome.end_ns, rank, happening);
    }

    fn act_on_notices(&mut self) {
        let (Scenario { plan, transfers, .. }, now) = (self.scenario, self.outcome.end_ns);
        while let Some(notice) = self.sim.next_notice() {
            match notice {
                Notice::Ready(rank, id) => {
                    let launch = plan.program(rank).launch(id);
                    self.hosts[rank.index()].queues[launch.queue.index()].ready = Some((id, now));
                    self.meet_one(rank, id);
                    for part in &launch.parts {
                        let op = transfers.op(part.matched);
                        if op.root == Some(part.position) {
                            self.meet(part.matched, Needs::Root);
                        }
                        if op.eager_sender == Some(part.position) {
                            self.send(part.matched);
                        }
                    }
                }
                Notice::Runnable(id) => {
                    self.meet(id, Needs::Arrival);
                    if transfers.op(id).eager_sender.is_none() {
                        self.start_moving(id);
                    }
                }
                Notice::Done(rank, id) => {
                    let queue = &mut self.hosts[rank.index()].queues[plan.program(rank).launch(id).queue.index()];
                    let ready_ns = queue.ready.take().map_or(now, |(_, ready_ns)| ready_ns);
                    self.outcome.ends_ns[rank.index()] = now;
                    self.tell(rank, Happening::Done(id, now - ready_ns));
                }
                Notice::Computing(rank, queue, ns) => match self.hosts[rank.index()].queues[queue.index()]
                    .gaps
                    .pop_front()
                {
                    Some(gap) => self.after(Leg { rank, ns, what: LegKind::Gap(gap) }, Event::Computed(rank, queue)),
                    None => self.events.push(Reverse((ns, Event::Computed(rank, queue), NO_LEG))),
                },
                Notice::Wake(rank) => self.run_host(rank),
            }
        }
    }

    fn send(&mut self, id: MatchedOpId) {
        let sent = self.sent.entry(self.scenario.plan.matched(id).sequence_index).or_default();
        sent.push_back(id);
        if sent.len() == 1 {
            self.start_moving(id);
        }
    }

    fn send_next(&mut self, moved: MatchedOpId) {
        let Scenario { plan, transfers, .. } = self.scenario;
        let sent =
            transfers.op(moved).eager_sender.and_then(|_| self.sent.get_mut(&plan.matched(moved).sequence_index));
        if let Some(next) = sent.and_then(|sent| sent.pop_front().and(sent.front().copied())) {
            self.start_moving(next);
        }
    }

    fn start_moving(&mut self, id: MatchedOpId) {
        let transfers = self.scenario.transfers;
        let (ns, &(rank, launch)) = (transfers.wire_ns[id.index()], &self.sim.ready_in(id)[0]);
        match &mut self.links {
            _ if ns == 0 && transfers.op(id).eager_sender.is_none() => self.meet(id, Needs::Data),
            None => self.after(Leg { rank, ns, what: LegKind::Transfer(launch) }, Event::Moved(id)),
            Some(links) => {
                links.start(id, self.outcome.end_ns);
                self.reschedule_flows();
            }
        }
    }

    fn reschedule_flows(&mut self) {
        let Some(links) = &self.links else { return };
        let due = |id: &MatchedOpId| links.flows[id].due_ns(self.scenario.transfers.wire_ns[id.index()]);
        self.events.extend(links.changed.iter().map(|id| Reverse((due(id), Event::Moved(*id), NO_LEG))));
    }

    fn meet(&mut self, id: MatchedOpId, need: Needs) {
        let takers = self.scenario.transfers.members(id).iter().filter(|member| member.needs == need);
        takers.for_each(|member| self.meet_one(member.rank, member.launch));
    }

    fn meet_one(&mut self, rank: Rank, launch: LaunchId) {
        let unmet = &mut self.hosts[rank.index()].unmet[launch.index()];
        *unmet -= 1;
        if *unmet == 0 {
            let ns = self.scenario.transfers.tail_ns[rank.index()][launch.index()];
            self.after(Leg { rank, ns, what: LegKind::Transfer(launch) }, Event::Complete(rank, launch));
        }
    }

    fn run_host(&mut self, rank: Rank) {
        let lanes = &self.scenario.plan.program(rank).lanes;
        while (0..lanes.len()).fold(false, |moved, lane| self.run_lane(rank, LaneId::new(lane)) | moved)
            && lanes.len() > 1
        {}
        let host = &mut self.hosts[rank.index()];
        if host.is_drained
            || host.lanes.iter().zip(lanes).any(|(lane, lines)| lane.is_paused || lane.line < lines.len())
        {
            return;
        }
        host.is_drained = self.sim.holds(rank, Until::Drained);
        let news = [
            (!std::mem::replace(&mut host.has_run_out, true), Happening::RanOut),
            (host.is_drained, Happening::Drained),
        ];
        news.into_iter().filter(|&(is_new, _)| is_new).for_each(|(_, happening)| self.tell(rank, happening));
    }

    /// Runs one lane until it stops, and says whether it moved.
    fn run_lane(&mut self, rank: Rank, id: LaneId) -> bool {
        let lines = &self.scenario.plan.program(rank).lanes[id.index()];
        let start = self.hosts[rank.index()].lanes[id.index()].line;
        loop {
            let lanes = &self.hosts[rank.index()].lanes;
            let Lane { line: at, stopped_by, is_paused, .. } = lanes[id.index()];
            let Some(line) = lines.get(at).filter(|_| !is_paused) else { return at > start };
            // A lane that is in a pause has not run that line yet.
            let has_run = |lane: &Lane, count| lane.line - usize::from(lane.is_paused && lane.line > 0) >= count;
            if matches!(line.instr, Instr::After(other, count) if !has_run(&lanes[other.index()], count as usize)) {
                return at > start;
            }
            let call_unlike =
                |other: usize| line.call.filter(|_| lines.get(other).is_none_or(|it| it.call != line.call));
            if let Some(call) = call_unlike(at.wrapping_sub(1)).filter(|_| stopped_by.is_none()) {
                self.tell(rank, Happening::Enter(id, call));
            }
            let until = stopped_by.or_else(|| self.begin_line(rank, id, line.instr));
            let lane = &mut self.hosts[rank.index()].lanes[id.index()];
            lane.stopped_by = until.filter(|&until| !self.sim.holds(rank, until));
            if lane.stopped_by.is_some() {
                return at > start;
            }
            lane.line += 1;
            call_unlike(at + 1).into_iter().for_each(|call| self.tell(rank, Happening::Leave(id, call)));
        }
    }

    /// Returns what may stop the host in it.
    fn begin_line(&mut self, rank: Rank, id: LaneId, instr: Instr) -> Option<Until> {
        let (host, has_start_up) = (&mut self.hosts[rank.index()], self.scenario.starts.is_none());
        let (lane, gaps) = (&mut host.lanes[id.index()], self.scenario.gaps);
        let gap = lane.gap as u32;
        let ns = instr.gap_ns().map_or(0, |ns| gaps.map_or(ns, |gaps| gaps[rank.index()][lane.gap]));
        lane.gap += usize::from(instr.gap_ns().is_some());
        match instr {
            Instr::Connect(comm) if has_start_up => return Some(self.sim.connect(rank, comm)),
            Instr::Launch(launch) if has_start_up => return Some(self.sim.launch(rank, launch)),
            Instr::Launch(launch) => self.sim.enqueue(rank, launch),
            Instr::Mark(mark, queue) => self.sim.mark(rank, mark, queue),
            Instr::Await(mark, queue) => self.sim.hold(rank, mark, queue),
            Instr::Block(mark) => return Some(Until::Passed(mark)),
            Instr::Pause(_) if ns > 0 => {
                lane.is_paused = true;
                self.after(Leg { rank, ns, what: LegKind::Gap(gap) }, Event::Resume(rank, id));
            }
            Instr::Compute(queue, stream, _) if ns > 0 => {
                host.queues[queue.index()].gaps.push_back(gap);
                self.sim.compute(rank, queue, ns);
                self.tell(rank, Happening::Compute(id, stream, ns));
            }
            Instr::Step(stream) | Instr::FirstStep(stream) => {
                let end_ns = &mut self.outcome.ends_ns[rank.index()];
                *end_ns = self.outcome.end_ns.max(*end_ns);
                self.tell(rank, Happening::Step(id, stream, matches!(instr, Instr::FirstStep(_))));
            }
            Instr::Connect(_) | Instr::After(..) | Instr::Graph(..) | Instr::Pass => {}
            Instr::Pause(_) | Instr::Compute(..) => {}
        }
        None
    }
}
