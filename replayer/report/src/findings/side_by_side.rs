//! The ranks' ops in columns, lined up at the point where they part.

use commtrace_analysis::findings::{Cell, Column};

use crate::table::table as plain_table;

/// More columns than this do not fit a terminal.
const MAX_COLUMNS: usize = 3;

pub(super) fn table(columns: &[Column]) -> String {
    let (shown, hidden) = columns.split_at(columns.len().min(MAX_COLUMNS));
    let before = shown.iter().map(|column| column.before.len()).max().unwrap_or(0);
    let with_sites = shown.iter().flat_map(|c| c.before.iter().chain(&c.after)).any(|cell| cell.site.is_some());
    let lines_of = |column: &Column| {
        let lines = |cell: &Cell| {
            let site = cell.site.as_ref().map_or_else(String::new, |site| format!("   {site}"));
            std::iter::once(cell.call.clone()).chain(with_sites.then_some(site))
        };
        let blanks = vec![String::new(); (before - column.before.len()) << usize::from(with_sites)];
        let cells = column.before.iter().chain(&column.after).flat_map(lines);
        blanks.into_iter().chain(cells).chain([format!("({})", column.then)]).collect::<Vec<_>>()
    };
    let lines: Vec<_> = shown.iter().map(lines_of).collect();
    let rows = (0..lines.iter().map(Vec::len).max().unwrap_or(0)).map(|row| {
        let marker = if row == before << usize::from(with_sites) { "  >" } else { "" };
        let cells = lines.iter().map(|lines| lines.get(row).cloned().unwrap_or_default());
        std::iter::once(marker.to_owned()).chain(cells).collect()
    });
    let titles: Vec<_> = shown.iter().map(title).collect();
    let header: Vec<_> = std::iter::once("").chain(titles.iter().map(String::as_str)).collect();
    let mut text = plain_table(&header, header.len(), rows);
    if !hidden.is_empty() {
        let mut ranks: Vec<_> = hidden.iter().flat_map(|column| &column.ranks).copied().collect();
        ranks.sort_unstable();
        text += &format!("     `check --json` also has the columns for {}.\n", crate::ranks(&ranks));
    }
    text
}

fn title(column: &Column) -> String {
    format!("{} {}", if column.ranks.len() == 1 { "rank" } else { "ranks" }, crate::ranks(&column.ranks))
}
