//! A comparison in GitHub's Markdown, for a pull request or a job's summary.

use commtrace_analysis::compare::Comparison;

use super::tables::{self, MAX_ROWS, Table};
use super::words::{basis, cause, headline};
use crate::plain;

pub fn markdown(name: &str, comparison: &Comparison) -> String {
    let failures = comparison.strict_failures.as_deref().unwrap_or_default();
    let warnings = comparison.warnings.iter().filter(|warning| !failures.contains(warning));
    let mut tables = tables::all(comparison).into_iter();
    let blocks = [
        format!("### {}: {}\n", escape(name), if comparison.passed { "passed" } else { "failed" }),
        format!("**{}**\n", escape(&headline(comparison))),
        list("", comparison.causes.iter().map(|it| cause(comparison, it))),
        list("**Strict:** ", failures.iter().cloned()),
        list("**Warning:** ", warnings.cloned()),
        tables.next().map(table).unwrap_or_default(),
    ];
    let folded = tables.map(|it| details(it.title, &table(it)));
    let how = details("What was measured", &list("", basis(comparison).into_iter()));
    Vec::from_iter(blocks.into_iter().filter(|block| !block.is_empty()).chain(folded).chain([how])).join("\n")
}

fn details(title: &str, body: &str) -> String {
    format!("<details><summary>{title}</summary>\n\n{body}\n</details>\n")
}

fn list(lead: &str, items: impl Iterator<Item = String>) -> String {
    items.map(|item| format!("- {lead}{}\n", escape(&item))).collect()
}

fn table(Table { header, text_columns, rows, .. }: Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rule = (0..header.len()).map(|column| if column < text_columns { ":--" } else { "--:" }.to_owned());
    let body = rows.iter().take(MAX_ROWS).map(|row| line(row.iter().map(|cell| escape(cell)).collect()));
    let more = (rows.len() > MAX_ROWS).then(|| format!("\nand {} more\n", rows.len() - MAX_ROWS));
    [line(header.iter().map(|&name| name.to_owned()).collect()), line(rule.collect())]
        .into_iter()
        .chain(body)
        .chain(more)
        .collect()
}

/// Text from a trace must not become markup, a link or a mention. An underscore within a word means nothing.
fn escape(text: &str) -> String {
    let letters = Vec::from_iter(plain(text).replace("://", ":\u{200b}//").replace("www.", "www\u{200b}.").chars());
    let is_letter = |at: usize| letters.get(at).is_some_and(|c| c.is_alphanumeric());
    let escaped = letters.iter().enumerate().map(|(at, &c)| match c {
        '_' if is_letter(at.wrapping_sub(1)) && is_letter(at + 1) => c.to_string(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '~' | '&' | '$' => format!("\\{c}"),
        '@' | '#' => format!("\\{c}\u{200b}"),
        _ => c.to_string(),
    });
    escaped.collect()
}
