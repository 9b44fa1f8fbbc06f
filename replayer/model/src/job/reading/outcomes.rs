//! Takes in the records that say what became of earlier calls.

use super::keys::Key;
use super::threads::ThreadIndex;
use super::{Reader, Row, Sort, Target};
use crate::job::calls::{CALLED, DONE, RETURNED, SEEN, from_relative, to_relative};
use crate::job::template::State;
use crate::{CallId, Completion, Seen};

impl Reader<'_> {
    #[inline(always)]
    pub(super) fn come_back(&mut self, thread: ThreadIndex, t_ns: Option<u64>, flag: u8) {
        let (open, times) = (&mut self.threads.get(thread).open, &mut self.columns.calls);
        while let Some(row) = open.pop() {
            self.rows[row as usize].state.set_return(flag);
            let called_ns = times.get(row, CALLED);
            times.set(row, RETURNED, [t_ns.map(|t_ns| to_relative(t_ns, called_ns))]);
        }
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, key: Option<Key>, launch: Option<u64>, completion: Completion) {
        if let (Some(key), None, true) = (key, launch, self.graphs.is_empty())
            && let Some(row) = self.keys.issue(key)
            && !self.rows[row as usize].state.has(State::DONE)
        {
            return self.set_completion(row, completion);
        }
        // Taken apart, they can stay in registers on the common path.
        let Completion { done_ns, duration_ns, queued_ns } = completion;
        self.complete_any(key, launch, done_ns, duration_ns, queued_ns);
    }

    #[inline(never)]
    fn complete_any(
        &mut self,
        key: Option<Key>,
        launch: Option<u64>,
        done_ns: Option<u64>,
        duration_ns: Option<u64>,
        queued_ns: Option<u64>,
    ) {
        let (completion, mut launch_row) = (Completion { done_ns, duration_ns, queued_ns }, None);
        if let Some(number) = launch.filter(|&number| number > 0) {
            // A launch from before the records begin must not pass for a later one of the same graph.
            let Some(index) = (number - 1).checked_sub(self.data.before.launches) else { return };
            launch_row = self.graphs.launch_row(index);
        }
        let target = match (key, launch_row) {
            (None, Some(row)) => return self.set_completion(row, completion),
            (None, None) => None,
            (Some(key), Some(row)) => self.graphs.find_op_in(row, self.rows[row as usize], key),
            (Some(key), None) => self.find_op(key),
        };
        let Some(target @ Target { row, call }) = target else { return };
        // Of two members of a batch, the one that completed later counts.
        let Row { column_row, state, sort, .. } = self.rows[row as usize];
        if sort == Sort::Launch {
            self.add_flags(target, State::DONE);
            self.graphs.last_done = key.map(|key| (key, CallId(call)));
            let known = self.data.calls.captured_completions.entry(CallId(call)).or_insert(completion);
            *known = if completion.done_ns >= known.done_ns { completion } else { *known };
        } else if !state.has(State::DONE) || completion.done_ns >= self.done_ns(row, column_row) {
            self.set_completion(row, completion);
        }
    }

    #[inline(never)]
    pub(super) fn add_algorithm(&mut self, key: Option<Key>, algorithm: u32) {
        let target = key.and_then(|key| self.find_op(key));
        self.data.calls.algorithm_by_call.extend(target.map(|target| (CallId(target.call), algorithm)));
    }

    fn done_ns(&self, row: u32, column_row: u32) -> Option<u64> {
        Some(from_relative(self.columns.issues.get(column_row, DONE)?, self.columns.calls.get(row, CALLED)))
    }

    #[inline(always)]
    fn set_completion(&mut self, row: u32, Completion { done_ns, duration_ns, queued_ns }: Completion) {
        let (called_ns, row) = (self.columns.calls.get(row, CALLED), &mut self.rows[row as usize]);
        row.state.add(State::DONE);
        let done = done_ns.map(|t_ns| to_relative(t_ns, called_ns));
        self.columns.issues.set(row.column_row, DONE, [done, duration_ns, queued_ns]);
    }

    #[inline(always)]
    pub(super) fn time_wait(&mut self, key: Key, reached_ns: Option<u64>) {
        if let Some((_, op)) = self.graphs.last_done.take().filter(|&(done, _)| done == key) {
            self.data.calls.captured_waits.extend(reached_ns.map(|reached_ns| (op, reached_ns)));
        } else if let Some((row, reached_ns)) = self.keys.take_wait(key).zip(reached_ns) {
            self.set_seen(row, reached_ns, false);
        }
    }

    pub(super) fn time_call(&mut self, call_ns: u64, lag_ns: u64, passed: bool) {
        let seen_ns = call_ns.saturating_add(lag_ns);
        if let Some(row) = self.row_at(call_ns) {
            self.set_seen(row, seen_ns, passed);
        } else if let Ok(at) = self.marks.binary_search_by_key(&Some(call_ns), |(_, mark)| mark.t_ns) {
            self.marks[at].1.seen = if passed { Seen::Past(seen_ns) } else { Seen::Reaching(seen_ns) };
        }
    }

    /// The call that was made at a time. It is a recent one as a rule, so the search starts from the end.
    fn row_at(&self, t_ns: u64) -> Option<u32> {
        let is_later = |row: u32| self.columns.calls.get(row, CALLED) > Some(t_ns);
        let (mut end, mut stride) = (self.rows.len() as u32, 1u32);
        while end > stride && is_later(end - stride) {
            (end, stride) = (end - stride, stride.saturating_mul(2));
        }
        let mut start = end.saturating_sub(stride);
        while start + 1 < end {
            let middle = start.midpoint(end);
            (start, end) = if is_later(middle) { (start, middle) } else { (middle, end) };
        }
        (start < end && self.columns.calls.get(start, CALLED) == Some(t_ns)).then_some(start)
    }

    #[inline(always)]
    fn set_seen(&mut self, row: u32, t_ns: u64, passed: bool) {
        if let Row { sort: Sort::Other, column_row, .. } = self.rows[row as usize] {
            let relative = to_relative(t_ns, self.columns.calls.get(row, CALLED));
            self.columns.others.set(column_row, SEEN, [Some(relative << 1 | u64::from(passed))]);
        }
    }
}
