//! Custom ops: a library's own kernels, each declared with the ordinary kind whose traffic it is most `like`.
//!
//! The *form* of such an op has that kind, and keeps its `name` and `like`. So whatever matches, sizes or runs ops takes
//! it for an op of that kind, and only what must tell the two apart asks [`is_custom`]. Its *record* is as it was
//! written.

use std::collections::BTreeMap;

use commtrace_schemas::{Op, OpKind, PgId, Rank};
use rustc_hash::FxHashMap;

use super::{History, Job};
use crate::OpId;

/// Whether a form or a record is that of a custom op.
#[inline]
pub fn is_custom(op: &Op) -> bool {
    op.kind == OpKind::Custom || op.like.is_some()
}

/// The kind that an op's record has.
#[inline]
pub fn recorded_kind(op: &Op) -> OpKind {
    if is_custom(op) { OpKind::Custom } else { op.kind }
}

/// What an op is called: its own name if it is a custom op that has one, and else its kind's.
pub fn name(op: &Op) -> &str {
    op.name.as_deref().unwrap_or(recorded_kind(op).name())
}

/// The name of a custom op, and none for an ordinary one.
#[inline]
pub fn own_name(op: &Op) -> Option<&str> {
    is_custom(op).then(|| name(op))
}

/// Whether the host stops in the op, or in a wait for it, even on a device. A library's own barrier is only a kernel.
#[inline]
pub(crate) fn stops_host(op: &Op) -> bool {
    op.kind == OpKind::Barrier && !is_custom(op)
}

/// Gives a custom op the kind that it is like, if it names one.
#[inline]
pub fn take_likeness(op: &mut Op) {
    op.like.take_if(|like| op.kind != OpKind::Custom || matches!(like, OpKind::Custom | OpKind::Unknown));
    op.kind = op.like.unwrap_or(op.kind);
}

/// Lets `change` have a record with the kind that it is like, and gives it its own kind back.
pub fn as_its_like(op: &mut Op, change: impl FnOnce(&mut Op)) {
    take_likeness(op);
    change(op);
    op.kind = recorded_kind(op);
}

/// Whether a form says what it sends, and leaves open what it receives from each member.
pub fn lacks_receipts(op: &Op) -> bool {
    matches!(op.like, Some(OpKind::AllToAll | OpKind::AllGather | OpKind::Gather)) && op.out_count.is_none()
}

fn is_open(history: &History, id: OpId) -> bool {
    lacks_receipts(history.shape(id)) && history.ops.counts(id)[1].is_none()
}

/// Works out what each custom op receives, where it only says what it sends: a dispatch learns that much later.
pub(super) fn complete_receipts(job: &mut Job) {
    let open = job
        .ranks
        .iter()
        .flat_map(|history| history.ops.ids().filter(|&id| is_open(history, id)).map(|id| history.shape(id)));
    let mut orders: BTreeMap<PgId, Vec<Vec<OpId>>> = open.map(|op| (op.key.pg_id, Vec::new())).collect();
    orders.retain(|pg_id, _| job.groups.contains_key(pg_id));
    if orders.is_empty() {
        return;
    }
    // For each of those groups, each member's collectives in order.
    for (pg_id, members) in &mut orders {
        members.extend(job.groups[pg_id].ranks.iter().map(|&rank| {
            let history = job.rank(rank);
            let is_here = |op: &Op| op.key.pg_id == *pg_id && !op.kind.is_p2p();
            history
                .issues()
                .flat_map(|(_, issue)| &issue.ops)
                .copied()
                .filter(|&id| is_here(history.shape(id)))
                .collect()
        }));
    }
    for (pg_id, members) in &orders {
        let ranks = job.groups[pg_id].ranks.clone();
        for (position, &rank) in ranks.iter().enumerate() {
            let mut found = FxHashMap::<OpId, Option<Vec<u64>>>::default();
            for (place, &id) in members[position].iter().enumerate() {
                if is_open(job.rank(rank), id) {
                    let partner = |(&rank, ops): (&Rank, &Vec<OpId>)| ops.get(place).map(|&id| (job.rank(rank), id));
                    let shares =
                        receipts(&job.rank(rank).op(id), rank, position, ranks.iter().zip(members).map(partner));
                    // An op in a graph has one size, whatever its partners launch.
                    found
                        .entry(id)
                        .and_modify(|known| drop(known.take_if(|it| Some(&*it) != shares.as_ref())))
                        .or_insert(shares);
                }
            }
            for (id, shares) in found {
                let Some(shares) = shares else { continue };
                job.ranks[rank.index()].data_mut().ops.infer(id, |op| {
                    op.out_count = Some(shares.iter().fold(0, |sum, &share| sum.saturating_add(share)));
                    op.out_splits = shares;
                });
            }
        }
    }
}

/// What the op at `position` gets from each of its partners. One that never comes, or comes with another op, is taken
/// to send as much as it is sent, so that it is the only one at odds with the rest.
fn receipts<'a>(
    op: &Op,
    rank: Rank,
    position: usize,
    partners: impl ExactSizeIterator<Item = Option<(&'a History, OpId)>>,
) -> Option<Vec<u64>> {
    let size = partners.len();
    if op.kind == OpKind::Gather && op.root != Some(rank) {
        return Some(Vec::new());
    }
    if !op.out_splits.is_empty() {
        return Some(op.out_splits.clone());
    }
    let sent = |count: Option<u64>, has_splits: bool, split: Option<u64>| match op.kind {
        OpKind::AllToAll if has_splits => split,
        OpKind::AllToAll => Some(count? / size as u64),
        _ => count,
    };
    let share = |(from, partner): (usize, Option<(&History, OpId)>)| match partner {
        Some((History { data, .. }, id))
            if (data.ops.shape(id).like, &data.ops.shape(id).name) == (op.like, &op.name) =>
        {
            sent(data.ops.counts(id)[0], data.ops.in_split(id, 0).is_some(), data.ops.in_split(id, position))
        }
        _ => sent(op.in_count, !op.in_splits.is_empty(), op.in_splits.get(from).copied()),
    };
    partners.enumerate().map(share).collect()
}
