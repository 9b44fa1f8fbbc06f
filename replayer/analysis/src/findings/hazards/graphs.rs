//! Uses of device graphs that NCCL on CUDA takes and other platforms do not.

use commtrace_model::custom::is_custom;
use commtrace_model::{Action, Call, History, OpId, Participant};
use commtrace_schemas::{GraphId, Op, OpKey};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::findings::case::{Case, spot};
use crate::findings::{CheckOptions, Finding, Kind, words};

/// `mixed_graph_modes`: a collective that some ranks run from a graph and others eagerly.
pub(super) fn mixed_modes(case: Case<'_>) -> Vec<Finding> {
    if case.job.ranks.iter().all(|history| !history.calls.has_launches()) {
        return Vec::new();
    }
    let (mut findings, mut reported) = (Vec::new(), FxHashSet::default());
    let in_graph = |participant: &Participant| case.call(spot(*participant)).is_in_graph();
    for matched in case.plan.matched_ops.iter().filter(|matched| matched.message.is_none()) {
        let participants = || matched.participants();
        if participants().all(|participant| in_graph(&participant))
            || !participants().any(|participant| in_graph(&participant))
        {
            continue;
        }
        let (launching, eager): (Vec<_>, Vec<_>) = participants().partition(in_graph);
        let [launching, eager] =
            [launching, eager].map(|participants| participants.into_iter().map(spot).collect::<Vec<_>>());
        let culprits: Vec<_> =
            if launching.len() < eager.len() { &launching } else { &eager }.iter().map(|s| s.0).collect();
        if reported.insert(culprits.clone()) {
            let risk = match case.first_op(eager[0]).is_some_and(|op| is_custom(&op)) {
                true => "A library's own kernel may then read the wrong buffers of its peers",
                false => "NCCL takes that, and HCCL hangs",
            };
            let message = format!(
                "{} ran {} eagerly while {} launched it from a graph. {risk}.",
                words::capital(words::ranks_at(&eager)),
                case.what_and_where(eager[0]),
                words::ranks_at(&launching),
            );
            let finding = case.about(eager[0], Finding::new(Kind::MixedGraphModes, culprits, message));
            findings.push(Finding { anchors: [eager, launching].concat(), ..finding });
        }
    }
    findings
}

/// `chained_graph_groups`: within one capture, an op that comes after an op on another group.
pub(super) fn chained_groups(case: Case<'_>, history: &History, options: &CheckOptions) -> Option<Finding> {
    let on_rocm = history.process.versions.contains_key("rocm") || history.device.iter().any(|d| d.kind == "rocm");
    if !on_rocm && !options.rocm {
        return None;
    }
    let [(_, first), (key, second)] = chain_in_launches(history).or_else(|| chain_in_captures(history))?;
    let (first, second) = (&history.op(first), &history.op(second));
    let site = |op: &Op| case.job.site(history.rank, op.stack).cloned();
    let told = |op: &Op| {
        let place = site(op).map_or_else(String::new, |site| format!(" at {site}"));
        format!("{} on {}{place}", words::op(op), case.group_name(op.key.pg_id))
    };
    let message = format!(
        "Rank {} captured {} after {} in one graph. ROCm 7 rejects a capture that chains two groups.",
        history.rank,
        told(second),
        told(first),
    );
    let finding = Finding::new(Kind::ChainedGraphGroups, [history.rank], message);
    Some(Finding { key: Some(key), site: site(second), ..finding })
}

/// Two ops, each with its key.
type Chain = [(OpKey, OpId); 2];

/// An op follows another if that was sync or has been waited for. A custom op has no communicator, and does not count.
fn chain_in_launches(history: &History) -> Option<Chain> {
    history.calls.blocks().filter(|(segment, _)| segment.graph_run().is_some()).find_map(|(launch, _)| {
        let mut settled = Vec::<(OpKey, OpId)>::new();
        for call in launch.calls() {
            let op = |call: Call<'_>| {
                Some((call.key()?, call.issue()?.ops[0])).filter(|&(_, id)| !is_custom(history.shape(id)))
            };
            let done = match (call.action(), op(call)) {
                (Action::Issue(issue), Some(op)) => {
                    if let Some(&first) = settled.iter().find(|(key, _)| key.pg_id != issue.pg_id) {
                        return Some([first, op]);
                    }
                    Some(op).filter(|_| !issue.is_async)
                }
                (Action::Wait(_), _) => call.target().and_then(op),
                _ => None,
            };
            settled.extend(done.filter(|(key, _)| settled.iter().all(|(other, _)| other.pg_id != key.pg_id)));
        }
        None
    })
}

/// A graph that was never launched, as one that ROCm has rejected is not, shows only its ops.
fn chain_in_captures(history: &History) -> Option<Chain> {
    let launched: FxHashSet<_> =
        history.calls.blocks().filter_map(|(segment, _)| Some(segment.graph_run()?.graph)).collect();
    let mut firsts = FxHashMap::<GraphId, (OpKey, OpId)>::default();
    history.captured_ops.iter().filter(|&&(_, id)| !is_custom(history.shape(id))).find_map(|&(key, id)| {
        let first =
            *firsts.entry(history.shape(id).graph.filter(|graph| !launched.contains(graph))?).or_insert((key, id));
        (first.0.pg_id != key.pg_id).then_some([first, (key, id)])
    })
}
