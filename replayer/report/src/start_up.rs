//! What communicators cost to create.

use std::collections::BTreeMap;

use commtrace_analysis::start_up::Row;
use commtrace_schemas::Init;

use crate::table::{or_dash, short_table};
use crate::units;

const MAX_ROWS: usize = 12;

/// The groups that cost anything, the costliest first, beside what they cost in the job if that is given.
pub(crate) fn text(rows: &[Row], recorded: &[Row]) -> Option<String> {
    let recorded: BTreeMap<_, _> =
        recorded.iter().filter(|row| row.time_s.is_some()).map(|it| (it.pg_id, it)).collect();
    let mut rows: Vec<_> =
        rows.iter().filter(|row| row.time_s.is_some() || recorded.contains_key(&row.pg_id)).collect();
    rows.sort_by(|a, b| {
        b.memory_bytes.cmp(&a.memory_bytes).then(b.time_s.unwrap_or(0.0).total_cmp(&a.time_s.unwrap_or(0.0)))
    });
    let costs = |row: Option<&Row>| {
        [row.and_then(|it| it.time_s).map(units::seconds), row.and_then(|it| it.memory_bytes).map(units::bytes)]
            .map(or_dash)
    };
    let header = ["group", "init", "used", "start-up", "GPU memory", "in the job", "GPU memory"];
    let columns = if recorded.is_empty() { 5 } else { 7 };
    let cells = |row: &&Row| {
        let init = or_dash((row.init != Init::Unknown).then(|| row.init.to_string()));
        let words = [row.pg_id.to_string(), init, if row.used { "yes" } else { "never" }.to_owned()];
        words
            .into_iter()
            .chain(costs(Some(row)))
            .chain(costs(recorded.get(&row.pg_id).copied()))
            .take(columns)
            .collect()
    };
    (!rows.is_empty()).then(|| short_table(&header[..columns], 3, rows.iter().map(cells), MAX_ROWS, "more"))
}

/// `2 groups made and never used, for 102 MiB of GPU memory: 3, 4`.
pub(crate) fn unused(rows: &[Row]) -> Option<String> {
    let unused = Vec::from_iter(rows.iter().filter(|row| !row.used));
    let mut ids = Vec::from_iter(unused.iter().take(MAX_ROWS).map(|row| row.pg_id.to_string()));
    ids.extend((unused.len() > MAX_ROWS).then(|| "…".to_owned()));
    let bytes = unused.iter().filter_map(|row| row.memory_bytes).reduce(u64::saturating_add);
    let memory = bytes.map_or_else(String::new, |bytes| format!(", for {} of GPU memory", units::bytes(bytes)));
    let count = units::count(unused.len(), "group");
    (!unused.is_empty()).then(|| format!("{count} made and never used{memory}: {}\n", ids.join(", ")))
}
