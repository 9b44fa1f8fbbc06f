//! Steps, bandwidths and communicators, with what is alike on many ranks or groups folded into one row.

use std::collections::BTreeMap;

use commtrace_analysis::bandwidth::Row;
use commtrace_analysis::start_up;
use commtrace_analysis::time::{StepShares, Times};
use commtrace_plan::Job;
use commtrace_schemas::PgId;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Head, named};
use crate::bandwidth;
use crate::units::{bytes, count};

/// Ops of one kind and size, on groups of one size and purpose. Its figures are those of the median group.
#[derive(Serialize)]
pub(super) struct Rate {
    op: String,
    size: String,
    groups: String,
    bytes: u64,
    count: usize,
    median_us: Option<f64>,
    waiting_us: Option<f64>,
    busbw: Option<f64>,
    /// The same at the 99th percentile of its times.
    busbw_p99: Option<f64>,
    /// Of several groups, the slowest and its bus bandwidth.
    slowest: Option<(PgId, f64)>,
}

/// A group's description, unless it is one that torch gives when it has none.
pub(in crate::dashboard) fn purpose(description: Option<&str>) -> Option<&str> {
    description.filter(|text| !["", "undefined", "default_pg"].contains(text))
}

/// Those that took the most time come first.
pub(super) fn rates(job: &Job, op_table: &[Row]) -> Vec<Rate> {
    let mut alike = BTreeMap::<_, Vec<&Row>>::new();
    for row in op_table {
        let Some(group) = job.groups.get(&row.pg_id) else { continue };
        alike
            .entry((
                (row.kind, &row.name),
                row.min_bytes,
                row.max_bytes,
                group.ranks.len(),
                purpose(group.description.as_deref()),
            ))
            .or_default()
            .push(row);
    }
    let rates = alike.into_iter().map(|((_, min_bytes, max_bytes, ranks, purpose), mut rows)| {
        rows.sort_by(|a, b| a.median_us.unwrap_or(0.0).total_cmp(&b.median_us.unwrap_or(0.0)));
        let (row, last) = (rows[rows.len() / 2], rows[rows.len() - 1]);
        let groups = if rows.len() == 1 { format!("group {}", row.pg_id) } else { count(rows.len(), "group") };
        let purpose = purpose.map_or_else(String::new, |purpose| format!(" ({purpose})"));
        let smallest = if min_bytes == max_bytes { String::new() } else { bytes(min_bytes) + " to " };
        let at_p99 = || Some(row.busbw? * row.median_us? / row.p99_us?);
        Rate {
            op: bandwidth::title(row),
            size: smallest + &bytes(max_bytes),
            groups: format!("{groups} of {ranks}{purpose}"),
            bytes: max_bytes,
            count: rows.iter().map(|row| row.count).sum(),
            median_us: row.median_us,
            waiting_us: row.waiting_us,
            busbw: row.busbw,
            busbw_p99: at_p99(),
            slowest: last.busbw.filter(|_| rows.len() > 1).map(|busbw| (last.pg_id, busbw)),
        }
    });
    let mut rates = Vec::from_iter(rates);
    let weight = |rate: &Rate| (rate.median_us.unwrap_or(0.0) * rate.count as f64, rate.bytes as f64);
    rates.sort_by(|a, b| weight(b).0.total_cmp(&weight(a).0).then(weight(b).1.total_cmp(&weight(a).1)));
    rates
}

/// Each step's shares on all ranks, in the order of the steps.
pub(super) fn shares(job: &Job, times: &Times<'_>) -> Vec<Vec<StepShares>> {
    let mut by_step = BTreeMap::<_, Vec<_>>::new();
    for shares in job.ranks.iter().flat_map(|history| times.shares(history.rank)) {
        by_step.entry(shares.step).or_default().push(*shares);
    }
    by_step.into_values().collect()
}

/// At most so many columns, each the mean of some steps on all ranks: its first step, its last, and then the ms of
/// compute alone, of compute with communication hidden behind it, of exposed communication, and in graphs.
pub(super) fn steps(steps: &[Vec<StepShares>], most: usize) -> Vec<Value> {
    let parts: [fn(&StepShares) -> f64; 4] = [
        |it| (it.compute_ms - it.hidden_ms).max(0.0),
        |it| it.hidden_ms.min(it.compute_ms),
        |it| it.exposed_ms,
        |it| it.graphs_ms,
    ];
    let column = |steps: &[Vec<StepShares>]| {
        let all = || steps.iter().flatten();
        let means = parts.map(|part| all().map(part).sum::<f64>() / all().count() as f64);
        json!([steps[0][0].step, steps[steps.len() - 1][0].step, means])
    };
    steps.chunks(steps.len().div_ceil(most).max(1)).map(column).collect()
}

/// The costliest first.
pub(super) fn communicators(job: &Job, start_up: &[start_up::Row], most: usize) -> Head<Value> {
    let mut rows = Vec::from_iter(start_up);
    let time = |row: &start_up::Row| row.time_s.unwrap_or(0.0);
    rows.sort_by(|a, b| b.memory_bytes.cmp(&a.memory_bytes).then(time(b).total_cmp(&time(a))));
    let row = |row: &start_up::Row| {
        let group = &job.groups[&row.pg_id];
        json!({
            "pg_id": row.pg_id,
            "purpose": purpose(group.description.as_deref()),
            "ranks": named(&group.ranks),
            "backend": group.backend,
            "init": row.init,
            "used": row.used,
            "time_s": row.time_s,
            "memory_bytes": row.memory_bytes,
        })
    };
    Head::of(rows.into_iter().map(row), most)
}
