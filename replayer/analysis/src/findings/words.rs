//! Ranks, calls and endings in plain words.

use commtrace_model::{Action, History, custom};
use commtrace_schemas::{EndState, Frame, Op, OpKind, PgId, Rank, ReduceOp, Site};

use super::case::{Case, Spot};
use crate::fold_ranks;

/// `rank 2`, or `ranks 0-1, 3`.
pub(crate) fn ranks(ranks: &[Rank]) -> String {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    sorted.dedup();
    format!("{} {}", if sorted.len() == 1 { "rank" } else { "ranks" }, fold_ranks(&sorted))
}

pub(super) fn ranks_at(spots: &[Spot]) -> String {
    ranks(&spots.iter().map(|&(rank, _)| rank).collect::<Vec<_>>())
}

/// A regular verb in the present tense, for so many ranks.
pub(crate) fn verb(stem: &str, ranks: usize) -> String {
    format!("{stem}{}", if ranks == 1 { "s" } else { "" })
}

/// The text with its first letter in upper case, to begin a sentence.
pub(crate) fn capital(text: impl AsRef<str>) -> String {
    let mut letters = text.as_ref().chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

pub(crate) fn duration(ns: u64) -> String {
    match ns as f64 / 1e9 {
        seconds if seconds >= 120.0 => format!("{:.0} min", seconds / 60.0),
        seconds if seconds >= 1.0 => format!("{seconds:.1} s"),
        seconds => format!("{:.1} ms", seconds * 1e3),
    }
}

/// `all_reduce(1024 float32, max)`.
pub(crate) fn op(op: &Op) -> String {
    let count = match op.kind {
        OpKind::Barrier => return custom::name(op).to_owned(),
        OpKind::AllGather | OpKind::Gather | OpKind::AllToAll => op.in_count,
        OpKind::Scatter => op.out_count,
        _ => op.in_count.max(op.out_count),
    };
    let mut terms = vec![count.map_or_else(|| op.dtype.to_string(), |count| format!("{count} {}", op.dtype))];
    terms.extend(op.reduction().filter(|it| !matches!(it, ReduceOp::Sum | ReduceOp::Unknown)).map(|it| it.to_string()));
    terms.extend(op.root.filter(|_| op.kind.has_root()).map(|root| format!("root {root}")));
    let towards = if op.kind == OpKind::Send { "to" } else { "from" };
    terms.extend(op.peer.filter(|_| op.kind.is_p2p()).map(|peer| format!("{towards} {peer}")));
    terms.extend((op.tag != 0).then(|| format!("tag {}", op.tag)));
    format!("{}({})", custom::name(op), terms.join(", "))
}

pub(super) fn signal(number: i32) -> String {
    let names = [(1, "HUP"), (2, "INT"), (3, "QUIT"), (4, "ILL"), (6, "ABRT"), (7, "BUS"), (8, "FPE"), (9, "KILL")];
    let more = [(10, "USR1"), (11, "SEGV"), (12, "USR2"), (13, "PIPE"), (15, "TERM"), (24, "XCPU")];
    let name = names.iter().chain(&more).find(|&&(known, _)| known == number);
    name.map_or_else(|| format!("signal {number}"), |(_, name)| format!("SIG{name}"))
}

/// How a rank ended, in a word or two.
pub(super) fn ending(history: &History) -> String {
    let end = &history.end;
    let exception = end.exception.as_deref().and_then(|text| text.split([':', '\n']).next());
    match (end.state, exception, end.signal) {
        (EndState::Died, Some(exception), _) => format!("died of {exception}"),
        (EndState::Died, None, Some(number)) => format!("died of {}", signal(number)),
        (EndState::Running, ..) => "still running".to_owned(),
        (state, ..) => state.to_string(),
    }
}

/// The sentence for a rank that has no op in the trace.
pub(super) fn no_op(history: &History) -> String {
    if history.before.groups.is_empty() {
        " It had issued no op."
    } else {
        " Its last op came before the trace begins."
    }
    .to_owned()
}

impl Case<'_> {
    /// `group 2`, with what it is for where the job says so.
    pub fn group_name(self, pg_id: PgId) -> String {
        let description = self.job.groups.get(&pg_id).and_then(|group| group.description.as_deref());
        match description.filter(|text| !["", "undefined", "default_pg"].contains(text)) {
            Some(description) => format!("group {pg_id} ({description})"),
            None => format!("group {pg_id}"),
        }
    }

    /// The op or the batch that a call issues.
    pub fn ops(self, spot: Spot) -> Option<String> {
        let ids = &self.call(spot).issue()?.ops;
        let mut ops: Vec<_> = ids.iter().take(2).map(|&id| op(&self.job.rank(spot.0).op(id))).collect();
        ops.extend((ids.len() > 2).then(|| format!("{} more", ids.len() - 2)));
        Some(if ops.len() > 1 { format!("batch[{}]", ops.join(", ")) } else { ops.concat() })
    }

    /// `all_reduce(1024 float32) on group 0`.
    pub fn what(self, spot: Spot) -> String {
        let call = self.call(spot);
        match call.action() {
            Action::Issue(issue) => {
                let mode = if call.is_in_graph() { " in a graph" } else { "" };
                format!("{} on {}{mode}", self.ops(spot).unwrap_or_default(), self.group_name(issue.pg_id))
            }
            Action::Wait(_) => call
                .target_id()
                .map_or("a wait".to_owned(), |target| format!("a wait for {}", self.what((spot.0, target)))),
            Action::NewGroup => {
                let members = call
                    .group()
                    .and_then(|pg_id| self.job.groups.get(&pg_id))
                    .map_or_else(String::new, |group| ranks(&group.ranks));
                format!("new_group({members})")
            }
            Action::DestroyGroup => "destroy_process_group".to_owned(),
            Action::Compute { .. } => "compute".to_owned(),
            Action::HostSync { .. } => "a device sync".to_owned(),
            Action::EventRecord { .. } | Action::StreamWait { .. } => "a wait between streams".to_owned(),
        }
    }

    /// `all_reduce(1024 float32) on group 0 at train.py:41`.
    pub fn what_and_where(self, spot: Spot) -> String {
        self.what(spot) + &self.site(spot).map_or_else(String::new, |site| format!(" at {site}"))
    }

    /// The same, with the caller that tells this call from `other`, where its own line does not.
    pub fn told_from(self, spot: Spot, other: Spot) -> String {
        let Some(site) = self.site(spot) else { return self.what(spot) };
        let caller = self.parting_site(spot, other).map(|it| it.line).filter(|line| *line != site.line);
        format!("{} at {}", self.what(spot), Site { callers: caller.map_or(site.callers, |it| vec![it]), ..site })
    }
}

/// A stack on one line, if it says more than its innermost frame does.
pub(super) fn stack(title: &str, frames: &[&Frame]) -> Option<String> {
    let frame = |frame: &&Frame| format!("{} {}", frame.site(), frame.function).trim_end().to_owned();
    let shown: Vec<_> = frames.iter().take(6).map(frame).collect();
    (frames.len() > 1).then(|| format!("{title}, innermost first: {}", shown.join(", ")))
}
