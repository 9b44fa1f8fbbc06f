//! Walks through one rank's ops, launches and step marks, and counts what it passes. A launch costs one step.

use std::ops::Range;

use commtrace_model::{Call, CallId, History, Job, OpId, Segment};
use commtrace_schemas::digest::{Digest, Place};
use commtrace_schemas::tally::counted_tag;
use commtrace_schemas::{OpKind, PgId, Rank};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The ops that meet by their order: a group's collectives, or its messages from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Sequence {
    pub pg_id: PgId,
    /// The sender, the receiver and, where messages meet by that too, the tag.
    pub channel: Option<([Rank; 2], i64)>,
}

/// What a `counts` record counts apart: the rank's part in a sequence, or one tag of that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Counter {
    pub pg_id: PgId,
    /// The peer, the tag, and whether it receives.
    pub channel: Option<(Rank, i64, bool)>,
}

/// Some ops of one counter.
#[derive(Clone, Copy)]
pub(super) struct Total {
    pub count: u64,
    pub digest: Option<Digest>,
    /// How many calls lie up to the last of them, or 0 if that is before the rank's records.
    pub through: usize,
}

impl Total {
    pub const EMPTY: Self = Self { count: 0, digest: Some(Digest { hash: 0, balance: 0 }), through: 0 };

    /// Adds ops that come later.
    pub fn add(&mut self, more: Self) {
        let digest = self.digest.zip(more.digest).map(|(before, own)| before.then_many(own, more.count));
        *self = Self { count: self.count.saturating_add(more.count), digest, through: more.through };
    }
}

/// What is passed in one piece.
#[derive(Clone, Copy)]
pub(super) enum Unit<'a> {
    Mark,
    Issue(Call<'a>),
    Launch(Segment<'a>),
}

/// A point, and what the rank has issued before it.
#[derive(Clone, Default)]
pub(super) struct Point {
    /// The calls and the marks before it.
    pub calls: usize,
    pub marks: usize,
    /// By counter.
    pub totals: Vec<Total>,
    /// By queue, the sum of its counters' counts.
    pub passed: Vec<u64>,
    pub launches: u64,
    /// How many ops and marks of the history lie before it.
    pub items: u64,
}

pub(super) struct Cursor<'a> {
    pub history: &'a History,
    /// Each with its queue.
    pub counters: Vec<(Counter, usize)>,
    /// The rank's parts in sequences. One that sends to itself has two in one.
    pub queues: Vec<Sequence>,
    queue_ids: FxHashMap<(Sequence, bool), usize>,
    /// By op, its counter and its digest. One without a peer is in no sequence, as far as is known.
    pub ops: Vec<Option<(usize, Option<Digest>)>>,
    /// By the block of a launch, its totals by counter. `through` counts from its first call.
    launches: FxHashMap<usize, SmallVec<[(usize, Total); 2]>>,
    /// The earliest point that may be chosen, and the one that is.
    pub origin: Point,
    pub at: Point,
    /// By queue.
    pub thresholds: Vec<u64>,
}

impl Unit<'_> {
    pub fn calls(self) -> Option<Range<usize>> {
        match self {
            Self::Mark => None,
            Self::Issue(call) => Some(call.id.index()..call.id.index() + 1),
            Self::Launch(segment) => Some(segment.range()),
        }
    }
}

