//! `never_waited`: async ops whose results were used or dropped without a wait.

use commtrace_plan::{CallId, History};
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
    if cut_short || history.waits().any(|wait| wait.key.is_none()) {
        return Vec::new();
    }
    // By call, how many of its members were waited for.
    let mut waits = vec![0usize; history.calls.len()];
    for wait in history.waits() {
        let members = wait.target.map(|target| &mut waits[target.index()]);
        members
            .into_iter()
            .for_each(|members| *members = wait.member.map_or(usize::MAX, |_| members.saturating_add(1)));
    }
    let mut by_stack = FxHashMap::<_, (CallId, usize)>::default();
    for (id, issue) in history.issues() {
        let handles = issue.ops.iter().filter(|&&op| !history.form(op).same_call).count().max(1);
        if history.form(issue.ops[0]).is_async && waits[id.index()] < handles {
            by_stack.entry(history.call(id).stack).or_insert((id, 0)).1 += 1;
        }
    }
    by_stack.retain(|stack, _| {
        let frames = stack.and_then(|id| history.stacks.get(&id)).into_iter().flat_map(|stack| &stack.frames);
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
