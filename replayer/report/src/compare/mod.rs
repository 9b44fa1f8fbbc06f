//! A comparison for people, and for the programs that watch a CI.

mod data;
mod junit;
mod markdown;
pub mod metrics;
mod prometheus;
pub(crate) mod tables;
mod words;

use commtrace_analysis::compare::Comparison;
pub use data::data_text;
pub use junit::junit;
pub use markdown::markdown;
pub use prometheus::prometheus;
pub use words::{cause, headline, percent};

use crate::plain;
use crate::table::short_table;

/// The text of `compare`: the verdict and its causes, then the tables, and last what was measured.
pub fn text(comparison: &Comparison) -> String {
    fn lines(lines: impl IntoIterator<Item = String>) -> String {
        lines.into_iter().map(|line| plain(&line) + "\n").collect()
    }
    let causes = comparison.causes.iter().map(|it| format!("  {}", cause(comparison, it)));
    let failures = comparison.strict_failures.iter().flatten().map(|why| format!("FAILED --strict: {why}"));
    let verdict = lines([headline(comparison)].into_iter().chain(causes).chain(failures));
    let tables = tables::all(comparison)
        .into_iter()
        .map(|table| short_table(table.header, table.text_columns, table.rows.into_iter(), tables::MAX_ROWS, "more"));
    Vec::from_iter([verdict].into_iter().chain(tables).chain([lines(words::basis(comparison))])).join("\n")
}
