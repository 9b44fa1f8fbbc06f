//! Calls reduced to what can be compared across ranks.

use std::hash::{DefaultHasher, Hash, Hasher};

use commtrace_plan::{Difference, Seat, custom};
use commtrace_schemas::{Dtype, Op, OpKind, Rank, ReduceOp, StackId};
use rustc_hash::FxHashMap;

use super::align::{Edit, Skip, Symbol, by_habit};
use super::case::{Case, Spot};

/// What the ranks of an op have to agree on. The splits of an all-to-all are agreed on in pairs, and are not here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    kind: OpKind,
    /// A digest of its name if it is a custom op, and else the same for all.
    name: Option<u64>,
    dtype: Option<Dtype>,
    root: Option<Rank>,
    size: [Option<u64>; 2],
    reduction: Option<ReduceOp>,
}

impl Shape {
    pub fn of(op: &Op) -> Self {
        use OpKind::*;
        let (input, output) = (op.in_count, op.out_count);
        let size = match op.kind {
            AllReduce | Broadcast | Reduce | Send | Recv => [input.max(output), None],
            AllGather => [input.filter(|_| op.out_splits.iter().all(|&share| Some(share) == input)), output],
            ReduceScatter => [input, output.filter(|_| op.in_splits.iter().all(|&share| Some(share) == output))],
            Gather => [input, None],
            Scatter => [output, None],
            AllToAll | Barrier | Custom | Unknown => [None, None],
        };
        Self {
            kind: if op.kind == Recv { Send } else { op.kind },
            // The two ends of a message may well have different names.
            name: (op.kind != Unknown).then(|| custom::own_name(op).filter(|_| !op.kind.is_p2p()).map_or(0, digest)),
            dtype: Some(op.dtype).filter(|&dtype| dtype != Dtype::Unknown && !matches!(op.kind, Barrier | Custom)),
            root: op.root.filter(|_| op.kind.has_root()),
            size,
            reduction: op.reduction().filter(|&reduction| reduction != ReduceOp::Unknown),
        }
    }

    /// The first way in which two shapes are known to differ. What a source does not give differs from nothing.
    pub fn difference(&self, other: &Self) -> Option<Difference> {
        fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
            a.zip(b).is_some_and(|(a, b)| a != b)
        }
        let kind = |shape: &Self| Some(shape.kind).filter(|kind| !matches!(kind, OpKind::Unknown | OpKind::Custom));
        let tests = [
            (Difference::Kind, differ(kind(self), kind(other)) || differ(self.name, other.name)),
            (Difference::Dtype, differ(self.dtype, other.dtype)),
            (Difference::Root, differ(self.root, other.root)),
            (Difference::Size, differ(self.size[0], other.size[0]) || differ(self.size[1], other.size[1])),
            (Difference::ReduceOp, differ(self.reduction, other.reduction)),
        ];
        tests.into_iter().find_map(|(difference, found)| found.then_some(difference))
    }
}

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Makes symbols, and works out each stack's identity once.
pub(super) struct Symbols<'a> {
    case: Case<'a>,
    places: FxHashMap<(Rank, StackId), u64>,
}

impl<'a> Symbols<'a> {
    pub fn new(case: Case<'a>) -> Self {
        Self { case, places: FxHashMap::default() }
    }

    /// Equal for calls that the job reached by the same lines, on whichever ranks.
    pub fn place(&mut self, spot: Spot) -> Option<u64> {
        let case = self.case;
        let lines = || digest(case.frames(spot).iter().map(|frame| frame.site()).collect::<Vec<_>>());
        Some(*self.places.entry((spot.0, case.call(spot).stack()?)).or_insert_with(lines))
    }

    /// The places of the ops that a rank issued before a call.
    pub fn past(&mut self, (rank, call): Spot) -> Vec<u64> {
        let earlier = self.case.issues(rank).take_while(|(other, _)| other.id < call);
        earlier.filter_map(|(other, _)| self.place((rank, other.id))).collect()
    }

    /// What the job's earlier rounds say of a rank that is at `odd`, while others are in the collective at `usual`.
    pub fn by_habit(&mut self, usual: Spot, odd: Spot) -> Option<Edit> {
        // The rank may make that collective from a line of its own, so it is found by the number that it had last time.
        let (case, place) = (self.case, self.place(usual)?);
        let issues = |(rank, before): Spot| {
            let earlier = case.issues(rank).take_while(move |(call, _)| call.id < before);
            earlier.filter_map(move |(call, _)| Some(((rank, call.id), call.key()?)))
        };
        let pg_id = case.key(usual)?.pg_id;
        let (_, key) =
            issues(usual).filter(|&(spot, key)| key.pg_id == pg_id && self.place(spot) == Some(place)).last()?;
        let (own, _) = issues(odd).filter(|&(_, other)| other == key).last()?;
        let (past, own, current) = (self.past(odd), self.place(own)?, self.place(odd)?);
        by_habit(&past, own, current).or_else(|| {
            // The skip may lie some ops back. Then this round has the collective less often than the round before.
            let mut rounds =
                past.rsplit(|&place| place == current).map(|round| round.iter().filter(|&&p| p == own).count());
            let count = rounds.next().zip(rounds.next()).and_then(|(now, before)| before.checked_sub(now))?;
            (count > 0).then_some(Edit::Missing(Skip { at: past.len()..past.len() + 1, count }))
        })
    }

    /// A send and its receive come from different lines, so a message's symbol has no place.
    pub fn of(&mut self, seat: Seat) -> Symbol {
        let op = self.case.op(seat);
        let place = if op.kind.is_p2p() { None } else { self.place((seat.rank, seat.call)) };
        let shape = Shape::of(&op);
        Symbol { kind: (shape.kind, shape.name), shape: digest(shape), place }
    }
}
