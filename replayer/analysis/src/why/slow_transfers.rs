//! `slow_transfers`: a group, or a stretch of steps, whose ops take longer than their like. They get those others'
//! times.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::MatchedOpId;
use commtrace_model::network::OpShape;
use commtrace_model::sim::Nodes;
use rustc_hash::FxHashMap;

use super::edit::{Edit, leading};
use super::gaps::middle_and_spread;
use super::{Kind, Study};
use crate::conditions::Turns;
use crate::findings::words::{duration, ranks};
use crate::quantile::lower_median;
use crate::{count, list};

/// Transfers must take this much longer than their like. In some steps only, also so many standard deviations longer.
const LEAST_RATIO: f64 = 1.3;
const DEVIATIONS: f64 = 6.0;

struct Op {
    id: MatchedOpId,
    sequence: usize,
    step: usize,
    /// Ops of one shape and much the same size, which were all buffered or not.
    like: (OpShape, u32, bool),
    bytes: f64,
    ns: f64,
    usual_ns: f64,
}

fn ops(study: &Study<'_>) -> Vec<Op> {
    let Study { job, plan, transfers, .. } = study;
    let shapes = OpShape::of_sequences(plan, &Nodes::of_job(job));
    let op = |id| {
        let (op, matched) = (transfers.op(id), plan.matched(id));
        let (first, sequence, bytes) = (matched.participants().next()?, matched.sequence_index, op.bytes.max(1) as f64);
        let step =
            job.rank(first.rank).step_of(first.call).saturating_sub(study.steps.start).min(study.steps.len() - 1);
        let like = (OpShape { kind: op.kind, ..shapes[sequence] }, (bytes.log2() * 4.0) as u32, op.is_buffered);
        let ns = op.total_ns.filter(|_| !op.is_in_graph && matched.is_full())? as f64;
        Some(Op { id, sequence, step, like, bytes, ns, usual_ns: ns })
    };
    transfers.ids().filter_map(op).collect()
}

/// What a byte takes on one sequence.
struct Cost {
    median: f64,
    /// In the fastest op of the median step.
    best: f64,
}

/// Takes ops that are alike, by sequence and step. They get the cost of the median sequence, or of the faster of two.
/// A bad link slows all its ops, so a sequence whose best are no slower than that one's keeps its own cost: its others
/// queue behind other traffic.
fn settle_usual(alike: &mut [Op]) {
    let cost = |op: &Op| op.ns / op.bytes;
    let of_sequence = |ops: &[Op]| {
        let bests = ops.chunk_by(|a, b| a.step == b.step).filter_map(|ops| ops.iter().map(cost).reduce(f64::min));
        Cost { median: middle_and_spread(ops.iter().map(cost)).0, best: middle_and_spread(bests).0 }
    };
    let costs = Vec::from_iter(alike.chunk_by(|a, b| a.sequence == b.sequence).map(of_sequence));
    let usual = |of: fn(&Cost) -> f64| lower_median(costs.iter().map(of));
    let usual = Cost { median: usual(|it| it.median), best: usual(|it| it.best) };
    for (ops, own) in alike.chunk_by_mut(|a, b| a.sequence == b.sequence).zip(costs) {
        let cost = if own.best > LEAST_RATIO * usual.best { usual.median } else { own.median.max(usual.median) };
        ops.iter_mut().for_each(|op| op.usual_ns = op.bytes * cost);
    }
}

