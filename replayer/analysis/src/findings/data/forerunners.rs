//! Finds the infinity that a NaN was made from, where it came in an op that could have meant it.

use commtrace_model::{History, Job};
use rustc_hash::FxHashMap;

use super::episodes::{is_never_meant, side};
use crate::origin::{Place, What};

/// One rank's, in order: the first such infinity of each line that began with finite values.
pub(super) struct Forerunners(Vec<Forerunner>);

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

impl Forerunners {
    pub fn of(history: &History) -> Self {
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
        Self(all)
    }

    /// The first one before `first` whose line was finite until that step or the one before.
    pub fn before(&self, job: &Job, first: Place) -> Option<Place> {
        let (values, step) = (&job.rank(first.rank).values, first.step(job));
        let end = match first.what {
            What::Input(at) | What::Output(at) => at,
            What::Parameter { update, .. } => {
                values.ops.partition_point(|it| it.call.index() < values.updates[update].calls)
            }
        };
        let place = |it: &Forerunner| Place { what: it.what, ..first };
        let recent = &self.0[self.0.partition_point(|it| place(it).step(job) + 1 < step)..];
        recent.iter().take_while(|it| it.at < end).find(|it| it.since + 1 >= step).map(place)
    }
}
