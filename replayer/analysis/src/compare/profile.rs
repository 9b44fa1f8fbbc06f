//! A small digest of one run, so that many can be compared without holding their records.

use std::collections::BTreeMap;

use commtrace_model::{Call, History, Job, Options, Plan, StepKind, StepRange, StepWork};
use commtrace_schemas::{OpKind, Origin, PgId, Rank, StepSource};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::Serialize;

use super::classes::{self, OpClass};
use super::fitness::Health;
use super::rates::{self, GroupRate};
use super::series::{Estimate, Steps};
use super::setup::{self, Signature};
use crate::findings::Diagnosis;
use crate::kinds::{KindTime, Works, main_kind};
use crate::quantile::quantile;
use crate::steps::{Measured, StepTime};
use crate::time::{Costs, Measures, StepShares, Times};
use crate::why::{self, Why};
use crate::{bandwidth, start_up, steps};

/// A step is slow if it stands out, and takes this much longer than the median one.
const SLOW_STEP: f64 = 0.1;

/// Times are of the measured steps, which leave out warm-up.
#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    /// What the user calls it, such as its path.
    pub name: String,
    pub origin: Origin,
    pub started_ns: Option<u64>,
    pub labels: BTreeMap<String, String>,
    pub world_size: u32,
    /// Its backend, hardware, versions and settings.
    pub setup: BTreeMap<String, String>,
    #[serde(flatten)]
    pub health: Health,
    pub step_source: Option<StepSource>,
    /// How many steps come before the measured ones.
    pub warm_up_steps: usize,
    /// Each measured step's time on the mean rank.
    pub step_times_ms: Vec<f64>,
    /// The numbers of those that stand out as slow.
    pub slow_steps: Vec<usize>,
    #[serde(flatten)]
    pub step_time: StepTime,
    /// Empty unless the marks tell kinds.
    pub step_kinds: Vec<KindTime>,
    /// The 10th and 90th percentiles: of the [`main_kind`], if steps have kinds.
    pub step_spread_ms: Option<[f64; 2]>,
    pub groups: Vec<GroupRate>,
    pub start_up_s: f64,
    /// What the communicators take on the mean rank.
    pub start_up_memory_bytes: Option<u64>,
    #[serde(skip)]
    pub op_table: Vec<bandwidth::Row>,
    #[serde(skip)]
    pub start_up: Vec<start_up::Row>,
    /// What each measured step works on, and the sums of each kind. Both are empty unless the marks tell kinds.
    #[serde(skip)]
    works: Vec<StepWork>,
    #[serde(skip)]
    pub(super) kinds: Vec<KindSums>,
    /// The number of the first measured step.
    #[serde(skip)]
    pub(super) first_step: usize,
    /// How many steps the sums below are over. It is 1 for a run without steps.
    #[serde(skip)]
    pub(super) periods: f64,
    #[serde(skip)]
    pub(super) ops: Vec<OpClass>,
    #[serde(skip)]
    signature: Signature,
    /// The mean of the measured steps, in ms.
    #[serde(skip)]
    pub(super) step: Option<Estimate>,
    /// For each rank whose ops have times.
    #[serde(skip)]
    pub(super) ranks: Vec<RankTime>,
    /// What `why` finds, but for exposed communication. See [`Self::explain`].
    #[serde(skip)]
    pub(super) losses: Option<Vec<why::Cause>>,
    /// The kinds and sizes of the ops before the measured steps.
    #[serde(skip)]
    pub(super) warm_up_ops: FxHashSet<(OpKind, u64)>,
}

/// A profile's sums, over the steps of one kind.
#[derive(Clone, Debug)]
pub(super) struct KindSums {
    kind: StepKind,
    periods: f64,
    mean_ms: f64,
    pub ops: Vec<OpClass>,
    ranks: Vec<RankTime>,
}

impl KindSums {
    fn of(measures: &Measures<'_>, times: &Times<'_>, kind: StepKind, steps: &[(usize, f64)]) -> Self {
        let (costs, mut ops) = rayon::join(|| times.costs(), || classes::of(measures.job, times));
        classes::add_exposure(&mut ops, &costs);
        let periods = steps.len().max(1) as f64;
        let mean_ms = steps.iter().map(|&(_, ms)| ms).sum::<f64>() / periods;
        Self { kind, periods, mean_ms, ops, ranks: rank_times(measures, &costs, steps, periods) }
    }
}

