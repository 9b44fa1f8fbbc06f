//! Runs a plan without data, to learn whether it ends and else where each rank is left.

use std::collections::VecDeque;

use commtrace_schemas::Rank;

use super::{Blocked, Move, Notice, SimState, Until, blocked};
use crate::{CallId, MatchedOpId, Plan};

/// The state in which nothing can move any more.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Whether every program ran to its end and every op completed.
    pub completed: bool,
    /// The matched ops that completed, in an order in which they can.
    pub order: Vec<MatchedOpId>,
    /// What waits directly for other ranks, and what keeps those away. All that is merely queued behind it is left out.
    pub all_blocked: Vec<Blocked>,
    /// The calls that hosts never come back from.
    pub stops: Vec<(Rank, CallId)>,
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
    /// How many moves are behind it. One that stops it is not.
    pub line: usize,
    pub stopped_by: Option<Until>,
}

pub fn simulate(plan: &Plan) -> Outcome {
    simulate_past(plan, &NoWitness)
}

/// Runs a plan past whatever the real run is known to have passed, to learn where that run was left.
pub fn simulate_past(plan: &Plan, witness: &impl Witness) -> Outcome {
    let mut sim = SimState::new(plan);
    let mut hosts: Vec<_> = plan.programs.iter().map(|program| vec![Host::default(); program.lanes.len()]).collect();
    let mut awake: VecDeque<_> = plan.programs.iter().map(|program| program.rank).collect();
    let (mut order, mut is_awake) = (Vec::new(), vec![true; awake.len()]);
    while let Some(rank) = awake.pop_front() {
        is_awake[rank.index()] = false;
        let lanes = &mut hosts[rank.index()];
        while (0..lanes.len()).fold(false, |moved, lane| run_lane(plan, rank, &mut sim, witness, lanes, lane) | moved) {
        }
        while let Some(notice) = sim.next_notice() {
            match notice {
                Notice::Runnable(matched) => {
                    order.push(matched);
                    sim.complete(matched);
                }
                Notice::Wake(rank) if !std::mem::replace(&mut is_awake[rank.index()], true) => awake.push_back(rank),
                Notice::Ready(rank, launch) if witness.completed(rank, plan.program(rank).launch(launch).call) => {
                    sim.release(rank, launch);
                }
                Notice::Wake(_) | Notice::Ready(..) | Notice::Done(..) | Notice::Computing(..) => {}
            }
        }
    }
    let all_blocked = blocked::find(plan, &sim, &hosts);
    let stops = plan.programs.iter().zip(&plan.moves).zip(&hosts).flat_map(|((program, moves), hosts)| {
        let stopped = moves.iter().zip(hosts).filter(|(_, host)| host.stopped_by.is_some());
        stopped.filter_map(|(moves, host)| Some((program.rank, moves[host.line].call(program)?)))
    });
    Outcome { completed: all_blocked.is_empty(), order, all_blocked, stops: stops.collect() }
}

/// Runs one lane until it stops, and says whether it moved.
fn run_lane(
    plan: &Plan,
    rank: Rank,
    sim: &mut SimState<'_>,
    witness: &impl Witness,
    hosts: &mut [Host],
    lane: usize,
) -> bool {
    let (moves, start) = (&plan.moves[rank.index()][lane], hosts[lane].line);
    while let Some(&step) = moves.get(hosts[lane].line) {
        let mut until = hosts[lane].stopped_by.take();
        match step {
            _ if until.is_some() => {}
            Move::Connect(comm, _) | Move::ConnectEarly(comm) => until = Some(sim.connect(rank, comm)),
            Move::Launch(launch) => until = Some(sim.launch(rank, launch)),
            Move::Mark(mark, queue) => sim.mark(rank, mark, queue),
            Move::Await(mark, queue) => sim.hold(rank, mark, queue),
            Move::Block(mark, _) => until = Some(Until::Passed(mark)),
            Move::After(other, moves) if hosts[other.index()].line < moves as usize => break,
            Move::After(..) => {}
        }
        // A move without a call creates a group that the rank must have had before its first call.
        let returned = || witness.returned(rank, step.call(plan.program(rank)).unwrap_or_default());
        match until.filter(|&until| !sim.holds(rank, until)) {
            None => {}
            Some(Until::Connected(_)) if returned() => {}
            Some(Until::PartnersArrived(launch)) if returned() => sim.waive(rank, launch),
            stopped_by => {
                hosts[lane].stopped_by = stopped_by;
                break;
            }
        }
        hosts[lane].line += 1;
    }
    hosts[lane].line > start
}
