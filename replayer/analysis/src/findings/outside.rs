//! Hangs outside the ops: of a rank that never joins the job, and of ranks that all wait for something else.

use std::collections::BTreeMap;

use commtrace_model::History;
use commtrace_schemas::{EndState, Rank, Site};

use super::case::Case;
use super::{FaultIn, Finding, Kind, imported, stalls, words};

/// Enough to show a pattern, in a job of any size.
const MOST_PLACES: usize = 8;

/// For ranks that have made no call, while the others are stuck in the first that needs them.
pub(super) fn latecomers(case: Case<'_>) -> Option<Finding> {
    let ranks = &case.job.ranks;
    let is_absent = |history: &&History| history.calls.is_empty() && !history.is_resumed() && !history.is_cut_off;
    let (absent, present): (Vec<_>, Vec<_>) = ranks.iter().partition(is_absent);
    if absent.is_empty() || imported::is_imported(case) || absent.iter().any(|it| it.end.state == EndState::Died) {
        return None;
    }
    let first_meeting = |history: &&History| {
        let (call, has_all) = (*case.evidence.unfinished(history.rank).first()?, |pg_id| {
            case.job.groups[&pg_id].ranks.len() == ranks.len()
        });
        let is_first_op =
            || history.issues().next().is_some_and(|(first, _)| first.id == call) && !history.is_resumed();
        let has_met =
            || history.calls.creations.groups.iter().any(|&pg_id| has_all(pg_id) && case.job.runs_on_host(pg_id));
        (call.index() == 0
            || (is_first_op() && !has_met() && case.job.run.origin == commtrace_schemas::Origin::Recorded))
            .then_some((history.rank, call))
    };
    let spots = present.iter().map(first_meeting).collect::<Option<Vec<_>>>()?;
    let &stuck = spots.iter().find(|spot| case.evidence.is_stuck(spot.0, spot.1))?;
    let waiters =
        format!("{} {} in {}", words::ranks_at(&spots), words::verb("wait", spots.len()), case.what_and_where(stuck));
    let who = |ranks: &[Rank]| words::capital(words::ranks(ranks));
    let (known, unknown): (Vec<&History>, Vec<_>) = absent.iter().partition(|history| history.has_stall());
    let finding = if let Some(first) = known.first() {
        let (culprits, frames) = (Vec::from_iter(absent.iter().map(|history| history.rank)), stalls::standing(first));
        let site = Site::of(frames.iter().copied());
        let place = site.as_ref().map_or_else(String::new, |site| format!(" Rank {} is at {site}.", first.rank));
        let message = format!("{} never came to init_process_group.{place}", who(&culprits));
        let details = words::stack("stack", &frames).into_iter().chain([waiters]).collect();
        Finding { site, details, ..Finding::new(Kind::RankStalled, culprits, message).proved_if(unknown.is_empty()) }
    } else {
        // Where most are missing, their shards are more likely on other hosts' disks.
        let culprits =
            Vec::from_iter(unknown.iter().map(|history| history.rank).filter(|_| unknown.len() <= present.len()));
        culprits.first()?;
        let message = format!("{} left no shard, and so most likely never came to init_process_group.", who(&culprits));
        let advice = "Read the log of these ranks. If their shards are on other hosts, copy them here and check again.";
        Finding { advice, details: vec![waiters], ..Finding::new(Kind::UnexplainedHang, culprits, message) }
    };
    Some(finding)
}

/// For a job in which no rank is in an op, and none has done anything for `quiet_ns`. A few that stand apart from the rest
/// are likely what those wait for.
pub(super) fn all_quiet(case: Case<'_>, quiet_ns: u64) -> Finding {
    let mut by_site = BTreeMap::<_, Vec<Rank>>::new();
    for history in case.job.ranks.iter().filter(|history| history.end.state != EndState::Finished) {
        by_site.entry(Site::of(stalls::standing(history))).or_default().push(history.rank);
    }
    let mut places = Vec::from_iter(by_site);
    places.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
    let ((_, most), rest) = places.split_last().expect("a quiet job has ranks");
    let has_finished = most.len() + rest.iter().map(|(_, ranks)| ranks.len()).sum::<usize>() < case.job.ranks.len();
    let mut apart = Vec::from_iter(rest.iter().flat_map(|(_, ranks)| ranks).copied());
    if apart.len() >= most.len() {
        apart.clear();
    } else if apart.is_empty() && has_finished {
        apart.clone_from(most);
    }
    let message = format!(
        "No rank is in an op, and none has used the CPU or done I/O for {}. They wait for something else, such as a key \
         in the store or a lock.",
        words::duration(quiet_ns)
    );
    let place = |(site, ranks): &(Option<Site>, Vec<Rank>)| {
        Some(format!("{} {} at {}", words::ranks(ranks), words::verb("stand", ranks.len()), site.as_ref()?))
    };
    let mut details = Vec::from_iter(places.iter().filter_map(place).take(MOST_PLACES));
    details.extend(words::stack(
        &format!("rank {}'s stack", places[0].1[0]),
        &stalls::standing(case.job.rank(places[0].1[0])),
    ));
    let fault_in = if apart.is_empty() { FaultIn::Code } else { FaultIn::Unknown };
    let finding = Finding::new(Kind::RankStalled, apart, message).proved_if(rest.is_empty() && !has_finished);
    Finding { site: places[0].0.clone(), details, fault_in, ..finding }
}
