//! Steps, bandwidths and communicators, with what is alike on many ranks or groups folded into one row.

use commtrace_analysis::bandwidth::Row;
use commtrace_analysis::families::{self, FamilyRow, purpose};
use commtrace_analysis::start_up;
use commtrace_analysis::time::{MeanSteps, StepShares};
use commtrace_analysis::why::Why;
use commtrace_model::Job;
use commtrace_schemas::PgId;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Head, named};
use crate::bandwidth;
use crate::units::{count, in_brackets};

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

/// Those that took the most time come first.
pub(super) fn rates(job: &Job, op_table: &[Row]) -> Vec<Rate> {
    let mut rows = families::rows(op_table, job.groups.values());
    rows.sort_by(|a, b| b.row.total_us().total_cmp(&a.row.total_us()).then(b.row.max_bytes.cmp(&a.row.max_bytes)));
    let rate = |FamilyRow { family, groups, row, slowest }| {
        let groups = if groups == 1 { format!("group {}", row.pg_id) } else { count(groups, "group") };
        Rate {
            op: bandwidth::title(&row),
            size: bandwidth::size(&row),
            groups: format!("{groups} of {}{}", family.size, in_brackets(purpose(Some(family.description)))),
            bytes: row.max_bytes,
            count: row.count,
            median_us: row.median_us,
            waiting_us: row.waiting_us,
            busbw: row.busbw,
            busbw_p99: row.busbw_p99(),
            slowest: slowest.and_then(|it| Some((it.pg_id, it.busbw?))),
        }
    };
    rows.into_iter().map(rate).collect()
}

/// At most so many columns, each the mean of some steps on all ranks: its first step, its last, and then the ms of
/// compute alone, of compute with communication hidden behind it, of exposed communication, and in graphs.
pub(super) fn steps(steps: &MeanSteps, most: usize) -> Vec<Value> {
    let column = |(mean, last): (StepShares, usize)| {
        let hidden_ms = mean.hidden_ms.min(mean.compute_ms);
        json!([mean.step, last, [mean.compute_ms - hidden_ms, hidden_ms, mean.exposed_ms, mean.graphs_ms]])
    };
    steps.in_stretches(most).map(column).collect()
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

pub(super) fn why(why: &Why, rows: usize) -> Value {
    use crate::why::{headline, message, path_part, path_ranks, title};
    let causes = why
        .causes
        .iter()
        .take(rows)
        .map(|it| json!({"title": title(it), "message": message(it), "advice": it.advice, "gain_ms": it.gain_ms}));
    let path = why.critical_path.iter().map(|it| json!({"what": path_part(it), "ranks": path_ranks(it), "ms": it.ms}));
    json!({"headline": headline(why), "causes": Vec::from_iter(causes), "path": Head::of(path, rows), "notes": why.notes})
}
