//! Where a job's time went.

mod costs;
mod estimates;
mod lags;
mod matched_ops;
mod measures;
mod shares;
pub mod timeline;

pub use costs::{Costs, Lateness, OpTime, SiteCost};
pub use lags::Lags;
pub use measures::Measures;
pub use shares::{MeanSteps, StepShares};

use std::sync::Arc;

use commtrace_model::{Call, History, Job, MatchedOp, Plan, StepKind};
use commtrace_schemas::{PgId, Rank};
use rayon::prelude::*;

pub(crate) use matched_ops::MatchedOpTime;
use matched_ops::{MatchedTimes, Split};

use crate::kinds::Works;

/// The times of all ranks' ops.
pub struct Times<'a> {
    job: &'a Job,
    plan: &'a Plan,
    measures: &'a Measures<'a>,
    matched: Arc<MatchedTimes>,
    has_idle: bool,
    /// The only kind of step whose ops count as work.
    kind: Option<(&'a Works, StepKind)>,
}

impl<'a> Times<'a> {
    /// The plan is one of [`Plan::of_matched_ops`].
    pub fn new(measures: &'a Measures<'a>, plan: &'a Plan) -> Self {
        let has_idle = measures.job.ranks.iter().any(|history| !history.idle.waits.is_empty());
        Self { job: measures.job, plan, measures, matched: measures.matched(plan), has_idle, kind: None }
    }

    pub(crate) fn of_kind(&self, works: &'a Works, kind: StepKind) -> Self {
        Self { matched: Arc::clone(&self.matched), kind: Some((works, kind)), ..*self }
    }

    /// Whether a matched op is part of a step, and of no rank's wait for work.
    #[inline]
    pub(crate) fn is_work(&self, matched: MatchedOp<'_>) -> bool {
        let (job, mut participants) = (self.job, matched.participants());
        let is_of_kind = |(works, kind): (&Works, StepKind)| {
            let first = matched.participants().next();
            first.is_some_and(|it| works.get(job.rank(it.rank).step_of(it.call)).kind == kind)
        };
        !(self.has_idle && participants.any(|it| job.rank(it.rank).idle.covers(job.rank(it.rank).call(it.call))))
            && self.kind.is_none_or(is_of_kind)
    }

    /// What turns a rank's times into rank 0's at the end of the job, if their hosts differ and anything links them.
    pub fn clock_offset_ns(&self, rank: Rank) -> Option<i64> {
        self.matched.clocks.last_offset(rank)
    }

    /// Nothing, unless it is known when each rank was ready.
    #[inline(always)]
    pub(crate) fn of(&self, matched: MatchedOp<'_>) -> Option<MatchedOpTime> {
        self.matched.sequences[matched.sequence_index].get(matched.ordinal)
    }

    /// The size of a matched op on the rank where it is largest.
    #[inline]
    pub(crate) fn bytes(&self, matched: MatchedOp<'_>) -> u64 {
        let sizes = || matched.participants().map(|it| self.job.rank(it.rank).ops.size(it.op));
        self.matched.sequences[matched.sequence_index].bytes(matched.ordinal).or_else(|| sizes().max()).unwrap_or(0)
    }

    /// A rank's part of a matched op's time.
    pub(crate) fn split(&self, history: &History, call: Call<'_>, time: &MatchedOpTime) -> Option<Split> {
        let span = self.measures.spans.get(history, call)?;
        Some(Split::new(span, self.matched.clocks.aligned(history.rank, span.ready_ns), time.last_ready_ns))
    }

    /// What `work` makes of each group's matched ops in the plan's steps, in the order of the groups. It runs on all
    /// cores.
    pub(crate) fn map_groups<T: Send>(
        &self,
        work: impl Fn(PgId, &mut dyn Iterator<Item = MatchedOp<'a>>) -> Vec<T> + Sync,
    ) -> Vec<T> {
        let (plan, group) = (self.plan, |sequence: &commtrace_model::Sequence| self.plan.comm(sequence.comm).pg_id);
        let mut sequences = Vec::from_iter(&plan.matched_ops.sequences);
        sequences.sort_by_key(|sequence| group(sequence));
        let groups = sequences.par_chunk_by(|a, b| group(a) == group(b)).flat_map_iter(|sequences| {
            let matched_ops = sequences.iter().flat_map(|sequence| plan.matched_ops.of(sequence));
            work(group(sequences[0]), &mut matched_ops.filter(|matched| matched.is_chosen))
        });
        groups.collect()
    }
}
