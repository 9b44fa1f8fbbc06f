//! Which ranks do the same work, and which are the stages of a pipeline.
//!
//! In a pipeline, one rank begins by sending and each of the others by receiving from the one before. Ranks that all
//! exchange at once, as in a ring, are no stages.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use commtrace_model::{Call, History, Job, Plan, Program};
use commtrace_schemas::{OpKind, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashSet};

/// A rank's first message is looked for among so many of its first ops.
const FIRST_OPS: usize = 4096;

pub(super) struct Peers {
    /// Ranks that issue the same collectives, and are at the same stage.
    pub classes: Vec<Vec<Rank>>,
    /// By rank.
    pub class_of: Vec<usize>,
    /// Each from its first stage to its last.
    pub pipelines: Vec<Vec<Rank>>,
}

/// A rank's first call that only sends or only receives: its group, and the sender if it receives.
type First = Option<(PgId, Option<Rank>)>;

impl Peers {
    pub fn of(job: &Job, plan: &Plan, is_timed: &[bool]) -> Self {
        let in_plan = |program: &Program| {
            let history = job.rank(program.rank);
            first_message(history, program.launches.iter().map(|launch| history.call(launch.call)))
        };
        // A step that was found from the pattern of ops may begin anywhere in the schedule.
        let in_job = |history: &History| first_message(history, history.issues().map(|(call, _)| call));
        let mut trees = Vec::new();
        if plan.matched_ops.sequences.iter().any(|sequence| sequence.message.is_some()) {
            trees = self::trees(plan, &Vec::from_par_iter(plan.programs.par_iter().map(in_plan)));
            if trees.is_empty() {
                trees = self::trees(plan, &Vec::from_par_iter(job.ranks.par_iter().map(in_job)));
            }
        }
        let mut stages = vec![None; job.ranks.len()];
        trees.iter().flatten().for_each(|&(stage, rank)| stages[rank.index()] = Some(stage));
        let collectives = |program: &Program| {
            let parts = program.launches.iter().flat_map(|launch| &launch.parts);
            let shapes =
                parts.map(|part| (job.rank(program.rank).shape(part.op).kind, plan.matched(part.matched).size()));
            shapes
                .filter(|(kind, _)| !kind.is_p2p())
                .map(|shape| FxBuildHasher.hash_one(shape))
                .fold(0, u64::wrapping_add)
        };
        let mut classes = BTreeMap::<_, Vec<Rank>>::new();
        for (program, hash) in plan.programs.iter().zip(Vec::from_par_iter(plan.programs.par_iter().map(collectives))) {
            if is_timed[program.rank.index()] {
                classes.entry((stages[program.rank.index()], hash)).or_default().push(program.rank);
            }
        }
        let chains = trees.into_iter().filter(|tree| tree.last().is_some_and(|&(stage, _)| stage + 1 == tree.len()));
        let pipelines = chains.map(|chain| Vec::from_iter(chain.into_iter().map(|(_, rank)| rank)));
        let pipelines = pipelines.filter(|ranks| ranks.iter().all(|rank| is_timed[rank.index()])).collect();
        let (classes, mut class_of) = (Vec::from_iter(classes.into_values()), vec![usize::MAX; job.ranks.len()]);
        classes
            .iter()
            .enumerate()
            .for_each(|(class, ranks)| ranks.iter().for_each(|rank| class_of[rank.index()] = class));
        Self { classes, class_of, pipelines }
    }

    /// How many ranks have times.
    pub fn count(&self) -> usize {
        self.classes.iter().map(Vec::len).sum()
    }
}

fn first_message<'a>(history: &History, calls: impl Iterator<Item = Call<'a>>) -> First {
    calls.take(FIRST_OPS).filter_map(Call::issue).filter(|issue| issue.is_p2p).find_map(|issue| {
        let first = history.shape(issue.ops[0]);
        let is_one_way = issue.ops.iter().all(|&op| history.shape(op).kind == first.kind);
        is_one_way.then_some((issue.pg_id, first.peer.filter(|_| first.kind == OpKind::Recv)))
    })
}

/// The sets of ranks that exchange messages and have one source, each rank after its distance from that, in order.
fn trees(plan: &Plan, firsts: &[First]) -> Vec<Vec<(usize, Rank)>> {
    let (mut trees, mut tree_of, mut children) =
        (Vec::new(), vec![usize::MAX; firsts.len()], vec![Vec::new(); firsts.len()]);
    let ranks = || (0..).map(Rank).zip(firsts).filter_map(|(rank, first)| Some((rank, (*first)?.1)));
    for (rank, sender) in ranks().filter_map(|(rank, sender)| Some((rank, sender?))) {
        children.get_mut(sender.index()).into_iter().for_each(|children| children.push(rank));
    }
    for (source, _) in ranks().filter(|(_, sender)| sender.is_none()) {
        let (mut tree, mut next) = (vec![(0, source)], 0);
        while let Some(&(stage, rank)) = tree.get(next) {
            tree.extend(children[rank.index()].iter().map(|&child| (stage + 1, child)));
            (tree_of[rank.index()], next) = (trees.len(), next + 1);
        }
        trees.push(tree);
    }
    let groups = FxHashSet::from_iter(firsts.iter().flatten().map(|&(pg_id, _)| pg_id));
    let sequences = plan.matched_ops.sequences.iter().filter(|it| groups.contains(&plan.comm(it.comm).pg_id));
    for pair in sequences.filter_map(|sequence| sequence.message).map(|pair| pair.map(|rank| tree_of[rank.index()])) {
        let joined = pair.into_iter().filter(|_| pair[0] != pair[1]);
        joined.for_each(|tree| trees.get_mut(tree).into_iter().for_each(Vec::clear));
    }
    trees.retain(|tree| tree.len() > 1);
    trees
}
