//! What every verdict is given.

use std::sync::OnceLock;

use commtrace_plan::{Action, Call, CallId, Completion, Job, Meeting, MeetingId, Plan, Seat};
use commtrace_schemas::{Frame, Op, OpKey, PgId, Rank};

use super::jury::Jury;
use super::{Evidence, Finding, Placement};

/// A call of a rank.
pub(super) type Spot = (Rank, CallId);

#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub job: &'a Job,
    pub plan: &'a Plan,
    pub evidence: &'a Evidence<'a>,
    /// Assembled at the first tie.
    pub jury: &'a OnceLock<Jury>,
}

pub(super) fn spot(seat: Seat) -> Spot {
    (seat.rank, seat.call)
}

impl<'a> Case<'a> {
    pub fn jury(self) -> &'a Jury {
        self.jury.get_or_init(|| Jury::of(self.job))
    }

    pub fn call(self, (rank, call): Spot) -> &'a Call {
        self.job.rank(rank).call(call)
    }

    /// The form of a seat's op.
    pub fn op(self, seat: Seat) -> &'a Op {
        self.job.rank(seat.rank).form(seat.op)
    }

    /// The op that a call issues, or the first of its batch.
    pub fn first_op(self, spot: Spot) -> Option<&'a Op> {
        Some(self.job.rank(spot.0).form(self.call(spot).issue()?.ops[0]))
    }

    pub fn done(self, spot: Spot) -> Option<Completion> {
        self.job.rank(spot.0).done(self.call(spot).issue()?)
    }

    pub fn key(self, spot: Spot) -> Option<OpKey> {
        match &self.call(spot).action {
            Action::Issue(issue) => Some(issue.key),
            Action::Wait(wait) => wait.key,
            _ => None,
        }
    }

    pub fn group_of(self, meeting: &Meeting) -> PgId {
        self.plan.comm(meeting.comm).pg_id
    }

    /// The meetings that a call's ops are in.
    pub fn meetings(self, (rank, call): Spot) -> impl Iterator<Item = MeetingId> + use<'a> {
        let launches = &self.plan.program(rank).launches;
        let of_call = launches[launches.partition_point(|launch| launch.call < call)..].iter();
        of_call.take_while(move |launch| launch.call == call).flat_map(|launch| &launch.parts).map(|part| part.meeting)
    }

    /// The place after a rank's last call.
    pub fn end_of(self, rank: Rank) -> Spot {
        (rank, CallId::new(self.job.rank(rank).calls.len()))
    }

    /// The job's own frames of a call's stack, innermost first.
    pub fn frames(self, spot: Spot) -> Vec<&'a Frame> {
        let stack = self.call(spot).stack.and_then(|id| self.job.rank(spot.0).stacks.get(&id));
        stack.map_or_else(Vec::new, |stack| own_frames(&stack.frames))
    }

    pub fn site(self, spot: Spot) -> Option<String> {
        self.job.rank(spot.0).site(self.call(spot).stack).map(Frame::site)
    }

    /// The frame of `spot` at which its stack parts from that of `other`. If `other` is made right in the function
    /// where they part, no second path has to be told from this one, and the call's own line says more.
    pub fn parting_site(self, spot: Spot, other: Spot) -> Option<String> {
        let (ours, theirs) = (self.frames(spot), self.frames(other));
        let shared = ours.iter().rev().zip(theirs.iter().rev()).take_while(|(a, b)| a.site() == b.site()).count();
        let parted = ours.iter().rev().nth(shared).filter(|_| theirs.len() > shared + 1);
        parted.map(|frame| frame.site()).or_else(|| self.site(spot))
    }

    /// Points a finding at a call.
    pub fn about(self, spot: Spot, finding: Finding) -> Finding {
        Finding { key: self.key(spot), site: self.site(spot), ..finding }
    }

    /// When the last of these calls was made, for telling which of two findings came first.
    pub fn moment(self, spots: &[Spot]) -> Option<(Option<u64>, CallId)> {
        let time = |&(rank, call): &Spot| Some((self.job.rank(rank).calls.get(call.index())?.t_ns(), call));
        spots.iter().filter_map(time).max()
    }

    pub fn placement(self, rank: Rank) -> Placement {
        let history = self.job.rank(rank);
        let (process, device) = (&history.process, history.device.as_ref());
        let (gpu, gpu_uuid) = (device.and_then(|device| device.index), device.and_then(|device| device.uuid.clone()));
        Placement { rank, host: process.host.clone(), pid: process.pid, gpu, gpu_uuid }
    }
}

/// The frames of the job's own code, or all of them if it has none.
pub(super) fn own_frames(frames: &[Frame]) -> Vec<&Frame> {
    let any_own = frames.iter().any(|frame| !frame.internal);
    frames.iter().filter(|frame| !(any_own && frame.internal)).collect()
}
