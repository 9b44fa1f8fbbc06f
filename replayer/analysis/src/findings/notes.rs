//! What a trace lacks. A diagnosis without findings is a clean bill of health only if there is none of this.

use std::collections::BTreeMap;

use commtrace_plan::Job;
use commtrace_schemas::{EndState, Rank};

use super::case::Case;
use super::words;
use crate::summary::{by_ranks, caveats};

pub(super) fn unknown_ranks(job: &Job) -> Vec<Rank> {
    job.ranks.iter().filter(|history| history.end.state == EndState::Unknown).map(|history| history.rank).collect()
}

pub(super) fn of(case: Case<'_>, ops: usize) -> Vec<String> {
    let mut texts = Vec::new();
    for history in &case.job.ranks {
        if history.end.state == EndState::Unknown && history.end.reason.is_none() {
            texts.push((history.rank, "how it ended is unknown".to_owned()));
        }
        if !history.guessed_sources.is_empty() {
            texts.push((history.rank, "the senders for its receives from any source are guesses".to_owned()));
        }
    }
    let mut skipped = BTreeMap::<_, Vec<Rank>>::new();
    case.plan.skips.iter().for_each(|skip| skipped.entry(&skip.reason).or_default().push(skip.seat.rank));
    let unchecked = skipped.iter().map(|(reason, ranks)| {
        format!("{}: {} op(s) could not be checked in full: {reason}", words::ranks(ranks), ranks.len())
    });
    let empty = (ops == 0).then(|| "the trace holds no ops, so there was nothing to check".to_owned());
    empty.into_iter().chain(caveats(case.job)).chain(by_ranks(texts)).chain(unchecked).collect()
}
