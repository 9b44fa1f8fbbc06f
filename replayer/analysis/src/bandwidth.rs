//! Times and bandwidths by op kind, group and size, with nccl-tests' definitions of size, algbw and busbw.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_plan::custom::own_name;
use commtrace_plan::{Job, Meeting, StepRange};
use commtrace_schemas::{Op, OpKind, PgId};
use rayon::prelude::*;
use serde::Serialize;

use crate::quantile::{median, quantile};
use crate::time::{Split, Times};

/// A kind with more sizes than this on one group gets a row for each power of four instead.
pub const MAX_SIZES: usize = 8;

/// Collectives or messages that are alike. Each counts once, however many ranks take part.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Row {
    /// A message is a `send`, and a custom op has the kind that it is like.
    pub kind: OpKind,
    /// Of a custom op.
    pub name: Option<String>,
    pub pg_id: PgId,
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub count: usize,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    /// The median of how long the mean rank waited for the last, before that time began.
    pub waiting_us: Option<f64>,
    /// In GB/s.
    pub algbw: Option<f64>,
    pub busbw: Option<f64>,
}

struct Sample {
    bytes: u64,
    /// It is 1 unless it has no times.
    count: usize,
    time_ns: Option<u64>,
    waiting_ns: Option<f64>,
    first_use: bool,
}

/// By group, kind, a custom op's name and number of ranks.
pub(crate) struct Samples<'a>(BTreeMap<(PgId, OpKind, Option<&'a str>, usize), Vec<Sample>>);

pub fn rows(job: &Job, times: &Times<'_>) -> Vec<Row> {
    samples(job, times).rows()
}

pub(crate) fn samples<'a>(job: &'a Job, times: &Times<'_>) -> Samples<'a> {
    let sample = |meeting: &Meeting| {
        let ops = || meeting.seats.iter().flatten().map(|seat| job.rank(seat.rank).form(seat.op));
        let first = ops().next()?;
        let kind = if first.kind.is_p2p() { OpKind::Send } else { first.kind };
        let bytes = ops().map(bytes).max().unwrap_or(0);
        let splits = times.splits(meeting);
        let time_ns = splits.as_deref().and_then(|splits| time_ns(splits, kind));
        let waiting_ns =
            splits.map(|all| all.iter().map(|split| split.waiting_ns as f64).sum::<f64>() / all.len() as f64);
        let sample = Sample { bytes, count: 1, time_ns, waiting_ns, first_use: meeting.is_first };
        Some(((first.key.pg_id, kind, own_name(first), meeting.seats.len()), sample))
    };
    let mut by_kind = BTreeMap::<_, Vec<Sample>>::new();
    times.map_chosen(sample).for_each(|(kind, sample)| by_kind.entry(kind).or_default().push(sample));
    Samples(by_kind)
}

fn bytes(op: &Op) -> u64 {
    op.in_bytes().max(op.out_bytes())
}

impl<'a> Samples<'a> {
    /// Adds the ops that an abridged job only counts. They are equal on all ranks, so each group's first stands for all.
    pub fn add_left_out(&mut self, job: &'a Job, chosen: StepRange) {
        for history in &job.ranks {
            for (id, count) in history.left_out.ops(history.window(chosen).0) {
                let op = history.form(id);
                if job.position(op.key.pg_id, history.rank) == Some(0) {
                    let sample = Sample { bytes: bytes(op), count, time_ns: None, waiting_ns: None, first_use: false };
                    let ranks = job.groups[&op.key.pg_id].ranks.len();
                    self.0.entry((op.key.pg_id, op.kind, own_name(op), ranks)).or_default().push(sample);
                }
            }
        }
    }

    pub fn rows(self) -> Vec<Row> {
        let rows = self.0.into_par_iter().flat_map_iter(|((pg_id, kind, name, ranks), mut samples)| {
            let exact = samples.iter().map(|sample| sample.bytes).collect::<BTreeSet<_>>().len() <= MAX_SIZES;
            let class = |sample: &Sample| {
                if exact { sample.bytes } else { sample.bytes.checked_ilog(4).map_or(0, |n| u64::from(n) + 1) }
            };
            samples.sort_by_key(|sample| sample.bytes);
            Vec::from_iter(
                samples
                    .chunk_by(|a, b| class(a) == class(b))
                    .map(|alike| Row { name: name.map(str::to_owned), ..row(kind, pg_id, ranks, alike) }),
            )
        });
        rows.collect()
    }
}

/// `samples` is sorted by size and not empty.
fn row(kind: OpKind, pg_id: PgId, ranks: usize, samples: &[Sample]) -> Row {
    // A first use includes setting up connections, so it is timed only where there is nothing else.
    let warm = samples.iter().any(|sample| !sample.first_use && sample.time_ns.is_some());
    let counted = || samples.iter().filter(|s| !(warm && s.first_use));
    let timed = || counted().filter_map(|s| Some((s.bytes, s.time_ns?)));
    let mut times: Vec<_> = timed().map(|(_, ns)| ns as f64 / 1e3).collect();
    let mut rates: Vec<_> =
        timed().filter(|&(bytes, ns)| bytes > 0 && ns > 0).map(|(b, ns)| b as f64 / ns as f64).collect();
    let algbw = median(&mut rates);
    let waits = counted().filter_map(|s| Some(s.waiting_ns? / 1e3));
    Row {
        kind,
        name: None,
        pg_id,
        min_bytes: samples[0].bytes,
        max_bytes: samples[samples.len() - 1].bytes,
        count: samples.iter().map(|sample| sample.count).sum(),
        median_us: median(&mut times),
        p99_us: quantile(&mut times, 0.99),
        waiting_us: median(&mut Vec::from_iter(waits)),
        algbw,
        busbw: algbw.map(|algbw| algbw * bus_factor(kind, ranks)),
    }
}

/// How long an op took once its last rank was ready.
fn time_ns(splits: &[Split], kind: OpKind) -> Option<u64> {
    let whole = |split: &Split| Some(split.waiting_ns + split.transfer_ns?);
    let shortest = splits.iter().map(whole).min()??;
    // Where no rank can finish before all have begun, the last to begin has the answer, and no clocks are compared.
    let one_sided = kind.has_root() || kind.is_p2p();
    Some(splits.iter().filter(|_| one_sided).filter_map(|split| split.transfer_ns).fold(shortest, u64::max))
}

/// What turns algbw into the rate on the busiest link.
fn bus_factor(kind: OpKind, ranks: usize) -> f64 {
    let others = (ranks as f64 - 1.0) / ranks as f64;
    match kind {
        OpKind::AllReduce => 2.0 * others,
        OpKind::AllGather | OpKind::ReduceScatter | OpKind::AllToAll | OpKind::Gather | OpKind::Scatter => others,
        _ => 1.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidths_follow_nccl_tests_and_leave_out_the_first_use() {
        let samples = [(9_000_000, true), (1_000, false), (2_000, false), (4_000, false)];
        let samples = samples.map(|(ns, first_use)| Sample {
            bytes: 8_000,
            count: 1,
            time_ns: Some(ns),
            waiting_ns: None,
            first_use,
        });
        for (kind, busbw) in [(OpKind::AllReduce, 6.0), (OpKind::AllGather, 3.0), (OpKind::Broadcast, 4.0)] {
            let row = row(kind, PgId(0), 4, &samples);
            assert_eq!((row.count, row.median_us, row.algbw, row.busbw), (4, Some(2.0), Some(4.0), Some(busbw)));
            assert!((3.9..4.0).contains(&row.p99_us.unwrap()));
        }
    }
}
