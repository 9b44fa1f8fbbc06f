//! What a trace holds, in numbers. Its fields are the JSON of `show`.

use std::collections::BTreeMap;

use commtrace_plan::{History, Job, Options, Plan, StepRange, custom};
use commtrace_schemas::{End, Group, Origin, PgId, Rank, StepSource};
use rayon::prelude::*;
use serde::Serialize;

use crate::time::{Costs, OpTime, StepShares, Times};
use crate::{bandwidth, fold_ranks, start_up, steps};

#[derive(Debug, Serialize)]
pub struct Summary {
    pub format_version: u32,
    pub origin: Origin,
    pub replay_backend: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub world_size: u32,
    pub steps: usize,
    pub step_ms: Option<f64>,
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
    /// By kind. An op in a graph counts at each launch.
    pub ops: BTreeMap<&'static str, u64>,
    pub waits: usize,
    pub unmatched_waits: usize,
    pub input_bytes: u64,
    pub host: Option<String>,
    pub device: Option<String>,
    pub hook: Option<String>,
    pub library: Option<String>,
    pub versions: BTreeMap<String, String>,
    pub end: End,
    pub clock_offset_ns: Option<i64>,
    pub step_times: Vec<StepShares>,
}

/// Counts are of the whole job, and times of the `chosen` steps.
pub fn summarize(job: &Job, format_version: u32, chosen: StepRange, each_op: bool) -> Summary {
    let plan = Plan::of_meetings(job, &Options { steps: chosen, ..Options::default() });
    let (times, start_up) = (Times::new(job, &plan), start_up::rows(job));
    let (costs, mut op_table) = rayon::join(|| times.costs(), || bandwidth::samples(job, &times));
    op_table.add_left_out(job, chosen);
    let with_steps = job.ranks.iter().find(|history| !history.steps.is_empty());
    Summary {
        format_version,
        origin: job.run.origin,
        replay_backend: job.run.replay_backend.clone(),
        labels: job.run.labels.clone(),
        world_size: job.run.world_size,
        steps: steps::step_count(job),
        step_ms: steps::step_ms(job, chosen),
        step_source: with_steps.map(|history| history.step_source),
        groups: job.groups.values().cloned().collect(),
        ranks: job.ranks.par_iter().map(|history| summarize_rank(history, &times, chosen)).collect(),
        op_table: op_table.rows(),
        costs,
        unused_groups: start_up.iter().filter(|row| !row.used).map(|row| row.pg_id).collect(),
        start_up,
        notes: caveats(job),
        op_times: each_op.then(|| times.ops()),
    }
}

fn summarize_rank(history: &History, times: &Times<'_>, chosen: StepRange) -> RankSummary {
    let (mut ops, mut input_bytes) = (BTreeMap::new(), 0u64);
    let left_out = history.left_out.ops(0..usize::MAX).into_iter().map(|(op, times)| (history.form(op), times as u64));
    for (op, times) in history.issued_ops().map(|op| (op, 1)).chain(left_out) {
        *ops.entry(custom::recorded_kind(op).name()).or_default() += times;
        input_bytes = input_bytes.saturating_add(op.in_bytes().saturating_mul(times));
    }
    RankSummary {
        rank: history.rank,
        ops,
        waits: history.waits().count() + history.left_out.waits(),
        unmatched_waits: history.waits().filter(|wait| wait.target.is_none()).count(),
        input_bytes,
        host: history.process.host.clone(),
        device: history.device.as_ref().and_then(|device| device.name.clone()),
        hook: history.process.hook.clone(),
        library: history.process.library.clone(),
        versions: history.process.versions.clone(),
        end: history.end.clone(),
        clock_offset_ns: times.clock_offset_ns(history.rank),
        step_times: times.shares(history.rank).into_iter().filter(|shares| chosen.contains(shares.step)).collect(),
    }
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
        Some(reason) => (!history.notes.contains(reason)).then(|| format!("how it ended is unknown: {reason}")),
        None => Some("how it ended is unknown".to_owned()),
    }
}

/// What a reader of any result about this job should be told about its records.
pub fn caveats(job: &Job) -> Vec<String> {
    let texts = job.ranks.par_iter().flat_map_iter(|history| {
        let mut texts = Vec::new();
        texts.extend(history.notes.iter().map(|note| (history.rank, note.clone())));
        if history.end.state == commtrace_schemas::EndState::Unknown && history.end.reason.is_some() {
            texts.extend(unknown_end(history).map(|text| (history.rank, text)));
        }
        let mut unmatched = history.waits().filter(|wait| wait.target.is_none());
        if let Some(first) = unmatched.next() {
            let key = first.key.map_or_else(|| "no key".to_owned(), |key| format!("the key {key}"));
            let text =
                format!("{} unmatched wait(s), for no op in the trace; the first has {key}", unmatched.count() + 1);
            texts.push((history.rank, text));
        }
        texts
    });
    by_ranks(texts.collect::<Vec<_>>())
}
