//! The diagnosis: what is wrong with a job, root cause first.
//!
//! [`check`] asks five questions. Each is put only about what the ones before it have left unexplained.
//!
//! 1. Do the ranks disagree on their groups (`creation`), or on an op (`disagreement`)? This needs only the plan's
//!    matched ops, so it is answered for a job that finished too. [`commtrace_model::align`] finds where an op was skipped.
//! 2. Do ranks wait for each other (`lazy_init`, `deadlock`)? The plan runs without data, past whatever the trace
//!    proves to have completed (`evidence`), and the ranks that are left waiting form a graph (`waits`).
//! 3. Whose fault is that? A hidden exception (`exceptions`) or a race (`threads`) says so, or else who first left its own
//!    pattern (`habit`). That also finds the ranks that are out of step and run on. Without a past, the vote stands.
//! 4. Did a rank die, stall or get interrupted (`endings`)? Chains of waits are followed to their roots. In a live job
//!    they are no error before the hang timeout (`pause`), and a wait for work is none at all (`idle`).
//!    Where all came to an op that hung, NCCL's counters and the hosts' health may say whose fault it is (`links`).
//! 5. What passed here and can fail elsewhere (`hazards`)?
//!
//! Apart from those, it asks of a trace with fingerprints where the numbers went wrong (`data`).

mod case;
mod columns;
mod creation;
mod custom_hang;
mod data;
mod deadlock;
mod deaths;
mod disagreement;
mod endings;
mod evidence;
mod exceptions;
mod finding;
mod graph_modes;
mod group_order;
mod habit;
mod hazards;
mod idle;
mod imported;
mod lazy_init;
mod links;
pub mod live;
mod missing;
mod notes;
mod outside;
mod pause;
mod stalls;
mod symbol;
pub mod telling;
mod threads;
mod unseen;
mod vote;
pub mod wait_graph;
mod waits;
pub(crate) mod words;

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::time::Duration;

use case::Case;
use commtrace_model::{Job, Options, Outcome, Plan, Selection, StepRange, simulate_past};
use commtrace_schemas::{OpKey, PgId, Rank};
use evidence::Evidence;
pub use finding::{Cell, Column, Confidence, FaultIn, Finding, Kind, Placement, Severity, WrongOp};
pub use links::{StuckAt, StuckLink};
use pause::Patience;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use waits::Waits;

#[derive(Clone, Copy, Debug, Default)]
pub struct CheckOptions {
    /// Warns of what ROCm rejects, also if the trace is from another platform.
    pub rocm: bool,
    /// How long a wait in a live job must last to be a hang, whatever the trace says.
    pub hang_timeout: Option<Duration>,
    /// Also judges the values that ops carried. Those who ask whether a job can go on have no use for that.
    pub data: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    /// Errors before warnings, and root causes first.
    pub findings: Vec<Finding>,
    /// What the trace lacks, and so what the diagnosis cannot vouch for.
    pub notes: Vec<String>,
    /// Those of the notes that tell of evidence which the trace was meant to hold.
    pub missing: Vec<String>,
    /// The ranks of which the trace does not say how they ended.
    pub unknown_ranks: Vec<Rank>,
    /// How many ops were checked, over all ranks.
    pub ops: usize,
    /// Whether every rank ran to its end.
    pub finished: bool,
}

impl Diagnosis {
    pub fn has_error(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }

    /// Whether it has no error to report, and too little evidence to say that there is none.
    pub fn is_inconclusive(&self) -> bool {
        !self.has_error() && !self.missing.is_empty()
    }

    /// Whether the trace stops before the job's end, through no fault that it shows.
    pub fn is_interrupted(&self) -> bool {
        !self.has_error() && (!self.finished || self.findings.iter().any(|finding| finding.kind == Kind::Interrupted))
    }

    /// The hosts of the ranks that are to blame for an error or that straggle, each once, unless the code is at fault.
    pub fn hosts(&self) -> Vec<&str> {
        let blaming = self.findings.iter().filter(|finding| finding.is_error() || finding.kind == Kind::Straggler);
        let blaming = blaming.filter(|finding| finding.fault_in != FaultIn::Code);
        let hosts = blaming.flat_map(|finding| &finding.processes).filter_map(|process| process.host.as_deref());
        let mut seen = FxHashSet::default();
        hosts.filter(|&host| seen.insert(host)).collect()
    }
}

pub fn check(job: &Job, options: &CheckOptions) -> Diagnosis {
    check_selected(job, options, Selection::distinct(job, StepRange::default()))
}

/// As [`check`], with other calls matched and simulated than just those that are no repeats. The result is the same.
pub fn check_selected(job: &Job, options: &CheckOptions, selection: Selection) -> Diagnosis {
    with_case(job, selection, |case| {
        let mut findings = find(case, options);
        links::remark(case, &mut findings);
        let (of_data, data_notes) = if options.data { data::find(case) } else { Default::default() };
        // Wrong numbers make ranks die and branch apart, unless it is the ranks' ops that made them wrong.
        let at = if findings.iter().any(data::spoils_data) { findings.len() } else { 0 };
        findings.splice(at..at, of_data);
        findings.sort_by_key(|finding| finding.severity);
        for finding in &mut findings {
            finding.processes = finding.culprits.iter().map(|&rank| case.placement(rank)).collect();
            finding.columns = columns::of(case, finding);
            exceptions::remark(case, finding);
            idle::remark(case, finding);
        }
        let ops = job.op_count();
        let missing = missing::of(case, ops);
        let (notes, unknown_ranks) = ([notes::of(case, &missing), data_notes].concat(), notes::unknown_ranks(job));
        Diagnosis { findings, notes, missing, unknown_ranks, ops, finished: job.finished() }
    })
}

