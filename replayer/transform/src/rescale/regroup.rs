//! The groups of a mesh whose data-parallel axis has another length.

use std::collections::BTreeMap;

use commtrace_schemas::{Group, PgId, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::axis::Axis;
use super::choice::Choice;
use super::survey::Survey;

pub(super) struct Regrouped {
    /// By id.
    pub groups: Vec<Group>,
    /// What each old group has become: one group if it is across the axis, and else one for each copy of its replica.
    pub copies: BTreeMap<PgId, Vec<PgId>>,
    /// The groups without ops that fit the axis in neither way.
    pub left_out: Vec<PgId>,
}

/// A new group, the one that it is made from, and which copy of that it is.
type Made = (Group, PgId, usize);

pub(super) fn regroup(survey: &Survey, choice: &Choice, length: u32) -> Regrouped {
    let (axis, mut made, mut left_out) = (choice.axis, Vec::<Made>::new(), Vec::new());
    let (mut family_start, mut covered) = (0, FxHashSet::default());
    for (&id, usage) in &survey.groups {
        let old = &usage.group;
        let members: Vec<Vec<Rank>> = if choice.across.contains(&id) {
            vec![stretched(axis, &old.ranks, length)]
        } else if axis.holds(&old.ranks) {
            let replicas = (axis.replica(old.ranks[0])..length).step_by(axis.length as usize);
            replicas.map(|replica| old.ranks.iter().map(|&rank| axis.moved(rank, replica, length)).collect()).collect()
        } else {
            left_out.push(id);
            continue;
        };
        // Frameworks make groups that are alike and share no rank one after another, in the order of their ranks.
        let kind = |group: &Group| (group.ranks.len(), group.description.clone(), group.backend.clone());
        let is_alike = made.get(family_start).is_some_and(|first| kind(&survey.groups[&first.1].group) == kind(old));
        if !is_alike || old.ranks.iter().any(|rank| covered.contains(rank)) {
            made[family_start..].sort_by_key(|(group, ..)| group.ranks[0]);
            (family_start, covered) = (made.len(), FxHashSet::default());
        }
        covered.extend(old.ranks.iter().copied());
        made.extend(members.into_iter().zip(0..).map(|(ranks, copy)| (Group { ranks, ..old.clone() }, id, copy)));
    }
    made[family_start..].sort_by_key(|(group, ..)| group.ranks[0]);

    let mut copies: BTreeMap<_, Vec<_>> = survey.groups.keys().map(|&id| (id, Vec::new())).collect();
    for (id, (_, old, _)) in (0..).map(PgId).zip(&made) {
        copies.entry(*old).or_default().push(id);
    }
    let groups = (0..).map(PgId).zip(made).map(|(pg_id, (group, old, copy))| {
        let parents = group.parent.and_then(|parent| copies.get(&parent));
        let parent = parents.and_then(|parents| parents.get(copy).or(parents.first())).copied();
        // torch names its groups by counting them.
        let name = group.name.as_ref().map(|name| match copy {
            _ if *name == old.to_string() => pg_id.to_string(),
            0 => name.clone(),
            _ => format!("{name}.{copy}"),
        });
        Group { pg_id, parent, name, ..group }
    });
    Regrouped { groups: groups.collect(), copies, left_out }
}

/// The members of a group across the axis. Where they were out of order, each copy of them keeps that order.
fn stretched(axis: Axis, members: &[Rank], length: u32) -> Vec<Rank> {
    let copies = (0..length).step_by(axis.length as usize).flat_map(|first| {
        let replicas = members.iter().map(move |&rank| (rank, first + axis.replica(rank)));
        replicas.filter(move |&(_, replica)| replica < length)
    });
    let mut ranks: Vec<_> = copies.map(|(rank, replica)| axis.moved(rank, replica, length)).collect();
    if members.is_sorted() {
        ranks.sort_unstable();
    }
    ranks
}

/// Each member's position.
pub(super) fn positions(group: &Group) -> FxHashMap<Rank, usize> {
    group.ranks.iter().copied().zip(0..).collect()
}
