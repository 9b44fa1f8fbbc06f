//! Who waits for whom, once nothing can move.

use std::collections::BTreeMap;

use commtrace_schemas::Rank;

use super::simulate::Host;
use super::{Fabric, Until};
use crate::{CallId, CommId, LaunchId, MeetingId, Plan, QueueId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Obstacle {
    /// The host is creating a communicator, or in a split.
    Connect(CommId),
    /// The host is in a communicator's first use.
    FirstUse(MeetingId),
    /// The op is ready at the head of its queue.
    Meeting(MeetingId),
}

/// An obstacle, and the ranks on both sides of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Standstill {
    pub obstacle: Obstacle,
    /// The ranks that wait here, each with its call.
    pub present: Vec<(Rank, Option<CallId>)>,
    /// It is empty if all have come and they disagree.
    pub absent: Vec<Absence>,
}

/// A rank that has not come.
#[derive(Clone, Debug, PartialEq)]
pub struct Absence {
    pub rank: Rank,
    /// What it would have to get past first. It is empty if the rank's program has simply run out.
    pub held_by: Vec<Obstacle>,
}

impl Obstacle {
    pub fn meeting(self) -> Option<MeetingId> {
        match self {
            Self::Connect(_) => None,
            Self::FirstUse(meeting) | Self::Meeting(meeting) => Some(meeting),
        }
    }

    pub fn comm(self, plan: &Plan) -> CommId {
        match self {
            Self::Connect(comm) => comm,
            Self::FirstUse(meeting) | Self::Meeting(meeting) => plan.meeting(meeting).comm,
        }
    }
}

impl Standstill {
    pub fn absent_ranks(&self) -> Vec<Rank> {
        self.absent.iter().map(|absence| absence.rank).collect()
    }
}

/// All standstills, in the order of their obstacles.
pub(super) fn find(plan: &Plan, fabric: &Fabric<'_>, hosts: &[Vec<Host>]) -> Vec<Standstill> {
    let state = State { plan, fabric, hosts };
    let mut waiting = BTreeMap::<_, Vec<_>>::new();
    for (program, lanes) in plan.programs.iter().zip(hosts) {
        for (moves, host) in plan.moves[program.rank.index()].iter().zip(lanes) {
            if let Some(obstacle) = state.met_by_host(program.rank, host) {
                waiting.entry(obstacle).or_default().push((program.rank, moves[host.line].call(program)));
            }
        }
    }
    for meeting in (0..plan.meetings.len()).map(MeetingId::new) {
        for &(rank, launch) in fabric.ready_in(meeting).iter().filter(|&&(rank, id)| fabric.is_pending(rank, id)) {
            let call = plan.program(rank).launch(launch).call;
            waiting.entry(Obstacle::Meeting(meeting)).or_default().push((rank, Some(call)));
        }
    }
    let standstill = |(obstacle, mut present): (_, Vec<_>)| {
        present.sort_unstable();
        Standstill { obstacle, present, absent: state.absences(obstacle) }
    };
    waiting.into_iter().map(standstill).collect()
}

struct State<'a> {
    plan: &'a Plan,
    fabric: &'a Fabric<'a>,
    hosts: &'a [Vec<Host>],
}

impl State<'_> {
    /// The obstacle at which a host waits for other hosts.
    fn met_by_host(&self, rank: Rank, host: &Host) -> Option<Obstacle> {
        match host.stopped_by? {
            Until::Connected(comm) => Some(Obstacle::Connect(comm)),
            Until::PartnersArrived(launch) => {
                self.fabric.connections.awaited(self.plan, (rank, launch)).map(Obstacle::FirstUse)
            }
            Until::Passed(_) | Until::Drained => None,
        }
    }

    fn absences(&self, obstacle: Obstacle) -> Vec<Absence> {
        let by_host = |rank| Absence { rank, held_by: self.holding_host(rank) };
        let others = |needed: &[Rank], mut came: Vec<Rank>| {
            came.sort_unstable();
            needed.iter().copied().filter(|rank| came.binary_search(rank).is_err()).map(by_host).collect()
        };
        let id = match obstacle {
            Obstacle::Connect(id) => {
                return others(&self.plan.comm(id).ranks, self.fabric.connecting[id.index()].clone());
            }
            Obstacle::FirstUse(id) => {
                let came = self.fabric.connections.present(self.plan, id).collect();
                return others(self.plan.ranks_of(self.plan.meeting(id)), came);
            }
            Obstacle::Meeting(id) => id,
        };
        let (meeting, mut ready) = (self.plan.meeting(id), self.fabric.ready_in(id).to_vec());
        ready.sort_unstable();
        let absence = |(position, &rank): (usize, &Rank)| {
            let launch = meeting.seat(position).and_then(|seat| self.launch_of(rank, seat.call, id));
            let Some(launch) = launch.filter(|&launch| self.fabric.has_launched(rank, launch)) else {
                return Some(by_host(rank));
            };
            let came = ready.binary_search(&(rank, launch)).is_ok();
            let queue = self.plan.program(rank).launch(launch).queue;
            (!came).then(|| Absence { rank, held_by: self.holding_queue(rank, queue) })
        };
        self.plan.ranks_of(meeting).iter().enumerate().filter_map(absence).collect()
    }

    fn launch_of(&self, rank: Rank, call: CallId, meeting: MeetingId) -> Option<LaunchId> {
        let launches = &self.plan.program(rank).launches;
        let first = launches.partition_point(|launch| launch.call < call);
        (first..launches.len()).find(|&at| launches[at].parts.iter().any(|p| p.meeting == meeting)).map(LaunchId::new)
    }

    /// What stops a rank's host. One that has run out of lines may be in a sync that no trace shows, such as `.item()`,
    /// so whatever holds up a stream of the job's own counts too. An async op that nothing waits for does not.
    fn holding_host(&self, rank: Rank) -> Vec<Obstacle> {
        let stopping = |host: &Host| match host.stopped_by {
            Some(Until::Passed(mark)) => self.holding_queue(rank, self.fabric.queue_of(rank, mark)),
            _ => self.met_by_host(rank, host).into_iter().collect(),
        };
        let mut obstacles: Vec<_> = self.hosts[rank.index()].iter().flat_map(stopping).collect();
        if obstacles.is_empty() {
            let streams = self.plan.program(rank).job_streams.iter();
            obstacles.extend(streams.flat_map(|&queue| self.holding_queue(rank, queue)));
        }
        obstacles.sort_unstable();
        obstacles.dedup();
        obstacles
    }

    fn holding_queue(&self, rank: Rank, queue: QueueId) -> Vec<Obstacle> {
        let launch = self.fabric.holdup(rank, queue).map(|launch| self.plan.program(rank).launch(launch));
        let meetings = launch.into_iter().flat_map(|launch| &launch.parts).map(|part| part.meeting);
        meetings.filter(|&meeting| !self.fabric.ready_in(meeting).is_empty()).map(Obstacle::Meeting).collect()
    }
}
