//! A stretch of a job's steps, ready to be simulated with edits.

use std::ops::Range;
use std::sync::OnceLock;

use commtrace_model::sim::{Happening, Scenario, Start, TimedOutcome};
use commtrace_model::{CallId, Clocks, History, Job, Options, Pace, Plan, StepRange, Transfers};
use commtrace_schemas::Rank;
use rayon::prelude::*;

use super::edit::Edit;
use super::gaps::Table;
use super::peers::Peers;
use super::unseen_waits;
use crate::conditions::Placement;
use crate::findings::words;
use crate::steps::{Measured, StepEnds, StepTime, step_count};
use crate::{count, idle};

/// With fewer steps than this, what is usual cannot be told from what is not.
pub(super) const LEAST_STEPS: usize = 3;
/// By how much of a step the simulation may change when unseen waits are cut out.
const MOST_UNSEEN: f64 = 0.05;

pub(crate) struct Study<'a> {
    pub(super) job: &'a Job,
    pub(super) plan: Plan,
    pub(super) table: Table,
    pub(super) transfers: Transfers,
    pub(super) peers: Peers,
    /// The numbers of its steps. A trace without any is step 0.
    pub(super) steps: Range<usize>,
    pub(super) step_time: StepTime,
    starts: Vec<Start>,
    /// By rank, the time of its steps on its own clock, shortened by what is part of none.
    pub(super) spans_ns: Vec<Option<Range<u64>>>,
    /// By rank, those of its steps that have times.
    steps_ms: Vec<Vec<f64>>,
    recorded: OnceLock<TimedOutcome>,
    /// The ranks that had waiting cut out of their gaps.
    waiters: Vec<Rank>,
    /// The simulated step before that.
    uncut_ms: Option<f64>,
}

/// Over all ranks.
pub(crate) fn ops_a_step(job: &Job) -> usize {
    job.op_count().div_ceil(step_count(job).max(1)).max(1)
}

/// The measured steps that all ranks have. If those hold too many ops, the stretch of them whose mean is most like
/// theirs.
pub(super) fn window(job: &Job, measured: &Measured, most_ops: usize) -> Option<StepRange> {
    let with_steps = job.ranks.iter().filter(|history| history.numbered_steps() > 0);
    let first_whole = |history: &History| history.steps_before() + 1 - history.first_step();
    let common = with_steps.clone().map(first_whole).max()?..with_steps.map(History::numbered_steps).min()?;
    let steps = Vec::from_iter(measured.0.iter().filter(|(number, _)| common.contains(number)));
    let length = (most_ops / ops_a_step(job)).max(LEAST_STEPS).min(steps.len());
    let sums = Vec::from_iter([0.0].into_iter().chain(steps.iter().scan(0.0, |sum, (_, ms)| {
        *sum += ms;
        Some(*sum)
    })));
    let off =
        |&at: &usize| ((sums[at + length] - sums[at]) / length as f64 - sums[steps.len()] / steps.len() as f64).abs();
    let first = (0..=steps.len() - length).rev().min_by(|a, b| off(a).total_cmp(&off(b)))?;
    Some(StepRange { start: steps.get(first)?.0, end: Some(steps[first + length - 1].0 + 1) })
}

/// A rank's share of the stretch, on its own clock.
struct Stretch {
    start: Start,
    steps_ms: Vec<f64>,
}

impl Stretch {
    fn of(job: &Job, history: &History, window: Option<StepRange>) -> Option<Self> {
        let Some(window) = window.filter(|_| history.numbered_steps() > 0) else {
            let calls = history.calls.range(0..if history.calls.has_times() { usize::MAX } else { 0 });
            let first_ns = calls.clone().find_map(|call| call.t_ns())?;
            let ends = calls.filter_map(|call| {
                call.issue().and_then(|_| call.done()?.done_ns).max(call.returned_ns()).max(call.t_ns())
            });
            let all = first_ns..ends.max()?.max(first_ns);
            let ms = (all.end - all.start - StepEnds::default().left_out(history).length_within(&all)) as f64 / 1e6;
            let steps_ms = Vec::from_iter(window.is_none().then_some(ms));
            return Some(Self { start: Start { host_ns: first_ns, streams_ns: first_ns }, steps_ms });
        };
        let marks = history.window(window).1;
        let ends = StepEnds::within(job, history, marks.clone());
        let (mut spans, left_out) = (ends.spans(history), ends.left_out(history));
        spans.retain(|span| window.contains(span.number));
        let (opening, first_ns) = (history.steps.get(marks.start)?, spans.first()?.ns.start);
        let last_call =
            || history.calls.range(0..opening.calls).next_back().and_then(|it| it.returned_ns().or(it.t_ns()));
        let host_ns = opening.t_ns.or_else(last_call).unwrap_or(first_ns);
        let steps_ms = spans.iter().map(|span| span.ms(&left_out)).collect();
        Some(Self { start: Start { host_ns, streams_ns: first_ns.max(host_ns) }, steps_ms })
    }
}