impl<'a> Cursor<'a> {
    /// With `most_ops`, its origin is the start of the batch or launch in which so many ops from the end begin.
    pub fn new(job: &Job, history: &'a History, most_ops: Option<u64>) -> Self {
        let (counters, queues, queue_ids, ops, launches, origin, at, thresholds) = Default::default();
        let mut this = Self { history, counters, queues, queue_ids, ops, launches, origin, at, thresholds };
        let (mut ids, mut places) = (FxHashMap::default(), FxHashMap::default());
        let mut counter =
            |this: &mut Self, counter: Counter| *ids.entry(counter).or_insert_with(|| this.add_counter(job, counter));
        for group in &history.before.groups {
            let ends = group.channels.iter().flat_map(|it| {
                let (end, known) = (
                    |receives| Some((it.peer, counted_tag(it.tag), receives)),
                    |hash| (hash != 0).then_some(Digest { hash, balance: 0 }),
                );
                [(end(false), it.sent, known(it.sent_digest)), (end(true), it.received, known(it.received_digest))]
            });
            for (channel, count, digest) in
                ends.chain([(None, group.collectives, Digest::of_counts(group))]).filter(|it| it.1 > 0)
            {
                let counter = counter(&mut this, Counter { pg_id: group.pg_id, channel });
                this.count(counter, Total { count, digest, through: 0 });
            }
        }
        for op in history.ops.ids().map(|id| history.ops.recorded(id)) {
            let (pg_id, channel) = (
                op.key.pg_id,
                op.peer.filter(|_| op.kind.is_p2p()).map(|peer| (peer, counted_tag(op.tag), op.kind == OpKind::Recv)),
            );
            let digest = Digest::of(&op, || {
                *places.entry(pg_id).or_insert_with(|| Place::of(job.groups.get(&pg_id)?, history.rank))
            });
            let counter =
                (channel.is_some() || !op.kind.is_p2p()).then(|| counter(&mut this, Counter { pg_id, channel }));
            this.ops.push(counter.map(|counter| (counter, digest)));
        }
        for (segment, _) in history.calls.blocks().filter(|(segment, _)| segment.graph_run().is_some()) {
            let mut totals = FxHashMap::<usize, Total>::default();
            for (call, _, counter, digest) in this.ops_in(segment.range()) {
                totals.entry(counter).or_insert(Total::EMPTY).add(Total {
                    count: 1,
                    digest,
                    through: call.index() + 1 - segment.range().start,
                });
            }
            this.launches.insert(segment.block_id(), totals.into_iter().collect());
        }
        this.at.launches = history.before.launches;
        let mut spare = most_ops.map_or(0, |most| (history.op_count() as u64).saturating_sub(most));
        while let Some(unit) = this.next().filter(|&unit| spare > 0 && spare >= this.op_count(unit)) {
            spare -= this.op_count(unit);
            this.pass(unit);
        }
        this.origin = this.at.clone();
        this
    }

    /// The rank's queue in a sequence.
    pub fn queue(&mut self, sequence: Sequence, receives: bool) -> usize {
        *self.queue_ids.entry((sequence, receives)).or_insert_with(|| {
            self.queues.push(sequence);
            [&mut self.origin.passed, &mut self.at.passed, &mut self.thresholds]
                .into_iter()
                .for_each(|it| it.resize(self.queues.len(), 0));
            self.queues.len() - 1
        })
    }

    pub fn has_steps(&self) -> bool {
        self.history.has_step_marks || self.history.before.steps > 0
    }

    /// The number of the step that is under way at a point. A job's first mark ends none if no op is before it.
    pub fn step_at(&self, point: &Point) -> u64 {
        let opening = if self.history.is_resumed() { 0 } else { self.history.first_step() };
        self.history.before.steps.saturating_add(point.marks.saturating_sub(opening) as u64)
    }

    /// Whether nothing of the job lies before a point.
    pub fn is_beginning(&self, point: &Point) -> bool {
        self.step_at(point) == 0 && point.launches == 0 && point.passed.iter().all(|&passed| passed == 0)
    }

    /// Whether any op or mark follows its origin.
    pub fn has_more_than_origin(&self) -> bool {
        self.at.items > self.origin.items || self.next().is_some()
    }

