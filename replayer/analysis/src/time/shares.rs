//! Splits a rank's steps into compute, and communication that was hidden behind it or was not.

use std::ops::Range;

use commtrace_model::{Call, History, Job, Moment, Seen, Span, Spans, StepWork, Table, stream_timings};
use serde::Serialize;

use super::{Measures, estimates};
use crate::intervals::Intervals;
use crate::steps;

/// `compute_ms`, `exposed_ms` and `graphs_ms` add up to `step_ms`, which leaves out start-up and `idle_ms`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct StepShares {
    pub step: usize,
    pub step_ms: f64,
    /// All the time in which the job's own work, on the host or the device, was not held up.
    pub compute_ms: f64,
    /// The part of that in which an op was in flight.
    pub hidden_ms: f64,
    /// When an op was in flight and the stream on which steps end, or the main thread, stood still.
    pub exposed_ms: f64,
    /// In graph launches whose ops have no times, within which compute and communication cannot be told apart.
    pub graphs_ms: f64,
    /// In waits for work, since the step before.
    pub idle_ms: f64,
    /// Whether its ops have no times, so that it is split as a timed step like it is.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
    /// On this rank, if its mark says.
    #[serde(flatten)]
    pub work: Option<StepWork>,
    /// Whether a mark begins it. Else it is a first step, and counts from the rank's first op.
    #[serde(skip)]
    pub is_whole: bool,
}

impl StepShares {
    /// It has the number of the first.
    pub(crate) fn mean<'a>(mut steps: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let parts = |it: &Self| [it.step_ms, it.compute_ms, it.hidden_ms, it.exposed_ms, it.graphs_ms];
        let add =
            |(sums, count): ([f64; 5], f64), it| (std::array::from_fn(|at| sums[at] + parts(it)[at]), count + 1.0);
        let first = steps.next()?;
        let (sums, count) = steps.fold((parts(first), 1.0), add);
        let [step_ms, compute_ms, hidden_ms, exposed_ms, graphs_ms] = sums.map(|sum| sum / count);
        Some(Self { step_ms, compute_ms, hidden_ms, exposed_ms, graphs_ms, ..*first })
    }
}

/// Each step's mean over the ranks, in the order of the steps.
pub struct MeanSteps(Vec<StepShares>);

impl MeanSteps {
    pub fn of(measures: &Measures<'_>) -> Self {
        let mut all = Vec::from_iter(measures.job.ranks.iter().flat_map(|history| measures.shares(history.rank)));
        all.sort_by_key(|it| it.step);
        Self(
            all.chunk_by(|a, b| a.step == b.step).filter_map(|ranks| StepShares::mean(ranks.iter().copied())).collect(),
        )
    }

    /// The means of at most so many stretches of steps, each with the number of its last step.
    pub fn in_stretches(&self, most: usize) -> impl Iterator<Item = (StepShares, usize)> {
        let stretches = self.0.chunks(self.0.len().div_ceil(most).max(1));
        stretches.filter_map(|steps| Some((StepShares::mean(steps.iter())?, steps.last()?.step)))
    }
}

/// How one rank spent its time.
pub(super) struct Occupancy {
    /// Without that, the shares say only how long each step took.
    pub has_op_times: bool,
    pub shares: Vec<StepShares>,
    /// The start and the length of each interval of exposed communication, and how many they are.
    exposed: (Table<2>, usize),
}

