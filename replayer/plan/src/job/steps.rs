//! Where a rank's steps end: by its marks, or else by the repeating pattern of its ops.

use std::ops::Range;

use commtrace_schemas::StepSource;
use rustc_hash::FxHashMap;

use super::{History, Seen, StepMark};

/// Steps by their numbers, which count from 0 at the job's start, wherever its records begin. The last is the one before
/// `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepRange {
    pub start: usize,
    /// Without one, what follows the last step is included.
    pub end: Option<usize>,
}

impl StepRange {
    pub fn contains(self, step: usize) -> bool {
        step >= self.start && self.end.is_none_or(|end| step < end)
    }
}

impl History {
    /// The index of the mark that ends the first step. One that comes before any op ends no step: it begins the first.
    pub fn first_step(&self) -> usize {
        let leads = |step: &StepMark| !self.calls.segments_in(0..step.calls).any(|segment| segment.has_issues());
        usize::from(self.steps.len() > usize::from(!self.is_resumed()) && leads(&self.steps[0]))
    }

    /// Whether its records begin after its first op.
    pub fn is_resumed(&self) -> bool {
        self.before.steps > 0 || !self.before.groups.is_empty()
    }

    /// The number of the first step that has an op in its records.
    pub fn steps_before(&self) -> usize {
        let under_way = usize::try_from(self.before.steps).unwrap_or(usize::MAX).min(usize::MAX / 2);
        under_way + if self.is_resumed() { self.first_step() } else { 0 }
    }

    /// How many steps it had ended at its last mark. A mark that only begins the first step does not count.
    pub fn numbered_steps(&self) -> usize {
        self.steps_before() + self.steps.len() - self.first_step()
    }

    /// The calls of some steps, and the marks from the one before them to their last.
    pub fn window(&self, steps: StepRange) -> (Range<usize>, Range<usize>) {
        let marks_before = |step: usize| {
            step.saturating_sub(self.steps_before()).saturating_add(self.first_step()).min(self.steps.len())
        };
        let calls_before = |marks: usize| marks.checked_sub(1).map_or(0, |last| self.steps[last].calls);
        let start = if steps.start <= self.steps_before() { 0 } else { marks_before(steps.start) };
        let end = steps.end.filter(|_| !self.steps.is_empty()).map(marks_before);
        let calls = calls_before(start)..end.map_or(self.calls.len(), calls_before);
        (calls, start.saturating_sub(1)..end.unwrap_or(self.steps.len()))
    }
}

/// Keeps the marks of the best source that the rank has.
pub(super) fn settle(history: &mut History, marks: Vec<(StepSource, StepMark)>) {
    let rating = |source: StepSource| source.max(StepSource::User);
    let (steps, source) = match marks.iter().map(|&(source, _)| rating(source)).min() {
        Some(best) => {
            (marks.into_iter().filter(|&(source, _)| rating(source) == best).map(|(_, mark)| mark).collect(), best)
        }
        None => {
            let steps = from_pattern(history);
            let source = if steps.is_empty() { StepSource::Unknown } else { StepSource::Pattern };
            (steps, source)
        }
    };
    (history.data_mut().steps, history.data_mut().step_source) = (steps, source);
}

