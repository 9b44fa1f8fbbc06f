//! Where a rank's steps end: by its marks, or else by the repetition of its ops and host syncs.
//!
//! `marks` and `repetition` decide, and know nothing of a history. `evidence` gives them what they need from one.

mod evidence;
mod exact;
mod loops;
mod marks;
mod repetition;
mod work;

use std::ops::Range;

use commtrace_schemas::StreamId;
pub(super) use evidence::settle;
pub use work::{StepClass, StepKind, StepWork};

use super::{History, StepMark};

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

    /// The stream on which its steps end. The first may warm up on another.
    pub fn step_stream(&self) -> StreamId {
        self.steps.last().map_or_else(StreamId::default, |step| step.stream)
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

    /// Whether any of its marks says what its step has worked on.
    pub fn has_step_works(&self) -> bool {
        self.steps.iter().any(|mark| mark.work.is_known())
    }

    /// What the step with this number has worked on, as far as that is known.
    pub fn step_work(&self, number: usize) -> StepWork {
        let index = number.checked_sub(self.steps_before()).map(|index| index.saturating_add(self.first_step()));
        index.and_then(|index| self.steps.get(index)).map(|mark| mark.work).unwrap_or_default()
    }

    /// The number of the step that a call is in.
    pub fn step_of(&self, call: crate::CallId) -> usize {
        let marks = self.steps.partition_point(|mark| mark.calls <= call.index());
        self.steps_before() + marks.saturating_sub(self.first_step())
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
