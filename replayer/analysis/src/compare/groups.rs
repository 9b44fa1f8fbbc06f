//! Which group of one run is which of another's. A job that makes one more group first shifts the ids of all the rest.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use commtrace_schemas::{OpKind, PgId};

use super::Profile;

/// Both sides, with the ids that the first new run gives to its groups.
pub(super) fn with_common_ids<'a>(base: &'a [Profile], new: &'a [Profile]) -> [Cow<'a, [Profile]>; 2] {
    [base, new].map(|runs| {
        let mut renamed = Cow::Borrowed(runs);
        for (index, run) in runs.iter().enumerate() {
            let ids = new
                .first()
                .filter(|&model| !std::ptr::eq(model, run))
                .map(|model| ids_in(model, run))
                .unwrap_or_default();
            if ids.iter().any(|(own, other)| own != other) {
                rename(&mut renamed.to_mut()[index], &ids);
            }
        }
        renamed
    })
}

/// Pairs groups with the same members, in the order of their ids: first those that also have the same ops, then those
/// with the same description, and then the rest. One that is left over keeps its id if that is free.
fn ids_in(model: &Profile, run: &Profile) -> BTreeMap<PgId, PgId> {
    let (theirs, own) = (likenesses(model), likenesses(run));
    let (mut ids, mut taken) = (BTreeMap::new(), BTreeSet::new());
    for pass in 0..3 {
        let mut free = BTreeMap::<_, VecDeque<_>>::new();
        for (pg_id, likeness) in theirs.iter().filter(|(pg_id, _)| !taken.contains(pg_id)) {
            free.entry(&likeness[pass]).or_default().push_back(*pg_id);
        }
        for (pg_id, likeness) in &own {
            if !ids.contains_key(pg_id)
                && let Some(other) = free.get_mut(&likeness[pass]).and_then(VecDeque::pop_front)
            {
                ids.insert(*pg_id, other);
                taken.insert(other);
            }
        }
    }
    let mut unused = theirs.iter().chain(&own).map(|(pg_id, _)| pg_id.0).max().unwrap_or(0);
    for (pg_id, _) in &own {
        if !ids.contains_key(pg_id) && taken.contains(pg_id) {
            unused = unused.wrapping_add(1);
            ids.insert(*pg_id, PgId(unused));
        }
    }
    ids
}

/// Members, description and ops.
type Likeness<'a> = (&'a str, Option<&'a str>, BTreeSet<(OpKind, Option<u64>)>);

fn likenesses(run: &Profile) -> Vec<(PgId, [Likeness<'_>; 3])> {
    let mut ops = BTreeMap::<_, BTreeSet<_>>::new();
    for class in &run.ops {
        ops.entry(class.key.pg_id).or_default().insert((class.key.kind, class.key.bytes));
    }
    let groups = run.groups.iter().map(|group| {
        let (ranks, description) = (group.ranks.as_str(), group.description.as_deref());
        let ops = ops.remove(&group.pg_id).unwrap_or_default();
        (group.pg_id, [(ranks, None, ops), (ranks, description, BTreeSet::new()), (ranks, None, BTreeSet::new())])
    });
    groups.collect()
}

fn rename(run: &mut Profile, ids: &BTreeMap<PgId, PgId>) {
    let all = (run.groups.iter_mut().map(|group| &mut group.pg_id))
        .chain(run.op_table.iter_mut().map(|row| &mut row.pg_id))
        .chain(run.kinds.iter_mut().flat_map(|kind| &mut kind.ops).map(|class| &mut class.key.pg_id))
        .chain(run.ops.iter_mut().map(|class| &mut class.key.pg_id));
    all.for_each(|pg_id| *pg_id = *ids.get(pg_id).unwrap_or(pg_id));
    run.op_table.sort_by_key(|row| row.pg_id);
    run.ops.sort_by_key(|class| class.key.pg_id);
}
