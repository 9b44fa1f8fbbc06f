//! What a trace holds, in numbers. Its fields are the JSON of `show`.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use commtrace_model::{Call, History, Job, Options, Plan, RankData, StepRange, custom};
use commtrace_schemas::{End, Group, Origin, PgId, Rank, Shared, StepSource};
use rayon::prelude::*;
use serde::Serialize;

use crate::kinds::{KindTime, Works};
use crate::steps::StepTime;
use crate::time::{Costs, Measures, OpTime, StepShares, Times};
use crate::{bandwidth, fold_ranks, start_up, steps};

#[derive(Debug, Serialize)]
pub struct Summary {
    pub format_version: u32,
    pub origin: Origin,
    pub replay_backend: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub world_size: u32,
    pub steps: usize,
    #[serde(flatten)]
    pub step_time: StepTime,
    /// Empty unless the marks tell kinds.
    pub step_kinds: Vec<KindTime>,
    pub step_source: Option<StepSource>,
    pub groups: Vec<Group>,
    pub ranks: Vec<RankSummary>,
    pub op_table: Vec<bandwidth::Row>,
    #[serde(flatten)]
    pub costs: Costs,
    pub start_up: Vec<start_up::Row>,
    pub unused_groups: Vec<PgId>,
    /// What a reader should be told about the trace, such as traffic that is not in it.
    pub notes: Vec<String>,
    /// Only if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op_times: Option<Vec<OpTime>>,
}

#[derive(Debug, Serialize)]
pub struct RankSummary {
    pub rank: Rank,
    #[serde(flatten)]
    facts: Arc<RankFacts>,
    pub clock_offset_ns: Option<i64>,
    /// How long it waited for work between its steps.
    pub idle_s: f64,
    pub step_times: Vec<StepShares>,
}

/// Absent ranks share one.
#[derive(Debug, Serialize)]
pub struct RankFacts {
    /// By kind. An op in a graph counts at each launch.
    pub ops: BTreeMap<&'static str, u64>,
    pub waits: usize,
    pub unmatched_waits: usize,
    pub input_bytes: u64,
    pub host: Option<String>,
    pub device: Option<String>,
    pub hook: Option<String>,
    pub library: Option<String>,
    pub versions: Shared<BTreeMap<String, String>>,
    pub end: End,
    /// Where it waits for work, and for how long it had been waiting at its end.
    pub idles_on: Option<String>,
    pub idle_at_end_s: Option<f64>,
}

impl Deref for RankSummary {
    type Target = RankFacts;

    fn deref(&self) -> &RankFacts {
        &self.facts
    }
}

impl RankSummary {
    /// The mean of its whole steps, or else its first step.
    pub fn mean_step(&self) -> Option<StepShares> {
        StepShares::mean(self.step_times.iter().filter(|step| step.is_whole)).or(self.step_times.first().copied())
    }
}

/// Counts are of the whole job, and times of the `chosen` steps.
pub fn summarize(job: &Job, format_version: u32, chosen: StepRange, each_op: bool) -> Summary {
    let plan = Plan::of_matched_ops(job, &Options { steps: chosen, ..Options::default() });
    let measures = Measures::new(job);
    let (times, start_up) = (Times::new(&measures, &plan), start_up::rows(job));
    let (costs, op_table) = rayon::join(|| times.costs(), || bandwidth::rows(job, &times));
    let (mut ranks, op_times) = (summarize_ranks(job, &times), each_op.then(|| times.ops()));
    let (step_time, works) = (measures.step_time(chosen), Works::of(job));
    let step_kinds =
        if works.is_empty() { Vec::new() } else { works.times(Vec::from_par_iter(measures.steps_ms()), chosen) };
    ranks.iter_mut().zip(&job.ranks).for_each(|(rank, history)| rank.idle_s = measures.idle_s(history, chosen));
    drop(times);
    for (rank, mut shares) in ranks.iter_mut().zip(measures.into_shares()) {
        shares.retain(|shares| chosen.contains(shares.step));
        rank.step_times = shares;
    }
    drop(plan);
    Summary {
        format_version,
        origin: job.run.origin,
        replay_backend: job.run.replay_backend.clone(),
        labels: job.run.labels.clone(),
        world_size: job.run.world_size,
        steps: steps::step_count(job),
        step_time,
        step_kinds,
        step_source: steps::source(job),
        groups: job.groups.values().cloned().collect(),
        ranks,
        op_table,
        costs,
        unused_groups: start_up.iter().filter(|row| !row.used).map(|row| row.pg_id).collect(),
        start_up,
        notes: caveats(job),
        op_times,
    }
}

