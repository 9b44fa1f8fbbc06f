//! How long steps take. A step's time on a rank runs from the end of the step before to its own, less any start-up and
//! idle time in it.

pub mod slowdown;
pub mod trend;

use std::ops::Range;

use commtrace_model::{
    Action, Call, CallId, Completion, History, Job, Moment, StepRange, StreamTiming, stream_timings_after,
};
use commtrace_schemas::StepSource;
use rayon::prelude::*;
use serde::Serialize;

use crate::intervals::Intervals;
use crate::kinds::{KindTime, Works};
use crate::quantile::{median, quantile};
use crate::start_up;
use crate::warm_up::warm_up;

/// Over some steps of all ranks. All are absent if none of them has a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct StepTime {
    /// The median.
    pub step_ms: Option<f64>,
    pub mean_step_ms: Option<f64>,
    pub p99_step_ms: Option<f64>,
}

impl StepTime {
    pub fn of(job: &Job, steps: StepRange) -> Self {
        Self::of_steps(all_times_ms(job), steps)
    }

    /// The same for each kind of step, if the job's marks tell kinds.
    pub fn by_kind(job: &Job, steps: StepRange) -> Vec<KindTime> {
        let works = Works::of(job);
        if works.is_empty() { Vec::new() } else { works.times(Vec::from_par_iter(all_times_ms(job)), steps) }
    }

    /// `all` has the numbers and the times of steps.
    pub(crate) fn of_steps(all: impl ParallelIterator<Item = (usize, f64)>, steps: StepRange) -> Self {
        Self::from_ms(&mut Vec::from_par_iter(all.filter_map(|(step, ms)| steps.contains(step).then_some(ms))))
    }

    /// It sorts the times.
    pub(crate) fn from_ms(times: &mut [f64]) -> Self {
        let (step_ms, p99_step_ms) = (median(times), quantile(times, 0.99));
        Self { step_ms, mean_step_ms: step_ms.map(|_| times.iter().sum::<f64>() / times.len() as f64), p99_step_ms }
    }
}

/// The steps that a run is judged by: the number of each, and its time in ms on the mean rank.
pub(crate) struct Measured(pub Vec<(usize, f64)>);

impl Measured {
    /// The `chosen` steps, or else all after the warm-up. `of_ranks` has the number and the time of each rank's steps.
    pub fn of(job: &Job, of_ranks: &mut [(usize, f64)], chosen: Option<StepRange>) -> Self {
        of_ranks.par_sort_by_key(|&(number, _)| number);
        let of_step =
            |ranks: &[(usize, f64)]| (ranks[0].0, ranks.iter().map(|it| it.1).sum::<f64>() / ranks.len() as f64);
        let mut all = Vec::from_iter(of_ranks.chunk_by(|a, b| a.0 == b.0).map(of_step));
        if let Some(chosen) = chosen {
            all.retain(|&(number, _)| chosen.contains(number));
            return Self(all);
        }
        // The first step connects, allocates and compiles, however long it takes.
        let first = (job.run.warm_up_steps as usize).max(1);
        let known = all.partition_point(|&(number, _)| number < first).min(all.len().saturating_sub(1));
        let found = warm_up(&Works::of(job).levelled(&all[known..]));
        Self(all.split_off(known + found))
    }

    pub fn range(&self) -> Option<StepRange> {
        Some(StepRange { start: self.0.first()?.0, end: Some(self.0.last()?.0 + 1) })
    }
}

/// A step of one rank, on that rank's clock.
#[derive(Clone, Debug)]
pub(crate) struct StepSpan {
    pub number: usize,
    pub ns: Range<u64>,
    /// Whether a mark begins it. A first step that has none is taken to begin with the rank's first op.
    pub is_whole: bool,
}

impl StepSpan {
    /// See [`StepEnds::left_out`].
    pub fn ms(&self, left_out: &Intervals) -> f64 {
        (self.ns.end - self.ns.start - left_out.length_within(&self.ns)) as f64 / 1e6
    }
}

/// When each of a rank's step marks was passed. A host that runs ahead of its device marks a step before it is over, so
/// a step ends no earlier than its stream gets to the mark, or than its timed ops complete. A mark without a time has
/// that of the last call.
#[derive(Default)]
pub(crate) struct StepEnds {
    ns: Vec<Option<u64>>,
    done_ns: Option<u64>,
    called_ns: Option<u64>,
    /// How many calls have been searched for that.
    searched: usize,
    /// Whether the recorder took no times for the last op on the device, and the host has not waited for that since.
    is_unknown: bool,
}

impl StepEnds {
    pub fn of(job: &Job, history: &History) -> Self {
        Self::within(job, history, 0..history.steps.len())
    }

    /// The same for some marks only.
    pub fn within(job: &Job, history: &History, marks: Range<usize>) -> Self {
        let searched = marks.start.checked_sub(1).map_or(0, |before| history.steps[before].calls);
        let mut ends = Self { ns: vec![None; marks.start], searched, ..Self::default() };
        for (moment, timing) in stream_timings_after(job, history, marks.start) {
            if ends.ns.len() >= marks.end {
                break;
            }
            ends.add(history, moment, timing);
        }
        ends
    }

