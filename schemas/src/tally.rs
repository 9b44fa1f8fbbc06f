//! Counts what a rank has issued, so that a reader can start in the middle of its records.

use std::collections::BTreeMap;

use crate::digest::{Digest, Place};
use crate::{
    ChannelCounts, Counts, GraphId, Group, GroupCounts, Op, OpKey, OpKind, PgId, Rank, Record, Source, Step,
    StepSource, ThreadId,
};

/// How many records later a batch or a receive is no longer expected to go on. A thread may never call again.
const PATIENCE: u64 = 1024;
/// How many ops can await their `source` record. A job that never waits for them gets none.
const MOST_UNRESOLVED: usize = 4096;

/// The tag under which a message is counted. A job may never use a tag twice, and its counts must stay small.
pub fn counted_tag(tag: i64) -> i64 {
    tag.rem_euclid(256)
}

/// The totals of one rank's records, which it must be shown in their order.
///
/// To start in the middle, show it the lasting records before that point, and then the `counts` record there.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    groups: BTreeMap<PgId, GroupTally>,
    places: BTreeMap<PgId, Place>,
    launches: u64,
    /// The steps of the last `counts` record.
    counted_steps: u64,
    /// By the rating of each source that has made marks, how many steps they have ended since.
    marked_steps: [Option<u64>; StepSource::RATINGS],
    /// The ops that each launch of a graph runs.
    bodies: BTreeMap<GraphId, Body>,
    unresolved: Vec<Unresolved>,
    /// The threads whose last call was a member of a batch, and when that was.
    batches: Vec<(ThreadId, OpKey, u64)>,
    /// The tally's clock, which counts records.
    observed: u64,
    last_unresolved_at: u64,
    /// The time of the last op or launch, and whether there was one before it.
    last_issue: Option<(u64, bool)>,
    longest_gap_ns: u64,
    has_issued: bool,
    was_reset: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Summand(PgId, Traffic, Option<Digest>);

#[derive(Clone, Debug, Default)]
struct Body {
    ops: Vec<(PgId, Traffic, Option<Digest>)>,
    /// Each with its place among all the graph's ops.
    unresolved: Vec<(usize, Unresolved)>,
    launches: u64,
    /// What a launch adds to each sequence. It is empty until the first launch after a change to `ops`.
    sums: Vec<((PgId, Traffic), Sequence)>,
}

impl Body {
    fn sums(&mut self) -> &[((PgId, Traffic), Sequence)] {
        if self.sums.is_empty() {
            let mut sums = BTreeMap::<_, Sequence>::new();
            self.ops
                .iter()
                .for_each(|&(pg_id, traffic, digest)| sums.entry((pg_id, traffic)).or_default().append(1, digest));
            self.sums.extend(sums);
        }
        &self.sums
    }
}

/// A send or a receive whose peer is not known yet.
#[derive(Clone, Copy, Debug)]
struct Unresolved {
    key: OpKey,
    member: u32,
    tag: i64,
    received: bool,
    digest: Option<Digest>,
}

impl Unresolved {
    fn of(op: &Op, digest: Option<Digest>) -> Self {
        Self { key: op.key, member: op.member.unwrap_or(0), tag: op.tag, received: op.kind == OpKind::Recv, digest }
    }

    fn is_named_by(&self, source: &Source) -> bool {
        (self.key, self.member) == (source.key, source.member.unwrap_or(0))
    }

    fn with(self, peer: Rank) -> (PgId, Traffic, Option<Digest>) {
        (self.key.pg_id, Traffic::Message { peer, tag: counted_tag(self.tag), received: self.received }, self.digest)
    }
}

#[derive(Clone, Debug, Default)]
struct GroupTally {
    collectives: Sequence,
    /// By peer and tag: sends and receives.
    channels: BTreeMap<(Rank, i64), [Sequence; 2]>,
}

/// Ops that meet by their order.
#[derive(Clone, Copy, Debug)]
struct Sequence {
    count: u64,
    digest: Option<Digest>,
}

impl Default for Sequence {
    fn default() -> Self {
        Self { count: 0, digest: Some(Digest::default()) }
    }
}

impl Sequence {
    fn of_messages(count: u64, hash: u32) -> Self {
        Self { count, digest: (count == 0 || hash != 0).then_some(Digest { hash, balance: 0 }) }
    }

    #[inline]
    fn append(&mut self, count: u64, digest: Option<Digest>) {
        self.count = self.count.saturating_add(count);
        self.digest = self.digest.zip(digest).map(|(before, ops)| before.then_many(ops, count));
    }

