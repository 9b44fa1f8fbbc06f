//! One rank's records, reduced to its ops, launches and step marks. They are read only as far as they are asked for.

mod reduce;

use reduce::Reducer;
use rustc_hash::FxHashMap;

use crate::digest::Digest;
use crate::store::Stretch;
use crate::{End, PgId, Rank, StepSource, Trace};

/// The ops that meet by their order: a group's collectives, or its messages from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Sequence {
    pub pg_id: PgId,
    /// The sender, the receiver and, where messages meet by that too, the tag.
    pub channel: Option<([Rank; 2], i64)>,
}

/// The rank's part in a sequence.
pub(super) struct Queue {
    pub sequence: Sequence,
    /// How many of its ops have been read, or lie before what has.
    pub issued: u64,
    /// How many of the rank's items lie up to its last op that is known to have completed.
    pub done_through: usize,
    pub is_on_host: bool,
}

/// What a `counts` record counts apart: a queue, or one tag of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Lane {
    pub pg_id: PgId,
    /// The peer, the tag, and whether it receives.
    pub channel: Option<(Rank, i64, bool)>,
}

#[derive(Clone, Copy)]
pub(super) struct Item {
    /// The place of its record in the stretch.
    pub entry: u64,
    pub kind: Kind,
    /// Whether it is of one batch or one launch with the item before it.
    pub is_joined: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// `place` is equal for ops from the same line. `ordinal` is its place in its sequence, from 0.
    Op { lane: u32, digest: Option<Digest>, place: u32, ordinal: u64 },
    /// An op that is in no sequence, as far as is known.
    Loose,
    /// The graph's ops follow it.
    Launch,
    /// `source` is 0 for the best source. A first mark before any op ends no step.
    Mark { source: u8, ends_step: bool },
}

/// What a rank has issued before some point.
#[derive(Clone, Default)]
pub(super) struct Totals {
    /// By lane: how many ops, their digest if it is known, and how many items lie up to the last of them.
    pub lanes: Vec<(u64, Option<Digest>, usize)>,
    /// The steps of the `counts` record, and the marks of each source since.
    pub steps: (u64, [u64; StepSource::RATINGS]),
    pub launches: u64,
    /// How many items lie before the point, and the place of the first record after them.
    pub items: usize,
    pub entry: u64,
}

impl Totals {
    pub fn is_beginning(&self) -> bool {
        self.steps == Default::default() && self.launches == 0 && self.lanes.iter().all(|lane| lane.0 == 0)
    }

    /// Moves the point past an item.
    pub fn pass(&mut self, item: &Item) {
        self.count(item, self.items);
        (self.items, self.entry) = (self.items + 1, item.entry + 1);
    }

    /// Adds the item that has this many others before it.
    pub fn count(&mut self, item: &Item, index: usize) {
        match item.kind {
            Kind::Op { lane, digest: own, .. } => {
                let (count, digest, _) = self.lanes[lane as usize];
                let digest = digest.zip(own).map(|(before, own)| before.then(own));
                self.lanes[lane as usize] = (count.saturating_add(1), digest, index + 1);
            }
            Kind::Launch => self.launches = self.launches.saturating_add(1),
            Kind::Mark { source, ends_step } => self.steps.1[usize::from(source)] += u64::from(ends_step),
            Kind::Loose => {}
        }
    }
}

pub(super) struct Scan<'a> {
    pub trace: &'a Trace,
    pub rank: Rank,
    pub stretch: Stretch,
    /// What lies before the first of `items`.
    pub origin: Totals,
    pub items: Vec<Item>,
    /// Each with its queue.
    pub lanes: Vec<(Lane, usize)>,
    pub queues: Vec<Queue>,
    queue_ids: FxHashMap<(Sequence, bool), usize>,
    pub facts: Facts,
    /// Until the last record has been read.
    reducer: Option<Box<Reducer>>,
    next_part: usize,
}

