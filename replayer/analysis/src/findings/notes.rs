//! What a trace lacks. A diagnosis without findings is a clean bill of health only if there is none of this.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_model::Job;
use commtrace_schemas::{EndState, Rank};

use super::case::Case;
use super::words;
use crate::summary::{by_ranks, caveats};

pub(super) fn unknown_ranks(job: &Job) -> Vec<Rank> {
    job.ranks.iter().filter(|history| history.end.state == EndState::Unknown).map(|history| history.rank).collect()
}

/// They begin with what is `missing`.
pub(super) fn of(case: Case<'_>, missing: &[String]) -> Vec<String> {
    let mut texts = Vec::new();
    for history in &case.job.ranks {
        if history.has_guessed_sources {
            texts.push((history.rank, "the senders for its receives from any source are guesses".to_owned()));
        }
    }
    let mut skipped = BTreeMap::<_, (Vec<Rank>, usize)>::new();
    for skip in &case.plan.skips {
        let (ranks, ops) = skipped.entry(&skip.reason).or_default();
        ranks.push(skip.participant.rank);
        *ops += skip.repeats;
    }
    let unchecked = skipped.iter().map(|(reason, (ranks, ops))| {
        format!("{}: {ops} op(s) could not be checked in full: {reason}", words::ranks(ranks))
    });
    let (others, told) = (caveats(case.job).into_iter().chain(by_ranks(texts)), BTreeSet::from_iter(missing));
    missing.iter().cloned().chain(others.filter(|note| !told.contains(note))).chain(unchecked).collect()
}
