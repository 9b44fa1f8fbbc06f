//! The part of one rank that a smaller job keeps.

use std::collections::BTreeMap;
use std::ops::Range;

use commtrace_schemas::Counts;

use super::{Action, Call, History};
use crate::CallId;

/// A wait goes with its op, and so does all that became of a call.
#[derive(Clone, Debug, Default)]
pub struct Kept {
    /// In order.
    pub calls: Vec<Range<usize>>,
    /// The members that some of those calls lose, in order. A call that is no issue goes if it is here.
    pub dropped: BTreeMap<CallId, Vec<u32>>,
    /// Places in [`super::RankData::steps`], in order.
    pub marks: Vec<usize>,
    /// The calls before this one lose their times, since the time from them to the next that is kept is not compute.
    pub timed_from: usize,
    /// Takes the place of [`super::RankData::before`].
    pub before: Counts,
    /// Whether what creating its communicators took stays.
    pub has_start_up: bool,
    pub more_notes: Vec<String>,
}

impl Kept {
    pub fn all(history: &History) -> Self {
        let (calls, marks) = (std::iter::once(0..history.calls.len()).collect(), (0..history.steps.len()).collect());
        Self { calls, marks, has_start_up: true, ..Self::none(history) }
    }

    /// All but some calls, which come in their order.
    pub fn without(history: &History, dropped: impl IntoIterator<Item = usize>) -> Self {
        let (mut kept, mut next) = (Self { calls: Vec::new(), ..Self::all(history) }, 0);
        for call in dropped.into_iter().chain([history.calls.len()]) {
            kept.push(std::mem::replace(&mut next, call + 1)..call);
        }
        kept
    }

    pub fn none(history: &History) -> Self {
        Self { before: history.before.clone(), ..Self::default() }
    }

    /// Adds calls that come after all that it has.
    pub fn push(&mut self, calls: Range<usize>) {
        match self.calls.last_mut().filter(|last| last.end == calls.start) {
            Some(last) => last.end = calls.end,
            None => self.calls.extend(Some(calls).filter(|calls| !calls.is_empty())),
        }
    }

    pub fn has(&self, call: Call<'_>) -> bool {
        let has_lost = |call: Call<'_>| {
            self.dropped.get(&call.id).is_some_and(|lost| lost.len() >= call.issue().map_or(0, |it| it.ops.len()))
        };
        let is_left = |call: Call<'_>| self.covers(call.id.index()..call.id.index() + 1) && !has_lost(call);
        is_left(call)
            && match (call.action(), call.target()) {
                (Action::Wait(wait), Some(op)) => {
                    is_left(op) && wait.member.is_none_or(|it| self.member(op.id, it).is_some())
                }
                (Action::StreamWait { .. }, Some(event)) => is_left(event),
                _ => true,
            }
    }

    /// Whether one range has all of these.
    pub(super) fn covers(&self, calls: Range<usize>) -> bool {
        let next = self.calls.get(self.calls.partition_point(|kept| kept.end <= calls.start));
        next.is_some_and(|kept| kept.start <= calls.start && calls.end <= kept.end)
    }

    /// The place of a batch's member in what is left of it.
    pub(super) fn member(&self, call: CallId, member: u32) -> Option<u32> {
        self.dropped.get(&call).map_or(Some(member), |lost| Some(member - lost.binary_search(&member).err()? as u32))
    }
}
