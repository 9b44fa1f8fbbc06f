//! Splits a rank's steps into compute, and communication that was hidden behind it or was not.

use commtrace_model::{History, Job, LaneId, Moment, stream_timings};
use serde::Serialize;

use super::{Spans, Times};
use crate::intervals::Intervals;
use crate::{start_up, steps};

/// `compute_ms`, `exposed_ms` and `graphs_ms` add up to `step_ms`, which leaves out start-up.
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
    /// In graph launches, within which compute and communication cannot be told apart.
    pub graphs_ms: f64,
    /// Whether a mark begins it. Else it is a first step, and counts from the rank's first op.
    #[serde(skip)]
    pub is_whole: bool,
}

impl StepShares {
    /// It has the number of the first.
    pub(crate) fn mean<'a>(steps: impl Iterator<Item = &'a Self> + Clone) -> Option<Self> {
        let (first, count) = (steps.clone().next()?, steps.clone().count() as f64);
        let mean = |part: fn(&Self) -> f64| steps.clone().map(part).sum::<f64>() / count;
        Some(Self {
            step_ms: mean(|it| it.step_ms),
            compute_ms: mean(|it| it.compute_ms),
            hidden_ms: mean(|it| it.hidden_ms),
            exposed_ms: mean(|it| it.exposed_ms),
            graphs_ms: mean(|it| it.graphs_ms),
            ..*first
        })
    }
}

/// Each step's mean over the ranks, in the order of the steps.
pub struct MeanSteps(Vec<StepShares>);

impl MeanSteps {
    pub fn of(times: &Times<'_>) -> Self {
        let mut all = Vec::from_iter(times.job.ranks.iter().flat_map(|history| times.shares(history.rank)));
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

pub(super) struct Occupancy {
    in_flight: Intervals,
    pub exposed: Intervals,
    graphs: Intervals,
    ends: steps::StepEnds,
}

impl Occupancy {
    pub fn of(job: &Job, history: &History, spans: &Spans<'_>) -> Option<Self> {
        let (main, mut ends) = (history.step_stream(), steps::StepEnds::default());
        let (mut still, mut graphs, mut in_flight, mut has_spans) = (Vec::new(), Vec::new(), Vec::new(), false);
        history.calls.has_times().then(|| stream_timings(job, history))?.for_each(|(moment, timing)| {
            let Moment::Call(call) = moment else { return ends.add_mark(history, timing) };
            let done = call.done();
            ends.add_call(done);
            let span = call.issue().and_then(|_| spans.with_completion(history, call, done));
            has_spans |= span.is_some();
            in_flight.extend(span.and_then(|span| Some(span.ready_ns..span.done_ns?)));
            let timing = timing.filter(|timing| timing.stream == main);
            let stall =
                timing.and_then(|timing| Some(timing.reached_ns?..timing.passed_ns?)).filter(|it| !it.is_empty());
            let is_untimed = call.is_in_graph() || (call.is_done() && span.is_none());
            if is_untimed { &mut graphs } else { &mut still }.extend(stall);
            if call.lane() == LaneId(0) && job.is_on_host(call) && job.blocks_on_ops(history, call) {
                still.extend(call.t_ns().zip(call.returned_ns()).map(|(entered, left)| entered..left));
            }
        });
        let in_flight = Intervals::from_iter(in_flight);
        let (exposed, graphs) = (in_flight.intersection(&still.into_iter().collect()), Intervals::from_iter(graphs));
        (has_spans || graphs.length() > 0).then_some(Self { in_flight, exposed, graphs, ends })
    }

    pub fn by_step(&self, history: &History) -> Vec<StepShares> {
        let start_up = start_up::spans([history]);
        let sets = [&self.in_flight, &self.exposed, &self.graphs].map(|set| (set, set.intersection(&start_up)));
        let shares = |span: &steps::StepSpan| {
            let [in_flight, exposed_ms, graphs_ms] = sets
                .each_ref()
                .map(|(set, less)| (set.length_within(&span.ns) - less.length_within(&span.ns)) as f64 / 1e6);
            let (step, step_ms, is_whole) = (span.number, span.ms(&start_up), span.is_whole);
            let (compute_ms, hidden_ms) = ((step_ms - exposed_ms - graphs_ms).max(0.0), in_flight - exposed_ms);
            StepShares { step, step_ms, compute_ms, hidden_ms, exposed_ms, graphs_ms, is_whole }
        };
        self.ends.spans(history).iter().map(shares).collect()
    }
}
