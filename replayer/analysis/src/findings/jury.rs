//! Breaks a tie within a group by asking the job's other ranks.
//!
//! A pair has no majority, but in a mesh the other pairs run the same program on groups of their own. A group's *role*
//! for a rank is its place among that rank's groups, so "my tensor-parallel group" is the same role everywhere.

use std::cmp::Ordering;

use commtrace_plan::Job;
use commtrace_schemas::{EndState, OpKind, PgId, Rank};
use rustc_hash::FxHashMap;

pub(super) struct Roles(FxHashMap<(PgId, Rank), u32>);

impl Roles {
    pub fn of(job: &Job) -> Self {
        let (mut roles, mut counts) = (FxHashMap::default(), vec![0; job.ranks.len()]);
        for group in job.groups.values() {
            for &rank in &group.ranks {
                roles.insert((group.pg_id, rank), counts[rank.index()]);
                counts[rank.index()] += 1;
            }
        }
        Self(roles)
    }

    pub fn role(&self, pg_id: PgId, rank: Rank) -> Option<u32> {
        self.0.get(&(pg_id, rank)).copied()
    }

    /// A rank's collectives by role and kind, and then `None` if it finished.
    fn program<'a>(&'a self, job: &'a Job, rank: Rank) -> impl Iterator<Item = Option<(Option<u32>, OpKind)>> + 'a {
        let history = job.rank(rank);
        let collectives = history.issued_ops().filter(|op| !op.kind.is_p2p());
        let end = (history.end.state == EndState::Finished).then_some(None);
        collectives.map(move |op| Some((self.role(op.key.pg_id, rank), op.kind))).chain(end)
    }
}

/// `Greater` if more of the ranks that did as both did, up to where the two part, went on as `a` did than as `b` did.
pub(super) fn ask(job: &Job, a: Rank, b: Rank) -> Ordering {
    let roles = Roles::of(job);
    let ours: Vec<_> = roles.program(job, a).collect();
    let Some((parting, (_, theirs))) = ours.iter().zip(roles.program(job, b)).enumerate().find(|(_, (a, b))| *a != b)
    else {
        return Ordering::Equal;
    };
    let vote = |rank| {
        let mut program = roles.program(job, rank);
        program.by_ref().take(parting).eq(ours[..parting].iter().copied()).then(|| program.next())?
    };
    let votes: Vec<_> = job.ranks.iter().filter_map(|history| vote(history.rank)).collect();
    let count = |choice| votes.iter().filter(|&&vote| vote == choice).count();
    count(ours[parting]).cmp(&count(theirs))
}
