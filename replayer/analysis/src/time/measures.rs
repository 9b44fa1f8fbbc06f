//! What a job's times say whatever steps are chosen. Each part is worked out once, when it is first asked for.

use std::sync::{Arc, OnceLock};

use commtrace_model::{History, Job, Plan, Spans, StepRange};
use commtrace_schemas::Rank;
use rayon::prelude::*;

use super::StepShares;
use super::matched_ops::MatchedTimes;
use super::shares::Occupancy;
use crate::steps::StepTime;

pub struct Measures<'a> {
    pub job: &'a Job,
    pub(super) spans: Spans<'a>,
    /// By rank.
    occupancies: Vec<OnceLock<Box<Occupancy>>>,
    /// Those of any plan that selects every call.
    matched: OnceLock<Arc<MatchedTimes>>,
}

impl<'a> Measures<'a> {
    pub fn new(job: &'a Job) -> Self {
        let occupancies = job.ranks.iter().map(|_| OnceLock::new()).collect();
        Self { job, spans: Spans::new(job), occupancies, matched: OnceLock::new() }
    }

    pub(super) fn occupancy(&self, history: &History) -> Option<&Occupancy> {
        let measure = || Box::new(Occupancy::of(self.job, history, &self.spans));
        let has_any = history.calls.has_times() || !history.steps.is_empty();
        has_any.then(|| &**self.occupancies[history.rank.index()].get_or_init(measure))
    }

    pub(super) fn matched(&self, plan: &Plan) -> Arc<MatchedTimes> {
        let measure = || Arc::new(MatchedTimes::new(self.job, plan, &self.spans));
        if plan.selection.has_every_call() { Arc::clone(self.matched.get_or_init(measure)) } else { measure() }
    }

    /// Each step of a rank, if its ops have times.
    pub fn shares(&self, rank: Rank) -> &[StepShares] {
        self.occupancy(self.job.rank(rank)).filter(|it| it.has_op_times).map_or(&[], |it| &it.shares)
    }

    /// The number and the time of each whole step of each rank.
    pub(crate) fn steps_ms(&self) -> impl ParallelIterator<Item = (usize, f64)> {
        let shares = self.job.ranks.par_iter().filter_map(|it| self.occupancy(it)).flat_map_iter(|it| &it.shares);
        shares.filter(|it| it.is_whole).map(|it| (it.step, it.step_ms))
    }

    pub fn step_time(&self, steps: StepRange) -> StepTime {
        StepTime::of_steps(self.steps_ms(), steps)
    }

    /// How long a rank waited for work before some steps.
    pub(crate) fn idle_s(&self, history: &History, steps: StepRange) -> f64 {
        let shares =
            history.idle.is_marked().then(|| self.occupancy(history)).flatten().map_or(&[][..], |it| &it.shares);
        shares.iter().filter(|it| steps.contains(it.step)).fold(0.0, |sum, it| sum + it.idle_ms / 1e3)
    }

    /// All ranks' shares, for a caller who needs nothing else any more.
    pub fn into_shares(self) -> impl Iterator<Item = Vec<StepShares>> + use<> {
        self.job.ranks.par_iter().for_each(|history| _ = self.occupancy(history));
        let occupancies = self.occupancies.into_iter().map(OnceLock::into_inner);
        occupancies.map(|it| it.filter(|it| it.has_op_times).map(|it| it.shares).unwrap_or_default())
    }
}
