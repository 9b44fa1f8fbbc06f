//! Uses of device graphs that NCCL on CUDA takes and other platforms do not.

use commtrace_plan::{Action, History, OpId, Seat};
use commtrace_schemas::{GraphId, Op};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::findings::case::{Case, spot};
use crate::findings::{CheckOptions, Finding, Kind, words};

/// `mixed_graph_modes`: a collective that some ranks run from a graph and others eagerly.
pub(super) fn mixed_modes(case: Case<'_>) -> Vec<Finding> {
    if case.job.ranks.iter().all(|history| history.graph_runs.is_empty()) {
        return Vec::new();
    }
    let (mut findings, mut reported) = (Vec::new(), FxHashSet::default());
    let in_graph = |seat: &&Seat| case.call(spot(**seat)).graph_run.is_some();
    for meeting in case.plan.meetings.iter().filter(|meeting| meeting.message.is_none()) {
        let seats = || meeting.seats.iter().flatten();
        if seats().all(|seat| in_graph(&seat)) || !seats().any(|seat| in_graph(&seat)) {
            continue;
        }
        let (launching, eager): (Vec<_>, Vec<_>) = seats().partition(in_graph);
        let [launching, eager] =
            [launching, eager].map(|seats| seats.into_iter().copied().map(spot).collect::<Vec<_>>());
        let culprits: Vec<_> =
            if launching.len() < eager.len() { &launching } else { &eager }.iter().map(|s| s.0).collect();
        if reported.insert(culprits.clone()) {
            let message = format!(
                "{} ran {} eagerly while {} launched it from a graph. NCCL takes that, and HCCL hangs.",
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
    let (first, second) = chain_in_launches(history).or_else(|| chain_in_captures(history))?;
    let (first, second) = (&history.op(first), &history.op(second));
    let site = |op: &Op| history.site(op.stack).map(|frame| frame.site());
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
    Some(Finding { key: Some(second.key), site: site(second), ..finding })
}

/// An op follows another if that was sync or has been waited for.
fn chain_in_launches(history: &History) -> Option<(OpId, OpId)> {
    let (mut launch, mut settled) = (None, Vec::new());
    let group = |op: OpId| history.form(op).key.pg_id;
    for (call, run) in history.calls.iter().filter_map(|call| Some((call, call.graph_run?))) {
        if launch.replace(run) != Some(run) {
            settled.clear();
        }
        let done = match &call.action {
            Action::Issue(issue) => {
                let op = issue.ops[0];
                if let Some(&first) = settled.iter().find(|&&first| group(first) != group(op)) {
                    return Some((first, op));
                }
                Some(op).filter(|&op| !history.form(op).is_async)
            }
            Action::Wait(wait) => wait.target.and_then(|id| history.call(id).issue()).map(|issue| issue.ops[0]),
            _ => None,
        };
        settled.extend(done.filter(|&op| settled.iter().all(|&other| group(other) != group(op))));
    }
    None
}

/// A graph that was never launched, as one that ROCm has rejected is not, shows only its ops.
fn chain_in_captures(history: &History) -> Option<(OpId, OpId)> {
    let launched: FxHashSet<_> = history.calls.iter().filter_map(|call| Some(history.graph_run(call)?.graph)).collect();
    let mut firsts = FxHashMap::<GraphId, OpId>::default();
    history.ops.ids().find_map(|id| {
        let op = history.form(id);
        let first = *firsts.entry(op.graph.filter(|graph| !launched.contains(graph))?).or_insert(id);
        (history.form(first).key.pg_id != op.key.pg_id).then_some((first, id))
    })
}
