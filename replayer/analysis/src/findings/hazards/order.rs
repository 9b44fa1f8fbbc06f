//! Groups whose ops were in flight together, and were launched in different orders on different ranks.
//!
//! NCCL gets through that only while a GPU has room to run all those kernels at once.

use commtrace_model::{CallId, Comm, MatchedOpId};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use crate::findings::Finding;
use crate::findings::case::{Case, Spot};
use crate::findings::group_order::{self, Sides};

/// The most sets of ops that are judged. A job with this fault has it in every step.
const MAX_KNOTS: usize = 64;

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    let is_trial = super::is_trial(case);
    let on_device = |comm: &Comm| is_trial || !case.job.runs_on_host(comm.pg_id);
    let on_device: Vec<_> = case.plan.comms.iter().map(on_device).collect();
    if case.plan.matched_ops.sequences.iter().filter(|it| it.message.is_none()).nth(1).is_none() {
        return Vec::new();
    }
    // An edge says that some thread launched one collective right before another.
    let mut graph = DiGraph::<(), ()>::new();
    (0..case.plan.matched_ops.len()).for_each(|_| _ = graph.add_node(()));
    for program in &case.plan.programs {
        let mut latest = vec![None; program.lanes.len()];
        for launch in program.launches.iter().filter(|launch| on_device[launch.comm.index()]) {
            let latest = &mut latest
                [if program.lanes.len() > 1 { case.call((program.rank, launch.call)).lane().index() } else { 0 }];
            for part in launch.parts.iter().filter(|part| case.plan.matched(part.matched).message.is_none()) {
                let node = NodeIndex::new(part.matched.index());
                // Most edges are the same as the rank before had. One that is there twice does no harm.
                if let Some(before) = latest.replace(node).filter(|&it| graph.neighbors(it).next() != Some(node)) {
                    graph.add_edge(before, node, ());
                }
            }
        }
    }
    let knots = kosaraju_scc(&graph).into_iter().filter(|knot| knot.len() > 1);
    let mut knots: Vec<Vec<_>> =
        knots.map(|knot| knot.iter().map(|it| MatchedOpId::new(it.index())).collect()).collect();
    knots.sort_by_key(|knot| knot.iter().min().copied());
    let mut findings: Vec<_> = knots.iter().take(MAX_KNOTS).filter_map(|knot| judge(case, knot)).collect();
    for finding in &mut findings {
        finding.message += " It passed because the ops were in flight together, which NCCL does not guarantee.";
    }
    findings
}

fn judge(case: Case<'_>, knot: &[MatchedOpId]) -> Option<Finding> {
    let mut calls = FxHashMap::<_, Vec<(CallId, MatchedOpId)>>::default();
    for &id in knot {
        case.plan
            .matched(id)
            .participants()
            .for_each(|participant| calls.entry(participant.rank).or_default().push((participant.call, id)));
    }
    let mut firsts: Vec<_> = calls
        .iter()
        .filter(|(_, calls)| calls.len() > 1)
        .filter_map(|(&rank, calls)| Some((rank, *calls.iter().min()?)))
        .collect();
    firsts.sort_unstable();
    let mut heads: Vec<_> = firsts.iter().map(|&(_, (_, matched))| matched).collect();
    heads.sort_unstable();
    heads.dedup();

    // The ranks that have both ops and launch `a` first.
    let before = |a: MatchedOpId, b: MatchedOpId| -> Vec<Spot> {
        let later = |rank, call| calls[&rank].iter().any(|&(other, matched)| matched == b && call < other);
        let participants = case.plan.matched(a).participants();
        participants
            .filter(|participant| later(participant.rank, participant.call))
            .map(|participant| (participant.rank, participant.call))
            .collect()
    };
    let mut pairs = heads.iter().enumerate().flat_map(|(index, &a)| heads[index + 1..].iter().map(move |&b| (a, b)));
    match pairs.find_map(|(a, b)| Sides::judge(case, before(a, b), before(b, a))) {
        Some(sides) => Some(sides.finding(case)),
        None => group_order::of_ring(case, firsts.into_iter().map(|(rank, (call, _))| (rank, call)).collect()),
    }
}
