//! What a trace proves about the real run: which ops completed, and which ranks waited for long.
//!
//! Sources differ in what they record. Where one has no returns or times, nothing is taken as proved.

use std::sync::OnceLock;

use commtrace_model::{Action, Call, CallId, History, Issue, Job, Return, Witness, custom};
use commtrace_schemas::{EndState, Origin, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) const SECOND_NS: u64 = 1_000_000_000;
/// A rank that never found itself stalled is taken as stuck only after this long.
const PATIENCE_NS: u64 = 10 * SECOND_NS;
/// One that stands still in one thread, while another keeps it from saving its stacks, is after this long.
const BRIEF_NS: u64 = 3 * SECOND_NS;

pub(super) struct Evidence<'a> {
    job: &'a Job,
    /// `None` for a rank without calls, which has `of_none`.
    ranks: Vec<Option<Box<RankEvidence>>>,
    of_none: RankEvidence,
    heeds_background: bool,
}

#[derive(Default)]
struct RankEvidence {
    has_returns: bool,
    is_all_completed: bool,
    /// The issues for which the host has waited, in order.
    waited_out: Vec<CallId>,
    unfinished: Vec<CallId>,
    /// The call whose failure the rank never got over.
    failure: Option<CallId>,
    /// The groups that it has begun to destroy.
    destroyed: Vec<PgId>,
    longest_gap_ns: OnceLock<u64>,
}

impl<'a> Evidence<'a> {
    pub fn of(job: &'a Job) -> Self {
        let has_completions = job.ranks.iter().flat_map(|it| it.calls.distinct()).any(|(call, _)| call.is_done());
        let of = |it: &History| (!it.calls.is_empty()).then(|| Box::new(RankEvidence::of(job, it, has_completions)));
        let mut this = Self {
            job,
            ranks: job.ranks.par_iter().map(of).collect(),
            of_none: <_>::default(),
            heeds_background: true,
        };
        if job.ranks.iter().any(|history| !history.background.is_empty()) {
            let is_held = |history: &History| {
                this.unfinished(history.rank).iter().any(|&call| !history.is_in_background(history.call(call)))
            };
            let stands = |history: &History| history.has_stall() || history.end.state == EndState::Finished;
            this.heeds_background = !job.ranks.iter().any(is_held) && job.ranks.iter().all(stands);
        }
        if !this.heeds_background {
            for (history, evidence) in
                job.ranks.iter().zip(&mut this.ranks).filter_map(|(it, own)| Some((it, own.as_mut()?)))
            {
                evidence.unfinished.retain(|&call| !history.is_in_background(history.call(call)));
            }
        }
        this
    }

    /// Whether a call is of a thread in the background, whose waits matter only once all else stands still for no reason.
    pub fn is_aside(&self, rank: Rank, call: CallId) -> bool {
        let history = self.job.rank(rank);
        !self.heeds_background && history.calls.get(call).is_some_and(|call| history.is_in_background(call))
    }

    fn rank(&self, rank: Rank) -> &RankEvidence {
        self.ranks[rank.index()].as_deref().unwrap_or(&self.of_none)
    }

    /// Whether the rank's trace says when calls return, so that a call without a return was never left.
    pub fn has_returns(&self, rank: Rank) -> bool {
        self.rank(rank).has_returns
    }

    pub fn failure(&self, rank: Rank) -> Option<CallId> {
        self.rank(rank).failure
    }

    /// Whether the rank has chosen to issue nothing more on the group.
    pub fn has_left(&self, rank: Rank, pg_id: PgId) -> bool {
        let (end, evidence) = (&self.job.rank(rank).end, self.rank(rank));
        match end.state {
            EndState::Finished => end.signal.is_none() && !end.is_end_of_range(),
            EndState::Stalled => evidence.failure.is_none() && evidence.destroyed.contains(&pg_id),
            _ => false,
        }
    }

    /// The calls that are known never to have got through, in order: ops that did not complete, and groups that were
    /// not created.
    pub fn unfinished(&self, rank: Rank) -> &[CallId] {
        &self.rank(rank).unfinished
    }

    /// How long before its end, or before the failure that ended it, the rank made the call.
    pub fn age_ns(&self, rank: Rank, call: CallId) -> Option<u64> {
        let history = self.job.rank(rank);
        let failed_ns = self.failure(rank).and_then(|failure| history.call(failure).returned_ns());
        let end_ns = failed_ns.or(history.end_ns).or(history.end.heartbeat_ns)?;
        Some(end_ns.saturating_sub(history.calls.get(call)?.t_ns()?))
    }

    /// Whether the rank had stopped for good. A recorded rank counts as stalled after a second in one call, which a
    /// healthy one can spend too; it saves its stacks only later.
    pub fn has_stalled(&self, rank: Rank) -> bool {
        let history = self.job.rank(rank);
        let may_be_brief = self.job.run.origin == Origin::Recorded && !history.has_stall() && history.end_ns.is_some();
        let only_idles =
            || history.idle.since_ns().is_some() && self.unfinished(rank).iter().all(|&call| self.is_idle(rank, call));
        history.end.state == EndState::Stalled && !may_be_brief && !only_idles()
    }

