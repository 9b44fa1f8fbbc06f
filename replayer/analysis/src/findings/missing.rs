//! The evidence that a trace was meant to hold and does not. Without it, to find no error is no verdict.
//!
//! What was left out on purpose is not missing: a range of steps, a ring's oldest records, the ranks that nobody
//! profiled, and whatever a source never has.

use std::collections::BTreeSet;

use commtrace_model::{History, Job};
use commtrace_schemas::EndState;

use super::case::Case;
use super::telling::{NO_FILE, loss_words};
use crate::count;
use crate::summary::{by_ranks, unknown_end};

pub(super) fn of(case: Case<'_>, ops: usize) -> Vec<String> {
    let (job, mut texts) = (case.job, Vec::new());
    for history in &job.ranks {
        let losses = history.notes.iter().filter(|note| loss_words(note).is_some()).cloned();
        let end = lacks_end(job, history).then(|| unknown_end(history)).flatten();
        texts.extend(losses.chain(end).map(|text| (history.rank, text)));
    }
    let used = case.plan.skips.iter().map(|skip| case.shape(skip.participant).key.pg_id);
    let undefined = BTreeSet::from_iter(used.filter(|pg_id| !job.groups.contains_key(pg_id))).len();
    let unseated = job.groups.values().filter(|group| group.guessed && group.comm_id.is_some()).count();
    let of_job = [
        (ops == 0).then(|| "the trace holds no ops, so there was nothing to check".to_owned()),
        (undefined > 0).then(|| format!("the trace lacks the members of {} with ops", count(undefined, "group"))),
        (unseated > 0).then(|| format!("not all members of {} were recorded", count(unseated, "NCCL communicator"))),
    ];
    of_job.into_iter().flatten().chain(by_ranks(texts)).collect()
}

/// Whether a rank's records stop, or never begin, though they were meant to go on.
fn lacks_end(job: &Job, history: &History) -> bool {
    // People profile a few ranks, while the Flight Recorder dumps them all.
    let is_profile = job.run.imported_from.as_deref().is_some_and(|format| format != "flight-recorder");
    let was_not_profiled = is_profile && history.end.reason.as_deref() == Some(NO_FILE);
    history.end.state == EndState::Unknown && !history.end.is_end_of_range() && !was_not_profiled
}
