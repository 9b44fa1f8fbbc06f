//! The one look that all tables have.

use comfy_table::{CellAlignment, Table, presets};

use crate::plain;

/// A table without lines. Its first `text_columns` columns are set to the left, and the numbers after them right.
pub(crate) fn table(header: &[&str], text_columns: usize, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for row in rows {
        table.add_row(row.iter().map(|cell| plain(cell)));
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < text_columns { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt() + "\n"
}

/// The cell for a value that may be missing.
pub(crate) fn or_dash(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".to_owned())
}

/// A table of the first `max` rows, and a line that counts the rest, with `rest_are` after the number.
pub(crate) fn short_table(
    header: &[&str],
    text_columns: usize,
    rows: impl ExactSizeIterator<Item = Vec<String>>,
    max: usize,
    rest_are: &str,
) -> String {
    let rest = rows.len().saturating_sub(max);
    let more = if rest > 0 { format!("and {rest} {rest_are}, which --json lists\n") } else { String::new() };
    table(header, text_columns, rows.take(max)) + &more
}
