//! Which calls of `new_group` and `split_group` meet in an `ncclCommSplit`.
//!
//! A split is a collective of the parent's hosts: each member's first split meets the others' first, whichever group
//! each asks for. A rank that is not in that group joins with no colour. torch 2.11 makes that call for a gloo group too,
//! whose members make none.

use std::collections::BTreeMap;

use commtrace_schemas::{Group, Init, PgId, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Matching;
use crate::{CallId, Comm, CommId, CommKind, History, Job, Options, Return, Selection};

/// torch's description of the group that `init_process_group` makes.
const DEFAULT_GROUP: &str = "default_pg";

#[derive(Clone, Debug)]
pub struct Split {
    pub parent: CommId,
    /// The communicators that come of it. One whose members did not all ask for it here is created on its own.
    pub children: Vec<CommId>,
    /// The ranks whose traces have the call, in ascending order.
    pub callers: Vec<Rank>,
}

#[derive(Default)]
pub(crate) struct Splits {
    pub by_id: BTreeMap<CommId, Split>,
    by_call: FxHashMap<(Rank, CallId), CommId>,
}

/// A call that joins a split, and the group that it asks for.
#[derive(Clone, Copy)]
struct Arrival {
    rank: Rank,
    call: CallId,
    child: PgId,
}

/// The splits of one parent.
#[derive(Default)]
struct Family {
    /// For each member that joins any, how many.
    counts: Vec<usize>,
    /// By ordinal. A selection may lack some of the calls.
    arrivals: BTreeMap<usize, Vec<Arrival>>,
    /// How many the job is known to have got through.
    passed: usize,
}

/// The splits in a list of created groups, which many ranks share.
#[derive(Default)]
struct Listing {
    /// By place in the list: the parent, and how many of its splits come before.
    splits: Vec<Option<(PgId, usize)>>,
    counts: BTreeMap<PgId, usize>,
    /// The places of the gloo groups, whose members join no split.
    on_host: FxHashMap<PgId, usize>,
}

impl Splits {
    /// Adds an entry to `comms` for each split.
    pub fn find(job: &Job, options: &Options, selection: &Selection, comms: &mut Vec<Comm>) -> Self {
        let (mut splits, mut made) = (Self::default(), FxHashSet::default());
        let own = |pg_id| Matching::own_comm(job, pg_id);
        for (parent, Family { counts, arrivals, passed }) in families(job, options, selection) {
            let ranks = &job.groups[&parent].ranks;
            let complete = counts.iter().copied().min().filter(|_| counts.len() == ranks.len()).unwrap_or(0);
            // A split returns only when all have come, so the trace lacks calls, and the rest may not line up.
            if passed > complete {
                continue;
            }
            for (&ordinal, arrivals) in arrivals.range(..=complete) {
                if arrivals.len() < counts.iter().filter(|&&count| count > ordinal).count() {
                    continue;
                }
                let id = CommId::new(comms.len());
                comms.push(Comm { pg_id: arrivals[0].child, kind: CommKind::Split, ranks: ranks.clone() });
                splits.by_call.extend(arrivals.iter().map(|arrival| ((arrival.rank, arrival.call), id)));
                let children = whole_children(job, options, arrivals).filter(|&child| made.insert(child));
                let (children, callers) = (children.map(own).collect(), arrivals.iter().map(|it| it.rank).collect());
                splits.by_id.insert(id, Split { parent: own(parent), children, callers });
            }
        }
        splits
    }

    pub fn joined_in(&self, rank: Rank, call: CallId) -> Option<(CommId, &Split)> {
        self.by_call.get(&(rank, call)).map(|&id| (id, &self.by_id[&id]))
    }
}

fn families(job: &Job, options: &Options, selection: &Selection) -> BTreeMap<PgId, Family> {
    let (mut families, mut listings) = (BTreeMap::new(), FxHashMap::default());
    for history in &job.ranks {
        let groups = &history.calls.creations.groups;
        let listing = listings.entry(groups.as_ptr()).or_insert_with(|| Listing::of(job, options, groups));
        if !listing.counts.is_empty() {
            listing.add_rank(job, history, selection, &mut families);
        }
    }
    families
}

/// The groups that all their members ask for.
fn whole_children(job: &Job, options: &Options, arrivals: &[Arrival]) -> impl Iterator<Item = PgId> {
    let mut members = BTreeMap::<_, usize>::new();
    for arrival in arrivals.iter().filter(|arrival| job.position(arrival.child, arrival.rank).is_some()) {
        *members.entry(arrival.child).or_default() += 1;
    }
    let is_whole = |group: &Group, count| group.ranks.len() == count && options.is_eager(group);
    members.into_iter().filter(move |(child, count)| is_whole(&job.groups[child], *count)).map(|(child, _)| child)
}

impl Listing {
    fn of(job: &Job, options: &Options, groups: &[PgId]) -> Self {
        let (mut listing, mut default) = (Self::default(), None);
        for (place, group) in groups.iter().map(|pg_id| &job.groups[pg_id]).enumerate() {
            let recorded = group.parent.filter(|&id| id != group.pg_id).and_then(|id| job.groups.get(&id));
            let parent = match options.init {
                _ if group.description.as_deref() == Some(DEFAULT_GROUP) => default.replace(group).and(None),
                None => recorded.filter(|parent| !parent.runs_on_host()),
                Some(Init::Eager) => recorded.or(default.filter(|_| group.name.is_some())),
                Some(_) => None,
            };
            listing.splits.push(parent.map(|parent| {
                let count = listing.counts.entry(parent.pg_id).or_default();
                (parent.pg_id, std::mem::replace(count, *count + 1))
            }));
            listing.on_host.extend((parent.is_some() && options.runs_on_host(group)).then_some((group.pg_id, place)));
        }
        listing
    }

    fn add_rank(&self, job: &Job, history: &History, selection: &Selection, families: &mut BTreeMap<PgId, Family>) {
        let (rank, creations) = (history.rank, &history.calls.creations);
        let is_member = |pg_id| job.position(pg_id, rank).is_some();
        // By parent, the ordinals at which the rank stays away.
        let mut away = BTreeMap::<_, Vec<usize>>::new();
        for (parent, ordinal) in job.groups_of(rank).filter_map(|pg_id| self.splits[*self.on_host.get(&pg_id)?]) {
            away.entry(parent).or_default().push(ordinal);
        }
        away.values_mut().for_each(|ordinals| ordinals.sort_unstable());
        let away = |parent| away.get(&parent).map_or(&[][..], Vec::as_slice);
        for (&parent, &count) in self.counts.iter().filter(|&(&parent, _)| is_member(parent)) {
            families.entry(parent).or_default().counts.push(count - away(parent).len());
        }
        for (place, call) in selection.of(history).flat_map(|selected| creations.among(selected.calls)) {
            let Some((parent, ordinal)) = self.splits[place].filter(|&(parent, _)| is_member(parent)) else { continue };
            let Err(missed) = away(parent).binary_search(&ordinal) else { continue };
            let (family, child) = (families.entry(parent).or_default(), creations.groups[place]);
            family.arrivals.entry(ordinal - missed).or_default().push(Arrival { rank, call, child });
            let was_split = job.groups[&child].parent == Some(parent) && !job.runs_on_host(parent);
            if was_split && history.call(call).returned() == Return::Returned {
                family.passed = family.passed.max(ordinal - missed + 1);
            }
        }
    }
}
