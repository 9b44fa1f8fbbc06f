//! Each rank's work as a text, with a symbol for each op, batch, graph launch and step mark.
//!
//! A symbol names groups by their roles and peers by their distances, so ranks that run the same program have one text, and
//! share all that is worked out from it.

use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::ControlFlow;

use commtrace_model::habit::{Departure, departures};
use commtrace_model::{Call, CallId, Cut, History, Job, LaneId, Segment};
use commtrace_schemas::{Op, OpKind, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};

use crate::findings::case::Case;

/// The symbol of a step mark.
pub(super) const MARK: u32 = 0;

/// Whether ops from one line that differ in size have different symbols. Sizes that vary would hide the pattern.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detail {
    Sizes,
    Lines,
}

/// Ops that meet in one order, as one rank sees them: a group's collectives, or its messages to or from one peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Channel {
    role: u32,
    /// Whether it sends, and what to add to its rank to get the peer's.
    message: Option<(bool, u32)>,
}

impl Channel {
    pub fn of(job: &Job, rank: Rank, op: &Op) -> Option<Self> {
        let message =
            op.peer.filter(|_| op.kind.is_p2p()).map(|it| (op.kind == OpKind::Send, it.0.wrapping_sub(rank.0)));
        let is_sure = !job.groups.get(&op.key.pg_id)?.guessed && message.is_some() == op.kind.is_p2p();
        is_sure.then_some(Self { role: job.role(op.key.pg_id, rank)? as u32, message })
    }

    pub fn is_of_messages(self) -> bool {
        self.message.is_some()
    }

    pub fn group(self, job: &Job, rank: Rank) -> PgId {
        job.groups_of(rank).nth(self.role as usize).expect("ranks with one text have the same roles")
    }

    /// The other ranks on it, each with its own view of it.
    pub fn partners(self, job: &Job, rank: Rank) -> impl Iterator<Item = (Rank, Self)> {
        let pg_id = self.group(job, rank);
        let peer = self.message.map(|(_, by)| Rank(rank.0.wrapping_add(by)));
        let members = job.groups[&pg_id].ranks.iter().copied().take(if peer.is_some() { 0 } else { usize::MAX });
        members.chain(peer).filter(move |&other| other != rank).filter_map(move |other| {
            let message = self.message.map(|(sends, by)| (!sends, by.wrapping_neg()));
            Some((other, Self { role: job.role(pg_id, other)? as u32, message }))
        })
    }
}

#[derive(Default)]
pub(super) struct Symbol {
    /// Equal for equal symbols of all texts.
    pub hash: u64,
    /// The same for its stack and its kind alone.
    pub line: u64,
    /// The same for all but its stack: a library may make one call from several lines, as a scatter's root does.
    pub ops: u64,
    /// How many ops it has on each.
    pub channels: Vec<(Channel, usize)>,
}

pub(super) struct Text {
    pub ranks: Vec<Rank>,
    /// Places in `symbols`.
    pub letters: Vec<u32>,
    pub symbols: Vec<Symbol>,
    pub departures: Vec<Departure>,
}

impl Text {
    pub fn symbol(&self, at: usize) -> &Symbol {
        &self.symbols[self.letters[at] as usize]
    }

    pub fn ops_on(&self, at: usize, channel: Channel) -> usize {
        self.symbol(at).channels.iter().find(|(other, _)| *other == channel).map_or(0, |&(_, ops)| ops)
    }

    /// Whether its first so many symbols have the ops of those of `other`.
    pub fn starts_like(&self, other: &Self, length: usize) -> bool {
        length <= self.letters.len().min(other.letters.len())
            && (0..length).rev().all(|at| self.symbol(at).ops == other.symbol(at).ops)
    }
}

pub(super) struct Texts<'a> {
    pub case: Case<'a>,
    pub detail: Detail,
    pub all: Vec<Text>,
    /// By rank, its place in `all`.
    places: Vec<u32>,
}

impl<'a> Texts<'a> {
    pub fn of(case: Case<'a>, detail: Detail) -> Self {
        let identities: Vec<_> =
            case.job.ranks.par_iter().map(|history| Work::of(case, history).identity(detail)).collect();
        let (mut known, mut classes) = (FxHashMap::default(), Vec::<Vec<Rank>>::new());
        let place = |(identity, history): (u64, &History)| {
            let place = *known.entry(identity).or_insert(classes.len());
            classes.resize(classes.len().max(place + 1), Vec::new());
            classes[place].push(history.rank);
            place as u32
        };
        let places = identities.into_iter().zip(&case.job.ranks).map(place).collect();
        let text = |ranks: Vec<Rank>| Work::of(case, case.job.rank(ranks[0])).text(detail, ranks);
        // Ranks that all do the same are in step.
        let has_messages = case.plan.matched_ops.sequences.iter().any(|it| it.message.is_some());
        classes.truncate(if classes.len() > 1 || has_messages { usize::MAX } else { 0 });
        Self { case, detail, all: classes.into_par_iter().map(text).collect(), places }
    }

