//! Tells the ranks that a trace lacks from those that did nothing.

use commtrace_schemas::{EndState, Origin, Rank, Record, Trace};
use rayon::prelude::*;

use super::survey::Survey;

/// The ranks of which the trace holds nothing, in order.
///
/// In text, a rank without a line has finished. That is also how one writes a rank that idles, or that skips its only
/// op. So such ranks count only if an op needs one of them, and if they are most of the world or `is_asked` says so.
pub fn missing_ranks(trace: &Trace, is_asked: bool) -> Vec<Rank> {
    if trace.run.thinned {
        return Vec::new();
    }
    let world = trace.run.world_size;
    let silent: Vec<_> = (0..world).into_par_iter().filter_map(|rank| silent_end(trace, Rank(rank))).collect();
    let has_finished = |rank: &Rank| silent.binary_search(&(*rank, EndState::Finished)).is_ok();
    let are_needed = || {
        Survey::of(trace).groups.values().any(|usage| {
            let in_collectives = !usage.collectives.is_empty() && usage.group.ranks.iter().any(has_finished);
            in_collectives || usage.links.iter().flatten().any(has_finished)
        })
    };
    let count_too = silent.iter().any(|&(_, state)| state == EndState::Finished)
        && (is_asked || trace.run.origin == Origin::Recorded || silent.len() * 2 > world as usize)
        && are_needed();
    let is_missing = |state| state == EndState::Unknown || (count_too && state == EndState::Finished);
    silent.iter().filter(|&&(_, state)| is_missing(state)).map(|&(rank, _)| rank).collect()
}

/// How a rank ended, if that is all that is known of it.
fn silent_end(trace: &Trace, rank: Rank) -> Option<(Rank, EndState)> {
    match trace.is_silent(rank).then(|| trace.read_rank(rank))?.pop()?.record {
        Record::End(end) => Some((rank, end.state)),
        _ => None,
    }
}
