//! The table by op kind, group and size.

use commtrace_analysis::bandwidth::Row;

use crate::table::{or_dash, short_table};
use crate::units;

/// A terminal gets this many rows, those that took the most time or moved the most data. JSON has them all.
const MAX_ROWS: usize = 48;

pub fn text(rows: &[Row]) -> String {
    let header = header(rows);
    let shown = weightiest_first(rows, MAX_ROWS).into_iter().map(|index| cells(&rows[index])[..header.len()].to_vec());
    short_table(header, 1, shown, MAX_ROWS, "lesser rows")
}

/// The columns that these rows can fill.
pub(crate) fn header(rows: &[Row]) -> &'static [&'static str] {
    let header = &["op", "group", "size", "count", "median", "p99", "waiting", "algbw GB/s", "busbw GB/s"];
    if is_timed(rows) { header } else { &header[..4] }
}

/// The rows' indices. The first `shown` are in their own order.
pub(crate) fn weightiest_first(rows: &[Row], shown: usize) -> Vec<usize> {
    let timed = is_timed(rows);
    let weight = |row: &Row| if timed { row.total_us() } else { row.count as f64 * row.max_bytes as f64 };
    let mut order: Vec<_> = (0..rows.len()).collect();
    order.sort_by(|&a, &b| weight(&rows[b]).total_cmp(&weight(&rows[a])));
    order[..rows.len().min(shown)].sort_unstable();
    order
}

fn is_timed(rows: &[Row]) -> bool {
    rows.iter().any(|row| row.median_us.is_some())
}

/// What a row's ops are called.
pub(crate) fn title(row: &Row) -> String {
    if row.kind.is_p2p() && row.name.is_none() { "send/recv".to_owned() } else { units::op(row.kind, &row.name) }
}

pub(crate) fn size(row: &Row) -> String {
    let smallest = if row.min_bytes == row.max_bytes { String::new() } else { units::bytes(row.min_bytes) + " to " };
    smallest + &units::bytes(row.max_bytes)
}

pub(crate) fn cells(row: &Row) -> [String; 9] {
    let time = |us: Option<f64>| or_dash(us.map(|us| units::seconds(us / 1e6)));
    [
        title(row),
        row.pg_id.to_string(),
        size(row),
        row.count.to_string(),
        time(row.median_us),
        time(row.p99_us),
        time(row.waiting_us),
        or_dash(row.algbw.map(units::number)),
        or_dash(row.busbw.map(units::number)),
    ]
}