    fn hash(self) -> u32 {
        self.digest.map_or(0, |digest| digest.hash)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Traffic {
    Collective,
    Message { peer: Rank, tag: i64, received: bool },
}

impl Traffic {
    fn of(op: &Op) -> Option<Self> {
        if !op.kind.is_p2p() {
            return Some(Self::Collective);
        }
        Some(Self::Message { peer: op.peer?, tag: counted_tag(op.tag), received: op.kind == OpKind::Recv })
    }

    #[inline]
    fn sequence(self, group: &mut GroupTally) -> &mut Sequence {
        match self {
            Self::Collective => &mut group.collectives,
            Self::Message { peer, tag, received } => {
                &mut group.channels.entry((peer, tag)).or_default()[usize::from(received)]
            }
        }
    }
}

impl Tally {
    /// Notes the rank's place in a group. Without it, the digest of a group with an all-to-all is not known.
    pub fn join(&mut self, group: &Group, rank: Rank) {
        self.places.extend(Place::of(group, rank).map(|place| (group.pg_id, place)));
    }

    /// [`Self::observe`], for a caller who knows the record's time.
    #[inline]
    pub fn observe_at(&mut self, t_ns: Option<u64>, record: &Record) {
        if let (Some(t_ns), Record::Op(Op { graph: None, .. }) | Record::GraphLaunch(_)) = (t_ns, record) {
            self.issue_at(t_ns);
        }
        self.observe(record);
    }

    #[inline]
    fn issue_at(&mut self, t_ns: u64) {
        if let Some((last_ns, true)) = self.last_issue.replace((t_ns, self.last_issue.is_some())) {
            self.longest_gap_ns = self.longest_gap_ns.max(t_ns.saturating_sub(last_ns));
        }
    }

    /// What an op outside batches and graphs adds to the totals, if its peer is known.
    pub(crate) fn summand(&self, op: &Op) -> Option<Summand> {
        let traffic = Traffic::of(op).filter(|_| op.member.is_none() && op.graph.is_none())?;
        Some(Summand(op.key.pg_id, traffic, Digest::of(op, || self.places.get(&op.key.pg_id).copied())))
    }

    /// Whether the next record may be one that is not shown in full: no batch is open.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.batches.is_empty()
    }

    /// Then stands for [`Self::observe_at`], of an op that has been observed before or else of a `return`.
    #[inline]
    pub(crate) fn observe_briefly(&mut self, t_ns: u64, op: Option<&Summand>) {
        self.observed += 1;
        if let Some(&Summand(pg_id, traffic, digest)) = op {
            self.issue_at(t_ns);
            self.groups.get_mut(&pg_id).into_iter().for_each(|group| traffic.sequence(group).append(1, digest));
        }
    }

    /// Takes in the rank's next record. A `counts` record replaces the totals.
    #[inline]
    pub fn observe(&mut self, record: &Record) {
        self.observed += 1;
        if !self.batches.is_empty() {
            let (ended, now) = (ends_batch_of(record), self.observed);
            self.batches.retain(|&(thread, _, at)| Some(thread) != ended && now - at < PATIENCE);
        }
        match record {
            Record::Op(op) => self.add_op(op),
            Record::Wait(_) | Record::Return(_) => {}
            other => self.add_other(other),
        }
    }

    #[inline]
    fn add_op(&mut self, op: &Op) {
        let (traffic, digest) = (Traffic::of(op), Digest::of(op, || self.places.get(&op.key.pg_id).copied()));
        if let Some(graph) = op.graph {
            let Body { ops, unresolved, sums, .. } = self.bodies.entry(graph).or_default();
            sums.clear();
            return match traffic {
                Some(traffic) => ops.push((op.key.pg_id, traffic, digest)),
                None => unresolved.push((ops.len() + unresolved.len(), Unresolved::of(op, digest))),
            };
        }
        self.has_issued = true;
        if op.member.is_some() {
            self.batches.push((op.thread, op.key, self.observed));
        }
        match traffic {
            Some(traffic) => traffic.sequence(self.groups.entry(op.key.pg_id).or_default()).append(1, digest),
            None => {
                if self.unresolved.len() == MOST_UNRESOLVED {
                    self.unresolved.drain(..MOST_UNRESOLVED / 2);
                }
                self.unresolved.push(Unresolved::of(op, digest));
                self.last_unresolved_at = self.observed;
            }
        }
    }

    fn add_other(&mut self, record: &Record) {
        match record {
            Record::GraphCapture(capture) => drop(self.bodies.remove(&capture.graph)),
            Record::GraphLaunch(launch) => {
                self.launches = self.launches.saturating_add(1);
                let Some(body) = self.bodies.get_mut(&launch.graph) else { return };
                body.launches += 1;
                if !body.unresolved.is_empty() {
                    self.has_issued = true;
                }
                for &((pg_id, traffic), Sequence { count, digest }) in body.sums() {
                    traffic.sequence(self.groups.entry(pg_id).or_default()).append(count, digest);
                    self.has_issued = true;
                }
            }
            Record::Source(source) => drop(self.resolve(source)),
            Record::Step(step) => self.marked_steps[step.source.rating()] = Some(self.marked_after(step)),
            Record::Counts(counts) => self.reset(counts),
            _ => {}
        }
    }

    /// Adds to a `source` record that is yet to be observed what it repeats of its op.
    pub fn complete(&self, source: &mut Source) {
        if let Some(op) = self.unresolved.iter().find(|op| op.is_named_by(source)) {
            (source.is_send, source.tag) = (!op.received, op.tag);
        }
    }

    fn resolve(&mut self, source: &Source) -> Option<()> {
        let ((pg_id, traffic, digest), times) = if let Some(graph) = source.graph {
            let body = self.bodies.get_mut(&graph)?;
            let at = body.unresolved.iter().position(|(_, op)| op.is_named_by(source))?;
            let (place, op) = body.unresolved.remove(at);
            body.ops.insert(place - at, op.with(source.peer));
            body.sums.clear();
            (op.with(source.peer), body.launches)
        } else {
            let at = self.unresolved.iter().position(|op| op.is_named_by(source));
            // It may be from before the point at which reading started.
            let earlier =
                Unresolved { key: source.key, member: 0, tag: source.tag, received: !source.is_send, digest: None };
            (at.map(|at| self.unresolved.remove(at)).or(self.was_reset.then_some(earlier))?.with(source.peer), 1)
        };
        (0..times).for_each(|_| traffic.sequence(self.groups.entry(pg_id).or_default()).append(1, digest));
        Some(())
    }

    fn reset(&mut self, counts: &Counts) {
        let tally_of = |group: &GroupCounts| {
            let ends = |it: &ChannelCounts| {
                [Sequence::of_messages(it.sent, it.sent_digest), Sequence::of_messages(it.received, it.received_digest)]
            };
            let channels = group.channels.iter().map(|it| ((it.peer, it.tag), ends(it))).collect();
            let digest = Digest::of_counts(group).or((group.collectives == 0).then(Digest::default));
            (group.pg_id, GroupTally { collectives: Sequence { count: group.collectives, digest }, channels })
        };
        self.groups = counts.groups.iter().map(tally_of).collect();
        (self.launches, self.longest_gap_ns) = (counts.launches, counts.longest_gap_ns);
        (self.counted_steps, self.marked_steps) = (counts.steps, self.marked_steps.map(|steps| steps.map(|_| 0)));
        self.has_issued |= !counts.groups.is_empty() || counts.steps > 0;
        self.was_reset = true;
    }

    /// The totals, with groups in the order of their ids, and channels in that of their peers and tags.
    ///
    /// An op without a peer counts from its `source` record on.
    pub fn counts(&self) -> Counts {
        let counts_of = |(&pg_id, group): (&PgId, &GroupTally)| {
            let channels = group.channels.iter();
            let channels = channels.map(|(&(peer, tag), &[sent, received])| {
                let (sent_digest, received_digest) = (sent.hash(), received.hash());
                ChannelCounts { peer, sent: sent.count, received: received.count, tag, sent_digest, received_digest }
            });
            let (all, balance) = (group.collectives, group.collectives.digest.map(|digest| digest.balance));
            let balance = balance.filter(|_| all.count > 0);
            GroupCounts { pg_id, collectives: all.count, channels: channels.collect(), digest: all.hash(), balance }
        };
        let groups = self.groups.iter().map(counts_of).collect();
        Counts { groups, steps: self.steps(), launches: self.launches, longest_gap_ns: self.longest_gap_ns }
    }

    /// The number of the step under way: the steps that the best source has marked, less a first mark before any op.
    pub fn steps(&self) -> u64 {
        self.counted_steps.saturating_add(self.marked_steps.into_iter().flatten().next().unwrap_or(0))
    }

    pub(crate) fn reopen_step(&mut self, source: StepSource) {
        self.marked_steps[source.rating()].iter_mut().for_each(|steps| *steps = steps.saturating_sub(1));
    }

    /// What [`Self::steps`] would be after `mark`, unless a better source has made marks.
    pub fn steps_after(&self, mark: &Step) -> Option<u64> {
        let is_best = self.marked_steps[..mark.source.rating()].iter().all(Option::is_none);
        is_best.then(|| self.counted_steps.saturating_add(self.marked_after(mark)))
    }

    fn marked_after(&self, mark: &Step) -> u64 {
        match (self.marked_steps[mark.source.rating()], mark.same_step == Some(true)) {
            // The first mark, which came before any op, has moved to here.
            (Some(0), true) if self.counted_steps == 0 => self.has_issued.into(),
            (steps, true) => steps.unwrap_or(0),
            (steps, false) => steps.map_or(self.has_issued.into(), |steps| steps + 1),
        }
    }

    /// Whether reading could start with `next`, the record that is to be observed next: the point before it is neither
    /// inside a batch, nor between an op without a peer and its `source` record.
    pub fn is_clean_before(&self, next: &Record) -> bool {
        let is_over = |&(thread, key, _): &(ThreadId, OpKey, u64)| {
            ends_batch_of(next) == Some(thread) && !matches!(next, Record::Op(op) if op.key == key)
        };
        let awaits_source = !self.unresolved.is_empty() && self.observed - self.last_unresolved_at < PATIENCE;
        self.batches.iter().all(is_over) && !awaits_source
    }
}

/// The thread whose batch a record ends, unless it is a further member.
fn ends_batch_of(record: &Record) -> Option<ThreadId> {
    match record {
        Record::Op(op) => Some(op.thread),
        Record::Wait(wait) => Some(wait.thread),
        Record::Step(step) => Some(step.thread),
        Record::GraphLaunch(launch) => Some(launch.thread),
        Record::HostSync(sync) => Some(sync.thread),
        _ => None,
    }
}