    /// What follows its point.
    pub fn next(&self) -> Option<Unit<'a>> {
        self.units().next()
    }

    pub fn units(&self) -> impl Iterator<Item = Unit<'a>> + use<'a> {
        let (history, from) = (self.history, self.at.calls);
        let mut marks = history.steps[self.at.marks..].iter().filter(|_| history.has_step_marks).peekable();
        let segments = history.calls.segments_in(from..usize::MAX).filter(|segment| segment.has_issues());
        let mut units = segments
            .flat_map(move |segment| {
                let is_launch = segment.graph_run().is_some();
                let issues = segment
                    .calls_in(if is_launch { 0..0 } else { from..usize::MAX })
                    .filter(|call| call.issue().is_some());
                (is_launch && segment.range().start >= from)
                    .then_some(Unit::Launch(segment))
                    .into_iter()
                    .chain(issues.map(Unit::Issue))
            })
            .peekable();
        std::iter::from_fn(move || {
            let next = units.peek().and_then(|unit| unit.calls()).map_or(usize::MAX, |calls| calls.start);
            marks.next_if(|mark| mark.calls <= next).map(|_| Unit::Mark).or_else(|| units.next())
        })
    }

    /// By counter. One can come more than once.
    pub fn totals(&self, unit: Unit<'a>) -> SmallVec<[(usize, Total); 2]> {
        match unit {
            Unit::Mark => SmallVec::new(),
            Unit::Issue(call) => {
                let ops = call.issue().into_iter().flat_map(|issue| &issue.ops).filter_map(|op| self.ops[op.index()]);
                ops.map(|(counter, digest)| (counter, Total { count: 1, digest, through: call.id.index() + 1 }))
                    .collect()
            }
            Unit::Launch(segment) => {
                let moved = |&(counter, total): &(usize, Total)| {
                    (counter, Total { through: segment.range().start + total.through, ..total })
                };
                self.launches[&segment.block_id()].iter().map(moved).collect()
            }
        }
    }

    /// The ops of some calls that are in any sequence, each with its call, member, counter and digest.
    pub fn ops_in(&self, calls: Range<usize>) -> impl Iterator<Item = (CallId, u32, usize, Option<Digest>)> {
        let issues = self.history.calls.range(calls).filter_map(|call| Some((call.id, call.issue()?)));
        let ops = issues.flat_map(|(call, issue)| {
            issue.ops.iter().zip(0..).map(move |(&op, member): (&OpId, u32)| (call, member, op))
        });
        ops.filter_map(|(call, member, op)| {
            self.ops[op.index()].map(|(counter, digest)| (call, member, counter, digest))
        })
    }

    /// Moves its point past the next unit.
    pub fn pass(&mut self, unit: Unit<'a>) {
        self.totals(unit).into_iter().for_each(|(counter, total)| self.count(counter, total));
        self.at.items += self.op_count(unit).max(1);
        self.at.launches = self.at.launches.saturating_add(matches!(unit, Unit::Launch(_)).into());
        match unit.calls() {
            Some(calls) => self.at.calls = calls.end,
            None => (self.at.calls, self.at.marks) = (self.history.steps[self.at.marks].calls, self.at.marks + 1),
        }
    }

    /// How many ops after its point lie below their thresholds, or would if the rank had issued them.
    pub fn owed(&self) -> u64 {
        self.thresholds
            .iter()
            .zip(&self.at.passed)
            .map(|(most, &passed)| most.saturating_sub(passed))
            .fold(0, u64::saturating_add)
    }

    /// Whether all of the next batch or launch that has ops in any sequence lies below their thresholds.
    pub fn is_next_dropped(&self) -> bool {
        let Some(totals) = self.units().map(|unit| self.totals(unit)).find(|totals| !totals.is_empty()) else {
            return false;
        };
        let mut counts = FxHashMap::<usize, u64>::default();
        totals.iter().for_each(|&(counter, total)| *counts.entry(self.counters[counter].1).or_default() += total.count);
        counts.into_iter().all(|(queue, count)| self.at.passed[queue].saturating_add(count) <= self.thresholds[queue])
    }

    fn op_count(&self, unit: Unit<'_>) -> u64 {
        match unit {
            Unit::Mark => 0,
            Unit::Issue(call) => call.issue().map_or(0, |issue| issue.ops.len() as u64),
            Unit::Launch(segment) => self.launches[&segment.block_id()].iter().map(|(_, total)| total.count).sum(),
        }
    }

    fn count(&mut self, counter: usize, total: Total) {
        self.at.totals[counter].add(total);
        let passed = &mut self.at.passed[self.counters[counter].1];
        *passed = passed.saturating_add(total.count);
    }

    fn add_counter(&mut self, job: &Job, counter: Counter) -> usize {
        let (rank, by_tag) = (self.history.rank, job.runs_on_host(counter.pg_id));
        let channel = counter.channel.map(|(peer, tag, receives)| {
            (if receives { [peer, rank] } else { [rank, peer] }, if by_tag { tag } else { 0 })
        });
        let queue = self
            .queue(Sequence { pg_id: counter.pg_id, channel }, counter.channel.is_some_and(|(.., receives)| receives));
        self.counters.push((counter, queue));
        self.at.totals.push(Total::EMPTY);
        self.counters.len() - 1
    }
}
