//! What each of a job's steps works on, and how long those of each kind take.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commtrace_model::{Job, StepClass, StepKind, StepRange, StepWork};
use commtrace_schemas::StepPhase;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::quantile::median;
use crate::steps::StepTime;

/// By a step's number. Data-parallel ranks can differ in one step, and all then wait for the one with the most to do. So
/// the step has that rank's work.
pub(crate) struct Works(FxHashMap<usize, StepWork>);

/// The steps of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct KindTime {
    #[serde(flatten)]
    pub kind: StepKind,
    pub steps: usize,
    /// In the median step.
    pub tokens: Option<f64>,
    #[serde(flatten)]
    pub step_time: StepTime,
}

impl FromIterator<(usize, StepWork)> for Works {
    fn from_iter<I: IntoIterator<Item = (usize, StepWork)>>(steps: I) -> Self {
        Self(steps.into_iter().filter(|(_, work)| work.is_known()).collect())
    }
}

impl Works {
    pub fn of(job: &Job) -> Self {
        let weight = |StepWork { kind, tokens }: StepWork| {
            let phases = [StepPhase::Idle, StepPhase::Unknown, StepPhase::Decode, StepPhase::Prefill, StepPhase::Mixed];
            (phases.iter().position(|&phase| Some(phase) == kind.phase), Reverse(kind.graph_mode), tokens)
        };
        let mut works = FxHashMap::default();
        for history in job.ranks.iter().filter(|history| history.has_step_works()) {
            for (number, mark) in (history.steps_before()..).zip(&history.steps[history.first_step()..]) {
                let work = works.entry(number).or_insert(mark.work);
                *work = std::cmp::max_by_key(*work, mark.work, |&work| weight(work));
            }
        }
        Self(works)
    }

    /// Whether no mark says what its step has worked on.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, step: usize) -> StepWork {
        self.0.get(&step).copied().unwrap_or_default()
    }

    /// Of the `chosen` steps. `times` has the numbers and the times of any steps, of one rank or of all.
    pub fn times(&self, times: impl IntoIterator<Item = (usize, f64)>, chosen: StepRange) -> Vec<KindTime> {
        #[derive(Default)]
        struct Samples {
            steps: usize,
            tokens: Vec<f64>,
            ms: Vec<f64>,
        }
        let mut kinds = BTreeMap::<StepKind, Samples>::new();
        for (_, work) in self.0.iter().filter(|&(&step, _)| chosen.contains(step)) {
            let samples = kinds.entry(work.kind).or_default();
            samples.steps += 1;
            samples.tokens.extend(work.tokens.map(|tokens| tokens as f64));
        }
        for (step, ms) in times.into_iter().filter(|&(step, _)| chosen.contains(step)) {
            kinds.entry(self.get(step).kind).and_modify(|samples| samples.ms.push(ms));
        }
        let time = |(kind, Samples { steps, mut tokens, mut ms })| KindTime {
            kind,
            steps,
            tokens: median(&mut tokens),
            step_time: StepTime::from_ms(&mut ms),
        };
        kinds.into_iter().map(time).collect()
    }

    /// The times of some steps, each scaled as if it had the work of the median step. So a prefill does not stand out.
    pub fn levelled(&self, steps: &[(usize, f64)]) -> Vec<f64> {
        let times = || Vec::from_iter(steps.iter().map(|&(_, ms)| ms));
        let Some(usual) = (!self.is_empty()).then(|| median(&mut times())).flatten() else { return times() };
        let mut classes = FxHashMap::<StepClass, Vec<f64>>::default();
        steps.iter().for_each(|&(step, ms)| classes.entry(self.get(step).class()).or_default().push(ms));
        let middles = FxHashMap::from_iter(classes.into_iter().map(|(class, mut times)| (class, median(&mut times))));
        let level = |&(step, ms): &(usize, f64)| {
            middles[&self.get(step).class()].filter(|&middle| middle > 0.0).map_or(usual, |middle| ms / middle * usual)
        };
        steps.iter().map(level).collect()
    }
}

/// The kind that stands for a run in a chart: the most frequent of its decodes, or else of all.
pub fn main_kind(kinds: &[KindTime]) -> Option<&KindTime> {
    let timed = kinds.iter().filter(|it| it.step_time.step_ms.is_some());
    timed.max_by_key(|it| (it.kind.phase == Some(StepPhase::Decode), it.steps))
}
