//! Whether a job has stopped at its error, or runs on with it as it does after a wrong dtype.

use commtrace_model::{Call, History, Job, Return};
use commtrace_schemas::EndState;

use crate::findings::{Diagnosis, Finding, Kind};

/// An op in which all ranks stand for less than this may just be a long one.
const LONG_NS: u64 = 5_000_000_000;

/// The first error, if the job cannot go on. Ranks that got past a disagreement and now wait for a checkpoint can.
pub fn hang<'a>(job: &Job, diagnosis: &'a Diagnosis) -> Option<&'a Finding> {
    let errors = || diagnosis.findings.iter().filter(|finding| finding.is_error());
    let first = errors().next().filter(|_| !diagnosis.finished)?;
    let live = job.ranks.iter().filter(|history| matches!(history.end.state, EndState::Running | EndState::Stalled));
    let open = Vec::from_iter(live.map(|history| (history, open_calls(job, history))));
    let holds_ranks = |error: &Finding| {
        let is_its_op = |call: &Call<'_>| error.key.is_none_or(|key| call.key() == Some(key));
        matches!(error.kind, Kind::RankDied | Kind::RankStalled | Kind::UnexplainedHang)
            || open.iter().flat_map(|(_, calls)| calls).any(is_its_op)
    };
    let is_long = |history: &History, call: &Call<'_>| {
        history.end_ns.zip(call.t_ns()).is_none_or(|(end_ns, t_ns)| end_ns.saturating_sub(t_ns) >= LONG_NS)
    };
    let holds_all = open.iter().all(|(history, calls)| calls.iter().any(|call| is_long(history, call)));
    (holds_all || errors().any(holds_ranks)).then_some(first)
}

/// The ops and creations of groups that a rank which stands still has not got through.
fn open_calls<'a>(job: &Job, history: &'a History) -> Vec<Call<'a>> {
    if history.end.state != EndState::Stalled {
        return Vec::new();
    }
    let is_tracked = history.device.as_ref().is_some_and(|device| device.tracks_completion);
    let is_open = |call: Call<'_>| {
        let is_on_device = is_tracked && call.issue().is_some() && !job.is_on_host(call);
        !call.is_done() && (is_on_device || (call.returned() == Return::Open && !call.action().is_instant()))
    };
    let is_work = |call: &Call<'_>| !history.is_in_background(*call) && !history.idle.covers(*call);
    history.calls.like(is_open).filter(is_work).map(|call| call.target().unwrap_or(call)).collect()
}
