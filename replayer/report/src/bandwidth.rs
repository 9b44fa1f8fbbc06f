//! The table by op kind, group and size.

use commtrace_analysis::bandwidth::Row;

use crate::table::{or_dash, table};
use crate::units;

/// A terminal gets this many rows, those that took the most time or moved the most data. JSON has them all.
const MAX_ROWS: usize = 48;

pub fn text(rows: &[Row]) -> String {
    let timed = rows.iter().any(|row| row.median_us.is_some());
    let weight = |row: &Row| row.count as f64 * if timed { row.median_us.unwrap_or(0.0) } else { row.max_bytes as f64 };
    let mut shown: Vec<_> = (0..rows.len()).collect();
    shown.sort_by(|&a, &b| weight(&rows[b]).total_cmp(&weight(&rows[a])));
    shown.truncate(MAX_ROWS);
    shown.sort_unstable();

    let header = ["op", "group", "size", "count", "median", "p99", "waiting", "algbw GB/s", "busbw GB/s"];
    let columns = if timed { header.len() } else { 4 };
    let mut text = table(&header[..columns], 1, shown.iter().map(|&index| cells(&rows[index])[..columns].to_vec()));
    if rows.len() > MAX_ROWS {
        text += &format!("and {} lesser rows, which --json lists\n", rows.len() - MAX_ROWS);
    }
    text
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
