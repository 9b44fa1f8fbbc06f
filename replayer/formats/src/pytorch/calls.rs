//! One rank's calls as lines of Python.

use std::fmt::Write;

use commtrace_model::{Action, Call, History, Issue, custom};

use super::{Script, comment, op};

/// Each line ends with a line break.
pub(super) fn lines(script: &Script<'_>, history: &History, with_creations: bool) -> String {
    let (job, mut text, mut is_synced) = (script.job, String::new(), false);
    // For each call that gave a handle, the handle's number, and whether it is a list with one for each member.
    let (mut handles, mut count) = (vec![None; history.calls.len()], 0u32);
    // By template, and by whether the next call waits for it.
    let mut issues = Vec::<[Option<(String, Option<Handle>)>; 2]>::new();
    let remarks = |call: Call<'_>| {
        let op = call.issue().map(|issue| history.shape(issue.ops[0])).filter(|op| op.like.is_some());
        let site = job.site(history.rank, call.stack()).map(|site| site.to_string());
        let remarks =
            Vec::from_iter(site.into_iter().chain(op.map(|op| format!("in place of custom op {}", custom::name(op)))));
        if remarks.is_empty() { String::new() } else { comment(&remarks.join(", ")) }
    };
    for call in history.calls.iter() {
        let written = match call.action() {
            Action::Issue(issue) => {
                let is_awaited = history.shape(issue.ops[0]).kind.is_p2p()
                    && call.next().is_some_and(|next| next.target_id() == Some(call.id));
                issues.resize_with(issues.len().max(call.template_id() + 1), Default::default);
                let (line, handle) = issues[call.template_id()][usize::from(is_awaited)].get_or_insert_with(|| {
                    let (line, handle) = issue_line(script, history, issue, is_awaited);
                    (line + &remarks(call), handle)
                });
                count += u32::from(handle.is_some());
                handles[call.id.index()] = handle.map(|handle| (count, handle));
                if handle.is_some() { writeln!(text, "work{count} = {line}") } else { writeln!(text, "{line}") }
            }
            Action::Wait(wait) => match (call.target_id().and_then(|id| handles[id.index()]), wait.member) {
                (None, _) => continue,
                (Some((n, Handle::One)), _) => writeln!(text, "work{n}.wait()"),
                (Some((n, Handle::List)), None) => writeln!(text, "[work.wait() for work in work{n}]"),
                // NCCL gives one handle for a whole batch.
                (Some((n, Handle::List)), Some(member)) => {
                    writeln!(text, "work{n}[min({member}, len(work{n}) - 1)].wait()")
                }
            },
            Action::NewGroup if with_creations => match call.group().and_then(|pg_id| job.groups.get(&pg_id)) {
                Some(group) if !script.is_default(group) => {
                    writeln!(text, "{}{}", script.creation(group), remarks(call))
                }
                _ => continue,
            },
            Action::HostSync { .. } if !is_synced => writeln!(text, "sync()"),
            _ => continue,
        };
        written.expect("a String takes any text");
        is_synced = matches!(call.action(), Action::HostSync { .. });
    }
    text.shrink_to_fit();
    text
}

#[derive(Clone, Copy)]
enum Handle {
    One,
    List,
}

/// What is to be assigned to the handle, if there is one.
fn issue_line(script: &Script<'_>, history: &History, issue: &Issue, is_awaited: bool) -> (String, Option<Handle>) {
    let first = history.shape(issue.ops[0]);
    let calls: Result<Vec<_>, _> =
        issue.ops.iter().map(|&op| op::Call::of(script, history.rank, &history.op(op))).collect();
    let calls = match calls {
        Ok(calls) => calls,
        Err(reason) => {
            return (format!("pass{}", comment(&format!("left out {}: {reason}", custom::name(first)))), None);
        }
    };
    let all = |text: fn(&op::Call) -> String| calls.iter().map(text).collect::<Vec<_>>().join(", ");
    if first.kind.is_p2p() && (first.member.is_some() || calls.len() > 1) {
        return (format!("dist.batch_isend_irecv([{}])", all(op::Call::in_batch)), Some(Handle::List));
    }
    // `dist.send` and `dist.recv` are recorded as an async op and its wait.
    match (!first.is_async || is_awaited, calls.len()) {
        (true, _) => (all(op::Call::blocking), None),
        (false, 1) => (all(op::Call::in_flight), Some(Handle::One)),
        (false, _) => (format!("[{}]", all(op::Call::in_flight)), Some(Handle::List)),
    }
}
