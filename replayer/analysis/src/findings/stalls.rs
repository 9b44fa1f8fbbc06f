//! A job that hung although its ranks agree and form no cycle: `rank_stalled` and `unexplained_hang`.

use commtrace_model::{Action, Blocked, CallId, History, MatchedOpId, custom};
use commtrace_schemas::{EndState, Frame, Handling, Rank, Site, ThreadId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::case::{Case, Spot};
use super::waits::{Waits, waiting};
use super::{Finding, Kind, custom_hang, imported, words};

/// The job's own frames at which a thread stood still, or those of another thread if the rank saved none of it.
pub(super) fn saved_frames(history: &History, wanted: ThreadId) -> Vec<&Frame> {
    let threads = history.stall.iter().flat_map(|stall| &*stall.threads);
    let threads = threads.filter(|it| it.thread.is_none_or(|id| id == wanted || !history.background.contains(&id)));
    let nearest = threads.min_by_key(|thread| (thread.thread != Some(wanted), thread.thread.is_none()));
    nearest.map_or_else(Vec::new, |thread| Frame::outside_runtime(&thread.frames).collect())
}

/// Those of the thread that does the job's work.
pub(super) fn standing(history: &History) -> Vec<&Frame> {
    saved_frames(history, history.head_of(history.work_lane()))
}

/// `rank_stalled`, for a rank that is in no op. `awaited` is where others wait for it, if they do.
pub(super) fn stalled(case: Case<'_>, rank: Rank, awaited: Option<&Blocked>) -> Finding {
    let history = case.job.rank(rank);
    let frames = standing(history);
    let last = case.last_issue(rank);
    let still_ns = history.stall.as_ref().and_then(|stall| history.end_ns?.checked_sub(stall.since_ns));

    let site = Site::of(frames.iter().copied());
    let place = site.as_ref().map_or_else(String::new, |site| format!(" at {site}"));
    let time = still_ns.map_or_else(String::new, |ns| format!(" for {}", words::duration(ns)));
    let mut message = format!("Rank {rank} stood still outside communication{place}{time}.");
    let no_op =
        || if imported::is_imported(case) { " Its file holds no op.".to_owned() } else { words::no_op(history) };
    message += &last.map_or_else(no_op, |op| format!(" Its last op was {}.", case.what_and_where(op)));
    let awaited = awaited.and_then(|blocked| waiting(blocked).first().copied());
    let mut finding = Finding::new(Kind::RankStalled, [rank], message);
    finding.key = awaited.or(last).and_then(|spot| case.key(spot));
    finding.site = site.or_else(|| case.site(last?));
    finding.details.extend(words::stack("stack", &frames));
    let has_ended = |(before, _, it): &(CallId, _, Handling)| {
        it.ended && last.is_some_and(|last| *before > last.1 && it.thread == history.head_of(case.call(last).lane()))
    };
    finding
        .details
        .extend(history.handling.iter().any(has_ended).then(|| "the thread that issued it has ended".to_owned()));
    finding
}

/// `rank_stalled`, for a rank whose whole process is stopped, in an op or outside one.
pub(super) fn frozen(case: Case<'_>, rank: Rank) -> Option<Finding> {
    let time = words::duration(case.evidence.frozen_ns(rank)?);
    let message = format!("Rank {rank}'s process exists, and none of its threads has run for {time}.");
    let advice = "Look for a SIGSTOP, a debugger, a frozen cgroup or a host that is swapping.";
    let finding = Finding { advice, ..Finding::new(Kind::RankStalled, [rank], message) };
    Some(case.last_issue(rank).into_iter().fold(finding, |finding, last| case.about(last, finding)))
}

/// `missing_op`, for a rank that is busy on other groups and never comes to this one.
pub(super) fn busy_elsewhere(case: Case<'_>, rank: Rank, blocked: &Blocked) -> Option<Finding> {
    let (history, &op) = (case.job.rank(rank), waiting(blocked).first()?);
    let (_, last) = case.last_issue(rank).filter(|_| history.end.state == EndState::Running)?;
    // It has issued an op in the later half of the wait.
    if case.evidence.age_ns(rank, last)? >= case.evidence.age_ns(op.0, op.1)? / 2 {
        return None;
    }
    let (missed, latest) = (case.what_and_where(op), case.what_and_where((rank, last)));
    let message = format!("Rank {rank} never came to {missed}, and went on with other ops, lately {latest}.");
    Some(case.about(op, Finding::new(Kind::MissingOp, [rank], message)))
}

/// `unexplained_hang`, for ranks that wait for others of which the trace says too little.
pub(super) fn behind_unknown(case: Case<'_>, unknown: &[Rank], blocked: &Blocked) -> Finding {
    let message = format!(
        "The job hung waiting for {}, and what happened there is unknown: those records are missing or stop early.",
        words::ranks(unknown)
    );
    let advice = match imported::is_imported(case) {
        true => {
            "Look at those ranks first: one that is dead or frozen writes no dump. If there are more files, add them."
        }
        false => "Copy the missing shards from their hosts into this folder, and check again.",
    };
    let finding = Finding { advice, ..Finding::new(Kind::UnexplainedHang, [], message) };
    waiting(blocked).first().iter().fold(finding, |finding, &&spot| case.about(spot, finding))
}

/// For each rank that has one, the first call that it was stuck in although all its partners had come, with that call's
/// turn in `order`.
pub(super) fn needless_waits(case: Case<'_>, waits: &Waits<'_>, order: &[MatchedOpId]) -> Vec<(usize, Spot)> {
    let blocked: FxHashSet<_> = waits.all_blocked.iter().flat_map(waiting).collect();
    let (held, mut turns) = (FxHashSet::from_iter(blocked.iter().map(|spot| spot.0)), None);
    let mut first = |rank: Rank| {
        let mut calls = case.evidence.unfinished(rank).iter().copied();
        calls.find_map(|call| {
            // The host comes back from all its waits together, as from DDP's, so the earlier ones may well be over.
            let may_be_over = held.contains(&rank) && case.job.is_on_host(case.call((rank, call)));
            if blocked.contains(&(rank, call)) || may_be_over || !case.evidence.is_stuck(rank, call) {
                return None;
            } else if let Action::NewGroup = case.call((rank, call)).action() {
                return Some((0, (rank, call)));
            }
            let turns = turns.get_or_insert_with(|| order.iter().zip(1..).collect::<FxHashMap<_, usize>>());
            let turn = case
                .matched_ops((rank, call))
                .map(|matched| turns.get(&matched.id).copied())
                .collect::<Option<Vec<_>>>()?;
            Some((turn.into_iter().max()?, (rank, call)))
        })
    };
    let unfinished = case.job.ranks.iter().filter(|history| history.end.state != EndState::Finished);
    unfinished.filter_map(|history| first(history.rank)).collect()
}

/// `unexplained_hang`, for the op that stuck first. Calls with the same turn are parts of one op.
pub(super) fn unexplained(case: Case<'_>, stuck: &[(usize, Spot)]) -> Option<Finding> {
    // Ranks that complete an op leave it before those that do not, so the earliest is the one that was issued first.
    let issued = |turn| stuck.iter().filter(|other| other.0 == turn).map(|&(_, spot)| case.call(spot).t_ns()).max();
    let mut turns: Vec<_> = stuck.iter().map(|&(turn, _)| turn).collect();
    turns.sort_unstable();
    turns.dedup();
    // An op that all its other ranks completed waits for nobody, however the assumed streams order the rest.
    // Nor do times tell for a custom op: its other ranks may have left it before the last had come.
    let is_loose = |spot| imported::is_imported(case) || case.first_op(spot).is_some_and(|op| custom::is_custom(&op));
    let is_alone = |&&(_, spot): &&(usize, Spot)| is_loose(spot) && imported::is_alone_in(case, spot);
    let alone = Vec::from_iter(stuck.iter().filter(is_alone));
    turns.retain(|&turn| alone.is_empty() || alone.iter().any(|it| it.0 == turn));
    let earliest = turns.into_iter().min_by_key(|&turn| issued(turn))?;
    let (first, rest): (Vec<_>, Vec<_>) = stuck.iter().partition(|&&(turn, _)| turn == earliest);
    let (likewise, later): (Vec<_>, Vec<_>) = rest.into_iter().partition(is_alone);
    let [first, likewise, later] =
        [first, likewise, later].map(|calls| calls.into_iter().map(|&(_, spot)| spot).collect::<Vec<Spot>>());
    let (op, ranks) = (case.what_and_where(first[0]), words::ranks_at(&first));
    let call = case.call(first[0]);
    let ops_in_launch = call.with_hidden().filter(|it| it.issue().is_some()).count();
    let message = match call.graph_run().filter(|_| ops_in_launch > 1) {
        Some(run) => format!(
            "All ranks agree on the ops of graph {}, yet {ranks} never completed its launch. The job stuck first at one of \
             its {ops_in_launch} ops, from {op} on. This launch was not timed, so the trace does not say at which.",
            run.graph
        ),
        None => format!(
            "All ranks agree on {op} and all came to it, yet {ranks} never completed it. That is where the job stuck first."
        ),
    };
    let culprits = first.iter().chain(&likewise).map(|spot| spot.0);
    let mut finding = case.about(first[0], Finding::new(Kind::UnexplainedHang, culprits, message));
    if let Some(closer) = custom_hang::explain(case, &first) {
        finding = closer;
        finding.culprits.extend(likewise.iter().map(|spot| spot.0));
        finding.culprits.sort();
        finding.culprits.dedup();
    }
    let also = |&spot: &Spot| format!("likewise, rank {} alone never completed {}", spot.0, case.what_and_where(spot));
    finding.details.extend(likewise.iter().map(also));
    finding.details.extend((!later.is_empty()).then(|| format!("{} stuck in later ops", words::ranks_at(&later))));
    finding.anchors = [first, likewise, later].concat();
    Some(finding)
}
