//! Where a process outlives its job, as a Ray worker does, the job's ending counts and not the process's.

use commtrace_schemas::{End, EndState};
use rustc_hash::FxHashSet;

use super::{Action, Call, History, Job, Return};

const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;

pub(super) fn settle(job: &mut Job) {
    for index in 0..job.ranks.len() {
        let history = &job.ranks[index];
        if let Some(ending) = by_thread(history).or_else(|| after_clean_up(job, history)) {
            let data = job.ranks[index].data_mut();
            (data.end_ns, data.end) = ending;
            data.stall = None;
        }
    }
}

/// The thread that issued its last op has ended by an exception.
fn by_thread(history: &History) -> Option<(Option<u64>, End)> {
    let mut ended = history.handling.iter().rev().filter(|(_, _, it)| it.ended && it.exception.is_some()).peekable();
    ended.peek().filter(|_| history.end.exception.is_none())?;
    let last = history.last_issue()?;
    let (_, t_ns, raised) =
        ended.find(|(before, _, it)| *before > last.id && it.thread == history.head_of(last.lane()))?;
    let (exception, traceback) = (raised.exception.clone(), raised.traceback.clone());
    let reason = Some("that ended the thread which issued its ops, and not the process".to_owned());
    Some((*t_ns, End { exception, traceback, reason, ..End::new(EndState::Died) }))
}

/// It was killed after it had got through all its ops, and destroyed their groups.
fn after_clean_up(job: &Job, history: &History) -> Option<(Option<u64>, End)> {
    let End { state, signal, exit_code, exception, .. } = &history.end;
    let was_killed = matches!((signal, exit_code), (Some(SIGTERM | SIGKILL), _) | (None, None));
    let last = history.calls.iter().next_back().filter(|_| *state == EndState::Died && was_killed)?;
    let has_raised = exception.is_some() || history.handling.last().is_some_and(|(_, _, it)| it.exception.is_some());
    if *last.action() != Action::DestroyGroup || has_raised {
        return None;
    }
    let destroyed: FxHashSet<_> =
        history.calls.like(|call| *call.action() == Action::DestroyGroup).filter_map(Call::group).collect();
    let is_tracked = history.device.as_ref().is_some_and(|device| device.tracks_completion);
    let is_over = |call: Call<'_>| {
        let is_complete = !is_tracked || job.is_on_host(call) || call.is_done() || call.is_in_graph();
        call.returned() == Return::Returned
            && call.issue().is_none_or(|it| destroyed.contains(&it.pg_id) && is_complete)
    };
    let reason = Some("it was killed after it had destroyed its groups".to_owned());
    let is_done = history.calls.distinct().all(|(call, _)| is_over(call) || history.is_in_background(call));
    is_done.then(|| (last.returned_ns(), End { reason, ..End::new(EndState::Finished) }))
}