    /// Whether a call is part of the wait for work that the rank was in at its end.
    pub fn is_idle(&self, rank: Rank, call: CallId) -> bool {
        let history = self.job.rank(rank);
        let is_in =
            |since_ns| history.calls.get(call).is_some_and(|it| it.t_ns() >= Some(since_ns) && history.idle.covers(it));
        history.idle.since_ns().is_some_and(is_in)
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
        if self.is_idle(rank, call) {
            return false;
        }
        let history = self.job.rank(rank);
        let timed_out = history.end.has_timed_out();
        let patience_ns = match (history.has_stall(), history.end.state) {
            (true, _) => 0,
            (false, EndState::Stalled) => BRIEF_NS,
            (false, _) => PATIENCE_NS,
        };
        let usual_ns = || self.rank(rank).longest_gap_ns.get_or_init(|| history.longest_gap_ns()).saturating_mul(2);
        self.has_stalled(rank)
            || timed_out
            || self.age_ns(rank, call).is_some_and(|age| age > patience_ns && age > usual_ns())
    }
}

impl Witness for Evidence<'_> {
    fn returned(&self, rank: Rank, call: CallId) -> bool {
        self.job.rank(rank).calls.get(call).is_some_and(|call| call.returned() == Return::Returned)
    }

    fn completed(&self, rank: Rank, call: CallId) -> bool {
        let evidence = self.rank(rank);
        evidence.is_all_completed || evidence.completed(self.job.rank(rank).call(call))
    }
}

impl RankEvidence {
    /// `has_completions` says whether any op of the job has a `done` record.
    fn of(job: &Job, history: &History, has_completions: bool) -> Self {
        // A recorder writes them, although a rank that is stuck in its first call has none to show.
        let has_returns = history.process.hook.is_some() || history.has_returns();
        let has_finished = history.end.state == EndState::Finished;
        let mut this = Self { has_returns, is_all_completed: has_finished && has_returns, ..Self::default() };
        if this.is_all_completed {
            return this;
        }
        let proves_completion = |call: Call<'_>| {
            call.wait().is_some_and(|wait| wait.blocks || job.is_on_host(call)) && call.returned() == Return::Returned
        };
        let mut members_waited = FxHashMap::<_, usize>::default();
        for call in history.calls.like(proves_completion) {
            let Some((target, issue)) = call.target().and_then(|it| Some((it.id, it.issue()?))) else { continue };
            let member = call.wait().and_then(|wait| wait.member);
            let waited = member.map(|_| *members_waited.entry(target).and_modify(|count| *count += 1).or_insert(1));
            this.waited_out.extend(waited.is_none_or(|members| members >= issue.ops.len()).then_some(target));
        }
        this.waited_out.sort();
        if !has_finished && history.calls.distinct().any(|(call, _)| call.returned() == Return::Failed) {
            let is_work = |call: &Call<'_>| !history.is_in_background(*call);
            let is_recovery = |call: &Call<'_>| call.wait().is_some() && call.returned() == Return::Returned;
            let since = history.calls.iter().rev().filter(is_work).take_while(|call| !is_recovery(call));
            this.failure = since.filter(|call| call.returned() == Return::Failed).last().map(|call| call.id);
        }
        this.destroyed =
            history.calls.like(|call| *call.action() == Action::DestroyGroup).filter_map(Call::group).collect();
        let tracked = history.device.as_ref().map_or(has_completions, |device| device.tracks_completion);
        this.unfinished = this.find_unfinished(job, history, tracked);
        this
    }

    fn completed(&self, call: Call<'_>) -> bool {
        self.is_all_completed || call.is_done() || self.waited_out.binary_search(&call.id).is_ok()
    }

    fn find_unfinished(&self, job: &Job, history: &History, tracked: bool) -> Vec<CallId> {
        let is_inside = |call: Call<'_>| self.has_returns && call.returned() != Return::Returned;
        let on_device = |pg_id| tracked && !job.runs_on_host(pg_id) && job.groups.contains_key(&pg_id);
        let may_be_open =
            |call: Call<'_>| !call.is_done() && (is_inside(call) || call.issue().is_some_and(|it| on_device(it.pg_id)));
        // A wait inside a custom op returns only with that op, so its own op may well have completed.
        let mut lanes_in_custom_op = FxHashSet::default();
        let calls = history.calls.like(may_be_open).filter(|&call| !self.completed(call)).filter_map(|call| {
            let is_custom = |issue: &Issue| custom::is_custom(history.shape(issue.ops[0]));
            if self.has_returns && call.returned() == Return::Open && call.issue().is_some_and(is_custom) {
                lanes_in_custom_op.insert(call.lane());
            }
            match call.action() {
                Action::Issue(_) | Action::NewGroup => Some(call.id),
                Action::Wait(_) if !lanes_in_custom_op.contains(&call.lane()) => {
                    Some(call.target().filter(|&it| !self.completed(it))?.id)
                }
                _ => None,
            }
        });
        let mut calls: Vec<_> = calls.collect();
        calls.sort();
        calls.dedup();
        calls
    }
}