impl<'a> Study<'a> {
    /// Without a window, the whole trace is one step. `None` if it has no times.
    pub fn new(job: &'a Job, window: Option<StepRange>) -> Option<Self> {
        let stretches = Vec::from_par_iter(job.ranks.par_iter().map(|history| Stretch::of(job, history, window)));
        let step_time =
            StepTime::from_ms(&mut Vec::from_iter(stretches.iter().flatten().flat_map(|it| &it.steps_ms).copied()));
        step_time.mean_step_ms.filter(|&ms| ms > 0.0)?;
        let steps = window.map_or(0..1, |window| window.start..window.end.unwrap_or(window.start + 1));
        let options = Options {
            pace: Some(Pace::default()),
            steps: window.unwrap_or_default(),
            graphs: true,
            ..Options::default()
        };
        let mut plan = Plan::new(job, &options);
        idle::leave_out(job, &mut plan, &options);
        let clocks = Clocks::new(job, &plan.matched_ops);
        let (transfers, table) =
            rayon::join(|| Transfers::recorded(job, &plan, &clocks), || Table::of(job, &plan, window));
        let aligned = Vec::from_iter(job.ranks.iter().zip(&stretches).map(|(history, stretch)| {
            let Start { host_ns, streams_ns } = stretch.as_ref()?.start;
            Some([host_ns, streams_ns].map(|t_ns| clocks.aligned(history.rank, t_ns)))
        }));
        let first_ns = aligned.iter().flatten().map(|times| times[0]).min()?;
        let start = |times: Option<[i64; 2]>| {
            let [host_ns, streams_ns] =
                times.map_or([0; 2], |times| times.map(|t_ns| t_ns.max(first_ns).abs_diff(first_ns)));
            Start { host_ns, streams_ns }
        };
        let span = |it: &Stretch| {
            it.start.streams_ns..it.start.streams_ns.saturating_add((it.steps_ms.iter().sum::<f64>() * 1e6) as u64)
        };
        let spans_ns = Vec::from_iter(stretches.iter().map(|it| it.as_ref().map(span)));
        let steps_ms = Vec::from_iter(stretches.into_iter().map(|it| it.map(|it| it.steps_ms).unwrap_or_default()));
        let is_timed = Vec::from_iter(steps_ms.iter().map(|steps| !steps.is_empty()));
        let (peers, starts) = (Peers::of(job, &plan, &is_timed), aligned.into_iter().map(start).collect());
        let (recorded, waiters, uncut_ms) = Default::default();
        let mut study = Self {
            job,
            plan,
            table,
            transfers,
            peers,
            steps,
            step_time,
            starts,
            spans_ns,
            steps_ms,
            recorded,
            waiters,
            uncut_ms,
        };
        // The simulation cannot hold a rank where the trace shows no call, so such a wait must have cost little.
        let waits = unseen_waits::edit(&study, &clocks, first_ns);
        if let Some(waits) = waits.filter(|waits| study.gain_ms(&[waits]) < MOST_UNSEEN * study.mean_ms()) {
            study.uncut_ms = Some(study.simulated_ms());
            waits.apply(&mut study.table.recorded);
            (study.waiters, study.recorded) = (waits.ranks, OnceLock::new());
        }
        Some(study)
    }

    pub fn mean_ms(&self) -> f64 {
        self.step_time.mean_step_ms.unwrap_or(0.0)
    }

    /// The median step.
    pub(super) fn usual_ns(&self) -> f64 {
        self.step_time.step_ms.unwrap_or(0.0) * 1e6
    }

    fn run(&self, edits: &[&Edit], observe: impl FnMut(u64, Rank, Happening)) -> TimedOutcome {
        let mut gaps = self.table.recorded.clone();
        edits.iter().for_each(|edit| edit.apply(&mut gaps));
        let transfers = edits.iter().find_map(|edit| edit.transfers.as_ref()).unwrap_or(&self.transfers);
        Scenario { plan: &self.plan, transfers, gaps: Some(&gaps), nodes: None, starts: Some(&self.starts) }
            .run(observe)
    }

    /// The run without edits.
    pub(super) fn recorded(&self) -> &TimedOutcome {
        self.recorded.get_or_init(|| self.run(&[], |_, _, _| {}))
    }

