//! Which connections a run needs, so that they can all be made before it starts.

use std::collections::BTreeMap;

use commtrace_model::{CommId, Job, Plan};
use commtrace_schemas::OpKind;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::script::created_comms;

/// One rank's communicators and, on each, its peers in sends and receives, by their positions. All ranks can go through
/// theirs in this order without one waiting for another in a circle.
pub(crate) type Wiring = BTreeMap<CommId, BTreeMap<usize, Ways>>;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ways {
    pub sends: bool,
    pub receives: bool,
}

/// By rank. What any rank needs is in the wiring of all who take part, even of one that would never get that far.
pub(crate) fn of(job: &Job, plan: &Plan) -> Vec<Wiring> {
    let (mut wirings, mut seen) = (vec![Wiring::new(); job.ranks.len()], FxHashSet::default());
    for id in created_comms(plan) {
        plan.comm(id).ranks.iter().for_each(|rank| drop(wirings[rank.index()].insert(id, BTreeMap::new())));
    }
    for (history, program) in job.ranks.iter().zip(&plan.programs) {
        for (id, part) in program.launches.iter().flat_map(|it| it.parts.iter().map(|part| (it.comm, part))) {
            let (op, message) = (history.shape(part.op), plan.matched(part.matched).message);
            if !seen.insert((id, op.kind, op.root, message)) {
                continue;
            }
            let ranks = &plan.comm(id).ranks;
            let place = |rank| ranks.iter().position(|&member| Some(member) == rank).unwrap_or(0);
            let only = |rank| place(rank)..place(rank) + 1;
            let (senders, receivers) = match (message, op.kind) {
                (Some([from, to]), _) => (only(Some(from)), only(Some(to))),
                (_, OpKind::AllToAll) => (0..ranks.len(), 0..ranks.len()),
                (_, OpKind::Gather) => (0..ranks.len(), only(op.root)),
                (_, OpKind::Scatter) => (only(op.root), 0..ranks.len()),
                _ => continue,
            };
            for (from, to) in senders.flat_map(|from| receivers.clone().map(move |to| (from, to))) {
                if from != to {
                    wirings[ranks[from].index()].entry(id).or_default().entry(to).or_default().sends = true;
                    wirings[ranks[to].index()].entry(id).or_default().entry(from).or_default().receives = true;
                }
            }
        }
    }
    wirings
}
