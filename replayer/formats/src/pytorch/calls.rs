//! One rank's calls as lines of Python.

use commtrace_model::{Action, Call, History, Issue, Job, custom};

use super::{comment, creation, is_default, op};

pub(super) fn lines(job: &Job, history: &History, with_creations: bool) -> Vec<String> {
    let mut lines = Vec::new();
    // For each call that gave a handle, the handle's name, and whether it is a list with one for each member.
    let (mut handles, mut count) = (vec![None; history.calls.len()], 0);
    for (index, call) in history.calls.iter().enumerate() {
        let line = match call.action() {
            Action::Issue(issue) => {
                let name = format!("work{}", count + 1);
                let (line, handle) = issue_line(job, history, call, issue, &name);
                count += usize::from(handle.is_some());
                handles[index] = handle.map(|handle| (name, handle));
                line
            }
            Action::Wait(wait) => match (call.target_id().and_then(|id| handles[id.index()].as_ref()), wait.member) {
                (None, _) => continue,
                (Some((name, Handle::One)), _) => format!("{name}.wait()"),
                (Some((name, Handle::List)), None) => format!("[work.wait() for work in {name}]"),
                // NCCL gives one handle for a whole batch.
                (Some((name, Handle::List)), Some(member)) => format!("{name}[min({member}, len({name}) - 1)].wait()"),
            },
            Action::NewGroup if with_creations => match call.group().and_then(|pg_id| job.groups.get(&pg_id)) {
                Some(group) if !is_default(job, group) => creation(job, group),
                _ => continue,
            },
            Action::HostSync { .. } if lines.last().is_none_or(|last| last != "sync()") => "sync()".to_owned(),
            _ => continue,
        };
        let site = job
            .site(history.rank, call.stack())
            .filter(|_| matches!(call.action(), Action::Issue(_) | Action::NewGroup));
        let op = call.issue().map(|issue| history.shape(issue.ops[0])).filter(|op| op.like.is_some());
        let remarks =
            [site.map(|site| site.to_string()), op.map(|op| format!("in place of custom op {}", custom::name(op)))];
        let remarks = Vec::from_iter(remarks.into_iter().flatten());
        lines.push(if remarks.is_empty() { line } else { line + &comment(&remarks.join(", ")) });
    }
    lines
}

#[derive(Clone, Copy)]
enum Handle {
    One,
    List,
}

fn issue_line(job: &Job, history: &History, call: Call<'_>, issue: &Issue, name: &str) -> (String, Option<Handle>) {
    let first = history.shape(issue.ops[0]);
    let calls: Result<Vec<_>, _> =
        issue.ops.iter().map(|&op| op::Call::of(job, history.rank, &history.op(op))).collect();
    let calls = match calls {
        Ok(calls) => calls,
        Err(reason) => {
            return (format!("pass{}", comment(&format!("left out {}: {reason}", custom::name(first)))), None);
        }
    };
    let all = |text: fn(&op::Call) -> String| calls.iter().map(text).collect::<Vec<_>>().join(", ");
    if first.kind.is_p2p() && (first.member.is_some() || calls.len() > 1) {
        return (format!("{name} = dist.batch_isend_irecv([{}])", all(op::Call::in_batch)), Some(Handle::List));
    }
    // `dist.send` and `dist.recv` are recorded as an async op and its wait.

    let blocks =
        !first.is_async || (first.kind.is_p2p() && call.next().is_some_and(|next| next.target_id() == Some(call.id)));
    match (blocks, calls.len()) {
        (true, _) => (all(op::Call::blocking), None),
        (false, 1) => (format!("{name} = {}", all(op::Call::in_flight)), Some(Handle::One)),
        (false, _) => (format!("{name} = [{}]", all(op::Call::in_flight)), Some(Handle::List)),
    }
}
