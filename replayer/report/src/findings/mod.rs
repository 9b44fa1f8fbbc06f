//! A diagnosis as text.

mod side_by_side;

use std::collections::BTreeSet;

use commtrace_analysis::findings::{Diagnosis, FaultIn, Finding, Placement, Severity};
use commtrace_model::Job;

use crate::plain;
use crate::units::count;

/// The most findings, and the most culprits of one finding, that are spelled out.
const SHOWN: usize = 6;
const CALLERS: usize = 3;
const WIDTH: usize = 100;
pub const NO_VERDICT: &str = "no verdict, since evidence is missing";

pub fn text(job: &Job, diagnosis: &Diagnosis) -> String {
    let mut blocks: Vec<_> =
        diagnosis.findings.iter().take(SHOWN).enumerate().map(|(at, f)| finding(f, at == 0)).collect();
    if let Some(hidden @ 1..) = diagnosis.findings.len().checked_sub(SHOWN) {
        blocks.push(format!("`check --json` has {} more.\n", count(hidden, "finding")));
    }
    let is_missing = BTreeSet::from_iter(&diagnosis.missing);
    let notes = diagnosis.notes.iter().filter(|note| !is_missing.contains(note));
    let notes = notes.map(|note| paragraph("note: ", "      ", note));
    let missing = diagnosis.missing.iter().map(|text| paragraph("missing: ", "         ", text));
    blocks.push(notes.chain(missing).chain([verdict(job, diagnosis)]).collect());
    blocks.join("\n")
}

fn finding(finding: &Finding, with_ops: bool) -> String {
    let severity = if finding.severity == Severity::Error { "error" } else { "warning" };
    let mut title = format!("{severity}: {}", finding.kind);
    match finding.culprits[..] {
        [] => {}
        [rank] => title += &format!(" on rank {rank}"),
        _ => title += &format!(" on ranks {}", crate::ranks(&finding.culprits)),
    }
    title.extend(finding.site.iter().map(|site| format!(" at {site}")));

    let mut text = paragraph("", "  ", &title) + &paragraph("  ", "  ", &finding.message);
    let callers = Vec::from_iter(finding.called_from.iter().take(CALLERS).map(String::as_str));
    text.extend(
        (!callers.is_empty()).then(|| paragraph("  - ", "    ", &format!("called from {}", callers.join(", from ")))),
    );
    let places: Vec<_> = finding.processes.iter().filter_map(placement).collect();
    let more = (places.len() > SHOWN).then(|| format!("{} more, which --json lists", places.len() - SHOWN));
    for line in finding.details.iter().chain(places.iter().take(SHOWN)).chain(&more) {
        text += &paragraph("  - ", "    ", line);
    }
    text.extend(finding.is_error().then(|| paragraph("  - ", "    ", &certainty(finding))));
    if with_ops && finding.columns.len() > 1 {
        text += &format!("\n{}\n", side_by_side::table(&finding.columns));
    }
    text + &paragraph("  Try: ", "       ", finding.advice)
}

fn certainty(finding: &Finding) -> String {
    let fault = match finding.fault_in {
        FaultIn::Code => "the fault is in the code",
        FaultIn::Host => "the fault is in the host",
        FaultIn::Unknown => "the fault may be in the code or the host",
    };
    format!("{}; {fault}", if finding.is_proved() { "proved" } else { "suspected, not proved" })
}

/// `rank 2 ran on node-7, GPU 2 (GPU-5f…), pid 4242`.
fn placement(process: &Placement) -> Option<String> {
    let uuid = process.gpu_uuid.as_ref().map_or_else(String::new, |uuid| format!(" ({uuid})"));
    let gpu = process.gpu.map(|index| format!("GPU {index}{uuid}"));
    let parts = [process.host.clone(), gpu, process.pid.map(|pid| format!("pid {pid}"))];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    (!parts.is_empty()).then(|| format!("rank {} ran on {}", process.rank, parts.join(", ")))
}

fn verdict(job: &Job, diagnosis: &Diagnosis) -> String {
    let errors = diagnosis.findings.iter().filter(|finding| finding.is_error()).count();
    let found = match (errors, diagnosis.findings.len() - errors) {
        (0, 0) if diagnosis.is_inconclusive() => NO_VERDICT.to_owned(),
        (0, warnings) if diagnosis.is_inconclusive() => format!("{}, and {NO_VERDICT}", count(warnings, "warning")),
        (0, 0) if diagnosis.notes.is_empty() => "no findings".to_owned(),
        (0, 0) => "no findings in what the trace holds, but see the notes".to_owned(),
        (errors, warnings) => format!("{}, {}", count(errors, "error"), count(warnings, "warning")),
    };
    format!("Checked {} of {}: {found}.\n", count(diagnosis.ops, "op"), count(job.ranks.len(), "rank"))
}

/// Wraps at spaces only, so that a file and its line stay in one piece for grep and for a terminal's links.
pub(crate) fn paragraph(first_indent: &str, indent: &str, text: &str) -> String {
    let options = textwrap::Options::new(WIDTH).initial_indent(first_indent).subsequent_indent(indent);
    textwrap::fill(&plain(text), options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"
}