/// A rank's mean step, in ms.
#[derive(Clone, Debug)]
pub(super) struct RankTime {
    pub rank: Rank,
    pub host: Option<String>,
    pub compute: f64,
    pub exposed: f64,
    pub graphs: f64,
    /// The sum of its lags in the collectives to which it came last.
    pub late: f64,
}

impl Profile {
    /// Measures the `chosen` steps, or else all after the warm-up that it finds.
    pub fn of(job: &Job, name: &str, chosen: Option<StepRange>) -> Self {
        let (profile, health) =
            rayon::join(|| Self::of_times(&Measures::new(job), name, chosen, None), || Health::of(job, None));
        Self { health, ..profile }
    }

    /// The same for a job that has been checked and explained.
    pub fn of_checked(
        measures: &Measures<'_>,
        diagnosis: &Diagnosis,
        why: Option<&Why>,
        name: &str,
        chosen: Option<StepRange>,
    ) -> Self {
        let causes = why.filter(|why| why.steps.is_some()).into_iter().flat_map(|why| &why.causes);
        let losses = causes.filter(|cause| cause.kind != why::Kind::ExposedCommunication).cloned().collect();
        Self {
            health: Health::of(measures.job, Some(diagnosis)),
            ..Self::of_times(measures, name, chosen, Some(losses))
        }
    }

    /// All but its health.
    fn of_times(
        measures: &Measures<'_>,
        name: &str,
        chosen: Option<StepRange>,
        losses: Option<Vec<why::Cause>>,
    ) -> Self {
        let (job, mut all) = (measures.job, Vec::from_par_iter(measures.steps_ms()));
        let measured = Measured::of(job, &mut all, chosen);
        let (window, losses) = (
            measured.range().or(chosen).unwrap_or_default(),
            losses.or_else(|| why::is_quick(job).then(|| why::causes(job, &measured))),
        );
        let Measured(measured) = measured;
        let works = Works::of(job);
        let step_kinds = works.times(all.iter().copied().take_while(|_| !works.is_empty()), window);
        let of_steps = |kind: Option<StepKind>| {
            let is_chosen = |step| window.contains(step) && kind.is_none_or(|kind| works.get(step).kind == kind);
            Vec::from_iter(all.iter().filter_map(|&(step, ms)| is_chosen(step).then_some(ms)))
        };
        let (mut all, mut main) = (of_steps(None), of_steps(main_kind(&step_kinds).map(|it| it.kind)));
        let periods = window.end.filter(|_| !measured.is_empty()).map_or(1, |end| end - window.start) as f64;
        let plan = Plan::of_matched_ops(job, &Options { steps: window, ..Options::default() });
        let times = Times::new(measures, &plan);
        let (((costs, mut ops), op_table), start_up) = (
            rayon::join(|| rayon::join(|| times.costs(), || classes::of(job, &times)), || bandwidth::rows(job, &times)),
            start_up::rows(job),
        );
        classes::add_exposure(&mut ops, &costs);
        let groups = rates::of(job, &op_table);
        let step_times_ms = Vec::from_iter(measured.iter().map(|&(_, ms)| ms));
        let series = Steps::of(&step_times_ms).filter(|steps| steps.mean > 0.0);
        let kinds = step_kinds.iter().map(|&KindTime { kind, .. }| {
            let steps = Vec::from_iter(measured.iter().copied().filter(|&(step, _)| works.get(step).kind == kind));
            KindSums::of(measures, &times.of_kind(&works, kind), kind, &steps)
        });
        let levelled = Steps::of(&works.levelled(&measured)).filter(|steps| steps.mean > 0.0);
        let slow_steps = levelled.iter().flat_map(|steps| {
            let (middle, events) = steps.events();
            events
                .into_iter()
                .filter(move |&(_, ms)| ms > SLOW_STEP * (steps.mean + middle))
                .map(|(at, _)| measured[at].0)
        });
        let members = |pg_id: PgId| job.groups[&pg_id].ranks.len() as f64 / job.ranks.len() as f64;
        let memory = start_up.iter().filter_map(|row| Some(row.memory_bytes? as f64 * members(row.pg_id)));
        Self {
            name: name.to_owned(),
            origin: job.run.origin,
            started_ns: job.run.started_ns,
            labels: job.run.labels.clone(),
            world_size: job.run.world_size,
            setup: setup::of(job, &groups),
            health: Health::default(),
            step_source: steps::source(job),
            warm_up_steps: window.start.saturating_sub(steps::step_numbers(job).start),
            step_time: StepTime::from_ms(&mut all),
            step_spread_ms: quantile(&mut main, 0.1).zip(quantile(&mut main, 0.9)).map(Into::into),
            works: measured.iter().filter(|_| !works.is_empty()).map(|&(step, _)| works.get(step)).collect(),
            kinds: kinds.collect(),
            step_kinds,
            groups,
            start_up_s: start_up::seconds(job),
            start_up_memory_bytes: memory.reduce(|a, b| a + b).map(|bytes| bytes as u64),
            signature: Signature::of(&ops),
            step: series.as_ref().map(Steps::estimate),
            slow_steps: slow_steps.collect(),
            losses,
            warm_up_ops: warm_up_ops(job, window),
            ops,
            ranks: rank_times(measures, &costs, &measured, periods),
            step_times_ms,
            op_table,
            start_up,
            first_step: window.start,
            periods,
        }
    }

