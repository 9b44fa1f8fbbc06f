//! What follows from a rank's having several threads: waits in the background, and races for one group.

use std::borrow::Cow;

use commtrace_model::{BlockReason, Blocked, History, LaneId, MatchedOp, Participant};
use commtrace_schemas::{Frame, PgId, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::case::{Case, Spot, spot};
use super::waits::waiting;
use super::{Finding, Kind};

const ADVICE: &str = "Give each thread a group of its own, with new_group. A lock is not enough: the ranks may take it in \
                      different orders.";

/// Whether only threads in the background wait here.
pub(super) fn is_aside(case: Case<'_>, blocked: &Blocked) -> bool {
    let spots = waiting(blocked);
    !spots.is_empty() && spots.iter().all(|&spot| case.job.rank(spot.0).is_in_background(case.call(spot)))
}

/// Without the waits in the background, which keep no rank from its work.
pub(super) fn at_work<'a>(case: Case<'_>, all_blocked: &'a [Blocked]) -> Cow<'a, [Blocked]> {
    let is_idle = |blocked: &&Blocked| {
        !blocked.absent.is_empty()
            && blocked.present.iter().all(|&(rank, call)| call.is_some_and(|it| case.evidence.is_aside(rank, it)))
    };
    let idle = FxHashSet::<BlockReason>::from_iter(all_blocked.iter().filter(is_idle).map(|blocked| blocked.reason));
    if idle.is_empty() {
        return Cow::Borrowed(all_blocked);
    }
    let mut rest = Vec::from_iter(all_blocked.iter().filter(|blocked| !idle.contains(&blocked.reason)).cloned());
    rest.iter_mut().flat_map(|it| &mut it.absent).for_each(|it| it.held_by.retain(|reason| !idle.contains(reason)));
    Cow::Owned(rest)
}

/// For ranks that disagree on a collective. If they issued it from different threads, that is the finding instead.
pub(super) fn race(case: Case<'_>, matched: MatchedOp<'_>, finding: Finding) -> Finding {
    let (kind, racers) = (finding.kind, Racers::of(case, case.group_of(matched)).filter(|_| matched.message.is_none()));
    let kind = if matches!(kind, Kind::MissingOp | Kind::ExtraOp) { Kind::OpMismatch } else { kind };
    racers.and_then(|racers| racers.finding(matched, kind)).unwrap_or(finding)
}

/// Races between ops that are alike, which complete with each other's data.
pub(super) fn silent_races(case: Case<'_>) -> Vec<Finding> {
    let sequences = case.plan.matched_ops.sequences.iter().filter(|it| it.message.is_none());
    let first_race = |sequence: &commtrace_model::Sequence| {
        let racers = Racers::of(case, case.plan.comm(sequence.comm).pg_id)?;
        let mut finding = case.plan.matched_ops.of(sequence).find_map(|it| racers.finding(it, Kind::OpMismatch))?;
        finding.message += " The ops are alike, so each completed with the other's data.";
        Some(finding)
    };
    let has_threads = case.job.ranks.iter().any(|history| !history.lane_heads.is_empty());
    sequences.filter(|_| has_threads).filter_map(first_race).collect()
}

/// The ranks on which several threads issue collectives on one group.
struct Racers<'a> {
    case: Case<'a>,
    ranks: Vec<Rank>,
    /// For each of those, the lane that makes the calls with a stack, or `None` if several do.
    lanes: FxHashMap<(Rank, &'a [Frame]), Option<LaneId>>,
}

impl<'a> Racers<'a> {
    fn of(case: Case<'a>, pg_id: PgId) -> Option<Self> {
        let mut this = Self { case, ranks: Vec::new(), lanes: FxHashMap::default() };
        let members = case.job.groups.get(&pg_id)?.ranks.iter().map(|&rank| case.job.rank(rank));
        for history in members.filter(|history| !history.lane_heads.is_empty()) {
            let calls = history.calls.distinct().map(|(call, _)| call);
            let calls = calls.filter(|call| call.issue().is_some_and(|it| it.pg_id == pg_id && !it.is_p2p));
            if calls.clone().zip(calls.clone().skip(1)).any(|(a, b)| a.lane() != b.lane()) {
                this.ranks.push(history.rank);
                for call in calls.filter(|call| call.stack().is_some()) {
                    let lane =
                        this.lanes.entry((history.rank, history.frames(call.stack()))).or_insert(Some(call.lane()));
                    lane.take_if(|lane| *lane != call.lane());
                }
            }
        }
        (!this.ranks.is_empty()).then_some(this)
    }

    /// Two ranks' calls in one op, of which one of those ranks makes the one in one thread and the other in another.
    fn crossing(&self, matched: MatchedOp<'_>) -> Option<[Spot; 2]> {
        let frames = |it: Participant| self.case.job.rank(it.rank).frames(self.case.call(spot(it)).stack());
        let first = matched.participants().next()?;
        let is_crossed = |&other: &Participant| {
            let lane = |rank, of| self.lanes.get(&(rank, frames(of))).copied().flatten();
            let on = |rank| lane(rank, first).zip(lane(rank, other)).is_some_and(|(a, b)| a != b);
            self.case.call(spot(other)).stack().is_some()
                && frames(other) != frames(first)
                && (on(first.rank) || on(other.rank))
        };
        Some([spot(first), spot(matched.participants().find(is_crossed)?)])
    }

    fn finding(&self, matched: MatchedOp<'_>, kind: Kind) -> Option<Finding> {
        let (case, [ours, theirs]) = (self.case, self.crossing(matched)?);
        let told = |spot: Spot| {
            let thread = thread_name(case.job.rank(spot.0), case.call(spot).lane());
            format!("rank {}'s {} from {thread}", spot.0, case.what_and_where(spot))
        };
        let (group, ours_told, theirs_told) = (case.group_name(case.group_of(matched)), told(ours), told(theirs));
        let message =
            format!("Two threads race on {group}, so the ranks' orders differ: {ours_told} met {theirs_told}.");
        // The other thread's call is the one to move, unless it is all torch's.
        let is_telling = |spot: Spot| {
            let history = case.job.rank(spot.0);
            (
                history.frames(case.call(spot).stack()).iter().any(|it| !it.internal),
                case.call(spot).lane() != history.work_lane(),
            )
        };
        let finding = Finding::new(kind, self.ranks.iter().copied(), message).proved_if(true);
        let finding = Finding { advice: ADVICE, anchors: matched.participants().map(spot).collect(), ..finding };
        Some(case.about(if is_telling(ours) < is_telling(theirs) { theirs } else { ours }, finding))
    }
}

pub(super) fn is_race(finding: &Finding) -> bool {
    finding.advice == ADVICE
}

fn thread_name(history: &History, lane: LaneId) -> String {
    let id = history.head_of(lane);
    history.thread_names.get(&id).map_or_else(|| format!("thread {id}"), |name| format!("thread {name}"))
}
