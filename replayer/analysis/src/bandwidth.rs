//! Times and bandwidths by op kind, group and size, with nccl-tests' definitions of size, algbw and busbw.

use std::collections::BTreeMap;

use commtrace_model::Job;
use commtrace_model::custom::own_name;
use commtrace_model::network::bus_factor;
use commtrace_schemas::{OpKind, PgId};

use rayon::prelude::*;
use serde::Serialize;

use crate::quantile::{median, quantile};
use crate::time::Times;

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
    count: u32,
    first_use: bool,
    /// Each is NaN where it is not known.
    time_ns: f64,
    waiting_ns: f64,
}

pub fn rows(job: &Job, times: &Times<'_>) -> Vec<Row> {
    times.map_groups(|pg_id, matched_ops| {
        // By kind, a custom op's name and number of ranks.
        let mut by_kind = BTreeMap::<_, Vec<Sample>>::new();
        for (matched, first) in matched_ops.filter_map(|matched| Some((matched, matched.participants().next()?))) {
            let (op, time) =
                (job.rank(first.rank).shape(first.op), times.of(matched).filter(|_| times.is_work(matched)));
            let kind = op.kind.matched();
            by_kind.entry((kind, own_name(op), matched.size())).or_default().push(Sample {
                bytes: times.bytes(matched),
                count: matched.repeats as u32,
                time_ns: time.and_then(|time| time.time_ns).map_or(f64::NAN, |ns| ns as f64),
                waiting_ns: time.map_or(f64::NAN, |time| time.waiting_ns as f64 / matched.size() as f64),
                first_use: matched.is_first,
            });
        }
        let mut rows = Vec::new();
        for ((kind, name, ranks), mut samples) in by_kind {
            samples.par_sort_unstable_by_key(|sample| sample.bytes);
            let exact = samples.chunk_by(|a, b| a.bytes == b.bytes).nth(MAX_SIZES).is_none();
            let class = |sample: &Sample| {
                if exact { sample.bytes } else { sample.bytes.checked_ilog(4).map_or(0, |n| u64::from(n) + 1) }
            };
            let classes = samples.chunk_by(|a, b| class(a) == class(b));
            rows.extend(classes.map(|alike| Row { name: name.map(str::to_owned), ..row(kind, pg_id, ranks, alike) }));
        }
        rows
    })
}

/// `samples` is sorted by size and not empty.
fn row(kind: OpKind, pg_id: PgId, ranks: usize, samples: &[Sample]) -> Row {
    // A first use includes setting up connections, so it is timed only where there is nothing else.
    let warm = samples.iter().any(|sample| !sample.first_use && !sample.time_ns.is_nan());
    let known = |value: fn(&Sample) -> f64| {
        Vec::from_iter(samples.iter().filter(|it| !(warm && it.first_use)).map(value).filter(|value| value.is_finite()))
    };
    let algbw = median(&mut known(|it| if it.bytes > 0 { it.bytes as f64 / it.time_ns } else { f64::NAN }));
    let waiting_us = median(&mut known(|it| it.waiting_ns / 1e3));
    let mut times = known(|it| it.time_ns / 1e3);
    Row {
        kind,
        name: None,
        pg_id,
        min_bytes: samples[0].bytes,
        max_bytes: samples[samples.len() - 1].bytes,
        count: samples.iter().map(|sample| sample.count as usize).sum(),
        median_us: median(&mut times),
        p99_us: quantile(&mut times, 0.99),
        waiting_us,
        algbw,
        busbw: algbw.map(|algbw| algbw * bus_factor(kind, ranks)),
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
            time_ns: f64::from(ns),
            waiting_ns: f64::NAN,
            first_use,
        });
        for (kind, busbw) in [(OpKind::AllReduce, 6.0), (OpKind::AllGather, 3.0), (OpKind::Broadcast, 4.0)] {
            let row = row(kind, PgId(0), 4, &samples);
            assert_eq!((row.count, row.median_us, row.algbw, row.busbw), (4, Some(2.0), Some(4.0), Some(busbw)));
            assert!((3.9..4.0).contains(&row.p99_us.unwrap()));
        }
    }
}