    /// What each measured step works on and its time in ms, if the marks tell kinds.
    pub(super) fn steps(&self) -> impl Iterator<Item = (StepWork, f64)> {
        self.works.iter().copied().zip(self.step_times_ms.iter().copied())
    }

    /// With the sums of the most frequent of some kinds in the place of its own. A loss keeps its share of a step.
    pub(super) fn narrowed(&self, is_wanted: impl Fn(StepKind) -> bool) -> Self {
        let sums = self.kinds.iter().filter(|it| is_wanted(it.kind)).max_by(|a, b| a.periods.total_cmp(&b.periods));
        let Some(KindSums { periods, mean_ms, ops, ranks, .. }) = sums.cloned() else { return self.clone() };
        let mut narrowed = Self { periods, ops, ranks, ..self.clone() };
        let scale = self.step.map_or(1.0, |step| mean_ms / step.value);
        narrowed.losses.iter_mut().flatten().for_each(|loss| loss.gain_ms *= scale);
        narrowed
    }

    /// Whether it has its causes of slowness. A large job has none yet, since only a change needs them.
    pub fn is_explained(&self) -> bool {
        self.losses.is_some()
    }

    /// Gives it those, from the job that it was made of.
    pub fn explain(&mut self, job: &Job) {
        let measured = || Measured((self.first_step..).zip(self.step_times_ms.iter().copied()).collect());
        self.losses = self.losses.take().or_else(|| Some(why::causes(job, &measured())));
    }

    /// Whether it says how long its ops took, or at least the graphs that hold them.
    pub fn has_op_times(&self) -> bool {
        // A communicator's first op has no transfer time, and is timed all the same.
        self.ops.iter().any(|class| class.transfer.is_some() || class.exposed > 0.0)
            || self.ranks.iter().any(|rank| rank.graphs > 0.0)
    }

    /// Whether two runs have a quarter of their call sites in common, or of their sizes.
    pub fn is_same_job(&self, other: &Self) -> bool {
        self.signature.resembles(&other.signature)
    }
}

fn warm_up_ops(job: &Job, window: StepRange) -> FxHashSet<(OpKind, u64)> {
    let of_rank = |history: &'_ History| {
        let issues = history.calls.range(0..history.window(window).0.start).filter_map(Call::issue);
        let kind = |op| history.shape(op).kind.matched();
        FxHashSet::from_iter(issues.flat_map(|issue| &issue.ops).map(|&op| (kind(op), history.ops.size(op))))
    };
    job.ranks.par_iter().flat_map_iter(of_rank).collect()
}

fn rank_times(measures: &Measures<'_>, costs: &Costs, measured: &[(usize, f64)], periods: f64) -> Vec<RankTime> {
    let measured = FxHashSet::from_iter(measured.iter().map(|&(step, _)| step));
    let late = BTreeMap::from_iter(costs.late_ranks.iter().map(|it| (it.rank, it.delay_ms / periods)));
    let ranks = measures.job.ranks.par_iter().filter_map(|history| {
        let mean = StepShares::mean(measures.shares(history.rank).iter().filter(|it| measured.contains(&it.step)))?;
        Some(RankTime {
            rank: history.rank,
            host: history.process.host.clone(),
            compute: mean.compute_ms,
            exposed: mean.exposed_ms,
            graphs: mean.graphs_ms,
            late: late.get(&history.rank).copied().unwrap_or(0.0),
        })
    });
    ranks.collect()
}
