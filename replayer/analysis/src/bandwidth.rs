//! Times and bandwidths by op kind, group and size, with nccl-tests' definitions of size, algbw and busbw.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_plan::{Job, Meeting, Plan};
use commtrace_schemas::{OpKind, PgId};
use serde::Serialize;

use crate::quantile::{median, quantile};

/// A kind with more sizes than this on one group gets a row for each power of four instead.
const MAX_SIZES: usize = 8;

/// Collectives or messages that are alike. Each counts once, however many ranks take part.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Row {
    /// A message is a `send`.
    pub kind: OpKind,
    pub pg_id: PgId,
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub count: usize,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    /// In GB/s.
    pub algbw: Option<f64>,
    pub busbw: Option<f64>,
}

struct Sample {
    bytes: u64,
    time_ns: Option<u64>,
    first_use: bool,
}

pub fn rows(job: &Job, plan: &Plan) -> Vec<Row> {
    let mut by_kind = BTreeMap::<_, Vec<Sample>>::new();
    for meeting in &plan.meetings {
        let ops = || meeting.seats.iter().flatten().map(|seat| job.rank(seat.rank).op(seat.op));
        let Some(first) = ops().next() else { continue };
        let kind = if first.kind.is_p2p() { OpKind::Send } else { first.kind };
        let bytes = ops().map(|op| op.in_bytes().max(op.out_bytes())).max().unwrap_or(0);
        let sample = Sample { bytes, time_ns: time_ns(job, meeting, kind), first_use: meeting.ordinal == 0 };
        by_kind.entry((first.key.pg_id, kind, meeting.seats.len())).or_default().push(sample);
    }
    let mut rows = Vec::new();
    for ((pg_id, kind, ranks), mut samples) in by_kind {
        let exact = samples.iter().map(|sample| sample.bytes).collect::<BTreeSet<_>>().len() <= MAX_SIZES;
        let class = |sample: &Sample| {
            if exact { sample.bytes } else { sample.bytes.checked_ilog(4).map_or(0, |n| u64::from(n) + 1) }
        };
        samples.sort_by_key(|sample| sample.bytes);
        rows.extend(samples.chunk_by(|a, b| class(a) == class(b)).map(|alike| row(kind, pg_id, ranks, alike)));
    }
    rows
}

/// `samples` is sorted by size and not empty.
fn row(kind: OpKind, pg_id: PgId, ranks: usize, samples: &[Sample]) -> Row {
    // A first use includes setting up connections, so it is timed only where there is nothing else.
    let warm = samples.iter().any(|sample| !sample.first_use && sample.time_ns.is_some());
    let timed = || samples.iter().filter(|s| !(warm && s.first_use)).filter_map(|s| Some((s.bytes, s.time_ns?)));
    let mut times: Vec<_> = timed().map(|(_, ns)| ns as f64 / 1e3).collect();
    let mut rates: Vec<_> =
        timed().filter(|&(bytes, ns)| bytes > 0 && ns > 0).map(|(b, ns)| b as f64 / ns as f64).collect();
    let algbw = median(&mut rates);
    Row {
        kind,
        pg_id,
        min_bytes: samples[0].bytes,
        max_bytes: samples[samples.len() - 1].bytes,
        count: samples.len(),
        median_us: median(&mut times),
        p99_us: quantile(&mut times, 0.99),
        algbw,
        busbw: algbw.map(|algbw| algbw * bus_factor(kind, ranks)),
    }
}

/// How long an op took once its last rank was ready.
fn time_ns(job: &Job, meeting: &Meeting, kind: OpKind) -> Option<u64> {
    let (mut shortest, mut last_ready, mut last_done) = (u64::MAX, 0, 0);
    for seat in &meeting.seats {
        let done = seat.and_then(|seat| job.rank(seat.rank).call(seat.call).issue()?.done)?;
        shortest = shortest.min(done.duration_ns?);
        last_ready = last_ready.max(done.done_ns?.saturating_sub(done.duration_ns?));
        last_done = last_done.max(done.done_ns?);
    }
    // Where no rank can finish before all have begun, the last to begin has the answer, and no clocks are compared.
    let one_sided = kind.has_root() || kind.is_p2p();
    Some(if one_sided { shortest.max(last_done - last_ready) } else { shortest })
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
        let samples = samples.map(|(ns, first_use)| Sample { bytes: 8_000, time_ns: Some(ns), first_use });
        for (kind, busbw) in [(OpKind::AllReduce, 6.0), (OpKind::AllGather, 3.0), (OpKind::Broadcast, 4.0)] {
            let row = row(kind, PgId(0), 4, &samples);
            assert_eq!((row.count, row.median_us, row.algbw, row.busbw), (4, Some(2.0), Some(4.0), Some(busbw)));
            assert!((3.9..4.0).contains(&row.p99_us.unwrap()));
        }
    }
}
