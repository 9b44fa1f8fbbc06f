//! Where a job's time went.

pub(crate) mod clocks;
mod costs;
mod lags;
mod matched_ops;
mod shares;
pub(crate) mod spans;
pub mod timeline;

pub use costs::{Costs, Lateness, OpTime, SiteCost};
pub use lags::Lags;
pub use shares::{MeanSteps, StepShares};

use std::sync::OnceLock;

use commtrace_model::{Call, History, Job, MatchedOp, Plan, StepRange};
use commtrace_schemas::{PgId, Rank};
use rayon::prelude::*;

use crate::start_up;
use crate::steps::{StepTime, times_ms};
use clocks::Clocks;
pub(crate) use matched_ops::MatchedOpTime;
use matched_ops::{SequenceTimes, Sources, Split};
use shares::Occupancy;
use spans::Spans;

/// The times of all ranks' ops.
pub struct Times<'a> {
    job: &'a Job,
    plan: &'a Plan,
    spans: Spans<'a>,
    clocks: Clocks,
    /// As in the plan.
    sequences: Vec<SequenceTimes>,
    /// By rank, worked out when first asked for, or along with the costs.
    shares: Vec<OnceLock<Vec<StepShares>>>,
}

impl<'a> Times<'a> {
    pub fn new(job: &'a Job, plan: &'a Plan) -> Self {
        let (spans, start_up) = (Spans::new(job), Vec::from_iter(job.ranks.iter().map(|it| start_up::spans([it]))));
        let clocks = Clocks::new(job, plan, &spans);
        let sources = Sources { job, spans: &spans, clocks: &clocks, start_up: &start_up };
        let sequences = plan.matched_ops.sequences.par_iter().map(|it| SequenceTimes::new(&sources, it)).collect();
        Self { job, plan, spans, clocks, sequences, shares: job.ranks.iter().map(|_| OnceLock::new()).collect() }
    }

    /// Each step of a rank, if its ops have times.
    pub fn shares(&self, rank: Rank) -> &[StepShares] {
        self.shares[rank.index()].get_or_init(|| {
            let history = self.job.rank(rank);
            Occupancy::of(self.job, history, &self.spans).map_or_else(Vec::new, |it| it.by_step(history))
        })
    }

    pub fn step_time(&self, steps: StepRange) -> StepTime {
        StepTime::of_ranks(self.job, steps, |history| match self.shares(history.rank) {
            [] => times_ms(self.job, history),
            shares => shares.iter().filter(|it| it.is_whole).map(|it| (it.step, it.step_ms)).collect(),
        })
    }

    /// All ranks' shares, for a caller who needs nothing else any more.
    pub fn into_shares(self) -> impl Iterator<Item = Vec<StepShares>> + use<> {
        self.job.ranks.par_iter().for_each(|history| _ = self.shares(history.rank));
        self.shares.into_iter().map(|shares| shares.into_inner().unwrap_or_default())
    }

    /// What turns a rank's times into rank 0's at the end of the job, if their hosts differ and anything links them.
    pub fn clock_offset_ns(&self, rank: Rank) -> Option<i64> {
        self.clocks.last_offset(rank)
    }

    /// Nothing, unless it is known when each rank was ready.
    #[inline(always)]
    pub(crate) fn of(&self, matched: MatchedOp<'_>) -> Option<MatchedOpTime> {
        self.sequences[matched.sequence_index].get(matched.ordinal)
    }

    /// A rank's part of a matched op's time.
    pub(crate) fn split(&self, history: &History, call: Call<'_>, time: &MatchedOpTime) -> Option<Split> {
        let span = self.spans.get(history, call)?;
        Some(Split::new(span, self.clocks.aligned(history.rank, span.ready_ns), time.last_ready_ns))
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
