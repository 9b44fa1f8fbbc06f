//! How long steps take.

use commtrace_plan::{History, Job};

use crate::quantile::median;

/// When each of a rank's steps ended. A host that runs ahead of its device marks a step before its ops are complete,
/// so where the ops were timed, a step ends no earlier than they do.
pub fn step_ends_ns(history: &History) -> Vec<Option<u64>> {
    let (mut start, mut latest) = (0, None);
    let ends = history.steps.iter().map(|step| {
        let completions = history.calls[start..step.calls].iter().filter_map(|call| call.issue()?.done);
        latest =
            completions.filter(|done| done.duration_ns.is_some()).map(|done| done.done_ns).fold(latest, Option::max);
        start = step.calls;
        step.t_ns.max(latest)
    });
    ends.collect()
}

/// The median time from the end of one step to the end of the next, over all ranks.
pub fn step_ms(job: &Job) -> Option<f64> {
    let mut times = Vec::new();
    for ends in job.ranks.iter().map(step_ends_ns) {
        times.extend(ends.windows(2).filter_map(|pair| Some(pair[1]?.checked_sub(pair[0]?)? as f64 / 1e6)));
    }
    median(&mut times)
}

/// How many steps the typical rank has, of those that have any.
pub fn step_count(job: &Job) -> usize {
    let mut counts: Vec<_> = job.ranks.iter().map(|history| history.steps.len()).filter(|&count| count > 0).collect();
    counts.sort_unstable();
    counts.get(counts.len() / 2).copied().unwrap_or(0)
}

/// The time from the first call of any rank to the last completion, less the time in which any rank was creating or
/// connecting a communicator.
pub fn wall_s(job: &Job) -> Option<f64> {
    let calls = || job.ranks.iter().flat_map(|history| &history.calls).filter(|call| call.issue().is_some());
    let start = calls().filter_map(|call| call.t_ns).min()?;
    let end = calls().filter_map(|call| call.issue()?.done.and_then(|done| done.done_ns).or(call.t_ns)).max()?;
    Some((end.saturating_sub(start) - start_up_ns(job, start..end)) as f64 / 1e9)
}

/// The time in which any rank was creating or connecting a communicator.
pub fn start_up_s(job: &Job) -> f64 {
    start_up_ns(job, 0..u64::MAX) as f64 / 1e9
}

fn start_up_ns(job: &Job, within: std::ops::Range<u64>) -> u64 {
    let communicators = job.ranks.iter().flat_map(|history| &history.communicators);
    let spans = communicators.filter_map(|(end, made)| Some(((*end)?.saturating_sub(made.duration_ns?), (*end)?)));
    let mut spans: Vec<_> = spans.collect();
    spans.sort_unstable();
    let (mut total, mut covered) = (0, within.start);
    for (start, end) in spans {
        let end = end.min(within.end);
        total += end.saturating_sub(start.max(covered));
        covered = covered.max(end);
    }
    total
}
