//! Runs a plan without data, to learn whether it ends and else where each rank is left.

use std::collections::VecDeque;

use commtrace_schemas::Rank;

use super::{Fabric, Notice, Until};
use crate::{CallId, CommId, Instr, MeetingId, Plan};

/// The state in which nothing can move any more.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Whether every program ran to its end and every op completed.
    pub completed: bool,
    /// The meetings that completed, in an order in which they can.
    pub order: Vec<MeetingId>,
    /// For each rank and lane, how many lines are behind its host. One that stops the host is not behind it.
    pub lines_run: Vec<Vec<usize>>,
    /// What waits directly for other ranks. All that is merely queued behind these is left out.
    pub blocked: Vec<Blocked>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blocked {
    pub rank: Rank,
    /// `None` for a communicator that is created before the rank's first call.
    pub call: Option<CallId>,
    pub obstacle: Obstacle,
    /// The ranks that have not come. It is empty if all have come and they disagree.
    pub absent: Vec<Rank>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    /// The host is creating a communicator.
    Connect(CommId),
    /// The host is in a communicator's first use.
    FirstUse(MeetingId),
    /// The op is ready at the head of its queue.
    Meeting(MeetingId),
}

#[derive(Clone, Copy, Default)]
struct Host {
    line: usize,
    stopped_by: Option<Until>,
}

pub fn simulate(plan: &Plan) -> Outcome {
    let mut fabric = Fabric::new(plan);
    let mut hosts: Vec<_> = plan.programs.iter().map(|program| vec![Host::default(); program.lanes.len()]).collect();
    let mut awake: VecDeque<_> = plan.programs.iter().map(|program| program.rank).collect();
    let mut order = Vec::new();
    while let Some(rank) = awake.pop_front() {
        let lanes = &mut hosts[rank.index()];
        while (0..lanes.len()).fold(false, |moved, lane| run_lane(plan, &mut fabric, rank, lanes, lane) | moved) {}
        while let Some(notice) = fabric.next_notice() {
            match notice {
                Notice::Runnable(meeting) => {
                    order.push(meeting);
                    fabric.complete(meeting);
                }
                Notice::Wake(rank) => awake.push_back(rank),
                Notice::Ready(..) | Notice::Done(..) => {}
            }
        }
    }
    let blocked = blocked(plan, &fabric, &hosts);
    let lines_run = hosts.iter().map(|lanes| lanes.iter().map(|host| host.line).collect()).collect();
    Outcome { completed: blocked.is_empty(), order, lines_run, blocked }
}

/// Runs one lane until it stops, and says whether it moved.
fn run_lane(plan: &Plan, fabric: &mut Fabric<'_>, rank: Rank, hosts: &mut [Host], lane: usize) -> bool {
    let start = hosts[lane].line;
    while let Some(line) = plan.program(rank).lanes[lane].get(hosts[lane].line) {
        let mut until = hosts[lane].stopped_by.take();
        match line.instr {
            _ if until.is_some() => {}
            Instr::Connect(comm) => until = Some(fabric.connect(rank, comm)),
            Instr::Launch(launch) => until = Some(fabric.launch(rank, launch)),
            Instr::Mark(mark, queue) => fabric.mark(rank, mark, queue),
            Instr::Await(mark, queue) => fabric.hold(rank, mark, queue),
            Instr::Block(mark) => until = Some(Until::Passed(mark)),
            Instr::After(other, lines) if hosts[other.index()].line < lines as usize => break,
            Instr::After(..) | Instr::Step | Instr::Pass => {}
        }
        hosts[lane].stopped_by = until.filter(|&until| !fabric.holds(rank, until));
        if hosts[lane].stopped_by.is_some() {
            break;
        }
        hosts[lane].line += 1;
    }
    hosts[lane].line > start
}

fn blocked(plan: &Plan, fabric: &Fabric<'_>, hosts: &[Vec<Host>]) -> Vec<Blocked> {
    let mut blocked = Vec::new();
    let others = |ranks: &[Rank], mut came: Vec<Rank>| {
        came.sort_unstable();
        ranks.iter().copied().filter(|rank| came.binary_search(rank).is_err()).collect::<Vec<_>>()
    };
    // Whether a rank has launched a call: it has run a line of a later one, or stands in this launch.
    let has_launched = |rank: Rank, call: CallId| {
        plan.program(rank).lanes.iter().zip(&hosts[rank.index()]).any(|(lines, host)| {
            let behind = &lines[..host.line + usize::from(host.stopped_by.is_some())];
            behind.iter().rev().any(|line| line.call == Some(call) && matches!(line.instr, Instr::Launch(_)))
        })
    };
    for (program, lanes) in plan.programs.iter().zip(hosts) {
        for (lines, host) in program.lanes.iter().zip(lanes) {
            let (obstacle, absent) = match host.stopped_by {
                Some(Until::Connected(comm)) => {
                    (Obstacle::Connect(comm), others(&plan.comm(comm).ranks, fabric.connecting[comm.index()].clone()))
                }
                Some(Until::PartnersArrived(launch)) => {
                    let Some(id) = fabric.awaited_first_use(program.rank, launch) else { continue };
                    let came =
                        plan.meeting(id).seats.iter().flatten().filter(|seat| has_launched(seat.rank, seat.call));
                    (
                        Obstacle::FirstUse(id),
                        others(plan.ranks_of(plan.meeting(id)), came.map(|seat| seat.rank).collect()),
                    )
                }
                _ => continue,
            };
            blocked.push(Blocked { rank: program.rank, call: lines[host.line].call, obstacle, absent });
        }
    }
    for (index, meeting) in plan.meetings.iter().enumerate() {
        let ready = fabric.ready_in(MeetingId::new(index));
        if !ready.is_empty() {
            let absent = others(plan.ranks_of(meeting), ready.iter().map(|&(rank, _)| rank).collect());
            blocked.extend(ready.iter().map(|&(rank, launch)| Blocked {
                rank,
                call: Some(plan.program(rank).launch(launch).call),
                obstacle: Obstacle::Meeting(MeetingId::new(index)),
                absent: absent.clone(),
            }));
        }
    }
    blocked
}
