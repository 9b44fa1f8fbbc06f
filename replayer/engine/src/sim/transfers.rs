//! How long a simulation's transfers take, and how sure that is.

use std::collections::BTreeSet;

use commtrace_analysis::count;
use commtrace_model::network::{DOUBT_MEASURED, Estimate, Extrapolation, Network, OpShape};
use commtrace_model::sim::Nodes;
use commtrace_model::{Clocks, Job, MatchedOpId, Options, Plan, Recorded, Transfers};
use rustc_hash::FxHashMap;

use super::SimBackend;
use super::bandwidth::Bandwidth;
use crate::Error;

/// By how much more a time may be off for each doubling or halving of the bandwidth.
const DOUBT_A_SCALING: f64 = 0.025;

pub(super) struct Estimates {
    pub likely: Transfers,
    /// The least and the most.
    pub bounds: [Transfers; 2],
    /// Recorded times that are taken as they are have their sharing in them.
    pub shares_links: bool,
    pub extrapolations: Vec<String>,
}

fn recorded(job: &Job, plan: &Plan) -> Transfers {
    Transfers::recorded(job, plan, &Clocks::new(job, &plan.matched_ops))
}

/// Adds the times of a run's ops to what is known of its cluster.
pub fn add_trace(network: &mut Network, job: &Job) {
    let plan = Plan::new(job, &Options::default());
    let nodes = Nodes::of_job(job);
    network.add_run(&plan, &recorded(job, &plan).alone(&plan, &nodes), &nodes);
}

impl Estimates {
    pub fn of(backend: &SimBackend, job: &Job, plan: &Plan, nodes: &Nodes) -> Result<Self, Error> {
        let (recorded, scale) = (recorded(job, plan), backend.bandwidth_scale.unwrap_or(1.0));
        let mut own = Network::default();
        let has_own_times = backend.network.is_none() || backend.is_own_network;
        let alone = has_own_times.then(|| recorded.alone(plan, nodes));
        alone.iter().for_each(|alone| own.add_run(plan, alone, nodes));
        let (network, shapes) = (backend.network.as_deref().unwrap_or(&own), OpShape::of_sequences(plan, nodes));
        let shape = |id| OpShape { kind: recorded.op(id).kind, ..shapes[plan.matched(id).sequence_index] };
        let keeps_own = |id| {
            let op = recorded.op(id);
            has_own_times && (op.total_ns.is_some() || op.is_in_graph)
        };
        if network.is_empty()
            && job.finished()
            && recorded.ids().all(|id| !keeps_own(id))
            && recorded.ids().any(|id| shape(id).ranks > 1)
        {
            return Err(Error::Refused(
                "the trace has no times for its ops, so a simulation needs --network".to_owned(),
            ));
        }
        let (curves, mut known, mut reasons) = (network.curves(), FxHashMap::default(), BTreeSet::new());
        // A resized job has new ops with the old ones' times. Each keeps its own, times what such ops have grown by.
        let old_curves = (backend.is_own_network && !own.is_empty()).then(|| own.curves());
        let bandwidth = alone.as_ref().filter(|_| scale != 1.0).map(|alone| Bandwidth::new(job, plan, alone));
        // By matched op: its latency and the rest if it gets new times, what else it is multiplied by, and the doubt.
        let mut times = vec![(None, 1.0, DOUBT_MEASURED); plan.matched_ops.len()];
        for id in recorded.ids().filter(|_| !network.is_empty()) {
            let (op, (new, factor, doubt)) = (recorded.op(id), &mut times[id.index()]);
            let (Estimate { latency_ns, total_ns, doubt: own_doubt, extrapolations }, growth) =
                &*known.entry((shape(id), op.bytes)).or_insert_with(|| {
                    let new = curves.estimate(shape(id), op.bytes);
                    let old_ns = old_curves.as_ref().map(|old| old.estimate(shape(id), op.bytes).total_ns);
                    let growth = old_ns.filter(|&ns| ns > 0.0).map(|old_ns| new.total_ns / old_ns);
                    (new, growth)
                });
            if let Some(ns) =
                op.total_ns.filter(|&ns| keeps_own(id) && ns > 0).map(|ns| ns as f64 * growth.unwrap_or(1.0))
            {
                let share = bandwidth.as_ref().map_or(0.0, |bandwidth| bandwidth.share(id, ns, *latency_ns));
                *factor = growth.unwrap_or(1.0) * (1.0 - share + share / scale);
            } else if !keeps_own(id) {
                *new = Some([*latency_ns as u64, ((total_ns - latency_ns) / scale) as u64]);
            }
            if !op.is_in_graph && growth.is_some() || !keeps_own(id) {
                *doubt = *own_doubt;
                reasons.extend(extrapolations.iter().copied());
            }
            *doubt += DOUBT_A_SCALING * scale.log2().abs();
        }
        let shares_links = backend.network.is_some() || scale != 1.0;
        let own = alone.as_ref().filter(|_| shares_links).unwrap_or(&recorded);
        let likely = own.scaled(plan, |id| times[id.index()].1).replaced(plan, |id| times[id.index()].0);
        let bound = |power: i32| likely.scaled(plan, |id: MatchedOpId| (1.0 + times[id.index()].2).powi(power));
        let mut extrapolations = Vec::from_iter(reasons.into_iter().map(words));
        if shares_links && recorded.ids().any(|id| keeps_own(id) && recorded.op(id).is_in_graph) {
            extrapolations.push("a graph launch is timed as a whole, so it keeps its recorded time".to_owned());
        }
        if bandwidth.is_some_and(|bandwidth| recorded.ids().any(|id| bandwidth.is_within_turns(id))) {
            extrapolations
                .push("some ops took no longer than a shared GPU's turns, so they keep their times".to_owned());
        }
        let is_hidden = |op: &Recorded| op.may_be_hidden && op.bytes > Network::TINY_BYTES;
        if scale < 1.0 && recorded.ids().any(|id| keeps_own(id) && is_hidden(recorded.op(id))) {
            extrapolations
                .push("some data may have moved before its receiver came, and that time is not seen".to_owned());
        }
        Ok(Self { bounds: [-1, 1].map(bound), likely, shares_links, extrapolations })
    }
}

fn words(reason: Extrapolation) -> String {
    match reason {
        Extrapolation::Reach { across_nodes: true } => {
            "nothing was measured across nodes, so times within a node stand in".to_owned()
        }
        Extrapolation::Reach { .. } => "nothing was measured within a node, so times across nodes stand in".to_owned(),
        Extrapolation::Kind { wanted, taken } => format!("{wanted} is worked out from {taken}"),
        Extrapolation::Ranks { wanted, nearest } => {
            format!("ops of {} are worked out from those of {nearest}", count(wanted, "rank"))
        }
        Extrapolation::Size { kind } => format!("{kind} is over four times as large as any op that was measured"),
    }
}