    /// Whether any departure is to another size from the line that was expected.
    pub fn has_varying_sizes(&self) -> bool {
        let varies = |text: &Text, it: &Departure| text.symbol(it.at).line == text.symbol(it.expected(0)).line;
        self.all.iter().any(|text| text.departures.iter().any(|it| varies(text, it)))
    }

    /// The texts that begin as `text` does, up to a place.
    pub fn twins(&self, text: &Text, length: usize) -> impl Iterator<Item = &Text> {
        self.all.iter().filter(move |other| other.starts_like(text, length))
    }

    pub fn place_of(&self, rank: Rank) -> usize {
        self.places[rank.index()] as usize
    }

    pub fn of_rank(&self, rank: Rank) -> &Text {
        &self.all[self.place_of(rank)]
    }

    /// Where each of a rank's symbols begins, from `from` to `to`. After its last symbol comes the end of its records.
    pub fn cuts(&self, rank: Rank, from: usize, to: usize) -> Vec<Cut> {
        let (history, mut cuts, mut at) = (self.case.job.rank(rank), Vec::new(), 0);
        let _ = Work::of(self.case, history).walk(|cut, _| {
            cuts.extend((at >= from).then_some(cut));
            at += 1;
            if at > to { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        cuts.resize(to + 1 - from, Cut { calls: history.calls.len(), marks: history.steps.len() });
        cuts
    }

    /// The place in a rank's text of a call, or of the first symbol after it.
    pub fn place_of_call(&self, rank: Rank, call: CallId) -> usize {
        let mut at = 0;
        let _ = Work::of(self.case, self.case.job.rank(rank)).walk(|cut, first| {
            let end = first
                .filter(|it| it.is_in_graph())
                .map_or(cut.calls + usize::from(first.is_some()), |it| it.segment.range().end);
            if end > call.index() {
                return ControlFlow::Break(());
            }
            at += 1;
            ControlFlow::Continue(())
        });
        at
    }
}

/// The calls of a rank that make its text.
#[derive(Clone, Copy)]
struct Work<'a> {
    job: &'a Job,
    history: &'a History,
    lane: LaneId,
    /// What a rank does after a failed call is its error handling.
    end: usize,
}

impl<'a> Work<'a> {
    fn of(case: Case<'a>, history: &'a History) -> Self {
        let end = case.evidence.failure(history.rank).map_or(usize::MAX, |call| call.index() + 1);
        Self { job: case.job, history, lane: history.work_lane(), end }
    }

    /// Each segment, with the marks that come before it. Last come those at the end.
    fn segments(self) -> impl Iterator<Item = (std::ops::Range<usize>, Option<Segment<'a>>)> {
        let (steps, mut marks) = (&self.history.steps, 0);
        self.history.calls.segments_in(0..self.end).map(Some).chain([None]).map(move |segment| {
            let (first, start) = (marks, segment.map_or(self.end.saturating_sub(1), |it| it.range().start));
            marks += steps[marks..].iter().take_while(|mark| mark.calls <= start).count();
            (first..marks, segment)
        })
    }

    /// The first op of each of a segment's symbols.
    fn calls(self, segment: Segment<'a>) -> impl Iterator<Item = Call<'a>> {
        let (run, calls) = (segment.graph_run(), segment.calls_in(0..if segment.has_issues() { self.end } else { 0 }));
        let own =
            calls.filter(move |call| call.issue().is_some() && run.map_or(call.lane(), |it| it.lane) == self.lane);
        own.take(if run.is_some() { 1 } else { usize::MAX })
    }

    fn has_marks(self) -> bool {
        self.history.has_step_marks
    }

    /// Gives each symbol's start, and its first op unless it is a mark.
    fn walk(self, mut visit: impl FnMut(Cut, Option<Call<'a>>) -> ControlFlow<()>) -> ControlFlow<()> {
        for (marks, segment) in self.segments() {
            for mark in marks.clone().filter(|_| self.has_marks()) {
                visit(Cut { calls: self.history.steps[mark].calls, marks: mark }, None)?;
            }
            for call in segment.into_iter().flat_map(|segment| self.calls(segment)) {
                let calls = if call.is_in_graph() { call.segment.range().start } else { call.id.index() };
                visit(Cut { calls, marks: marks.end }, Some(call))?;
            }
        }
        ControlFlow::Continue(())
    }

    fn ops(self, call: Call<'a>) -> impl Iterator<Item = commtrace_model::OpId> {
        let calls =
            call.segment.calls_in(call.id.index()..if call.is_in_graph() { usize::MAX } else { call.id.index() + 1 });
        calls.filter_map(Call::issue).flat_map(|issue| issue.ops.iter().copied())
    }

    fn line(self, call: Call<'a>) -> u64 {
        let frames = self.history.frames(call.host_stack());
        FxBuildHasher.hash_one((frames.as_ptr().addr(), self.ops(call).next().map(|op| self.history.shape(op).kind)))
    }

    fn hash(self, call: Call<'a>, detail: Detail) -> u64 {
        FxBuildHasher.hash_one((self.line(call), self.hash_of_ops(call, detail)))
    }

    fn hash_of_ops(self, call: Call<'a>, detail: Detail) -> u64 {
        let (history, mut hasher) = (self.history, FxHasher::default());
        for id in self.ops(call) {
            let (op, pg_id) = (history.shape(id), history.shape(id).key.pg_id);
            let peer = op.peer.map(|peer| peer.0.wrapping_sub(history.rank.0));
            (self.job.role(pg_id, history.rank), op.kind, peer, &op.name).hash(&mut hasher);
            // Without a stack, sizes are all that tells ops apart.
            if op.kind != OpKind::AllToAll && (detail == Detail::Sizes || call.stack().is_none()) {
                let root = op.root.and_then(|root| self.job.position(pg_id, root));
                // Only the root has the whole of a gather or a scatter.
                let counts = match (op.kind, history.ops.counts(id)) {
                    (OpKind::Gather, [own, _]) | (OpKind::Scatter, [_, own]) => [own; 2],
                    (_, counts) => counts,
                };
                (counts, op.dtype, op.reduce_op, root).hash(&mut hasher);
            }
        }
        hasher.finish()
    }

    /// Calls `each` with what `of_block` makes of each segment, once for each block, and with how many marks come before.
    fn by_blocks<T>(self, mut of_block: impl FnMut(Segment<'a>) -> T, mut each: impl FnMut(usize, Option<&T>)) {
        let mut blocks = Vec::from_iter(self.history.calls.blocks().map(|_| None).chain([None]));
        for (marks, segment) in self.segments() {
            let last = blocks.len() - 1;
            let place = |it: Segment<'_>| if it.range().end > self.end { last } else { it.block_id() };
            let block = segment.map(|it| &*blocks[place(it)].get_or_insert_with(|| of_block(it)));
            each(if self.has_marks() { marks.len() } else { 0 }, block);
        }
    }

    /// Equal for equal texts, however their calls fall into blocks.
    fn identity(self, detail: Detail) -> u64 {
        const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
        const PRIME: u128 = (1 << 61) - 1;
        // A hash, and what multiplies the hash of all that came before.
        let times = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            let folded = (product & PRIME) + (product >> 61);
            ((folded & PRIME) + (folded >> 61)) as u64
        };
        let add = |(hash, factor): (u64, u64), next: u64| {
            (times(hash, FACTOR >> 3) + (next >> 3), times(factor, FACTOR >> 3))
        };
        let (mut by_template, mut identity) = (FxHashMap::default(), 1);
        let mut hash = |call: Call<'a>| match call.is_in_graph() {
            true => self.hash(call, detail),
            false => *by_template.entry(call.template_id()).or_insert_with(|| self.hash(call, detail)),
        };
        self.by_blocks(
            |segment| self.calls(segment).map(&mut hash).fold((0, 1), add),
            |marks, block| {
                (0..marks).for_each(|_| identity = add((identity, 1), FACTOR).0);
                block.into_iter().for_each(|&(hash, factor)| identity = times(identity, factor) + hash);
            },
        );
        identity % PRIME as u64
    }

    fn text(self, detail: Detail, ranks: Vec<Rank>) -> Text {
        let (mut symbols, mut known, mut letters) = (vec![Symbol::default()], FxHashMap::default(), Vec::new());
        let mut letter = |call: Call<'a>| {
            let hash = self.hash(call, detail);
            *known.entry(hash).or_insert_with(|| {
                let channel = |op| Channel::of(self.job, self.history.rank, self.history.shape(op));
                let mut all = Vec::from_iter(self.ops(call).filter_map(channel));
                all.sort_unstable();
                let channels = all.chunk_by(|a, b| a == b).map(|same| (same[0], same.len())).collect();
                symbols.push(Symbol { hash, line: self.line(call), ops: self.hash_of_ops(call, detail), channels });
                symbols.len() as u32 - 1
            })
        };
        self.by_blocks(
            |segment| Vec::from_iter(self.calls(segment).map(&mut letter)),
            |marks, block| letters.extend(std::iter::repeat_n(MARK, marks).chain(block.into_iter().flatten().copied())),
        );
        Text { ranks, departures: departures(&letters), letters, symbols }
    }
}