    /// Takes each of a rank's [`commtrace_model::stream_timings`] in turn.
    #[inline(always)]
    pub fn add(&mut self, history: &History, moment: Moment<'_>, timing: Option<StreamTiming>) {
        match moment {
            Moment::Call(call) => {
                let done = completion(call, timing);
                self.done_ns = self.done_ns.max(done.and_then(|done| done.duration_ns.and(done.done_ns)));
                if !history.has_step_marks && history.may_be_sampled() {
                    self.follow_sampling(call, done);
                }
            }
            Moment::Step(_) => self.add_mark(history, timing.and_then(|timing| timing.reached_ns)),
        }
    }

    fn follow_sampling(&mut self, call: Call<'_>, done: Option<Completion>) {
        match call.launch_done().or(done) {
            Some(done) => self.is_unknown = done.duration_ns.is_none(),
            None => self.is_unknown &= !matches!(call.action(), Action::HostSync { .. }),
        }
    }

    /// A step that is found from the pattern of ops has no event at its end. So it has no time where those have none.
    fn add_mark(&mut self, history: &History, reached_ns: Option<u64>) {
        let mark = &history.steps[self.ns.len()];
        if mark.t_ns.is_none() && history.calls.has_times() {
            let calls = history.calls.range(std::mem::replace(&mut self.searched, mark.calls)..mark.calls);
            self.called_ns = calls.rev().find_map(|call| call.t_ns()).or(self.called_ns);
        }
        let end_ns = mark.t_ns.or(self.called_ns).max(self.done_ns).max(reached_ns.filter(|&at| at > 0));
        self.ns.push(end_ns.filter(|_| !self.is_unknown));
    }

    /// When the rank waited for work, or for a peer that did.
    pub fn idle(&self, history: &History) -> Intervals {
        let for_peers = history.idle.for_peers.iter().filter_map(|(mark, wait)| {
            Some(wait.start.max((*self.ns.get(mark - 1)?)?)..wait.end.min((*self.ns.get(*mark)?)?))
        });
        self.own_idle(history).iter().cloned().chain(for_peers).collect()
    }

    /// When the rank itself waited for work. A host that waits while its device still runs a step is only ahead, and
    /// not idle.
    pub fn own_idle(&self, history: &History) -> Intervals {
        if history.idle.waits.is_empty() {
            return Intervals::default();
        }
        let ahead = history.steps.iter().zip(&self.ns).filter_map(|(mark, &end_ns)| Some(mark.t_ns?..end_ns?));
        Intervals::from_iter(history.idle.waits.iter().cloned()).intersection(&Intervals::from_iter(ahead).complement())
    }

    /// What is part of no step's time: start-up, and idle time.
    pub fn left_out(&self, history: &History) -> Intervals {
        start_up::spans([history]).iter().chain(self.idle(history).iter()).cloned().collect()
    }

    /// Each step that has times.
    pub fn spans(&self, history: &History) -> Vec<StepSpan> {
        let first_ns = || history.calls.has_times().then(|| history.issues().find_map(|(call, _)| call.t_ns()))?;
        let span = |(number, mark): (usize, usize)| {
            let ns = mark.checked_sub(1).map_or_else(first_ns, |before| self.ns[before])?..self.ns[mark]?;
            (ns.start <= ns.end).then_some(StepSpan { number, ns, is_whole: mark > 0 })
        };
        (history.steps_before()..).zip(history.first_step()..self.ns.len()).filter_map(span).collect()
    }
}

/// [`Call::done`] of an op, for a caller who has its timing. An op in an opaque launch has no times of its own.
#[inline(always)]
pub(crate) fn completion(call: Call<'_>, timing: Option<StreamTiming>) -> Option<Completion> {
    match timing {
        _ if call.segment.is_opaque() => None,
        Some(timing) if !call.is_in_graph() => timing.done,
        _ => call.done(),
    }
}

/// The number and the time of each whole step of each rank.
pub(crate) fn all_times_ms(job: &Job) -> impl ParallelIterator<Item = (usize, f64)> {
    job.ranks.par_iter().flat_map_iter(|history| {
        let ends = StepEnds::of(job, history);
        let (left_out, spans) = (ends.left_out(history), ends.spans(history));
        spans.into_iter().filter(|span| span.is_whole).map(move |span| (span.number, span.ms(&left_out)))
    })
}

/// Gives the number of the step that each call is in. The calls must come in their order.
pub(crate) fn step_cursor(history: &History) -> impl FnMut(CallId) -> usize {
    let (before, first, mut marks) = (history.steps_before(), history.first_step(), 0);
    move |call| {
        marks += history.steps[marks..].iter().take_while(|mark| mark.calls <= call.index()).count();
        before + marks.saturating_sub(first)
    }
}

/// The best evidence of steps that any rank has.
pub fn source(job: &Job) -> Option<StepSource> {
    let with_steps = job.ranks.iter().filter(|history| !history.steps.is_empty());
    with_steps.map(|history| history.step_source).min_by_key(|source| source.rating())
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
        let ends = StepEnds::of(job, history).ns;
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
