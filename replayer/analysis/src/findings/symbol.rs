//! Calls reduced to what can be compared across ranks.

use std::hash::{DefaultHasher, Hash, Hasher};

use commtrace_model::Participant;
use commtrace_model::align::{Edit, Skip, Symbol, by_habit};
use commtrace_schemas::{Rank, Signature, StackId};
use rustc_hash::FxHashMap;

use super::case::{Case, Spot};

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
        let (history, stack) = (self.case.job.rank(spot.0), self.case.call(spot).stack());
        Some(*self.places.entry((spot.0, stack?)).or_insert_with(|| history.hash_lines(stack)))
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
    pub fn of(&mut self, participant: Participant) -> Symbol {
        let op = self.case.op(participant);
        let place = if op.kind.is_p2p() { None } else { self.place((participant.rank, participant.call)) };
        let shape = Signature::of(&op);
        Symbol { kind: (shape.kind, shape.name.map(u64::from)), shape: digest(shape), place }
    }
}
