//! Finds the op that each wait is for. Files give its number and its group, one of the two, or neither.

use rustc_hash::FxHashMap;

use super::facts::{Facts, Layer};
use super::layers::{Draft, Span};
use super::names::Role;
use crate::capture::{Call, Capture, Event, Mark, Table};

/// How many ops are looked at for one wait.
const REACH: usize = 1024;
const GUESSED: &str = "the files do not say which op a wait is for; it is taken to be for the latest that had none";

#[derive(Default)]
pub struct Waits {
    /// Whether sync ops are followed by waits too, as they are before torch 2.8.
    follow_sync_ops: bool,
    /// The calls that have numbers, and the place there of the latest with each number.
    numbered: Vec<Numbered>,
    latest: FxHashMap<u64, u32>,
    /// The calls that have had no wait, each with its thread.
    open: Vec<(u32, u32)>,
    /// The marks of the guessed waits since the last call.
    run: Vec<usize>,
}

struct Numbered {
    call: u32,
    /// The place of the one before it with the same number, which is on another group or counter.
    earlier: Option<u32>,
    is_waited: bool,
}

impl Waits {
    pub fn new(drafts: &[Draft], facts: &Table<Facts>) -> Self {
        let is_sync = |draft: &Draft| {
            let dispatch = draft.layer(Layer::Dispatch, facts).filter(|_| draft.layer(Layer::Record, facts).is_some());
            dispatch.is_some_and(|dispatch| dispatch.is_async == Some(false))
        };
        let follow_sync_ops = drafts.windows(2).all(|pair| !is_sync(&pair[0]) || Self::is_wait(&pair[1], facts));
        Self { follow_sync_ops, ..Self::default() }
    }

    /// In old files a wait is just a record that is part of no op.
    pub fn is_wait(draft: &Draft, facts: &Table<Facts>) -> bool {
        let Some(record) = draft.layer(Layer::Record, facts) else { return false };
        let is_alone = [Layer::Dispatch, Layer::Annotation].iter().all(|&layer| draft.layer(layer, facts).is_none());
        record.role == Role::Wait || (record.role == Role::Unnamed && record.dtypes.is_empty() && is_alone)
    }

    pub fn add_call(&mut self, index: usize, call: &Call, thread: u32) {
        self.run.clear();
        if call.is_async || self.follow_sync_ops {
            self.open.push((index as u32, thread));
        }
        if let Some(seq) = call.seq {
            let earlier = self.latest.insert(seq.get(), self.numbered.len() as u32);
            self.numbered.push(Numbered { call: index as u32, earlier, is_waited: false });
        }
    }

    pub fn add_wait(&mut self, capture: &mut Capture, span: Span, facts: &Facts) {
        let fits = |index: u32| {
            let call = &capture.calls[index as usize];
            let names = facts.group.name.as_ref().zip(capture.hints[call.group as usize].name.as_ref());
            names.is_none_or(|(ours, theirs)| ours == theirs)
                && facts.is_p2p.is_none_or(|is_p2p| is_p2p == capture.form(call).kind.is_p2p())
        };
        let is_numbered = span.seq.is_some() || facts.is_p2p.is_some();
        let target = if is_numbered {
            let latest = span.seq.and_then(|seq| self.latest.get(&seq.get()).copied());
            let places = std::iter::successors(latest, |&at| self.numbered[at as usize].earlier).map(|at| at as usize);
            let mut places = places.take(REACH).filter(|&at| fits(self.numbered[at].call));
            let place = places.clone().find(|&at| !self.numbered[at].is_waited).or_else(|| places.next());
            place.map(|at| {
                self.numbered[at].is_waited = true;
                self.numbered[at].call
            })
        } else {
            let mut places = (0..self.open.len()).rev().take(REACH).filter(|&at| fits(self.open[at].0));
            let place = places.clone().find(|&at| self.open[at].1 == span.thread).or_else(|| places.next());
            place.map(|at| self.open.remove(at).0)
        };

        let event = Event::Wait { target, member: facts.member, blocks: facts.blocks };
        capture.marks.push(Mark { calls: capture.calls.len(), t_ns: span.t_ns, event });
        if !is_numbered && target.is_some() {
            capture.note(GUESSED);
            self.run.push(capture.marks.len() - 1);
            self.put_in_order(capture);
        }
    }

    /// Waits in a row are most often in the order of their ops.
    fn put_in_order(&self, capture: &mut Capture) {
        for pair in self.run.windows(2).rev().take(REACH) {
            let Ok([earlier, later]) = capture.marks.get_disjoint_mut([pair[0], pair[1]]) else { return };
            if let (Event::Wait { target: ours, .. }, Event::Wait { target: theirs, .. }) =
                (&mut earlier.event, &mut later.event)
                && ours > theirs
            {
                std::mem::swap(ours, theirs);
            }
        }
    }
}
