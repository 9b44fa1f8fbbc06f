//! Takes in the records that say what became of earlier calls.

use commtrace_schemas::{self as records, Done, Reached, Waited};

use super::Reader;
use crate::{Action, Call, Completion, History, Return, Row, Seen};

impl Reader<'_> {
    pub(super) fn come_back(&mut self, t_ns: Option<u64>, back: &records::Return) {
        let returned = if back.failed { Return::Failed } else { Return::Returned }(t_ns.into());
        self.threads.get(back.thread).open.drain(..).for_each(|index| self.history.calls[index].returned = returned);
    }

    pub(super) fn complete(&mut self, done: &Done) {
        let history = &mut self.history;
        let number = done.launch.and_then(|number| number.checked_sub(history.before.launches)?.checked_sub(1));
        // A launch from before the records begin must not pass for a later one of the same graph.
        if number.is_none() && done.launch.is_some_and(|number| number > 0) {
            return;
        }
        let run = number.and_then(|at| usize::try_from(at).ok()).filter(|&at| at < history.graph_runs.len());
        let whole = Completion { done_ns: done.done_ns, duration_ns: done.duration_ns, queued_ns: done.queued_ns };
        let Some(key) = done.key else {
            let Some(run) = run else { return };
            history.graph_runs[run].done = Some(history.add(whole));
            // A whole launch's duration is not that of any op in it.
            let end = history.add(Completion { done_ns: done.done_ns, ..Completion::default() });
            for call in &mut history.calls[self.graphs.calls_of(run)] {
                if let Action::Issue(issue) = &mut call.action {
                    issue.done.get_or_insert(end);
                }
            }
            return;
        };
        run.into_iter().for_each(|run| self.graphs.note_timed_ops(run));
        let by_key = || self.by_key.get(key).map(|call| call.index()..call.index() + 1);
        for index in run.map(|run| self.graphs.calls_of(run)).or_else(by_key).unwrap_or_default() {
            let Some(issue) = history.calls[index].issue().filter(|issue| issue.key == key) else { continue };
            // Of two members of a batch, the one that completed later counts.
            if history.done(issue).is_none_or(|other| whole.done_ns >= other.done_ns) {
                let row = history.add(whole);
                if let Action::Issue(issue) = &mut history.calls[index].action {
                    issue.done = Some(row);
                }
            }
        }
    }

    pub(super) fn time_wait(&mut self, waited: &Waited) -> Option<()> {
        let (key, mut waits) = self.untimed_waits.remove_entry(&waited.key?)?;
        self.history.calls[waits[0].index()].seen =
            if waited.reached_ns.is_some() { Seen::Reaching(waited.reached_ns.into()) } else { Seen::Never };
        if waits.len() > 1 {
            waits.remove(0);
            self.untimed_waits.insert(key, waits);
        }
        Some(())
    }

    pub(super) fn time_call(&mut self, &Reached { call_ns, lag_ns, passed }: &Reached) {
        let seen = if passed { Seen::Past } else { Seen::Reaching }(Some(call_ns.saturating_add(lag_ns)).into());
        if let Ok(at) = self.history.calls.binary_search_by_key(&Some(call_ns), Call::t_ns) {
            self.history.calls[at].seen = seen;
        } else if let Ok(at) = self.marks.binary_search_by_key(&Some(call_ns), |(_, mark)| mark.t_ns) {
            self.marks[at].1.seen = seen;
        }
    }
}

impl History {
    fn add(&mut self, Completion { done_ns, duration_ns, queued_ns }: Completion) -> Row {
        Row::push(&mut self.completions, [done_ns, duration_ns, queued_ns].map(Into::into))
    }
}