    /// The mean step of a run.
    fn step_ms(&self, run: &TimedOutcome) -> f64 {
        let ranks = run.ends_ns.iter().zip(&self.starts).zip(&self.steps_ms).filter(|(_, steps)| !steps.is_empty());
        let times = ranks.map(|((end_ns, start), _)| end_ns.saturating_sub(start.streams_ns) as f64);
        times.clone().sum::<f64>() / (times.count() * self.steps.len()) as f64 / 1e6
    }

    /// Which of its steps a call is in, counted from the first.
    pub(super) fn step_of(&self, rank: Rank, call: CallId) -> Option<usize> {
        let step = self.job.rank(rank).step_of(call);
        self.steps.contains(&step).then(|| step - self.steps.start)
    }

    /// Each step on the mean rank of those that have times for all. A simulated one ends with its mark or its last op.
    pub(super) fn real_and_simulated_ms(&self) -> Option<Vec<[f64; 2]>> {
        let (ranks, steps) = (self.job.ranks.len(), self.steps.len());
        let (mut ends_ns, mut marks) = (vec![vec![0; steps]; ranks], vec![0; ranks]);
        self.run(&[], |now_ns, rank, happening| {
            let step = match happening {
                Happening::Step(_, _, false) => {
                    marks[rank.index()] += 1;
                    Some(marks[rank.index()] - 1)
                }
                Happening::Done(launch, _) => self.step_of(rank, self.plan.program(rank).launch(launch).call),
                Happening::Drained => Some(steps - 1),
                _ => None,
            };
            if let Some(end_ns) = step.and_then(|step| ends_ns[rank.index()].get_mut(step)) {
                *end_ns = now_ns;
            }
        });
        let whole = Vec::from_iter((0..ranks).filter(|&rank| self.steps_ms[rank].len() == steps));
        let mut means = vec![[0.0; 2]; steps];
        for &rank in &whole {
            let mut last_ns = self.starts[rank].streams_ns;
            for (([real, simulated], real_ms), &end_ns) in
                means.iter_mut().zip(&self.steps_ms[rank]).zip(&ends_ns[rank])
            {
                *real += real_ms / whole.len() as f64;
                *simulated += end_ns.saturating_sub(last_ns) as f64 / 1e6 / whole.len() as f64;
                last_ns = last_ns.max(end_ns);
            }
        }
        (!whole.is_empty()).then_some(means)
    }

    pub(super) fn gain_ms(&self, edits: &[&Edit]) -> f64 {
        if edits.is_empty() {
            return 0.0;
        }
        let edited_ms = self.step_ms(&self.run(edits, |_, _, _| {}));
        (self.step_ms(self.recorded()) - edited_ms).clamp(0.0, self.mean_ms())
    }

    /// The mean step as the job ran.
    pub(super) fn simulated_ms(&self) -> f64 {
        self.uncut_ms.unwrap_or_else(|| self.step_ms(self.recorded()))
    }

    /// By how much of a step that is off.
    pub fn error(&self) -> f64 {
        (self.simulated_ms() / self.mean_ms() - 1.0).abs()
    }

    /// What the trace leaves open.
    pub(super) fn notes(&self) -> Vec<String> {
        let ops = self.transfers.ids().map(|id| self.transfers.op(id));
        let untimed = ops.clone().filter(|op| op.total_ns.is_none() && !op.is_in_graph).count();
        let borrowed = ops.clone().filter(|op| op.is_borrowed).count();
        let absent = Vec::from_iter(self.job.ranks.iter().filter(|it| it.calls.is_empty()).map(|it| it.rank));
        let waiters = words::ranks(&self.waiters);
        let notes = [
            (!self.waiters.is_empty())
                .then(|| format!("some gaps of {waiters} are taken for waits in calls that the trace does not show")),
            (untimed > 0).then(|| format!("no transfer time is known for {}", count(untimed, "op"))),
            (borrowed > 0).then(|| {
                let all = ops.clone().count();
                format!("{borrowed} of {all} ops have the GPU's times of a timed one like them, so a rare delay there has no rank or line")
            }),
            ops.clone()
                .any(|op| op.is_in_graph)
                .then(|| "a graph launch is timed as a whole, so no cause within one is seen".to_owned()),
            (!absent.is_empty()).then(|| {
                format!("the trace holds nothing of {}, so waiting for them counts as transfer", words::ranks(&absent))
            }),
            Placement::of(self.job)
                .shared_as
                .map(|_| "ranks shared a GPU, so one's gaps may hold another's work".to_owned()),
        ];
        notes.into_iter().flatten().collect()
    }
}
