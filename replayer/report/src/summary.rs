//! The text of `show`.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_analysis::summary::{RankSummary, Summary};
use commtrace_schemas::{Group, Origin, Rank};

use crate::table::table;
use crate::{bandwidth, crowds, kinds, plain, ranks, start_up, time, units};

/// Beyond so many groups, or rows of ranks, those that are alike share a row.
const MAX_LISTED: usize = 32;

pub fn text(summary: &Summary) -> String {
    let mut sections = vec![heading(summary)];
    let is_crowded = summary.groups.len() > MAX_LISTED;
    if !summary.groups.is_empty() {
        sections.push(if is_crowded { crowds::groups(&summary.groups) } else { groups(&summary.groups) });
    }
    sections.push(rank_table(&summary.ranks));
    sections.extend(kinds::times(&summary.step_kinds).into_iter().chain(kinds::idle(&summary.ranks)));
    if !summary.op_table.is_empty() {
        let rows = &summary.op_table;
        sections.push(if is_crowded { crowds::ops(rows, &summary.groups) } else { bandwidth::text(rows) });
    }
    sections.extend(time::by_rank(summary));
    sections.extend(time::costs(&summary.costs));
    sections.extend(start_up::text(&summary.start_up, &[]));
    sections.extend(start_up::unused(&summary.start_up));
    sections.join("\n")
}

fn heading(summary: &Summary) -> String {
    let origin = match (summary.origin, &summary.replay_backend) {
        (_, Some(backend)) => format!(", replayed on {backend}"),
        (Origin::Unknown, _) => String::new(),
        (origin, _) => format!(", {origin}"),
    };
    let time = units::step_time(summary.step_time).map_or_else(String::new, |time| format!(" of {time}"));
    let steps = summary.step_source.map_or("no steps".to_owned(), |source| {
        format!("{}{time}, {}", units::count(summary.steps, "step"), units::step_source(source, summary.origin))
    });
    let mut lines = vec![format!("{}{origin}; {steps}", units::count(summary.world_size as usize, "rank"))];
    let mut setup = BTreeSet::new();
    for rank in &summary.ranks {
        setup.extend(rank.device.clone());
        setup.extend(rank.versions.iter().map(|(name, version)| format!("{name} {version}")));
        setup.extend(rank.hook.as_ref().map(|hook| format!("{hook} hook")));
    }
    let labels: Vec<_> = summary.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    lines
        .extend([Vec::from_iter(setup), labels].iter().filter(|items| !items.is_empty()).map(|items| items.join(", ")));
    lines.iter().map(|line| plain(line) + "\n").collect()
}

fn groups(groups: &[Group]) -> String {
    let row = |group: &Group| {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        vec![group.pg_id.to_string(), ranks(&group.ranks), text(&group.backend), text(&group.description)]
    };
    table(&["group", "ranks", "backend", "description"], 4, groups.iter().map(row))
}

/// Ranks with the same numbers share a row.
fn rank_table(summaries: &[RankSummary]) -> String {
    let mut alike = BTreeMap::<_, Vec<Rank>>::new();
    for rank in summaries {
        let cells = [
            rank.end.state.to_string(),
            rank.ops.values().sum::<u64>().to_string(),
            rank.waits.to_string(),
            rank.unmatched_waits.to_string(),
            units::bytes(rank.input_bytes),
        ];
        alike.entry(cells).or_default().push(rank.rank);
    }
    let header = ["ranks", "end", "ops", "waits", "unmatched", "input"];
    if alike.len() > MAX_LISTED {
        return crowds::ranks(&header, summaries);
    }
    let mut rows: Vec<_> = alike.into_iter().collect();
    rows.sort_by_key(|(_, ranks)| ranks[0]);
    let rows = rows.into_iter().map(|(cells, members)| std::iter::once(ranks(&members)).chain(cells).collect());
    table(&header, 2, rows)
}