fn summarize_ranks(job: &Job, times: &Times<'_>) -> Vec<RankSummary> {
    let alike = job.ranks.par_chunk_by(|a, b| std::ptr::eq::<RankData>(&**a, &**b));
    let summaries = alike.flat_map_iter(|ranks| {
        let facts = Arc::new(facts(&ranks[0]));
        ranks.iter().map(move |&History { rank, .. }| {
            let (facts, clock_offset_ns) = (Arc::clone(&facts), times.clock_offset_ns(rank));
            RankSummary { rank, facts, clock_offset_ns, idle_s: 0.0, step_times: Vec::new() }
        })
    });
    summaries.collect()
}

fn facts(history: &History) -> RankFacts {
    let (mut ops, mut input_bytes) = (BTreeMap::new(), 0u64);
    for (op, repeats) in history.op_counts() {
        *ops.entry(custom::recorded_kind(history.shape(op)).name()).or_default() += repeats as u64;
        input_bytes = input_bytes.saturating_add(history.ops.bytes(op)[0].saturating_mul(repeats as u64));
    }
    RankFacts {
        ops,
        waits: history.distinct_waits().map(|(_, repeats)| repeats).sum(),
        unmatched_waits: unmatched_waits(history).map(|(_, repeats)| repeats).sum(),
        input_bytes,
        host: history.process.host.clone(),
        device: history.device.as_ref().and_then(|device| device.name.clone()),
        hook: history.process.hook.clone(),
        library: history.process.library.clone(),
        versions: history.process.versions.clone(),
        end: history.end.clone(),
        idles_on: history.idle.on.as_ref().map(|(_, queue)| queue.clone()),
        idle_at_end_s: history.idle_ns().map(|ns| ns as f64 / 1e9),
    }
}

fn unmatched_waits(history: &History) -> impl Iterator<Item = (Call<'_>, usize)> {
    history.distinct_waits().filter(|(wait, _)| wait.target_id().is_none())
}

/// Texts that some ranks share, each given once with its ranks: `ranks 0-3: its shard is missing`.
pub fn by_ranks(texts: impl IntoIterator<Item = (Rank, String)>) -> Vec<String> {
    let mut ranks_of = BTreeMap::<_, Vec<_>>::new();
    for (rank, text) in texts {
        let ranks = ranks_of.entry(text).or_default();
        if ranks.last() != Some(&rank) {
            ranks.push(rank);
        }
    }
    let noun = |ranks: &[Rank]| if ranks.len() == 1 { "rank" } else { "ranks" };
    ranks_of.into_iter().map(|(text, ranks)| format!("{} {}: {text}", noun(&ranks), fold_ranks(&ranks))).collect()
}

/// What to say of a rank whose end is unknown, unless one of its notes says it.
pub(crate) fn unknown_end(history: &History) -> Option<String> {
    match &history.end.reason {
        Some(_) => history.end.caveat(&history.notes),
        None => Some("how it ended is unknown".to_owned()),
    }
}

/// What a reader of any result about this job should be told about its records.
pub fn caveats(job: &Job) -> Vec<String> {
    let texts = job.ranks.par_iter().flat_map_iter(|history| {
        let mut texts = Vec::new();
        texts.extend(history.notes.iter().map(|note| (history.rank, note.clone())));
        texts.extend(history.end.caveat(&history.notes).map(|text| (history.rank, text)));
        if let Some((first, _)) = unmatched_waits(history).next() {
            let count: usize = unmatched_waits(history).map(|(_, repeats)| repeats).sum();
            let key = first.key().map_or_else(|| "no key".to_owned(), |key| format!("the key {key}"));
            let text = format!("{count} unmatched wait(s), for no op in the trace; the first has {key}");
            texts.push((history.rank, text));
        }
        texts
    });
    by_ranks(texts.collect::<Vec<_>>())
}
