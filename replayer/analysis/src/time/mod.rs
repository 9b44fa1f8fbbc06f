//! Where a job's time went.

mod costs;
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

use commtrace_model::{Call, History, Job, MatchedOp, Plan};
use commtrace_schemas::{PgId, Rank};
use rayon::prelude::*;

pub(crate) use matched_ops::MatchedOpTime;
use matched_ops::{MatchedTimes, Split};

/// The times of all ranks' ops.
pub struct Times<'a> {
    job: &'a Job,
    plan: &'a Plan,
    measures: &'a Measures<'a>,
    matched: Arc<MatchedTimes>,
}

impl<'a> Times<'a> {
    /// The plan is one of [`Plan::of_matched_ops`].
    pub fn new(measures: &'a Measures<'a>, plan: &'a Plan) -> Self {
        Self { job: measures.job, plan, measures, matched: measures.matched(plan) }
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
