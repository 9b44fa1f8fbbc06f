//! When each op became ready on its rank, and when it completed.

use rayon::prelude::*;

use crate::{Action, Call, CallId, Completion, History, Job};

/// A wait on the host that is over sooner than this found its op complete already.
const PROMPT_NS: u64 = 50_000;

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
    let end = |call: Call<'_>| {
        let left_ns = (job.is_on_host(call) && job.blocks_on_ops(history, call)).then(|| call.returned_ns())??;
        let Action::Wait(_) = call.action() else { return Some((call.id, left_ns)) };
        let (target, entered_ns) = (call.target_id()?, call.t_ns());
        let was_held = entered_ns.is_some_and(|entered| left_ns.saturating_sub(entered) > PROMPT_NS);
        (target.index() + 1 == call.id.index() || was_held).then_some((target, left_ns))
    };
    let eager = history.calls.segments().filter(|segment| segment.graph_run().is_none());
    let mut ends = Vec::from_iter(eager.flat_map(|segment| segment.calls()).filter_map(end));
    ends.sort_by_key(|&(call, _)| call);
    ends.dedup_by_key(|&mut (call, _)| call);
    ends
}
