//! A small digest of one run, so that many can be compared without holding their records.

use std::collections::BTreeMap;

use commtrace_model::{Job, Options, Plan, StepRange};
use commtrace_schemas::{Origin, PgId, Rank, StepSource};
use rayon::prelude::*;
use serde::Serialize;

use super::classes::{self, OpClass};
use super::fitness::Health;
use super::rates::{self, GroupRate};
use super::series::{Estimate, usual_range, warm_up};
use super::setup::{self, Signature};
use crate::quantile::{median, quantile};
use crate::steps::StepTime;
use crate::time::{Costs, StepShares, Times};
use crate::{bandwidth, start_up, steps};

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
    /// Each measured step's time on the median rank.
    pub step_times_ms: Vec<f64>,
    #[serde(flatten)]
    pub step_time: StepTime,
    /// The 10th and 90th percentiles.
    pub step_spread_ms: Option<[f64; 2]>,
    pub groups: Vec<GroupRate>,
    pub start_up_s: f64,
    /// What the communicators take on the mean rank.
    pub start_up_memory_bytes: Option<u64>,
    #[serde(skip)]
    pub op_table: Vec<bandwidth::Row>,
    #[serde(skip)]
    pub start_up: Vec<start_up::Row>,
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
    /// The trimmed mean of the measured steps, in ms.
    #[serde(skip)]
    pub(super) step: Option<Estimate>,
    /// For each rank whose ops have times.
    #[serde(skip)]
    pub(super) ranks: Vec<RankTime>,
}

/// A rank's usual step, in ms.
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
        let all = Vec::from_par_iter(job.ranks.par_iter().flat_map_iter(|history| steps::times_ms(job, history)));
        let measured = measured_steps(job, &all, chosen);
        let window = match (measured.first(), measured.last()) {
            (Some(&(start, _)), Some(&(last, _))) => StepRange { start, end: Some(last + 1) },
            _ => chosen.unwrap_or_default(),
        };
        let mut all = Vec::from_iter(all.into_iter().filter_map(|(step, ms)| window.contains(step).then_some(ms)));
        let periods = window.end.filter(|_| !measured.is_empty()).map_or(1, |end| end - window.start) as f64;
        let plan = Plan::of_matched_ops(job, &Options { steps: window, ..Options::default() });
        let times = Times::new(job, &plan);
        let (costs, op_table, start_up) = (times.costs(), bandwidth::rows(job, &times), start_up::rows(job));
        let (ops, groups) = (classes::of(job, &times, &costs), rates::of(job, &op_table));
        let step_times_ms = Vec::from_iter(measured.iter().map(|&(_, ms)| ms));
        let members = |pg_id: PgId| job.groups[&pg_id].ranks.len() as f64 / job.ranks.len() as f64;
        let memory = start_up.iter().filter_map(|row| Some(row.memory_bytes? as f64 * members(row.pg_id)));
        Self {
            name: name.to_owned(),
            origin: job.run.origin,
            started_ns: job.run.started_ns,
            labels: job.run.labels.clone(),
            world_size: job.run.world_size,
            setup: setup::of(job, &groups),
            health: Health::of(job),
            step_source: steps::source(job),
            warm_up_steps: window.start.saturating_sub(steps::step_numbers(job).start),
            step_time: StepTime::from_ms(&mut all),
            step_spread_ms: quantile(&mut all, 0.1).zip(quantile(&mut all, 0.9)).map(Into::into),
            groups,
            start_up_s: start_up::seconds(job),
            start_up_memory_bytes: memory.reduce(|a, b| a + b).map(|bytes| bytes as u64),
            signature: Signature::of(&ops),
            step: Estimate::of(&step_times_ms).filter(|step| step.value > 0.0),
            ops,
            ranks: rank_times(job, &times, &costs, &measured, periods),
            step_times_ms,
            op_table,
            start_up,
            first_step: window.start,
            periods,
        }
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

/// The number of each, and its time in ms on the median rank. `of_ranks` has the same for each rank's steps.
fn measured_steps(job: &Job, of_ranks: &[(usize, f64)], chosen: Option<StepRange>) -> Vec<(usize, f64)> {
    let mut by_number = BTreeMap::<_, Vec<_>>::new();
    of_ranks.iter().for_each(|&(number, ms)| by_number.entry(number).or_default().push(ms));
    let mut all = Vec::from_iter(by_number.into_iter().filter_map(|(number, mut ms)| Some((number, median(&mut ms)?))));
    if let Some(chosen) = chosen {
        all.retain(|&(number, _)| chosen.contains(number));
        return all;
    }
    // The first step connects, allocates and compiles, however long it takes.
    let first = (job.run.warm_up_steps as usize).max(1);
    let known = all.partition_point(|&(number, _)| number < first).min(all.len().saturating_sub(1));
    let found = warm_up(&Vec::from_iter(all[known..].iter().map(|&(_, ms)| ms)));
    all.split_off(known + found)
}

fn rank_times(job: &Job, times: &Times<'_>, costs: &Costs, measured: &[(usize, f64)], periods: f64) -> Vec<RankTime> {
    let Some((low, high)) = usual_range(&Vec::from_iter(measured.iter().map(|&(_, ms)| ms))) else { return Vec::new() };
    let is_usual = |step: usize| {
        measured
            .binary_search_by_key(&step, |&(number, _)| number)
            .is_ok_and(|at| (low..=high).contains(&measured[at].1))
    };
    let late = BTreeMap::from_iter(costs.late_ranks.iter().map(|it| (it.rank, it.delay_ms / periods)));
    let ranks = job.ranks.par_iter().filter_map(|history| {
        let mean = StepShares::mean(times.shares(history.rank).iter().filter(|it| is_usual(it.step)))?;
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
