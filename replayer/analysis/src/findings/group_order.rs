//! `group_order`: ranks that use groups in different orders.

use std::cmp::Ordering;

use super::case::{Case, Spot};
use super::disagreement::Basis;
use super::{Finding, Kind, words};

/// Two sets of ranks, each with the call that it makes first. Neither is empty.
pub(super) struct Sides {
    pub usual: Vec<Spot>,
    pub odd: Vec<Spot>,
    pub basis: Basis,
}

impl Sides {
    pub fn judge(case: Case<'_>, a: Vec<Spot>, b: Vec<Spot>) -> Option<Self> {
        let (&(ours, _), &(theirs, _)) = (a.first()?, b.first()?);
        let (order, basis) = match a.len().cmp(&b.len()) {
            Ordering::Equal => (case.vote().ask(ours, theirs), Basis::Vote),
            order => (order, Basis::Majority),
        };
        Some(match order {
            Ordering::Less => Self { usual: b, odd: a, basis },
            Ordering::Equal => Self { usual: a, odd: b, basis: Basis::Tie },
            Ordering::Greater => Self { usual: a, odd: b, basis },
        })
    }

    pub fn finding(&self, case: Case<'_>) -> Finding {
        let (usual, odd) = (self.usual[0], self.odd[0]);
        let mut message = format!(
            "{} came to {} first, and {} to {}. Each op needs the ranks that are in the other.",
            words::capital(words::ranks_at(&self.odd)),
            case.told_from(odd, usual),
            words::ranks_at(&self.usual),
            case.told_from(usual, odd),
        );
        message += match self.basis {
            Basis::Tie => " There is no majority, so both sides are named.",
            Basis::Vote => " The groups have no majority; the job's other ranks decide it.",
            Basis::Majority => "",
        };
        let kind = if case.key(odd).or(case.key(usual)).is_some() { Kind::GroupOrder } else { Kind::GroupMismatch };
        let anchors: Vec<_> = self.odd.iter().chain(&self.usual).copied().collect();
        let culprits = if self.basis == Basis::Tie { &anchors } else { &self.odd };
        let finding =
            Finding::new(kind, culprits.iter().map(|spot| spot.0), message).proved_if(self.basis != Basis::Tie);
        Finding { key: case.key(odd), site: case.parting_site(odd, usual), anchors, ..finding }
    }
}

/// For groups that are ordered in a ring, so that no two ranks contradict each other.
pub(super) fn of_ring(case: Case<'_>, spots: Vec<Spot>) -> Option<Finding> {
    let message = format!(
        "{} use their groups in orders that form a cycle. There is no majority, so all are named.",
        words::capital(words::ranks_at(&spots))
    );
    let finding = case.about(*spots.first()?, Finding::new(Kind::GroupOrder, spots.iter().map(|spot| spot.0), message));
    Some(Finding { anchors: spots, ..finding })
}
