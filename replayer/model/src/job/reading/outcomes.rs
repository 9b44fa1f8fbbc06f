//! Takes in the records that say what became of earlier calls.

use super::keys::Key;
use super::threads::ThreadIndex;
use super::{Reader, Row, Sort, Target};
use crate::job::calls::{from_relative, to_relative};
use crate::job::template::State;
use crate::{CallId, Completion, Seen};

impl Reader<'_> {
    #[inline]
    pub(super) fn come_back(&mut self, thread: ThreadIndex, t_ns: Option<u64>, flag: u8) {
        let open = &mut self.threads.get(thread).open;
        for row in open.iter().map(|&row| row as usize) {
            self.rows[row].state.set_return(flag);
            self.columns.returned.set(row, t_ns.map(|t_ns| to_relative(t_ns, self.columns.called.get(row))));
        }
        open.clear();
    }

    #[inline]
    pub(super) fn complete(&mut self, key: Option<Key>, launch: Option<u64>, completion: Completion) {
        let mut launch_row = None;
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
            let known = self.data.calls.captured_completions.entry(CallId(call)).or_insert(completion);
            *known = if completion.done_ns >= known.done_ns { completion } else { *known };
        } else if !state.has(State::DONE) || completion.done_ns >= self.done_ns(row, column_row) {
            self.set_completion(row, completion);
        }
    }

    fn done_ns(&self, row: u32, column_row: u32) -> Option<u64> {
        Some(from_relative(self.columns.done.get(column_row as usize)?, self.columns.called.get(row as usize)))
    }

    #[inline]
    fn set_completion(&mut self, row: u32, Completion { done_ns, duration_ns, queued_ns }: Completion) {
        let (called_ns, row) = (self.columns.called.get(row as usize), &mut self.rows[row as usize]);
        row.state.add(State::DONE);
        self.columns.done.set(row.column_row as usize, done_ns.map(|t_ns| to_relative(t_ns, called_ns)));
        self.columns.duration.set(row.column_row as usize, duration_ns);
        self.columns.queued.set(row.column_row as usize, queued_ns);
    }

    #[inline]
    pub(super) fn time_wait(&mut self, key: Key, reached_ns: Option<u64>) {
        if let Some((row, reached_ns)) = self.keys.take_wait(key).zip(reached_ns) {
            self.set_seen(row as usize, reached_ns, false);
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
    fn row_at(&self, t_ns: u64) -> Option<usize> {
        let is_later = |row: usize| self.columns.called.get(row) > Some(t_ns);
        let (mut end, mut stride) = (self.rows.len(), 1);
        while end > stride && is_later(end - stride) {
            (end, stride) = (end - stride, 2 * stride);
        }
        let mut start = end.saturating_sub(stride);
        while start + 1 < end {
            let middle = start.midpoint(end);
            (start, end) = if is_later(middle) { (start, middle) } else { (middle, end) };
        }
        (start < end && self.columns.called.get(start) == Some(t_ns)).then_some(start)
    }

    #[inline]
    fn set_seen(&mut self, row: usize, t_ns: u64, passed: bool) {
        if let Row { sort: Sort::Other, column_row, .. } = self.rows[row] {
            let relative = to_relative(t_ns, self.columns.called.get(row));
            self.columns.seen.set(column_row as usize, Some(relative << 1 | u64::from(passed)));
        }
    }
}
