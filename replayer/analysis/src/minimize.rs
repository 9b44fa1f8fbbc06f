//! Cuts a job down to the fewest ops that give the same finding.

use commtrace_model::Job;
use commtrace_schemas::Rank;
use commtrace_transform::shrink::shrink;

use crate::findings::{CheckOptions, Finding, Kind, Severity, check, check_briefly};

pub struct Minimized {
    pub job: Job,
    /// The first finding of the small job.
    pub finding: Finding,
    pub ops_before: usize,
}

/// What must not change.
#[derive(PartialEq)]
struct Symptom<'a> {
    kind: Kind,
    severity: Severity,
    culprits: &'a [Rank],
    line: Option<&'a str>,
}

impl<'a> Symptom<'a> {
    fn of(Finding { kind, severity, culprits, site, .. }: &'a Finding) -> Self {
        Self { kind: *kind, severity: *severity, culprits, line: site.as_ref().map(|site| &*site.line) }
    }
}

/// Shrinks a job around its first finding. There is nothing to do if it has none, or was only interrupted.
pub fn minimize(job: &Job, options: &CheckOptions) -> Option<Minimized> {
    // Values are judged over whole runs, and would mislead in what is left of one.
    let mut without_values = job.has_values().then(|| job.clone());
    without_values.iter_mut().flat_map(|job| &mut job.ranks).for_each(|it| it.data_mut().values = Default::default());
    let job = without_values.as_ref().unwrap_or(job);
    let (original, completes) = check_briefly(job, options, |_| true);
    let first = original.first().filter(|finding| finding.kind != Kind::Interrupted)?;
    let is_alike = |findings: &[Finding]| {
        let is_old = |new: &Finding| original.iter().any(|old| (old.kind, old.severity) == (new.kind, new.severity));
        findings.first().is_some_and(|new| Symptom::of(new) == Symptom::of(first)) && findings.iter().all(is_old)
    };
    // A replay of it must end or hang as one of the whole job does.
    let still_shows = |job: &Job| completes == check_briefly(job, options, is_alike).1;
    let is_blamed = |rank| first.culprits.is_empty() || first.culprits.binary_search(rank).is_ok();
    let focus = Vec::from_iter(first.parting().iter().filter(|(rank, _)| is_blamed(rank)).copied());
    let small = shrink(job, &focus, &still_shows);
    let finding = check(&small, options).findings.into_iter().next()?;
    Some(Minimized { job: small, finding, ops_before: job.op_count() })
}
