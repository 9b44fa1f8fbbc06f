//! Findings, and the graph of who waits for whom.

use commtrace_analysis::findings::wait_graph::{Node, WaitGraph};
use commtrace_analysis::findings::{Column, Finding};
use commtrace_schemas::Site;
use serde_json::{Value, json};

use super::{Head, named};
use crate::units::count;

const MAX_COLUMNS: usize = 5;
const MAX_LINES: usize = 12;
const MAX_PROCESSES: usize = 4;

pub(super) fn finding(finding: &Finding) -> Value {
    // Culprits come first, and however many they are, the largest crowd is shown beside them.
    let mut columns = Vec::from_iter(&finding.columns);
    if let Some(rest) = columns.get_mut(MAX_COLUMNS - 1..) {
        rest.sort_by_key(|column| usize::MAX - column.ranks.len());
    }
    let column = |column: &Column| {
        json!({
            "ranks": named(&column.ranks),
            "is_culprit": column.ranks.first().is_some_and(|rank| finding.culprits.binary_search(rank).is_ok()),
            "before": column.before,
            "after": column.after,
            "then": column.then,
        })
    };
    json!({
        "kind": finding.kind,
        "severity": finding.severity,
        "is_suspected": finding.is_error() && !finding.is_proved(),
        "culprits": (!finding.culprits.is_empty()).then(|| named(&finding.culprits)),
        "site": finding.site.as_ref().map(Site::to_string),
        "message": finding.message,
        "details": Head::of(finding.details.iter(), MAX_LINES),
        "advice": finding.advice,
        "processes": Head::of(finding.processes.iter(), MAX_PROCESSES),
        "columns": Head::of(columns.into_iter().map(column), MAX_COLUMNS),
    })
}

pub(super) fn waits(graph: &WaitGraph, most: usize) -> Value {
    let node = |node: &Node| {
        let groups = match node.groups.len() {
            0 | 1 => node.groups.first().cloned(),
            many => Some(count(many, "group")),
        };
        json!({
            "depth": node.depth,
            "is_culprit": node.is_culprit,
            "ranks": named(&node.ranks),
            "count": node.ranks.len(),
            "first_rank": node.ranks.first(),
            "doing": node.doing,
            "site": node.site.as_ref().map(Site::to_string),
            "groups": groups,
        })
    };
    let edges = Vec::from_iter(graph.edges.iter().filter(|&&(from, to)| from.max(to) < most));
    json!({"nodes": Head::of(graph.nodes.iter().map(node), most), "edges": edges})
}
