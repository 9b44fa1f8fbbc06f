//! What a trace proves about the real run: which ops completed, and which ranks waited for long.
//!
//! Sources differ in what they record. Where one has no returns or times, nothing is taken as proved.

use commtrace_plan::{Action, CallId, History, Issue, Job, Return, Witness, custom};
use commtrace_schemas::{EndState, Origin, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::telling::speaks_of_timeout;

pub(super) const SECOND_NS: u64 = 1_000_000_000;
/// A rank that never found itself stalled is taken as stuck only after this long.
const PATIENCE_NS: u64 = 10 * SECOND_NS;
/// One that stands still in one thread, while another keeps it from saving its stacks, is after this long.
const BRIEF_NS: u64 = 3 * SECOND_NS;

pub(super) struct Evidence<'a> {
    job: &'a Job,
    ranks: Vec<RankEvidence>,
}

struct RankEvidence {
    has_returns: bool,
    /// For each call, whether it issues ops that are known to have completed.
    completed: Vec<bool>,
    unfinished: Vec<CallId>,
    /// The call whose failure the rank never got over.
    failure: Option<CallId>,
    /// The groups that it has begun to destroy.
    destroyed: Vec<PgId>,
    /// The longest time between two of its calls, start-up aside.
    longest_gap_ns: u64,
}

impl<'a> Evidence<'a> {
    pub fn of(job: &'a Job) -> Self {
        let has_completions = job.ranks.iter().flat_map(History::issues).any(|(_, issue)| issue.done.is_some());
        Self {
            job,
            ranks: job.ranks.par_iter().map(|history| RankEvidence::of(job, history, has_completions)).collect(),
        }
    }

    /// Whether the rank's trace says when calls return, so that a call without a return was never left.
    pub fn has_returns(&self, rank: Rank) -> bool {
        self.ranks[rank.index()].has_returns
    }

    pub fn failure(&self, rank: Rank) -> Option<CallId> {
        self.ranks[rank.index()].failure
    }

    /// Whether the rank has chosen to issue nothing more on the group.
    pub fn has_left(&self, rank: Rank, pg_id: PgId) -> bool {
        let (end, evidence) = (&self.job.rank(rank).end, &self.ranks[rank.index()]);
        match end.state {
            EndState::Finished => end.signal.is_none() && !end.is_end_of_range(),
            EndState::Stalled => evidence.failure.is_none() && evidence.destroyed.contains(&pg_id),
            _ => false,
        }
    }

    /// The calls that are known never to have got through, in order: ops that did not complete, and groups that were
    /// not created.
    pub fn unfinished(&self, rank: Rank) -> &[CallId] {
        &self.ranks[rank.index()].unfinished
    }

    /// How long before its end, or before the failure that ended it, the rank made the call.
    pub fn age_ns(&self, rank: Rank, call: CallId) -> Option<u64> {
        let history = self.job.rank(rank);
        let failed_ns = self.failure(rank).and_then(|failure| history.call(failure).returned.t_ns());
        let end_ns = failed_ns.or(history.end_ns).or(history.end.heartbeat_ns)?;
        Some(end_ns.saturating_sub(history.calls.get(call.index())?.t_ns()?))
    }

    /// Whether the rank had stopped for good. A recorded rank counts as stalled after a second in one call, which a
    /// healthy one can spend too; it saves its stacks only later.
    pub fn has_stalled(&self, rank: Rank) -> bool {
        let history = self.job.rank(rank);
        let may_be_brief =
            self.job.run.origin == Origin::Recorded && history.stall.is_none() && history.end_ns.is_some();
        history.end.state == EndState::Stalled && !may_be_brief
    }

    /// For how long a live process has had no heartbeat, if that is long: then none of its threads runs.
    pub fn frozen_ns(&self, rank: Rank) -> Option<u64> {
        let history = self.job.rank(rank);
        let is_alive = matches!(history.end.state, EndState::Running | EndState::Stalled);
        let silent_ns = history.end_ns?.checked_sub(history.end.heartbeat_ns?)?;
        (is_alive && self.job.run.origin == Origin::Recorded && silent_ns > BRIEF_NS).then_some(silent_ns)
    }

