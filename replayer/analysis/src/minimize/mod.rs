//! Cuts a trace down to the fewest ops that give the same finding.
//!
//! This is delta debugging: drop half of the pieces, then a quarter, and so on down to single ones, and keep each cut
//! after which `check` still says the same. A piece spans all ranks, as one collective does, so that a cut seldom makes
//! a fault of its own. No single piece can be dropped from the result.

mod pieces;
mod source;

use commtrace_plan::{Job, Options, Plan, simulate};
use commtrace_schemas::{Rank, Trace};
use pieces::Piece;
use source::Source;

use crate::findings::{CheckOptions, Finding, Kind, Severity, check};

pub struct Minimized {
    pub trace: Trace,
    /// The first finding of the small trace.
    pub finding: Finding,
    pub ops_before: usize,
    pub ops_after: usize,
}

/// What must not change.
#[derive(PartialEq)]
struct Symptom {
    kind: Kind,
    severity: Severity,
    culprits: Vec<Rank>,
    site: Option<String>,
    /// Whether a replay ends.
    completes: bool,
}

/// Shrinks a trace around its first finding. There is nothing to do if it has none, or was only interrupted.
pub fn minimize(trace: &Trace, options: &CheckOptions) -> Option<Minimized> {
    let job = Job::of(trace);
    let original = check(&job, options);
    let wanted = symptom(&job, original.findings.first().filter(|finding| finding.kind != Kind::Interrupted)?);
    let still_shows = |trace: &Trace| {
        let job = Job::of(trace);
        let findings = check(&job, options).findings;
        let is_old = |finding: &Finding| {
            let alike = |old: &Finding| old.kind == finding.kind && old.severity == finding.severity;
            original.findings.iter().any(alike)
        };
        findings.iter().all(is_old) && findings.first().is_some_and(|first| symptom(&job, first) == wanted)
    };

    let mut small = shrink(trace, pieces::by_meeting, &still_shows);
    // After a skipped op, the ops that meet are not the ones that belong together.
    for cut in [pieces::by_line, pieces::by_meeting, pieces::of_context, pieces::by_meeting] {
        small = shrink(&small, cut, &still_shows);
    }
    let diagnosis = check(&Job::of(&small), options);
    let finding = diagnosis.findings.into_iter().next()?;
    Some(Minimized { trace: small, finding, ops_before: original.ops, ops_after: diagnosis.ops })
}

fn symptom(job: &Job, finding: &Finding) -> Symptom {
    let Finding { kind, severity, culprits, .. } = finding.clone();
    Symptom {
        kind,
        severity,
        culprits,
        site: finding.line(),
        completes: simulate(&Plan::for_simulation(job, &Options::default())).completed,
    }
}

fn shrink(trace: &Trace, cut: fn(&Source) -> Vec<Piece>, still_shows: &impl Fn(&Trace) -> bool) -> Trace {
    let source = Source::read(trace);
    let pieces = cut(&source);
    let kept = fewest(pieces.iter().collect(), |kept| still_shows(&source.keeping(&pieces, kept)));
    source.keeping(&pieces, &kept)
}

/// A subset of `items` that passes, and from which no single item can be dropped.
fn fewest<T: Copy>(mut items: Vec<T>, passes: impl Fn(&[T]) -> bool) -> Vec<T> {
    let mut chunk = items.len().max(1);
    loop {
        let (before, mut start) = (items.len(), 0);
        while start < items.len() {
            let rest = [&items[..start], &items[items.len().min(start + chunk)..]].concat();
            if passes(&rest) { items = rest } else { start += chunk }
        }
        if chunk == 1 && items.len() == before {
            return items;
        }
        chunk = chunk.div_ceil(2);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn keeps_just_the_items_that_matter() {
        let passes = |items: &[u32]| items.contains(&17) && items.contains(&940);
        assert_eq!(super::fewest((0..1000).collect(), passes), [17, 940]);
    }
}
