//! Runs a plan without data, to learn whether it ends and else where each rank is left.

use std::collections::VecDeque;

use commtrace_schemas::Rank;

use super::{Blocked, Fabric, Notice, Standstill, Until, standstill};
use crate::{CallId, Instr, MeetingId, Plan, Program};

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
    /// The same by obstacle, with what keeps each absent rank away.
    pub standstills: Vec<Standstill>,
}

/// What a trace proves about a real run. Libraries let some things pass that the model does not, such as a small send
/// whose receive comes late.
pub trait Witness {
    /// Whether the host came back from the call.
    fn returned(&self, rank: Rank, call: CallId) -> bool;
    /// Whether the ops of the call completed on this rank.
    fn completed(&self, rank: Rank, call: CallId) -> bool;
}

struct NoWitness;

impl Witness for NoWitness {
    fn returned(&self, _: Rank, _: CallId) -> bool {
        false
    }

    fn completed(&self, _: Rank, _: CallId) -> bool {
        false
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Host {
    pub line: usize,
    pub stopped_by: Option<Until>,
}

pub fn simulate(plan: &Plan) -> Outcome {
    simulate_past(plan, &NoWitness)
}

/// Runs a plan past whatever the real run is known to have passed, to learn where that run was left.
pub fn simulate_past(plan: &Plan, witness: &impl Witness) -> Outcome {
    let mut fabric = Fabric::new(plan);
    let mut hosts: Vec<_> = plan.programs.iter().map(|program| vec![Host::default(); program.lanes.len()]).collect();
    let mut awake: VecDeque<_> = plan.programs.iter().map(|program| program.rank).collect();
    let mut order = Vec::new();
    while let Some(rank) = awake.pop_front() {
        let (program, lanes) = (plan.program(rank), &mut hosts[rank.index()]);
        while (0..lanes.len()).fold(false, |moved, lane| run_lane(program, &mut fabric, witness, lanes, lane) | moved) {
        }
        while let Some(notice) = fabric.next_notice() {
            match notice {
                Notice::Runnable(meeting) => {
                    order.push(meeting);
                    fabric.complete(meeting);
                }
                Notice::Wake(rank) => awake.push_back(rank),
                Notice::Ready(rank, launch) if witness.completed(rank, plan.program(rank).launch(launch).call) => {
                    fabric.release(rank, launch);
                }
                Notice::Ready(..) | Notice::Done(..) | Notice::Computing(..) => {}
            }
        }
    }
    let standstills = standstill::find(plan, &fabric, &hosts);
    let blocked: Vec<_> = standstills.iter().flat_map(Standstill::blocked).collect();
    let lines_run = hosts.iter().map(|lanes| lanes.iter().map(|host| host.line).collect()).collect();
    Outcome { completed: blocked.is_empty(), order, lines_run, blocked, standstills }
}

/// Runs one lane until it stops, and says whether it moved.
fn run_lane(
    program: &Program,
    fabric: &mut Fabric<'_>,
    witness: &impl Witness,
    hosts: &mut [Host],
    lane: usize,
) -> bool {
    let (rank, start) = (program.rank, hosts[lane].line);
    while let Some(line) = program.lanes[lane].get(hosts[lane].line) {
        let mut until = hosts[lane].stopped_by.take();
        match line.instr {
            _ if until.is_some() => {}
            Instr::Connect(comm) => until = Some(fabric.connect(rank, comm)),
            Instr::Launch(launch) => until = Some(fabric.launch(rank, launch)),
            Instr::Mark(mark, queue) => fabric.mark(rank, mark, queue),
            Instr::Await(mark, queue) => fabric.hold(rank, mark, queue),
            Instr::Block(mark) => until = Some(Until::Passed(mark)),
            Instr::After(other, lines) if hosts[other.index()].line < lines as usize => break,
            // Time changes nothing about what can move.
            Instr::Pause(_) | Instr::Compute(..) | Instr::Step(_) | Instr::FirstStep(_) => {}
            Instr::After(..) | Instr::Graph(..) | Instr::Pass => {}
        }
        // A line without a call creates a group that the rank must have had before its first call.
        let returned = || witness.returned(rank, line.call.unwrap_or_default());
        let waived = |until| !matches!(until, Until::Passed(_)) && returned();
        hosts[lane].stopped_by = until.filter(|&until| !fabric.holds(rank, until) && !waived(until));
        if hosts[lane].stopped_by.is_some() {
            break;
        }
        hosts[lane].line += 1;
    }
    hosts[lane].line > start
}