fn from_pattern(history: &History) -> Vec<StepMark> {
    let (mut symbols, mut text, mut calls) = (FxHashMap::default(), Vec::new(), Vec::new());
    for segment in history.calls.segments() {
        // No step ends inside a graph, so its first op stands for all of it.
        let most = if segment.graph_run().is_some() { 1 } else { usize::MAX };
        for (call, issue) in segment.calls().filter_map(|call| Some((call, call.issue()?))).take(most) {
            let op = history.shape(issue.ops[0]);
            // Sizes may change from step to step, so they tell ops apart only where nothing better does.
            let size = call.stack().is_none().then_some((op.in_count, op.out_count));
            let what = (op.kind, op.name.as_deref());
            let symbol = (call.lane(), issue.pg_id, what, call.stack(), call.graph_run().map(|run| run.stack), size);
            let next = symbols.len();
            text.push(*symbols.entry(symbol).or_insert(next));
            calls.push(call.id);
        }
    }
    let Some((mut run, period)) = longest_repeat(&text) else { return Vec::new() };
    // A first step may take another way through torch, as when it compiles, to the same lines of the job.
    let line = |at: usize| {
        let call = history.call(calls[at]);
        Some((history.site(call.stack())?, history.shape(call.issue()?.ops[0]).kind, call.is_in_graph()))
    };
    let same_lines =
        |start: usize| (start..start + period).all(|at| line(at).is_some() && line(at) == line(at + period));
    if run.len().is_multiple_of(period) && run.start.checked_sub(period).is_some_and(same_lines) {
        run.start -= period;
    }
    // Count back from the end of the run: what comes before the loop often looks like a step's tail.
    let mut ends: Vec<_> = (run.start + 1..=run.end).rev().step_by(period).collect();
    ends.reverse();
    let mark = |end: usize| {
        // The waits and syncs that follow a step's last op are part of it.
        let op = history.call(calls[end - 1]);
        let after = if op.is_in_graph() { op.segment.range().end } else { op.id.index() + 1 };
        let trailing = history.calls.range(after..usize::MAX).take_while(|call| {
            use super::Action::{HostSync, StreamWait, Wait};
            !call.is_in_graph() && matches!(call.action(), Wait(_) | StreamWait { .. } | HostSync { .. })
        });
        let calls = after + trailing.count();
        let (last, mut earlier) = (history.call(crate::CallId::new(calls - 1)), history.calls.range(0..calls).rev());
        let stream = earlier.find_map(|call| call.graph_run().map(|run| run.stream).or(call.action().stream()));
        let t_ns = last.returned_ns().or(last.t_ns());
        StepMark { calls, lane: last.lane(), t_ns, stream: stream.unwrap_or_default(), seen: Seen::Never }
    };
    ends.into_iter().map(mark).collect()
}

/// The longest stretch through the middle of `text` that repeats at least twice, and its shortest period.
fn longest_repeat(text: &[usize]) -> Option<(Range<usize>, usize)> {
    let middle = text.len() / 2;
    let reversed: Vec<_> = text.iter().rev().copied().collect();
    let ahead = common_prefixes(&text[middle..], &text[middle..]);
    let behind = common_prefixes(&reversed[text.len() - middle..], &reversed);
    let runs = (1..=text.len() - middle).map(|period| {
        let start = middle - behind[text.len() - middle - period];
        (start..middle + period + ahead.get(period).copied().unwrap_or(0), period)
    });
    runs.filter(|(run, period)| run.len() >= 2 * period).min_by_key(|(run, period)| (usize::MAX - run.len(), *period))
}

/// For each place in `text`, how far it goes on as `pattern` begins. This is the Z algorithm.
fn common_prefixes(pattern: &[usize], text: &[usize]) -> Vec<usize> {
    let joined: Vec<_> = pattern.iter().chain(&[usize::MAX]).chain(text).collect();
    let (mut lengths, mut left, mut right) = (vec![0; joined.len()], 0, 0);
    for at in 1..joined.len() {
        let mut length = if at < right { lengths[at - left].min(right - at) } else { 0 };
        while joined.get(at + length).is_some_and(|&symbol| symbol == joined[length]) {
            length += 1;
        }
        lengths[at] = length;
        if at + length > right {
            (left, right) = (at, at + length);
        }
    }
    lengths.split_off(pattern.len() + 1)
}

#[cfg(test)]
mod tests {
    use super::longest_repeat;

    fn repeat_in(text: &str) -> Option<(&str, usize)> {
        longest_repeat(&text.bytes().map(usize::from).collect::<Vec<_>>()).map(|(run, period)| (&text[run], period))
    }

    #[test]
    fn finds_the_loop_between_set_up_and_tear_down() {
        assert_eq!(repeat_in("xyabcabcabcz"), Some(("abcabcabc", 3)));
    }

    #[test]
    fn prefers_the_step_to_the_layers_inside_it() {
        assert_eq!(repeat_in("aaabaaabaaab"), Some(("aaabaaabaaab", 4)));
    }

    #[test]
    fn finds_nothing_where_nothing_repeats() {
        assert_eq!(repeat_in("abcdef"), None);
        assert_eq!(repeat_in("a"), None);
        assert_eq!(repeat_in(""), None);
    }
}
