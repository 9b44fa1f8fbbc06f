//! Reads a job without the two things that can outnumber its records, or its ops, a hundredfold.
//!
//! **The inside of graph launches.** A server launches a graph of a hundred ops a million times. Where all members of
//! a group launch equal ops at the same place in its order, as they have done before, those ops meet as they did
//! before. The launch's first and last op on the group then stand for all of them, and the rest is only counted.
//!
//! **Bystanders' calls of `new_group`.** 5,000 ranks with 10,000 groups make 50 million. Each rank's list of groups is
//! kept whole, and its calls only near something else, or near a place where two ranks' lists part.
//!
//! Both take a look at all ranks, so the ranks are read once with nothing known, and again where that is needed.

use std::collections::BTreeSet;

use commtrace_schemas::{PgId, Rank, Trace};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::creations::MARGIN;
use super::{GraphRun, History, Job, Shared};

/// Up to this many calls of either sort, a job is read whole.
const LIMIT: usize = 250_000;
/// How many launches stay whole before and after one that a finding may be about.
const NEIGHBOURS: usize = 2;

/// What the reading of one rank leaves out. By default that is nothing.
#[derive(Clone, Default)]
pub(super) struct Brevity {
    /// Asks for a [`Survey`]. Launches beyond this many calls are not expanded, and the rank has to be read again.
    pub surveys_above: Option<usize>,
    /// The launches, and the groups in them, whose insides go. It is sorted.
    spared: Vec<(usize, PgId)>,
    /// If bystanders' calls go, the places in the list of groups whose calls stay.
    kept_creations: Option<BTreeSet<usize>>,
}

impl Brevity {
    pub fn spared_in(&self, run: usize) -> &[(usize, PgId)] {
        let from = &self.spared[self.spared.partition_point(|spared| spared.0 < run)..];
        &from[..from.iter().take_while(|spared| spared.0 == run).count()]
    }

    pub fn drops_creation(&self, place: usize) -> bool {
        self.kept_creations.as_ref().is_some_and(|kept| !kept.contains(&place))
    }
}

/// What one rank could spare.
#[derive(Default)]
pub(super) struct Survey {
    pub stretches: Vec<Stretch>,
    pub timed_runs: FxHashSet<usize>,
    pub is_over_limit: bool,
}

/// One launch's collectives on one group.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub pg_id: PgId,
    /// How many of the group's collectives come before.
    pub ordinal: u64,
    pub digest: u64,
    pub run: usize,
}

impl Survey {
    /// Drops the launches near the rank's end, and near the last one that completed.
    pub fn finish(mut self, runs: &[GraphRun]) -> Self {
        self.stretches.retain(|&Stretch { run, .. }| {
            let near = runs.get(run.saturating_sub(NEIGHBOURS)..=run + NEIGHBOURS);
            near.is_some_and(|near| near.iter().all(|other| other.done.is_some() == runs[run].done.is_some()))
                && !self.timed_runs.contains(&run)
        });
        self
    }
}

impl Job {
    /// The job as far as findings and statistics need it. It cannot be replayed or exported.
    pub fn abridged(trace: &Trace) -> Self {
        Self::abridged_above(trace, LIMIT)
    }

    /// The same for another number of calls, over all ranks, up to which nothing is left out.
    pub fn abridged_above(trace: &Trace, limit: usize) -> Self {
        let world_size = trace.run.world_size as usize;
        Self::read(trace.run.clone(), trace.groups.clone(), world_size, |shared| {
            let first = Brevity {
                surveys_above: Some(limit / world_size.max(1)),
                kept_creations: (world_size * shared.groups.len() > limit).then(BTreeSet::new),
                spared: Vec::new(),
            };
            let ranks = (0..trace.run.world_size).into_par_iter().map(Rank);
            let (ranks, mut surveys): (Vec<_>, Vec<_>) = ranks.map(|rank| shared.read(trace, rank, &first)).unzip();
            if surveys.iter().any(|survey| survey.is_over_limit) {
                agree(shared, &mut surveys);
            } else {
                surveys.fill_with(Survey::default);
            }
            let partings = partings(&ranks);
            let settle = |(history, survey): (History, Survey)| {
                let spared: Vec<_> = survey.stretches.iter().map(|stretch| (stretch.run, stretch.pg_id)).collect();
                let (rank, creations) = (history.rank, &history.creations);
                let has_calls = partings.range(..creations.groups.len()).all(|&place| creations.call(place).is_some());
                if !survey.is_over_limit && spared.is_empty() && has_calls {
                    return history;
                }
                drop((history, survey));
                let kept_creations = first.kept_creations.as_ref().map(|_| partings.clone());
                shared.read(trace, rank, &Brevity { surveys_above: None, spared, kept_creations }).0
            };
            ranks.into_par_iter().zip(surveys).map(settle).collect()
        })
    }
}

/// Leaves in the surveys the stretches that all members of their groups will spare.
fn agree(shared: &Shared, surveys: &mut [Survey]) {
    let agreed = unanimous(shared, surveys);
    // Where a group that can agree does not, a finding may show the launch's other ops, and those of its neighbours.
    let able: FxHashSet<_> = agreed.iter().map(|&(pg_id, _)| pg_id).collect();
    surveys.par_iter_mut().for_each(|Survey { stretches, .. }| {
        let odd = stretches.iter().filter(|it| able.contains(&it.pg_id) && !agreed.contains(&(it.pg_id, it.ordinal)));
        let whole: FxHashSet<_> = odd.flat_map(|it| it.run.saturating_sub(1)..=it.run + 1).collect();
        stretches.retain(|it| !whole.contains(&it.run));
    });
    let agreed = unanimous(shared, surveys);
    surveys.par_iter_mut().for_each(|survey| survey.stretches.retain(|it| agreed.contains(&(it.pg_id, it.ordinal))));
}

/// The places in groups' orders at which all members have equal stretches.
fn unanimous(shared: &Shared, surveys: &[Survey]) -> FxHashSet<(PgId, u64)> {
    let mut votes = FxHashMap::<_, usize>::default();
    for (rank, survey) in (0..).map(Rank).zip(surveys) {
        for it in survey.stretches.iter().filter(|it| shared.members.position(it.pg_id, rank).is_some()) {
            *votes.entry((it.pg_id, it.ordinal, it.digest)).or_default() += 1;
        }
    }
    votes.retain(|(pg_id, ..), votes| *votes == shared.groups[pg_id].ranks.len());
    votes.into_keys().map(|(pg_id, ordinal, _)| (pg_id, ordinal)).collect()
}

/// The places at which any two ranks' lists of groups part, and those around them.
fn partings(ranks: &[History]) -> BTreeSet<usize> {
    let lists = super::distinct_creations(ranks).collect::<BTreeSet<_>>();
    let shared = lists.iter().zip(lists.iter().skip(1)).map(|(a, b)| a.iter().zip(*b).take_while(|(a, b)| a == b));
    shared.map(Iterator::count).flat_map(|place| place.saturating_sub(MARGIN)..place + MARGIN).collect()
}
