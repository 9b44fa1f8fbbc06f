//! What every verdict is given.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::OnceLock;

use commtrace_model::{Call, CallId, Clocks, Issue, Job, MatchedOp, Outcome, Participant, Plan, simulate};
use commtrace_schemas::{Frame, Op, OpKey, PgId, Rank, Site};

use super::vote::Vote;
use super::{Evidence, Finding, Placement};

/// A call of a rank.
pub(super) type Spot = (Rank, CallId);

#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub job: &'a Job,
    pub plan: &'a Plan,
    pub evidence: &'a Evidence<'a>,
    pub memo: &'a Memo,
}

/// What is worked out from a plan when it is first asked for.
#[derive(Default)]
pub(super) struct Memo {
    vote: OnceLock<Vote>,
    unaided: OnceLock<Outcome>,
    clocks: OnceLock<Clocks>,
}

pub(super) fn spot(participant: Participant) -> Spot {
    (participant.rank, participant.call)
}

impl<'a> Case<'a> {
    pub fn vote(self) -> &'a Vote {
        self.memo.vote.get_or_init(|| Vote::of(self))
    }

    /// How the plan runs without help from the evidence.
    pub fn unaided(self) -> &'a Outcome {
        self.memo.unaided.get_or_init(|| simulate(self.plan))
    }

    /// As the plan's ops give them, which are the job's first rounds and those unlike them.
    pub fn clocks(self) -> &'a Clocks {
        self.memo.clocks.get_or_init(|| Clocks::new(self.job, &self.plan.matched_ops))
    }

    pub fn call(self, (rank, call): Spot) -> Call<'a> {
        self.job.rank(rank).call(call)
    }

    pub fn op(self, participant: Participant) -> Cow<'a, Op> {
        self.job.rank(participant.rank).op(participant.op)
    }

    /// A participant's op, for all but its counts and splits.
    pub fn shape(self, participant: Participant) -> &'a Op {
        self.job.rank(participant.rank).shape(participant.op)
    }

    /// The op that a call issues, or the first of its batch.
    pub fn first_op(self, spot: Spot) -> Option<Cow<'a, Op>> {
        Some(self.job.rank(spot.0).op(self.call(spot).issue()?.ops[0]))
    }

    /// A rank's calls that issue ops, without the rounds that only repeat others.
    pub fn issues(self, rank: Rank) -> impl Iterator<Item = (Call<'a>, &'a Issue)> {
        self.plan.selection.issues(self.job.rank(rank))
    }

    pub fn last_issue(self, rank: Rank) -> Option<Spot> {
        self.job.rank(rank).last_issue().map(|call| (rank, call.id))
    }

    pub fn key(self, spot: Spot) -> Option<OpKey> {
        self.call(spot).key()
    }

    pub fn group_of(self, matched: MatchedOp<'_>) -> PgId {
        self.plan.comm(matched.comm).pg_id
    }

    /// The matched ops that a call's ops are in, unless they are left out of the programs.
    pub fn matched_ops(self, spot: Spot) -> impl Iterator<Item = MatchedOp<'a>> + use<'a> {
        self.plan.matched_ops_of(spot.0, self.call(spot)).map(|(matched, _)| matched).filter(|matched| !matched.skipped)
    }

    /// The place after a rank's last call.
    pub fn end_of(self, rank: Rank) -> Spot {
        (rank, CallId::new(self.job.rank(rank).calls.len()))
    }

    /// The job's and its libraries' frames of a call's stack, innermost first.
    pub fn frames(self, spot: Spot) -> Vec<&'a Frame> {
        Frame::outside_runtime(self.job.rank(spot.0).frames(self.call(spot).stack())).collect()
    }

    pub fn site(self, spot: Spot) -> Option<Site> {
        self.job.site(spot.0, self.call(spot).stack()).cloned()
    }

    /// The frame of `spot` at which its stack parts from that of `other`, if its own line is in a helper. If `other` is made
    /// right in the function where they part, or the job has just one way to the call's own line, that line says more.
    pub fn parting_site(self, spot: Spot, other: Spot) -> Option<Site> {
        let (ours, theirs) = (Site::own_frames(self.frames(spot)), Site::own_frames(self.frames(other)));
        let shared = ours.iter().rev().zip(theirs.iter().rev()).take_while(|(a, b)| a.site() == b.site()).count();
        let parted = ours.iter().rev().nth(shared).filter(|_| ours.len().min(theirs.len()) > shared + 1);
        let is_other_way = |frames: &Arc<[Frame]>| {
            let way = Site::own_frames(&frames[..]);
            way.first() == ours.first() && way != ours
        };
        let is_helper = || [spot.0, other.0].iter().any(|&rank| self.job.rank(rank).stacks.values().any(is_other_way));
        parted.filter(|_| is_helper()).copied().map(Site::from).or_else(|| self.site(spot))
    }

    /// The innermost line through which all of `ops` were reached, if they part below it and those `around` them above.
    pub fn covering_site(self, ops: &[Spot], around: impl IntoIterator<Item = Spot>) -> Option<Site> {
        let path = |spot: Spot| Vec::from_iter(Site::own_frames(self.frames(spot)).into_iter().rev());
        let first = path(*ops.first()?);
        let shared = |other: Spot| first.iter().zip(path(other)).take_while(|(a, b)| a.site() == b.site()).count();
        let (common, outside) = (ops.iter().copied().map(shared).min()?, around.into_iter().map(shared).max()?);
        (outside < common && common < first.len()).then(|| Site::from(first[common - 1]))
    }

    /// The job's lines further out than a finding's, from the first of its calls that came that way.
    pub fn called_from(self, finding: &Finding) -> Vec<String> {
        const MOST_CALLS: usize = 8;
        let Some(line) = finding.line() else { return Vec::new() };
        let spots = finding.anchors.iter().take(MOST_CALLS).chain(finding.anchors.iter().rev().take(MOST_CALLS));
        let mut spots = spots.filter(|spot| self.job.rank(spot.0).calls.get(spot.1).is_some());
        let callers = spots.find_map(|&spot| {
            let lines = Vec::from_iter(Site::own_frames(self.frames(spot)).into_iter().map(Frame::site));
            Some(lines[lines.iter().position(|it| *it == line)? + 1..].to_vec())
        });
        callers.unwrap_or_default()
    }

    /// Points a finding at a call.
    pub fn about(self, spot: Spot, finding: Finding) -> Finding {
        let called_from = Site::own_frames(self.frames(spot)).into_iter().skip(1).map(Frame::site).collect();
        Finding { key: self.key(spot), site: self.site(spot), called_from, ..finding }
    }

    /// When the last of these calls was made, on rank 0's clock, for telling which of two findings came first.
    pub fn moment(self, spots: &[Spot]) -> Option<(Option<i64>, CallId)> {
        let clocks = self.clocks();
        let time = |&(rank, call): &Spot| {
            Some((self.job.rank(rank).calls.get(call)?.t_ns().map(|t_ns| clocks.aligned(rank, t_ns)), call))
        };
        spots.iter().filter_map(time).max()
    }

    pub fn placement(self, rank: Rank) -> Placement {
        let history = self.job.rank(rank);
        let (process, device) = (&history.process, history.device.as_ref());
        let (gpu, gpu_uuid) = (device.and_then(|device| device.index), device.and_then(|device| device.uuid.clone()));
        Placement { rank, host: process.host.clone(), pid: process.pid, gpu, gpu_uuid }
    }
}