pub(super) fn edit(study: &Study<'_>) -> Option<Edit> {
    let (mut ops, steps) = (ops(study), study.steps.len());
    ops.sort_unstable_by_key(|op| (op.like, op.sequence, op.step));
    ops.chunk_by_mut(|a, b| a.like == b.like).for_each(settle_usual);
    // Ranks that share a GPU may always meet at an unlucky point of their turns.
    let round_ns = Turns::of(study.job).map_or(0.0, |turns| turns.round_ns);
    ops.iter_mut().for_each(|op| op.usual_ns = op.ns.clamp(op.usual_ns, op.usual_ns + round_ns));
    ops.sort_unstable_by_key(|op| (op.sequence, op.step, op.id));
    let (mut factors, mut by_step, mut by_sequence) =
        (FxHashMap::default(), vec![0.0; steps], vec![0.0; study.plan.matched_ops.sequences.len()]);
    let (mut sums, mut worst) = ([0.0; 2], (0.0, MatchedOpId(0)));
    for sequence in ops.chunk_by(|a, b| a.sequence == b.sequence) {
        let times =
            |ops: &[Op]| [ops.iter().map(|op| op.ns).sum(), ops.iter().map(|op| op.usual_ns).sum::<f64>().max(1.0)];
        let in_steps = Vec::from_iter(sequence.chunk_by(|a, b| a.step == b.step).map(|ops| (ops, times(ops))));
        let (middle, spread) = middle_and_spread(in_steps.iter().map(|(_, [ns, usual])| ns / usual));
        let least = if middle > LEAST_RATIO { 1.0 } else { LEAST_RATIO.max(middle + DEVIATIONS * spread) };
        for (ops, [ns, usual]) in in_steps.into_iter().filter(|(_, [ns, usual])| ns / usual > least) {
            factors.extend(ops.iter().map(|op| (op.id, usual / ns)));
            by_step[ops[0].step] += ns - usual;
            by_sequence[ops[0].sequence] += ns - usual;
            sums = [sums[0] + ns, sums[1] + usual];
            worst = ops
                .iter()
                .map(|op| (op.ns * (1.0 - usual / ns), op.id))
                .fold(worst, |a, b| if b.0 > a.0 { b } else { a });
        }
    }
    if sums[0] - sums[1] < super::LEAST_GAIN * study.mean_ms() * 1e6 * steps as f64 {
        return None;
    }
    let Study { job, plan, .. } = study;
    let slow = Vec::from_iter(leading(&by_sequence).map(|index| &plan.matched_ops.sequences[index]));
    let members = BTreeSet::from_iter(slow.iter().flat_map(|sequence| plan.ranks_in(sequence)).copied());
    let mut edit = Edit::of_transfers(
        Kind::SlowTransfers,
        study.transfers.scaled(plan, |id| factors.get(&id).copied().unwrap_or(1.0)),
    );
    // Where all slow transfers have some ranks in common, it is those.
    let mut counts = BTreeMap::<_, usize>::new();
    slow.iter().flat_map(|sequence| plan.ranks_in(sequence)).for_each(|&rank| *counts.entry(rank).or_default() += 1);
    let common =
        BTreeSet::from_iter(counts.into_iter().filter(|&(_, count)| count == slow.len()).map(|(rank, _)| rank));
    let named = if common.is_empty() { members } else { common };
    edit.ranks = if 2 * named.len() <= job.ranks.len() { named.into_iter().collect() } else { Vec::new() };
    let first = plan.matched(worst.1).participants().next()?;
    edit.site = job.site(first.rank, job.rank(first.rank).call(first.call).stack()).cloned();
    edit.steps = leading(&by_step).collect();
    let groups = Vec::from_iter(
        BTreeSet::from_iter(slow.iter().map(|it| plan.comm(it.comm).pg_id)).iter().map(ToString::to_string),
    );
    let on = match (&slow[..], groups.len()) {
        ([only], _) if only.message.is_some() => format!("between {}", ranks(plan.ranks_in(only))),
        (_, 1) => format!("on group {}", groups[0]),
        (_, 2..=4) => format!("on groups {}", list(&groups)),
        (_, groups) => format!("on {}", count(groups, "group")),
    };
    let mean = duration((sums[0] / factors.len() as f64) as u64);
    edit.message = format!(
        "{} {on} took {mean} on average, which is {:.1} times as long as their like.",
        count(factors.len(), "transfer"),
        sums[0] / sums[1]
    );
    Some(edit)
}