    /// Whether a rank that never got through a call was stuck there, and not just caught on its way.
    pub fn is_stuck(&self, rank: Rank, call: CallId) -> bool {
        let history = self.job.rank(rank);
        let timed_out = history.end.exception.as_deref().is_some_and(speaks_of_timeout);
        let patience_ns = match (&history.stall, history.end.state) {
            (Some(_), _) => 0,
            (None, EndState::Stalled) => BRIEF_NS,
            (None, _) => PATIENCE_NS,
        };
        let usual_ns = patience_ns.max(self.ranks[rank.index()].longest_gap_ns.saturating_mul(2));
        self.has_stalled(rank) || timed_out || self.age_ns(rank, call).is_some_and(|age| age > usual_ns)
    }
}

impl Witness for Evidence<'_> {
    fn returned(&self, rank: Rank, call: CallId) -> bool {
        self.job.rank(rank).calls.get(call.index()).is_some_and(|call| matches!(call.returned, Return::Returned(_)))
    }

    fn completed(&self, rank: Rank, call: CallId) -> bool {
        self.ranks[rank.index()].completed[call.index()]
    }
}

impl RankEvidence {
    /// `has_completions` says whether any op of the job has a `done` record.
    fn of(job: &Job, history: &History, has_completions: bool) -> Self {
        let (mut has_returns, mut failure, mut destroyed) = (false, None, Vec::new());
        let (mut completed, mut members_waited) = (vec![false; history.calls.len()], FxHashMap::<_, usize>::default());
        for (index, call) in history.calls.iter().enumerate() {
            has_returns |= !call.action.is_instant() && call.returned != Return::Open;
            if let Return::Failed(_) = call.returned {
                failure.get_or_insert(CallId::new(index));
            }
            match &call.action {
                Action::Issue(issue) if issue.done.is_some() => completed[index] = true,
                Action::DestroyGroup(pg_id) => destroyed.push(*pg_id),
                Action::Wait(wait) if matches!(call.returned, Return::Returned(_)) => {
                    failure = None;
                    let Some((id, issue)) = wait.target.and_then(|id| Some((id, history.call(id).issue()?))) else {
                        continue;
                    };
                    if wait.blocks || job.runs_on_host(issue.key.pg_id) {
                        let waited =
                            wait.member.map(|_| *members_waited.entry(id).and_modify(|n| *n += 1).or_insert(1));
                        completed[id.index()] |= waited.is_none_or(|members| members >= issue.ops.len());
                    }
                }
                _ => {}
            }
        }
        if history.end.state == EndState::Finished {
            completed.iter_mut().for_each(|completed| *completed |= has_returns);
            failure = None;
        }
        let times: Vec<_> = history.issues().filter_map(|(id, _)| history.call(id).t_ns()).collect();
        let gaps =
            times.windows(2).skip(usize::from(!history.is_resumed())).map(|pair| pair[1].saturating_sub(pair[0]));
        let longest_gap_ns = gaps.fold(history.before.longest_gap_ns, u64::max);
        let mut this = Self { has_returns, completed, unfinished: Vec::new(), failure, destroyed, longest_gap_ns };
        let tracked = history.device.as_ref().map_or(has_completions, |device| device.tracks_completion);
        this.unfinished = this.find_unfinished(job, history, tracked);
        this
    }

    fn find_unfinished(&self, job: &Job, history: &History, tracked: bool) -> Vec<CallId> {
        let on_device = |pg_id| job.groups.get(&pg_id).is_some_and(|group| !group.runs_on_host());
        let open = history.calls.iter().enumerate().filter(|&(index, _)| !self.completed[index]);
        // A wait inside a custom op returns only with that op, so its own op may well have completed.
        let mut lanes_in_custom_op = FxHashSet::default();
        let calls = open.filter_map(|(index, call)| {
            let is_custom = |issue: &Issue| custom::is_custom(history.form(issue.ops[0]));
            if self.has_returns && call.returned == Return::Open && call.issue().is_some_and(is_custom) {
                lanes_in_custom_op.insert(call.lane);
            }
            let inside = self.has_returns && !matches!(call.returned, Return::Returned(_));
            match &call.action {
                Action::Issue(issue) if inside || (tracked && on_device(issue.key.pg_id)) => Some(CallId::new(index)),
                Action::NewGroup(_) if inside => Some(CallId::new(index)),
                Action::Wait(wait) if inside && !lanes_in_custom_op.contains(&call.lane) => wait.target,
                _ => None,
            }
        });
        let mut calls: Vec<_> = calls.filter(|call| !self.completed[call.index()]).collect();
        calls.sort_unstable();
        calls.dedup();
        calls
    }
}
