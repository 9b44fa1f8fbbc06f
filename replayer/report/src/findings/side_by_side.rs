//! The ranks' ops in columns, lined up at the point where they part.

use commtrace_analysis::findings::{Cell, Column};
use commtrace_schemas::{Rank, Site};

use crate::table::table as plain_table;

/// More columns than this, or wider ones, do not fit a terminal.
const MAX_COLUMNS: usize = 3;
const MAX_WIDTH: usize = 38;

pub(super) fn table(columns: &[Column]) -> String {
    // Culprits come first, and however many they are, the largest crowd is shown beside them.
    let crowd = (0..columns.len()).min_by_key(|&at| usize::MAX - columns[at].ranks.len()).unwrap_or(0);
    let is_shown = |&(at, _): &(usize, _)| at < MAX_COLUMNS - 1 || at == crowd.max(MAX_COLUMNS - 1);
    let (shown, hidden): (Vec<_>, Vec<_>) = columns.iter().enumerate().partition(is_shown);

    let before = shown.iter().map(|(_, column)| column.before.len()).max().unwrap_or(0);
    let lines_of = |(_, column): &(_, &Column)| {
        let blanks = vec![String::new(); 2 * (before - column.before.len())];
        let cells = column.before.iter().chain(&column.after).flat_map(lines);
        blanks.into_iter().chain(cells).chain([format!("({})", column.then)]).collect::<Vec<_>>()
    };
    let lines: Vec<_> = shown.iter().map(lines_of).collect();
    let rows = (0..lines.iter().map(Vec::len).max().unwrap_or(0)).map(|row| {
        let marker = if row == 2 * before { "  >" } else { "" };
        let cells = lines.iter().map(|lines| lines.get(row).cloned().unwrap_or_default());
        std::iter::once(marker.to_owned()).chain(cells).collect()
    });
    let titles: Vec<_> = shown.iter().map(|(_, column)| clipped(title(&column.ranks))).collect();
    let header: Vec<_> = std::iter::once("").chain(titles.iter().map(String::as_str)).collect();
    let mut text = plain_table(&header, header.len(), rows);
    if !hidden.is_empty() {
        let mut ranks: Vec<_> = hidden.iter().flat_map(|(_, column)| &column.ranks).copied().collect();
        ranks.sort_unstable();
        text += &format!("     `check --json` also shows {}.\n", clipped(title(&ranks)));
    }
    text
}

/// The call, and below it its group, its number there and its line, with any library's operation.
fn lines(cell: &Cell) -> [String; 2] {
    let site = cell.site.clone().map(|site| Site { callers: Vec::new(), ..site }.to_string());
    let key = cell.key.map(|key| format!("group {} #{}", key.pg_id, key.seq));
    [clipped(cell.call.clone()), format!("  {}", Vec::from_iter(key.into_iter().chain(site)).join(", "))]
}

fn clipped(text: String) -> String {
    if text.chars().count() > MAX_WIDTH { text.chars().take(MAX_WIDTH - 3).collect::<String>() + "..." } else { text }
}

fn title(ranks: &[Rank]) -> String {
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, crate::ranks(ranks))
}
