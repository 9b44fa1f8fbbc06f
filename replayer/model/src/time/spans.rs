//! When each op became ready on its rank, and when it completed.

use rayon::prelude::*;

use crate::{Action, Call, CallId, Completion, History, Job};

/// A wait on the host that is over sooner than this found its op complete already. So did one that took less than this share
/// of the time since the op, unless the wait came at once.
const PROMPT_NS: u64 = 50_000;
const PROMPT_SHARE: u64 = 200;
const AT_ONCE_NS: u64 = 1_000_000;

/// On the rank's own clock.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub ready_ns: u64,
    pub done_ns: Option<u64>,
}

/// On a device an op's times are measured. On the host, its end shows only where that held the caller up.
pub struct Spans<'a> {
    job: &'a Job,
    /// By rank, the ends of ops on the host, in the order of their calls.
    host_ends: Vec<Vec<(CallId, u64)>>,
}

impl<'a> Spans<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self { job, host_ends: job.ranks.par_iter().map(|history| host_ends(job, history)).collect() }
    }

    #[inline(always)]
    pub fn get(&self, history: &History, call: Call<'_>) -> Option<Span> {
        self.with_completion(history, call, call.done())
    }

    /// For a caller who has [`Call::done`] at hand.
    #[inline(always)]
    pub fn with_completion(&self, history: &History, call: Call<'_>, done: Option<Completion>) -> Option<Span> {
        let measured = done.and_then(|done| Some(Span { ready_ns: done.ready_ns()?, done_ns: done.done_ns }));
        if measured.is_some() { measured } else { self.on_host(history, call) }
    }

    #[inline(never)]
    fn on_host(&self, history: &History, call: Call<'_>) -> Option<Span> {
        let (ready_ns, ends) =
            (self.job.is_on_host(call).then(|| call.t_ns())??, &self.host_ends[history.rank.index()]);
        Some(Span { ready_ns, done_ns: ends.binary_search_by_key(&call.id, |&(id, _)| id).ok().map(|at| ends[at].1) })
    }
}

fn host_ends(job: &Job, history: &History) -> Vec<(CallId, u64)> {
    if !history.ops.shapes().any(|op| job.runs_on_host(op.key.pg_id)) {
        return Vec::new();
    }
    let end =
        |call| host_end(job, history, call).filter(|&(.., was_held)| was_held).map(|(op, end_ns, _)| (op, end_ns));
    let eager = history.calls.segments().filter(|segment| segment.graph_run().is_none());
    let mut ends = Vec::from_iter(eager.flat_map(|segment| segment.calls()).filter_map(end));
    ends.sort_by_key(|&(call, _)| call);
    ends.dedup_by_key(|&mut (call, _)| call);
    ends
}

/// For a call that waits for an op on the host: that op, when the call returned, and whether the op ended only then.
pub(super) fn host_end(job: &Job, history: &History, call: Call<'_>) -> Option<(CallId, u64, bool)> {
    let left_ns = (job.is_on_host(call) && job.blocks_on_ops(history, call)).then(|| call.returned_ns())??;
    let Action::Wait(_) = call.action() else { return Some((call.id, left_ns, true)) };
    let (target, entered_ns) = (call.target()?, call.t_ns().unwrap_or(left_ns));
    let [inside_ns, since_op_ns] =
        [entered_ns, target.t_ns().unwrap_or(entered_ns)].map(|it| left_ns.saturating_sub(it));
    let between_ns = entered_ns.saturating_sub(target.returned_ns().unwrap_or(entered_ns));
    let is_at_once = target.id.index() + 1 == call.id.index() && between_ns < AT_ONCE_NS;
    Some((target.id, left_ns, is_at_once || inside_ns > PROMPT_NS.max(since_op_ns / PROMPT_SHARE)))
}
