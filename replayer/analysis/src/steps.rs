//! How long steps take.

use std::ops::Range;

use commtrace_plan::{History, Job, Moment, StepRange, passages};
use rayon::prelude::*;

use crate::quantile::median;
use crate::start_up;

/// When each of a rank's step marks was passed. A host that runs ahead of its device marks a step before it is over, so
/// a step ends no earlier than its stream gets to the mark, or than its timed ops complete.
pub fn step_ends_ns(job: &Job, history: &History) -> Vec<Option<u64>> {
    let mut latest = None;
    let ends = passages(job, history).filter_map(|(moment, passage)| match moment {
        Moment::Call(call) => {
            let done = call.done().filter(|done| done.duration_ns.is_some())?;
            latest = latest.max(done.done_ns);
            None
        }
        Moment::Step(index) => {
            let reached = passage.and_then(|passage| passage.reached_ns).filter(|&at| at > 0);
            Some(history.steps[index].t_ns.max(latest).max(reached))
        }
    });
    ends.collect()
}

/// Each of a rank's steps that has times, with its number. Unless a mark begins step 0, that has no start.
pub fn step_spans(job: &Job, history: &History) -> Vec<(usize, Option<u64>, u64)> {
    let ends = step_ends_ns(job, history);
    let span = |(number, mark): (usize, usize)| {
        let (start, end) = (mark.checked_sub(1).map_or(Some(None), |before| ends[before].map(Some))?, ends[mark]?);
        (start <= Some(end)).then_some((number, start, end))
    };
    (history.steps_before()..).zip(history.first_step()..ends.len()).filter_map(span).collect()
}

/// The median time from the end of one step to the end of the next, over all ranks, less any start-up in it.
pub fn step_ms(job: &Job, steps: StepRange) -> Option<f64> {
    let times = job.ranks.par_iter().flat_map_iter(|history| {
        let start_up = start_up::spans([history]);
        let spans = step_spans(job, history).into_iter().filter(|&(number, ..)| steps.contains(number));
        let spans = spans.filter_map(|(_, start, end)| Some(start?..end));
        spans.map(move |span| (span.end - span.start - start_up.length_within(&span)) as f64 / 1e6)
    });
    median(&mut times.collect::<Vec<_>>())
}

/// How many steps the typical rank has, of those that have any.
pub fn step_count(job: &Job) -> usize {
    // A profile marks the start of its first step too.
    let starts = |history: &History| if job.run.imported_from.is_some() { history.first_step() } else { 0 };
    typical(job.ranks.iter().map(|history| history.steps.len() - starts(history)))
}

/// How many steps the typical rank had ended at its last mark, also before the trace begins.
pub fn numbered_steps(job: &Job) -> usize {
    typical(job.ranks.iter().map(History::numbered_steps))
}

/// The numbers of the typical rank's steps. They begin above 0 where the trace begins in the middle of its job.
pub fn step_numbers(job: &Job) -> Range<usize> {
    let with_steps = job.ranks.iter().filter(|history| history.numbered_steps() > 0);
    let end = numbered_steps(job);
    with_steps.map(History::steps_before).max().unwrap_or(0).min(end)..end
}

fn typical(counts: impl Iterator<Item = usize>) -> usize {
    let mut counts: Vec<_> = counts.filter(|&count| count > 0).collect();
    counts.sort_unstable();
    counts.get(counts.len() / 2).copied().unwrap_or(0)
}

/// The time from the first call of any rank in step `first` to the last completion or step mark, less the time in which
/// any rank was creating or connecting a communicator.
pub fn wall_s(job: &Job, first: usize) -> Option<f64> {
    let span_of = |history: &History| {
        let calls = history.calls.range(history.window(StepRange { start: first, end: None }).0);
        let ends = step_ends_ns(job, history);
        let opening = (first + history.first_step()).checked_sub(1).and_then(|mark| *ends.get(mark)?);
        let start = opening.or_else(|| calls.clone().find_map(|call| call.t_ns()))?;
        let done =
            calls.filter_map(|call| call.issue().and(Some(call))?.done().and_then(|done| done.done_ns).or(call.t_ns()));
        Some(start..done.chain(ends.into_iter().flatten()).max()?)
    };
    let whole = |a: Range<u64>, b: Range<u64>| a.start.min(b.start)..a.end.max(b.end);
    let span = job.ranks.iter().filter_map(span_of).reduce(whole)?;
    Some((span.end.saturating_sub(span.start) - start_up::spans(&job.ranks).length_within(&span)) as f64 / 1e9)
}

/// Refuses steps that the job does not have, and returns how many of them it has.
pub fn count_steps(job: &Job, steps: StepRange) -> Result<usize, String> {
    let Range { start: first, end: count } = step_numbers(job);
    let lacking = match steps.end.unwrap_or(steps.start.max(first).saturating_add(1)) {
        _ if steps == StepRange::default() => return Ok(count - first),
        _ if count == first => {
            return Err("--steps needs steps, and the trace has none; call commtrace.step() in the job".to_owned());
        }
        end if end > count || end <= first => end - 1,
        // `..B` begins wherever the trace does.
        _ if (1..first).contains(&steps.start) => steps.start,
        _ => return Ok(steps.end.unwrap_or(count) - steps.start.max(first)),
    };
    Err(format!("--steps needs step {lacking}, and the trace has steps {first} to {}", count - 1))
}
