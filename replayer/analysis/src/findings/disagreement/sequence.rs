//! The matched ops that follow each other in one order: a group's collectives, or the messages from one rank to another.

use commtrace_model::align::Stream;
use commtrace_model::{CallId, CommId, MatchedOp, Participant};
use commtrace_schemas::{Rank, Signature};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::findings::case::{Case, Spot, spot};
use crate::findings::symbol::Symbols;

/// Ranks are given by their positions in its matched ops.
pub(in crate::findings) struct Sequence<'a> {
    pub(super) case: Case<'a>,
    pub(super) matched_ops: &'a commtrace_model::Sequence,
}

/// The ranks that agree on one op.
pub(super) struct AgreeingRanks {
    /// `None` for the ranks that have left without issuing it.
    pub shape: Option<Signature>,
    pub positions: Vec<usize>,
}

impl<'a> Sequence<'a> {
    pub fn of(case: Case<'a>, comm: CommId, message: Option<[Rank; 2]>) -> Option<Self> {
        let matched_ops = case.plan.matched_ops.sequences.iter().find(|it| (it.comm, it.message) == (comm, message))?;
        Some(Self { case, matched_ops })
    }

    pub(super) fn matched(&self, at: usize) -> MatchedOp<'a> {
        self.case.plan.matched(self.matched_ops.ids()[at])
    }

    pub(super) fn is_of_messages(&self) -> bool {
        self.matched_ops.message.is_some()
    }

    pub(super) fn rank(&self, position: usize) -> Rank {
        self.case.plan.ranks_of(self.matched(0))[position]
    }

    pub(super) fn ranks(&self, positions: &[usize]) -> Vec<Rank> {
        positions.iter().map(|&position| self.rank(position)).collect()
    }

    pub(super) fn positions(&self, ranks: &[Rank]) -> Vec<usize> {
        let ranks: FxHashSet<_> = ranks.iter().collect();
        (0..self.matched_ops.size).filter(|&position| ranks.contains(&self.rank(position))).collect()
    }

    pub(super) fn participant(&self, at: usize, position: usize) -> Option<Participant> {
        self.matched_ops.participant(at, position)
    }

    /// How many of the sequence's ops a rank has issued.
    pub(super) fn issued(&self, position: usize) -> usize {
        self.matched_ops.ops(position).len()
    }

    /// The first op that some rank has left without issuing.
    pub(super) fn first_deserted(&self) -> usize {
        let gone = (0..self.matched_ops.size).filter(|&position| self.has_left(position));
        gone.map(|position| self.issued(position)).min().unwrap_or(usize::MAX)
    }

    /// Of ranks that agree, the first of those that got furthest.
    pub(super) fn spokesman(&self, positions: &[usize]) -> usize {
        positions.iter().copied().min_by_key(|&position| usize::MAX - self.issued(position)).unwrap_or_default()
    }

    pub(super) fn stream(&self, position: usize) -> Stream {
        let mut symbols = Symbols::new(self.case);
        let participants = (0..).map_while(|at| self.participant(at, position));
        Stream {
            symbols: participants.map(|participant| symbols.of(participant)).collect(),
            ended: self.has_left(position),
        }
    }

    /// A rank's op, or else the place after the last one that it issued.
    pub(super) fn anchor(&self, at: usize, position: usize) -> Spot {
        let last = || self.participant(self.issued(position).checked_sub(1)?, position);
        let after_last = || last().map(|participant| (participant.rank, CallId(participant.call.0 + 1)));
        self.participant(at, position)
            .map(spot)
            .or_else(after_last)
            .unwrap_or_else(|| self.case.end_of(self.rank(position)))
    }

    /// The sets of agreeing ranks at one op, the largest first. A rank that might still have come to the op is in none.
    pub(super) fn all_agreeing(&self, at: usize, ignored: &FxHashSet<Rank>) -> Vec<AgreeingRanks> {
        let mut by_shape = FxHashMap::<_, Vec<usize>>::default();
        for (position, participant) in
            (0..self.matched_ops.size).map(|position| (position, self.participant(at, position)))
        {
            if (participant.is_some() || self.has_left(position)) && !ignored.contains(&self.rank(position)) {
                by_shape
                    .entry(participant.map(|participant| Signature::of(&self.case.op(participant))))
                    .or_default()
                    .push(position);
            }
        }
        let mut all_agreeing: Vec<_> =
            by_shape.into_iter().map(|(shape, positions)| AgreeingRanks { shape, positions }).collect();
        all_agreeing.sort_by_key(|agreeing| (usize::MAX - agreeing.positions.len(), agreeing.positions[0]));
        // Shapes that differ only in what a source does not give are no dissent.
        let leader = all_agreeing.first().and_then(|agreeing| agreeing.shape);
        let agrees = |agreeing: &AgreeingRanks| {
            leader.zip(agreeing.shape).is_some_and(|(a, b)| a != b && a.difference(&b).is_none())
        };
        all_agreeing.retain(|agreeing| !agrees(agreeing));
        all_agreeing
    }

    fn has_left(&self, position: usize) -> bool {
        self.case.evidence.has_left(self.rank(position), self.case.group_of(self.matched(0)))
    }
}
