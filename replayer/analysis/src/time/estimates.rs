//! Splits a step whose ops have no times as the last timed step like it is split.

use commtrace_model::{GraphGaps, History, Job, Samples, StepRange};

use super::StepShares;

pub(super) fn fill_in(job: &Job, history: &History, shares: &mut [StepShares]) {
    if !history.may_be_sampled() {
        return;
    }
    let graphs = GraphGaps::of(history);
    // For each step, whether it has all its times, and what it has in common with others, the most alike first.
    let sorts = Vec::from_iter(shares.iter().map(|step| {
        let calls = history.window(StepRange { start: step.step, end: Some(step.step + 1) }).0;
        let issues = history.calls.range(calls.clone()).filter_map(|call| Some((call, call.issue()?)));
        let (is_timed, bytes) = issues.fold((true, 0u64), |(is_timed, bytes), (call, issue)| {
            (is_timed && !graphs.borrows(job, history, call), bytes.saturating_add(history.ops.size(issue.ops[0])))
        });
        let size = bytes.checked_ilog2().map_or(1, |class| u64::from(class) + 2);
        (is_timed, [size << 32 | calls.len() as u64, calls.len() as u64, u64::MAX])
    }));
    let (mut latest, mut first) = (Samples::default(), Samples::default());
    let is_sample = |step: &StepShares, is_timed: bool| is_timed && step.step_ms > 0.0;
    let ns = |step: &StepShares| (step.step_ms * 1e6) as u64;
    let samples = shares.iter().zip(&sorts).filter(|(step, (is_timed, _))| is_sample(step, *is_timed));
    samples.for_each(|(step, (_, keys))| first.fill(keys, ns(step), *step));
    for (step, (is_timed, keys)) in shares.iter_mut().zip(&sorts) {
        if is_sample(step, *is_timed) {
            latest.set(keys, ns(step), *step);
        } else if let Some(like) =
            latest.get(keys, ns(step)).or_else(|| first.get(keys, ns(step))).filter(|_| !is_timed)
        {
            let parts = [like.compute_ms, like.hidden_ms, like.exposed_ms, like.graphs_ms];
            [step.compute_ms, step.hidden_ms, step.exposed_ms, step.graphs_ms] =
                parts.map(|ms| ms * step.step_ms / like.step_ms);
            step.estimated = true;
        }
    }
}
