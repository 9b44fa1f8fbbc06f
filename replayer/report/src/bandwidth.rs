//! The table by op kind, group and size.

use commtrace_analysis::bandwidth::Row;

use crate::table::{or_dash, short_table};
use crate::units;

/// A terminal gets this many rows, those that took the most time or moved the most data. JSON has them all.
const MAX_ROWS: usize = 48;

pub fn text(rows: &[Row]) -> String {
    let timed = rows.iter().any(|row| row.median_us.is_some());
    let weight = |row: &Row| row.count as f64 * if timed { row.median_us.unwrap_or(0.0) } else { row.max_bytes as f64 };
    let mut shown: Vec<_> = (0..rows.len()).collect();
    shown.sort_by(|&a, &b| weight(&rows[b]).total_cmp(&weight(&rows[a])));
    shown[..rows.len().min(MAX_ROWS)].sort_unstable();

    let header = ["op", "group", "size", "count", "median", "p99", "waiting", "algbw GB/s", "busbw GB/s"];
    let columns = if timed { header.len() } else { 4 };
    let shown = shown.iter().map(|&index| cells(&rows[index])[..columns].to_vec());
    short_table(&header[..columns], 1, shown, MAX_ROWS, "lesser rows")
}

fn cells(row: &Row) -> [String; 9] {
    let time = |us: Option<f64>| or_dash(us.map(|us| units::seconds(us / 1e6)));
    let size = if row.min_bytes == row.max_bytes {
        units::bytes(row.max_bytes)
    } else {
        format!("{} to {}", units::bytes(row.min_bytes), units::bytes(row.max_bytes))
    };
    [
        if row.kind.is_p2p() { "send/recv".to_owned() } else { row.kind.to_string() },
        row.pg_id.to_string(),
        size,
        row.count.to_string(),
        time(row.median_us),
        time(row.p99_us),
        time(row.waiting_us),
        or_dash(row.algbw.map(units::number)),
        or_dash(row.busbw.map(units::number)),
    ]
}
