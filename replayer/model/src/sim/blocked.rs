//! Who waits for whom, once nothing can move.

use std::collections::BTreeMap;

use commtrace_schemas::Rank;

use super::simulate::Host;
use super::{SimState, Until};
use crate::{CallId, CommId, LaunchId, MatchedOpId, Plan, QueueId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BlockReason {
    /// The host is creating a communicator, or in a split.
    Connect(CommId),
    /// The host is in a communicator's first use.
    FirstUse(MatchedOpId),
    /// The op is ready at the head of its queue.
    MatchedOp(MatchedOpId),
}

/// What ranks are blocked by, and the ranks on both sides of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Blocked {
    pub reason: BlockReason,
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
    pub held_by: Vec<BlockReason>,
}

impl BlockReason {
    pub fn matched(self) -> Option<MatchedOpId> {
        match self {
            Self::Connect(_) => None,
            Self::FirstUse(matched) | Self::MatchedOp(matched) => Some(matched),
        }
    }

    pub fn comm(self, plan: &Plan) -> CommId {
        match self {
            Self::Connect(comm) => comm,
            Self::FirstUse(matched) | Self::MatchedOp(matched) => plan.matched(matched).comm,
        }
    }
}

impl Blocked {
    pub fn absent_ranks(&self) -> Vec<Rank> {
        self.absent.iter().map(|absence| absence.rank).collect()
    }
}

/// All blocked calls, in the order of their reasons.
pub(super) fn find(plan: &Plan, sim: &SimState<'_>, hosts: &[Vec<Host>]) -> Vec<Blocked> {
    let state = State { plan, sim, hosts };
    let mut waiting = BTreeMap::<_, Vec<_>>::new();
    for (program, lanes) in plan.programs.iter().zip(hosts) {
        for (moves, host) in plan.moves[program.rank.index()].iter().zip(lanes) {
            if let Some(reason) = state.met_by_host(program.rank, host) {
                waiting.entry(reason).or_default().push((program.rank, moves[host.line].call(program)));
            }
        }
    }
    for matched in (0..plan.matched_ops.len()).map(MatchedOpId::new) {
        for &(rank, launch) in sim.ready_in(matched).iter().filter(|&&(rank, id)| sim.is_pending(rank, id)) {
            let call = plan.program(rank).launch(launch).call;
            waiting.entry(BlockReason::MatchedOp(matched)).or_default().push((rank, Some(call)));
        }
    }
    let blocked = |(reason, mut present): (_, Vec<_>)| {
        present.sort_unstable();
        Blocked { reason, present, absent: state.absences(reason) }
    };
    waiting.into_iter().map(blocked).collect()
}

struct State<'a> {
    plan: &'a Plan,
    sim: &'a SimState<'a>,
    hosts: &'a [Vec<Host>],
}

impl State<'_> {
    /// Why a host waits for other hosts.
    fn met_by_host(&self, rank: Rank, host: &Host) -> Option<BlockReason> {
        match host.stopped_by? {
            Until::Connected(comm) => Some(BlockReason::Connect(comm)),
            Until::PartnersArrived(launch) => {
                self.sim.connections.awaited(self.plan, (rank, launch)).map(BlockReason::FirstUse)
            }
            Until::Passed(_) | Until::Drained => None,
        }
    }

    fn absences(&self, reason: BlockReason) -> Vec<Absence> {
        let by_host = |rank| Absence { rank, held_by: self.holding_host(rank) };
        let others = |needed: &[Rank], mut came: Vec<Rank>| {
            came.sort_unstable();
            needed.iter().copied().filter(|rank| came.binary_search(rank).is_err()).map(by_host).collect()
        };
        let id = match reason {
            BlockReason::Connect(id) => {
                return others(&self.plan.comm(id).ranks, self.sim.connecting[id.index()].clone());
            }
            BlockReason::FirstUse(id) => {
                let came = self.sim.connections.present(self.plan, id).collect();
                return others(self.plan.ranks_of(self.plan.matched(id)), came);
            }
            BlockReason::MatchedOp(id) => id,
        };
        let (matched, mut ready) = (self.plan.matched(id), self.sim.ready_in(id).to_vec());
        ready.sort_unstable();
        let absence = |(position, &rank): (usize, &Rank)| {
            let launch =
                matched.participant(position).and_then(|participant| self.launch_of(rank, participant.call, id));
            let Some(launch) = launch.filter(|&launch| self.sim.has_launched(rank, launch)) else {
                return Some(by_host(rank));
            };
            let came = ready.binary_search(&(rank, launch)).is_ok();
            let queue = self.plan.program(rank).launch(launch).queue;
            (!came).then(|| Absence { rank, held_by: self.holding_queue(rank, queue) })
        };
        self.plan.ranks_of(matched).iter().enumerate().filter_map(absence).collect()
    }

    fn launch_of(&self, rank: Rank, call: CallId, matched: MatchedOpId) -> Option<LaunchId> {
        let launches = &self.plan.program(rank).launches;
        let first = launches.partition_point(|launch| launch.call < call);
        (first..launches.len()).find(|&at| launches[at].parts.iter().any(|p| p.matched == matched)).map(LaunchId::new)
    }

    /// What stops a rank's host. One that has run out of lines may be in a sync that no trace shows, such as `.item()`,
    /// so whatever holds up a stream of the job's own counts too. An async op that nothing waits for does not.
    fn holding_host(&self, rank: Rank) -> Vec<BlockReason> {
        let stopping = |host: &Host| match host.stopped_by {
            Some(Until::Passed(mark)) => self.holding_queue(rank, self.sim.queue_of(rank, mark)),
            _ => self.met_by_host(rank, host).into_iter().collect(),
        };
        let mut reasons: Vec<_> = self.hosts[rank.index()].iter().flat_map(stopping).collect();
        if reasons.is_empty() {
            let streams = self.plan.program(rank).job_streams.iter();
            reasons.extend(streams.flat_map(|&queue| self.holding_queue(rank, queue)));
        }
        reasons.sort_unstable();
        reasons.dedup();
        reasons
    }

    fn holding_queue(&self, rank: Rank, queue: QueueId) -> Vec<BlockReason> {
        let launch = self.sim.holdup(rank, queue).map(|launch| self.plan.program(rank).launch(launch));
        let matched_ops = launch.into_iter().flat_map(|launch| &launch.parts).map(|part| part.matched);
        matched_ops.filter(|&matched| !self.sim.ready_in(matched).is_empty()).map(BlockReason::MatchedOp).collect()
    }
}
