//! The meetings that follow each other in one order: a group's collectives, or the messages from one rank to another.

use commtrace_plan::{CallId, CommId, Meeting, Seat};
use commtrace_schemas::{Rank, Signature};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::findings::align::Stream;
use crate::findings::case::{Case, Spot, spot};
use crate::findings::symbol::Symbols;

/// Ranks are given by their positions in its meetings.
pub(in crate::findings) struct Sequence<'a> {
    pub(super) case: Case<'a>,
    pub(super) meetings: &'a commtrace_plan::Sequence,
}

/// The ranks that agree on one op.
pub(super) struct Camp {
    /// `None` for the ranks that have left without issuing it.
    pub shape: Option<Signature>,
    pub positions: Vec<usize>,
}

impl<'a> Sequence<'a> {
    pub fn of(case: Case<'a>, comm: CommId, message: Option<[Rank; 2]>) -> Option<Self> {
        let meetings = case.plan.meetings.sequences.iter().find(|it| (it.comm, it.message) == (comm, message))?;
        Some(Self { case, meetings })
    }

    pub(super) fn meeting(&self, at: usize) -> Meeting<'a> {
        self.case.plan.meeting(self.meetings.ids()[at])
    }

    pub(super) fn is_of_messages(&self) -> bool {
        self.meetings.message.is_some()
    }

    pub(super) fn rank(&self, position: usize) -> Rank {
        self.case.plan.ranks_of(self.meeting(0))[position]
    }

    pub(super) fn ranks(&self, positions: &[usize]) -> Vec<Rank> {
        positions.iter().map(|&position| self.rank(position)).collect()
    }

    pub(super) fn positions(&self, ranks: &[Rank]) -> Vec<usize> {
        let ranks: FxHashSet<_> = ranks.iter().collect();
        (0..self.meetings.size).filter(|&position| ranks.contains(&self.rank(position))).collect()
    }

    pub(super) fn seat(&self, at: usize, position: usize) -> Option<Seat> {
        self.meetings.seat(at, position)
    }

    /// How many of the sequence's ops a rank has issued.
    pub(super) fn issued(&self, position: usize) -> usize {
        self.meetings.ops(position).len()
    }

    /// The first op that some rank has left without issuing.
    pub(super) fn first_deserted(&self) -> usize {
        let gone = (0..self.meetings.size).filter(|&position| self.has_left(position));
        gone.map(|position| self.issued(position)).min().unwrap_or(usize::MAX)
    }

    /// Of ranks that agree, the first of those that got furthest.
    pub(super) fn spokesman(&self, positions: &[usize]) -> usize {
        positions.iter().copied().min_by_key(|&position| usize::MAX - self.issued(position)).unwrap_or_default()
    }

    pub(super) fn stream(&self, position: usize) -> Stream {
        let mut symbols = Symbols::new(self.case);
        let seats = (0..).map_while(|at| self.seat(at, position));
        Stream { symbols: seats.map(|seat| symbols.of(seat)).collect(), ended: self.has_left(position) }
    }

    /// A rank's op, or else the place after the last one that it issued.
    pub(super) fn anchor(&self, at: usize, position: usize) -> Spot {
        let last = || self.seat(self.issued(position).checked_sub(1)?, position);
        let after_last = || last().map(|seat| (seat.rank, CallId(seat.call.0 + 1)));
        self.seat(at, position).map(spot).or_else(after_last).unwrap_or_else(|| self.case.end_of(self.rank(position)))
    }

    /// The camps at one op, the largest first. A rank that might still have come to the op is in none.
    pub(super) fn camps(&self, at: usize, ignored: &FxHashSet<Rank>) -> Vec<Camp> {
        let mut by_shape = FxHashMap::<_, Vec<usize>>::default();
        for (position, seat) in (0..self.meetings.size).map(|position| (position, self.seat(at, position))) {
            if (seat.is_some() || self.has_left(position)) && !ignored.contains(&self.rank(position)) {
                by_shape.entry(seat.map(|seat| Signature::of(&self.case.op(seat)))).or_default().push(position);
            }
        }
        let mut camps: Vec<_> = by_shape.into_iter().map(|(shape, positions)| Camp { shape, positions }).collect();
        camps.sort_by_key(|camp| (usize::MAX - camp.positions.len(), camp.positions[0]));
        // Shapes that differ only in what a source does not give are no dissent.
        let leader = camps.first().and_then(|camp| camp.shape);
        let agrees = |camp: &Camp| leader.zip(camp.shape).is_some_and(|(a, b)| a != b && a.difference(&b).is_none());
        camps.retain(|camp| !agrees(camp));
        camps
    }

    fn has_left(&self, position: usize) -> bool {
        self.case.evidence.has_left(self.rank(position), self.case.group_of(self.meeting(0)))
    }
}
