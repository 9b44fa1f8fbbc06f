//! `skipped_optimizer_step`: of ranks that reduce their gradients together, some step and others do not.

use std::collections::BTreeMap;

use commtrace_model::{CallId, History};
use commtrace_schemas::{PgId, Rank};

use crate::findings::case::{Case, Spot};
use crate::findings::{Finding, Kind, words};

/// How many calls before a step the reduction of its gradients is looked for, and before how many steps.
const REACH: usize = 4096;
const SAMPLES: usize = 3;

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    let mut replicas = BTreeMap::<_, Vec<&History>>::new();
    for history in case.job.ranks.iter().filter(|history| !history.optimizer_steps.is_empty()) {
        reducing_groups(history).into_iter().for_each(|pg_id| replicas.entry(pg_id).or_default().push(history));
    }
    // Ranks that have skipped equally often, in different steps, differ in their calls before them.
    replicas.retain(|_, ranks| ranks.iter().any(|history| history.optimizer_steps != ranks[0].optimizer_steps));
    replicas.into_iter().filter_map(|(pg_id, ranks)| judge(case, pg_id, &ranks)).collect()
}

fn reducing_groups(history: &History) -> Vec<PgId> {
    let last_reduction = |&step: &u32| {
        let before = history.calls.range((step as usize).saturating_sub(REACH)..step as usize).rev();
        before.filter_map(|call| call.issue()).find(|it| history.shape(it.ops[0]).kind.reduces()).map(|it| it.pg_id)
    };
    let mut groups = Vec::from_iter(history.optimizer_steps.iter().rev().take(SAMPLES).filter_map(last_reduction));
    groups.sort_unstable();
    groups.dedup();
    groups
}

/// A rank's collectives on the group, and how many of those come before each of its steps.
struct Replica {
    rank: Rank,
    ops: Vec<CallId>,
    steps: Vec<usize>,
}

impl Replica {
    fn of(history: &History, pg_id: PgId) -> Self {
        let own = history
            .calls
            .like(|call| !call.continues_graph() && call.issue().is_some_and(|it| it.pg_id == pg_id && !it.is_p2p));
        let ops = Vec::from_iter(own.map(|call| call.id));
        let mut steps =
            Vec::from_iter(history.optimizer_steps.iter().map(|&step| ops.partition_point(|op| op.0 < step)));
        steps.dedup();
        Self { rank: history.rank, ops, steps }
    }

    /// The ops on both sides of a point, if it has come past it.
    fn around(&self, ops: usize) -> Option<[Spot; 2]> {
        Some([*self.ops.get(ops.checked_sub(1)?)?, *self.ops.get(ops)?].map(|call| (self.rank, call)))
    }

    /// The points at which `other` steps and it does not, between the same ops. It has none if it ever steps where `other`
    /// does not in the meantime, as ranks do that take turns.
    fn skips(&self, case: Case<'_>, other: &Self) -> Vec<usize> {
        let lines = |spots: [Spot; 2]| spots.map(|spot| case.job.rank(spot.0).hash_lines(case.call(spot).stack()));
        let is_skipped = |&ops: &usize| {
            let Err(next) = self.steps.binary_search(&ops) else { return false };
            let neighbours = self.steps[next.saturating_sub(1)..].iter().take(2);
            neighbours.clone().any(|ops| other.steps.binary_search(ops).is_ok())
                && self.around(ops).zip(other.around(ops)).is_some_and(|(ours, theirs)| lines(ours) == lines(theirs))
        };
        other.steps.iter().copied().filter(is_skipped).collect()
    }
}

fn judge(case: Case<'_>, pg_id: PgId, ranks: &[&History]) -> Option<Finding> {
    // All the points at which most ranks step are among those of the two that step most.
    let mut ranks = ranks.to_vec();
    ranks.sort_by_key(|history| usize::MAX - history.optimizer_steps.len());
    let models = Vec::from_iter(ranks.iter().take(2).map(|history| Replica::of(history, pg_id)));
    let mut skippers = Vec::from_iter(ranks.iter().filter_map(|history| {
        let model = models.iter().find(|it| case.job.rank(it.rank).optimizer_steps != history.optimizer_steps)?;
        let replica = Replica::of(history, pg_id);
        let skips = replica.skips(case, model);
        let step = model.steps.binary_search(skips.first()?).ok()?;
        Some((step, replica.around(skips[0])?[0], skips.len()))
    }));
    skippers.sort_unstable();
    let &(step, op, count) = skippers.first()?;
    let culprits = Vec::from_iter(skippers.iter().map(|&(_, spot, _)| spot.0));
    let others = &culprits[1..];
    let message = format!(
        "Rank {} left out {} that other ranks of {} took, so its parameters differ from theirs. The first is the \
         optimizer's step {step}, after {}.{}",
        op.0,
        crate::count(count, "optimizer step"),
        case.group_name(pg_id),
        case.what_and_where(op),
        if others.is_empty() { String::new() } else { format!(" The same goes for {}.", words::ranks(others)) },
    );
    let is_minority = 2 * culprits.len() <= ranks.len();
    Some(case.about(op, Finding::new(Kind::SkippedOptimizerStep, culprits, message).proved_if(is_minority)))
}
