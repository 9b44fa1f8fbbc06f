//! A comparison as JUnit XML: a test case for each gate.

use commtrace_analysis::compare::{Comparison, Verdict};

use super::words::{cause, measure};
use crate::plain;

struct Case {
    name: String,
    /// `failure` or `skipped`, unless it passed.
    outcome: Option<&'static str>,
    message: String,
    details: Vec<String>,
}

/// An inconclusive gate is a skipped test, or a failed one if the comparison is strict.
pub fn junit(name: &str, comparison: &Comparison) -> String {
    let doubt = if comparison.strict_failures.is_some() { "failure" } else { "skipped" };
    let gates = comparison.measures.iter().enumerate().filter_map(|(index, gate)| {
        let outcome = match gate.verdict? {
            Verdict::Regression => Some("failure"),
            Verdict::Inconclusive => Some(doubt),
            Verdict::Same | Verdict::Improvement => None,
        };
        let details = comparison.causes.iter().filter(|_| index == 0).map(|it| cause(comparison, it)).collect();
        Some(Case {
            name: gate.name(),
            outcome,
            message: format!("{}: {}", gate.verdict?.name(), measure(gate)),
            details,
        })
    });
    let unfit = comparison.strict_failures.iter().flatten().any(|why| comparison.warnings.contains(why));
    let runs = Case {
        name: "the runs are sound".to_owned(),
        outcome: (unfit || comparison.is_at_fault()).then_some("failure"),
        message: comparison.warnings.join("; "),
        details: Vec::new(),
    };
    let (cases, name) = (Vec::from_iter(gates.chain([runs])), escape(name));
    let with = |outcome| cases.iter().filter(|case| case.outcome == Some(outcome)).count();
    let counts = format!(r#"name="{name}" tests="{}" failures="{}" errors="0""#, cases.len(), with("failure"));
    let body = String::from_iter(cases.iter().map(|case| test_case(&name, case)));
    let suite = format!("  <testsuite {counts} skipped=\"{}\" time=\"0\">\n{body}  </testsuite>\n", with("skipped"));
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n{suite}</testsuites>\n")
}

fn test_case(class: &str, Case { name, outcome, message, details }: &Case) -> String {
    let text = Vec::from_iter([message].into_iter().chain(details).map(|line| escape(line))).join("\n");
    let inner = match outcome {
        Some(tag) => format!(r#"<{tag} message="{}">{text}</{tag}>"#, escape(message)),
        None => format!("<system-out>{text}</system-out>"),
    };
    format!(
        "    <testcase classname=\"{class}\" name=\"{}\" time=\"0\">\n      {inner}\n    </testcase>\n",
        escape(name)
    )
}

/// XML has no way to write most control characters, or the last two of the basic plane.
fn escape(text: &str) -> String {
    let text = plain(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
