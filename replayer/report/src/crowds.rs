//! The tables of `show` for a job with too many groups or ranks to list. Those that are alike share a row.

use std::collections::BTreeMap;

use commtrace_analysis::bandwidth::Row;
use commtrace_analysis::families::{self, Family, FamilyRow};
use commtrace_analysis::summary::RankSummary;
use commtrace_schemas::{Group, Rank};

use crate::table::{or_dash, short_table, table};
use crate::{bandwidth, units};

const MAX_ROWS: usize = 24;
/// The most runs of numbers in one cell.
const MAX_RUNS: usize = 6;

/// `0-7`, or `0, 8, 16, …, 1016`.
fn clipped(numbers: impl Iterator<Item = u32>) -> String {
    let text = crate::ranks(&Vec::from_iter(numbers.map(Rank)));
    match &Vec::from_iter(text.split(", "))[..] {
        runs @ [a, b, c, .., last] if runs.len() > MAX_RUNS => format!("{a}, {b}, {c}, …, {last}"),
        _ => text,
    }
}

/// `4`, or `4 to 9`.
fn span(values: impl Iterator<Item = u64> + Clone, text: fn(u64) -> String) -> String {
    let [least, most] = [values.clone().min(), values.max()].map(|value| or_dash(value.map(text)));
    if least == most { least } else { format!("{least} to {most}") }
}

pub(crate) fn groups(groups: &[Group]) -> String {
    let mut families = BTreeMap::<_, Vec<&Group>>::new();
    groups.iter().for_each(|group| families.entry(Family::of(group)).or_default().push(group));
    let mut families = Vec::from_iter(families);
    families.sort_by_key(|(_, groups)| groups[0].pg_id);
    let rows = families.into_iter().map(|(Family { description, size, backend }, groups)| {
        let (ids, ranks) = (groups.iter().map(|group| group.pg_id.0), groups[0].ranks.iter().map(|rank| rank.0));
        let words = [clipped(ids), clipped(ranks), backend.to_owned(), description.to_owned()];
        words.into_iter().chain([groups.len(), size].map(|count| count.to_string())).collect()
    });
    let header = ["groups", "ranks of the first", "backend", "description", "count", "size"];
    short_table(&header, 4, rows, MAX_ROWS, "more kinds of group")
}

/// A row for each way in which ranks ended.
pub(crate) fn ranks(header: &[&str], ranks: &[RankSummary]) -> String {
    let mut by_end = BTreeMap::<_, Vec<&RankSummary>>::new();
    ranks.iter().for_each(|rank| by_end.entry(rank.end.state.to_string()).or_default().push(rank));
    let rows = by_end.into_iter().map(|(end, ranks)| {
        let count = |of: fn(&RankSummary) -> u64| span(ranks.iter().map(|rank| of(rank)), |count| count.to_string());
        vec![
            clipped(ranks.iter().map(|rank| rank.rank.0)),
            end,
            count(|rank| rank.ops.values().sum()),
            count(|rank| rank.waits as u64),
            count(|rank| rank.unmatched_waits as u64),
            span(ranks.iter().map(|rank| rank.input_bytes), units::bytes),
        ]
    });
    table(header, 2, rows) + "--json lists each rank\n"
}

/// For each op, size and family of groups, the median group's row, and which group is slowest.
pub(crate) fn ops(rows: &[Row], groups: &[Group]) -> String {
    let summed = families::rows(rows, groups).into_iter().map(|FamilyRow { family, groups, row, slowest }| {
        let slowest = slowest.and_then(|row| Some(format!("{}: {}", row.pg_id, units::seconds(row.median_us? / 1e6))));
        (row, (format!("{groups} x {} {}", family.size, family.description), slowest))
    });
    let (rows, notes): (Vec<_>, Vec<_>) = summed.unzip();
    let (mut header, shown) = (bandwidth::header(&rows).to_vec(), bandwidth::weightiest_first(&rows, MAX_ROWS));
    let columns = header.len();
    header[1] = "groups x ranks";
    header.extend(notes.iter().any(|(_, slowest)| slowest.is_some()).then_some("slowest group"));
    let cells = shown.into_iter().map(|index| {
        let (mut cells, (name, slowest)) = (bandwidth::cells(&rows[index])[..columns].to_vec(), notes[index].clone());
        cells[1] = name;
        cells.into_iter().chain([or_dash(slowest)]).take(header.len()).collect()
    });
    short_table(&header, 2, cells, MAX_ROWS, "lesser rows")
}