impl Occupancy {
    pub fn of(job: &Job, history: &History, spans: &Spans<'_>) -> Self {
        let (main, lane, mut ends) = (history.step_stream(), history.work_lane(), steps::StepEnds::default());
        let (mut still, mut graphs, mut in_flight, mut has_spans) = (Vec::new(), Vec::new(), Vec::new(), false);
        stream_timings(job, history).for_each(|(moment, timing)| {
            ends.add(history, moment, timing);
            let Moment::Call(call) = moment else { return };
            let span = call.issue().and_then(|_| spans.with_completion(history, call, steps::completion(call, timing)));
            has_spans |= span.is_some();
            if let Some(Span { ready_ns, done_ns: Some(done_ns) }) = span {
                in_flight.push(ready_ns..done_ns);
            }
            let timing = timing.filter(|timing| timing.stream == main);
            if call.is_in_graph() && !call.segment.is_opaque() && history.may_be_sampled() {
                still.extend(stall_in_graph(call).filter(|_| call.action().stream() == Some(main)));
            } else if let Some(stall) =
                timing.and_then(|it| Some(it.reached_ns?..it.passed_ns?)).filter(|it| !it.is_empty())
            {
                let is_untimed = call.is_in_graph() || (call.is_done() && span.is_none());
                if is_untimed { &mut graphs } else { &mut still }.push(stall);
            }
            if call.lane() == lane && job.is_on_host(call) && job.blocks_on_ops(history, call) {
                still.extend(call.t_ns().zip(call.returned_ns()).map(|(entered, left)| entered..left));
            }
        });
        let in_flight = Intervals::from_iter(in_flight);
        let (exposed, graphs) = (in_flight.intersection(&still.into_iter().collect()), Intervals::from_iter(graphs));
        let mut shares = by_step(history, &ends, [&in_flight, &exposed, &graphs]);
        estimates::fill_in(job, history, &mut shares);
        let packed = exposed.iter().map(|it| [Some(it.start), Some(it.end - it.start)]).collect();
        let has_op_times = history.calls.has_times() && (has_spans || graphs.length() > 0);
        Self { has_op_times, shares, exposed: (packed, exposed.iter().len()) }
    }

    pub fn exposed(&self) -> Intervals {
        let [starts, lengths] = [0, 1].map(|column| self.exposed.0.numbers(0..self.exposed.1, column));
        starts.into_iter().zip(lengths).map(|(start, length)| start..start.saturating_add(length)).collect()
    }
}

/// When a sync op or a wait held up its stream, in a launch whose ops have times.
fn stall_in_graph(call: Call<'_>) -> Option<Range<u64>> {
    match (call.issue().filter(|issue| !issue.is_async).and_then(|_| call.done()), call.seen()) {
        (Some(done), _) => Some(done.ready_ns()?.saturating_sub(done.queued_ns.unwrap_or(0))..done.done_ns?),
        (None, Seen::Reaching(at)) => Some(at..call.target()?.done()?.done_ns?.max(at)),
        _ => None,
    }
}

/// The sets are the times at which an op was in flight, at which that was exposed, and at which a graph ran.
fn by_step(history: &History, ends: &steps::StepEnds, sets: [&Intervals; 3]) -> Vec<StepShares> {
    let (left_out, idle, has_works) = (ends.left_out(history), ends.idle(history), history.has_step_works());
    let outside_steps = sets.map(|set| set.intersection(&left_out));
    let mut lengths = [0, 1, 2].map(|at| (sets[at].cursor(), &outside_steps[at]));
    let shares = |span: &steps::StepSpan| {
        let [in_flight, exposed_ms, graphs_ms] =
            lengths.each_mut().map(|(all, less)| (all(span.ns.clone()) - less.length_within(&span.ns)) as f64 / 1e6);
        let (step, step_ms, is_whole) = (span.number, span.ms(&left_out), span.is_whole);
        let (compute_ms, hidden_ms) = ((step_ms - exposed_ms - graphs_ms).max(0.0), in_flight - exposed_ms);
        let (idle_ms, work) = (idle.length_within(&span.ns) as f64 / 1e6, has_works.then(|| history.step_work(step)));
        StepShares {
            step,
            step_ms,
            compute_ms,
            hidden_ms,
            exposed_ms,
            graphs_ms,
            idle_ms,
            estimated: false,
            work,
            is_whole,
        }
    };
    ends.spans(history).iter().map(shares).collect()
}
