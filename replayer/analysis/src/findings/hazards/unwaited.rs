//! `never_waited`: async ops whose results were used or dropped without a wait.

use commtrace_model::{Call, CallId, History};
use commtrace_schemas::EndState;
use rustc_hash::FxHashMap;

use crate::findings::case::Case;

use crate::findings::{Finding, Kind};

/// Parts of torch that drop handles by design, as DDP's `join()` does. The job could not wait for those if it tried.
const BY_DESIGN: [&str; 2] = ["torch/distributed/algorithms/join.py", "torch/nn/parallel/distributed.py"];

/// One finding for each line that issues such ops.
pub(super) fn find(case: Case<'_>, history: &History) -> Vec<Finding> {
    // A rank that was cut short might have waited later, and a wait without a key might be for any op.
    let cut_short =
        history.end.state != EndState::Finished || history.end.signal.is_some() || history.end.is_end_of_range();
    let may_be_unwaited = |call: Call<'_>| call.issue().is_some_and(|it| it.is_async) && !call.is_wholly_waited_for();
    let mut calls = history.calls.distinct();
    if cut_short
        || !calls.clone().any(|(call, _)| may_be_unwaited(call))
        || calls.any(|(call, _)| call.wait().is_some_and(|it| it.pg_id.is_none()))
    {
        return Vec::new();
    }
    // By call, how many of its members were waited for.
    let mut waits = FxHashMap::<_, usize>::default();
    let for_members = history.calls.like(|call| call.wait().is_some_and(|wait| wait.member.is_some()));
    for_members.filter_map(Call::target_id).for_each(|target| *waits.entry(target).or_default() += 1);
    let mut by_stack = FxHashMap::<_, (CallId, usize)>::default();
    let mut add = |call: Call<'_>, count| by_stack.entry(call.stack()).or_insert((call.id, 0)).1 += count;
    for call in history.calls.like(|call| may_be_unwaited(call) && call.is_waited_for()) {
        let handles =
            call.issue().into_iter().flat_map(|it| &it.ops).filter(|&&op| !history.shape(op).same_call).count();
        (waits.get(&call.id).copied().unwrap_or(0) < handles).then(|| add(call, 1));
    }
    let unwaited = history.calls.distinct().filter(|&(call, _)| may_be_unwaited(call) && !call.is_waited_for());
    unwaited.for_each(|(call, repeats)| add(call, repeats));
    by_stack.retain(|stack, _| {
        let frames = history.frames(*stack).iter();
        !frames.take_while(|frame| frame.internal).any(|frame| BY_DESIGN.iter().any(|file| frame.file.ends_with(file)))
    });
    let mut firsts: Vec<_> = by_stack.into_values().collect();
    firsts.sort_unstable();
    let finding = |(call, count): (CallId, usize)| {
        let spot = (history.rank, call);
        let more = if count > 1 { format!(", nor for {} more like it", count - 1) } else { String::new() };
        let message = format!("Rank {} never waited for its async {}{more}.", spot.0, case.what_and_where(spot));
        case.about(spot, Finding::new(Kind::NeverWaited, [spot.0], message))
    };
    firsts.into_iter().map(finding).collect()
}