/// The findings without their tables. If they are `wanted`, also whether the job runs to its end in the model.
pub(crate) fn check_briefly(
    job: &Job,
    options: &CheckOptions,
    wanted: impl Fn(&[Finding]) -> bool,
) -> (Vec<Finding>, Option<bool>) {
    with_case(job, Selection::distinct(job, StepRange::default()), |case| {
        let findings = find(case, options);
        let completes = wanted(&findings).then(|| case.unaided().completed);
        (findings, completes)
    })
}

fn with_case<T>(job: &Job, selection: Selection, work: impl FnOnce(Case<'_>) -> T) -> T {
    let (plan, evidence) =
        rayon::join(|| Plan::for_simulation_of(job, &Options::default(), selection), || Evidence::of(job));
    work(Case { job, plan: &plan, evidence: &evidence, memo: &Default::default() })
}

/// Where the real run was left. Evidence only lets more pass, so a plan that ends without it needs none.
fn outcome(case: Case<'_>) -> Cow<'_, Outcome> {
    match case.job.finished() && case.unaided().completed {
        true => Cow::Borrowed(case.unaided()),
        false => Cow::Owned(simulate_past(case.plan, case.evidence)),
    }
}

fn find(case: Case<'_>, options: &CheckOptions) -> Vec<Finding> {
    let (outcome, hazards) = rayon::join(|| outcome(case), || hazards::of_single_ranks(case, options));
    let all_blocked = threads::at_work(case, if imported::trusts_blocked(case) { &outcome.all_blocked } else { &[] });
    let waits = Waits::new(case, &all_blocked);

    let mut explained = imported::guessed_groups(case);
    let mut findings: Vec<Finding> = creation::find(case, &waits, &mut explained);
    findings.extend(graph_modes::find(case, &waits, &mut explained));
    let mut faults = lazy_init::find(case, &waits, &mut explained);
    faults.extend(deadlock::of_lone_messages(case, &waits, &mut explained));
    faults.extend(disagreement::find(case, &mut explained));
    faults.extend(deadlock::cycles(case, &waits, &explained));
    faults.sort_by_cached_key(|finding| case.moment(&finding.anchors));
    for fault in &mut faults {
        fault.called_from = case.called_from(fault);
    }
    let mut warnings = Vec::<Finding>::new();
    if let Some(cause) = exceptions::caught_in_creation(case).or_else(|| exceptions::hidden(case, &faults)) {
        findings = vec![cause];
    } else if findings.is_empty() && !faults.iter().any(threads::is_race) {
        let races = Some(threads::silent_races(case)).filter(|races| !races.is_empty());
        let judged = races.unwrap_or_else(|| habit::judge(case, &waits, faults));
        (findings, warnings) = judged.into_iter().partition(Finding::is_error);
    } else {
        findings.extend(faults);
    }
    let hang_timeout_ns = options.hang_timeout.map(|it| u64::try_from(it.as_nanos()).unwrap_or(u64::MAX));
    findings.extend(endings::find(
        case,
        &waits,
        &outcome.order,
        Patience { case, hang_timeout_ns },
        !findings.is_empty(),
    ));
    findings.extend(warnings);
    findings.extend(if findings.iter().any(Finding::is_error) { hazards } else { hazards::all(case, hazards) });
    unseen::vet(case, &mut findings);
    imported::vet(case, &mut findings);
    findings.sort_by_key(|finding| (finding.severity, finding.kind == Kind::Interrupted));

    fold(findings, imported::is_imported(case))
}

/// The groups whose ranks are out of step for a reason that has been reported. All else that is wrong there follows.
type Explained = FxHashSet<PgId>;

/// Joins the findings that differ only in their ranks or their step, as one bug in many groups does.
fn fold(findings: Vec<Finding>, is_imported: bool) -> Vec<Finding> {
    let (mut folded, mut places) = (Vec::<(Finding, Vec<Rank>)>::new(), FxHashMap::default());
    for finding in findings {
        // Without a line to go by, errors are the same only if they are about the same collective of their groups.
        let op = |key: OpKey| (key.seq, key.is_p2p.then_some(folded.len()));
        // A dump may hold nothing of a stalled rank, and then nothing tells two such ranks apart.
        let is_about_op = finding.is_error() && !(is_imported && finding.kind == Kind::RankStalled);
        let op = finding.key.filter(|_| finding.site.is_none() && is_about_op).map(op);
        match places.entry((finding.kind, finding.severity, finding.site.clone(), op)) {
            Entry::Occupied(place) => {
                let (first, others): &mut (Finding, Vec<_>) = &mut folded[*place.get()];
                if finding.culprits.iter().any(|rank| first.culprits.binary_search(rank).is_err()) {
                    first.confidence = first.confidence.min(finding.confidence);
                }
                others.extend(finding.culprits);
            }
            Entry::Vacant(place) => {
                place.insert(folded.len());
                folded.push((finding, Vec::new()));
            }
        }
    }
    let join = |(mut finding, mut others): (Finding, Vec<Rank>)| {
        others.sort_unstable();
        others.dedup();
        others.retain(|rank| finding.culprits.binary_search(rank).is_err());
        if !others.is_empty() {
            finding.message += &format!(" The same goes for {}.", words::ranks(&others));
            finding.culprits.extend(others);
            finding.culprits.sort_unstable();
        }
        finding
    };
    folded.into_iter().map(join).collect()
}
