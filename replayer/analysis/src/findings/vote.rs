//! Breaks a tie within a group by asking the job's other ranks.
//!
//! A pair has no majority, but in a mesh the other pairs run the same program on groups of their own. A group's *role*
//! for a rank is its place among that rank's groups, so "my tensor-parallel group" is the same role everywhere.

use std::cmp::Ordering;

use commtrace_model::History;
use commtrace_schemas::{EndState, OpKind, Rank};
use rustc_hash::FxHashMap;

use super::case::Case;
use super::symbol::digest;

/// A rank's collectives by role, kind and a digest of any name, and then `None` if it finished.
type Program = Vec<Option<(Option<u32>, OpKind, u32)>>;

pub(super) struct Vote {
    /// Each different program, and how many ranks have it.
    programs: Vec<(Program, usize)>,
    /// For each rank, the place of its program.
    places: Vec<usize>,
}

impl Vote {
    pub fn of(case: Case<'_>) -> Self {
        let job = case.job;
        let mut known = FxHashMap::<Program, usize>::default();
        let place = |history: &History| {
            let collectives = case
                .issues(history.rank)
                .flat_map(|(_, issue)| &issue.ops)
                .map(|&op| history.shape(op))
                .filter(|op| !op.kind.is_p2p());
            let program = collectives.map(|op| {
                let name = op.name.as_ref().map_or(0, |name| digest(name) as u32);
                Some((job.role(op.key.pg_id, history.rank).map(|it| it as u32), op.kind, name))
            });
            let (end, next) = ((history.end.state == EndState::Finished).then_some(None), known.len());
            *known.entry(program.chain(end).collect()).or_insert(next)
        };
        let places: Vec<_> = job.ranks.iter().map(place).collect();
        let mut programs = vec![(Program::new(), 0); known.len()];
        known.into_iter().for_each(|(program, place)| programs[place].0 = program);
        places.iter().for_each(|&place| programs[place].1 += 1);
        Self { programs, places }
    }

    /// `Greater` if more of the ranks that did as both did, up to where the two part, went on as `a` than as `b`.
    pub fn ask(&self, a: Rank, b: Rank) -> Ordering {
        let [ours, theirs] = [a, b].map(|rank| &self.programs[self.places[rank.index()]].0);
        let Some(parting) = ours.iter().zip(theirs).position(|(a, b)| a != b) else { return Ordering::Equal };
        let votes = |side: &Program| -> usize {
            let followers = self.programs.iter().filter(|(program, _)| program.starts_with(&side[..=parting]));
            followers.map(|&(_, ranks)| ranks).sum()
        };
        votes(ours).cmp(&votes(theirs))
    }
}
