//! Finds the infinity that a NaN was made from, where it came in an op that could have meant it.

use commtrace_model::History;
use rustc_hash::FxHashMap;

use super::episodes::{is_never_meant, side};
use crate::origin::What;

/// One rank's, in order: the first such infinity of each line that began with finite values.
pub(super) struct Forerunners<'a> {
    history: &'a History,
    all: Vec<Forerunner>,
}

struct Forerunner {
    /// Its place among the rank's values.
    at: usize,
    what: What,
    /// The step in which its line first had a non-finite value.
    since: usize,
}

#[derive(Clone, Copy)]
enum Line {
    Finite,
    NonFiniteSince(usize),
    /// It has its forerunner, or was never finite.
    Closed,
}

impl<'a> Forerunners<'a> {
    pub fn of(history: &'a History) -> Self {
        let (mut lines, mut all) = (FxHashMap::default(), Vec::new());
        for (at, values) in history.values.ops.iter().enumerate() {
            let found = side(history, at, |it| !it.is_finite());
            let first = if found.is_some() { Line::Closed } else { Line::Finite };
            let line = lines.entry(history.call(values.call).stack()).or_insert(first);
            let Some(what) = found else { continue };
            let since = match *line {
                Line::Finite => history.step_of(values.call),
                Line::NonFiniteSince(step) => step,
                Line::Closed => continue,
            };
            // One that is never meant has had its own episode.
            let op = history.shape(history.op_of(values));
            *line = if side(history, at, |it| is_never_meant(op, it)).is_some() {
                Line::NonFiniteSince(since)
            } else {
                all.push(Forerunner { at, what, since });
                Line::Closed
            };
        }
        Self { history, all }
    }

    /// The first one before `first` whose line was finite until that step or the one before.
    pub fn before(&self, first: What) -> Option<What> {
        let (history, ops) = (self.history, &self.history.values.ops);
        let (end, step) = match first {
            What::Input(at) | What::Output(at) => (at, history.step_of(ops[at].call)),
            What::Parameter { update, .. } => {
                let update = &history.values.updates[update];
                (ops.partition_point(|it| it.call.index() < update.calls), history.step_of_update(update))
            }
        };
        let recent = &self.all[self.all.partition_point(|it| history.step_of(ops[it.at].call) + 1 < step)..];
        recent.iter().take_while(|it| it.at < end).find(|it| it.since + 1 >= step).map(|it| it.what)
    }
}