/// What else the records that have been read say.
#[derive(Default)]
pub(super) struct Facts {
    /// The best source of any mark.
    pub step_source: Option<u8>,
    pub longest_gap_ns: u64,
    pub has_returns: bool,
    pub has_hole: bool,
    pub end: End,
    /// The rest is known only of a scan [`Scan::to_the_end`].
    pub tracks_completion: bool,
    /// How many items lie up to the oldest op in or for which a thread was waiting at the end.
    pub waits_through: Option<usize>,
}

impl<'a> Scan<'a> {
    pub fn new(trace: &'a Trace, rank: Rank, stretch: Stretch) -> Self {
        let (origin, items, lanes, queues, queue_ids, facts) = Default::default();
        let reducer = Some(Box::default());
        Self { trace, rank, stretch, origin, items, lanes, queues, queue_ids, facts, reducer, next_part: 0 }
    }

    /// Reads all of a stretch, and notes which ops completed.
    pub fn to_the_end(trace: &'a Trace, rank: Rank, stretch: Stretch) -> Self {
        let mut scan = Self { reducer: Some(Box::new(Reducer::following_ops())), ..Self::new(trace, rank, stretch) };
        scan.read(usize::MAX);
        scan
    }

    #[inline]
    pub fn item(&mut self, index: usize) -> Option<Item> {
        while index >= self.items.len() && self.reducer.is_some() {
            self.read(1);
            if self.reducer.as_ref().is_some_and(|reducer| reducer.awaits_source()) {
                self.read(1);
            }
        }
        self.items.get(index).copied()
    }

    fn read(&mut self, parts: usize) {
        let Some(mut reducer) = self.reducer.take() else { return };
        let (trace, stretch) = (self.trace, std::mem::take(&mut self.stretch));
        let parts = self.next_part..self.next_part.saturating_add(parts).min(stretch.parts().end);
        self.next_part = parts.end;
        trace.read_stored(self.rank, (&stretch, parts), &mut |entry| reducer.add(self, entry));
        if self.next_part == stretch.parts().end || self.facts.has_hole {
            reducer.finish(self);
        } else {
            self.reducer = Some(reducer);
        }
        self.stretch = stretch;
    }

    pub fn ops(&self) -> usize {
        self.items.iter().filter(|item| matches!(item.kind, Kind::Op { .. } | Kind::Loose)).count()
    }

    /// Moves the origin past some items.
    pub fn forget(&mut self, items: usize) {
        self.items.drain(..items).for_each(|item| self.origin.pass(&item));
    }

    /// Forgets all but the last ops, the batch or launch in which they begin, and the marks just before that.
    pub fn keep_last(&mut self, ops: usize) {
        let is_op = |at: &usize| matches!(self.items[*at].kind, Kind::Op { .. } | Kind::Loose);
        let Some(mut start) = (0..self.items.len()).rev().filter(is_op).nth(ops).map(|before| before + 1) else {
            return;
        };
        while start > 0 && self.items.get(start).is_some_and(|item| item.is_joined) {
            start -= 1;
        }
        self.forget(start);
        self.items.shrink_to_fit();
    }

    /// The rank's queue in a sequence. `receives` tells apart the two that a rank has if it sends to itself.
    pub fn queue(&mut self, sequence: Sequence, receives: bool) -> usize {
        *self.queue_ids.entry((sequence, receives)).or_insert_with(|| {
            let is_on_host = self.trace.group(sequence.pg_id).is_some_and(|group| group.runs_on_host());
            self.queues.push(Queue { sequence, issued: 0, done_through: 0, is_on_host });
            self.queues.len() - 1
        })
    }

    /// The number of the step that is under way at a point.
    pub fn step_at(&self, (before, marks): (u64, [u64; StepSource::RATINGS])) -> u64 {
        before.saturating_add(self.facts.step_source.map_or(0, |source| marks[usize::from(source)]))
    }

    pub fn shows_completion(&self) -> bool {
        let by_returns = |queue: &Queue| queue.issued == 0 || (queue.is_on_host && self.facts.has_returns);
        self.facts.tracks_completion || self.queues.iter().all(by_returns)
    }

    pub fn has_steps(&self) -> bool {
        self.facts.step_source.is_some() || self.origin.steps.0 > 0
    }
}
