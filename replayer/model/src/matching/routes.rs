//! Sorts one rank's ops into the sequences that they belong to.

use std::collections::BTreeSet;

use commtrace_schemas::{Op, OpKind, PgId, Rank};
use rustc_hash::FxHashMap;

use crate::{CallId, CommKind, History, Job, OpId, Options, Participant, Selection};

/// A group, a sender and a receiver.
type Direction = (PgId, [Rank; 2]);

/// A communicator's group, its two ranks if it is not the group's own, and its tag if it has one.
pub(super) type CommKey = (PgId, Option<[Rank; 2]>, Option<i64>);

/// What an op is to the others in its matched op.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Role {
    /// The sender and the receiver, if it is a message.
    pub message: Option<[Rank; 2]>,
    pub position: u32,
}

/// Where some of a rank's ops go.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub kind: CommKind,
    pub comm: CommKey,
    pub role: Role,
}

#[derive(Default)]
pub(super) struct Routed {
    /// In the order of their first ops.
    pub routes: Vec<(Route, Vec<(CallId, OpId)>)>,
    pub table: RouteTable,
    /// The ops that cannot meet anything, each with how many it stands for.
    pub lost: Vec<(Participant, u32)>,
}

/// By op, alone and in a batch, its place among the rank's routes.
#[derive(Clone, Debug, Default)]
pub(crate) struct RouteTable(Vec<[u32; 2]>);

const UNKNOWN: u32 = u32::MAX;
const NOWHERE: u32 = u32::MAX - 1;

impl RouteTable {
    #[inline]
    pub fn get(&self, op: OpId, in_batch: bool) -> Option<usize> {
        Some(self.0[op.index()][usize::from(in_batch)]).filter(|&route| route < NOWHERE).map(|route| route as usize)
    }
}

/// `None` if the op cannot meet anything.
pub(crate) fn role(job: &Job, rank: Rank, op: &Op) -> Option<Role> {
    let position = job.position(op.key.pg_id, rank)? as u32;
    let peer = || op.peer.filter(|&peer| job.position(op.key.pg_id, peer).is_some());
    Some(match op.kind {
        OpKind::Send => Role { message: Some([rank, peer()?]), position: 0 },
        OpKind::Recv => Role { message: Some([peer()?, rank]), position: 1 },
        _ => Role { message: None, position },
    })
}

pub(super) struct Router<'a> {
    job: &'a Job,
    options: &'a Options,
    selection: &'a Selection,
    out_of_order: BTreeSet<Direction>,
}

impl<'a> Router<'a> {
    pub fn new(job: &'a Job, options: &'a Options, selection: &'a Selection) -> Self {
        Self { job, options, selection, out_of_order: out_of_order(job, options, selection) }
    }

    pub fn route(&self, history: &History) -> Routed {
        let mut routed = Routed { table: RouteTable(vec![[UNKNOWN; 2]; history.ops.len()]), ..Routed::default() };
        let mut places = FxHashMap::default();
        for_each_op(history, self.selection, |call, op, in_batch, repeats| {
            let place = &mut routed.table.0[op.index()][usize::from(in_batch)];
            if *place == UNKNOWN {
                *place = self.route_of(history.rank, history.shape(op), in_batch).map_or(NOWHERE, |route| {
                    *places.entry(route).or_insert_with(|| {
                        routed.routes.push((route, Vec::new()));
                        routed.routes.len() as u32 - 1
                    })
                });
            }
            match routed.routes.get_mut(*place as usize) {
                Some((_, ops)) => ops.push((call, op)),
                None => routed.lost.push((Participant { rank: history.rank, call, op }, repeats)),
            }
        });
        routed.routes.iter_mut().for_each(|(_, ops)| ops.shrink_to_fit());
        routed
    }

    fn route_of(&self, rank: Rank, op: &Op, in_batch: bool) -> Option<Route> {
        let (role, pg_id) = (role(self.job, rank, op)?, op.key.pg_id);
        let (group, batched) = (|| &self.job.groups[&pg_id], op.member.is_some() || in_batch);
        let (kind, ranks, tag) = match role.message {
            Some(pair) if self.options.runs_on_host(group()) => {
                (CommKind::Channel, Some(pair), self.out_of_order.contains(&(pg_id, pair)).then_some(op.tag))
            }
            Some([a, b]) if !batched && self.options.has_pairs(group()) => {
                (CommKind::Pair, Some([a.min(b), a.max(b)]), None)
            }
            _ => (CommKind::Group, None, None),
        };
        Some(Route { kind, comm: (pg_id, ranks, tag), role })
    }
}

/// Gives each selected op's call, the op, whether it is one of several there, and how many it stands for.
#[inline]
fn for_each_op(history: &History, selection: &Selection, mut visit: impl FnMut(CallId, OpId, bool, u32)) {
    for selected in selection.of(history) {
        for segment in history.calls.segments_in(selected.calls.clone()).filter(|segment| segment.has_issues()) {
            for (call, issue) in
                segment.calls_in(selected.calls.clone()).filter_map(|call| Some((call.id, call.issue()?)))
            {
                issue.ops.iter().for_each(|&op| visit(call, op, issue.ops.len() > 1, selected.repeats));
            }
        }
    }
}

/// The directions in which gloo's messages are received in another order of tags than they are sent. Only these need
/// a channel for each tag; elsewhere matching by order alone comes to the same.
fn out_of_order(job: &Job, options: &Options, selection: &Selection) -> BTreeSet<Direction> {
    let on_host = |op: &Op| op.kind.is_p2p() && options.init.is_none() && job.runs_on_host(op.key.pg_id);
    let mut tags = FxHashMap::<Direction, [Vec<i64>; 2]>::default();
    for history in job.ranks.iter().filter(|history| history.ops.shapes().any(on_host)) {
        for_each_op(history, selection, |_, op, _, _| {
            let op = history.shape(op);
            if let Some(Role { message: Some(pair), position }) =
                on_host(op).then(|| role(job, history.rank, op)).flatten()
            {
                tags.entry((op.key.pg_id, pair)).or_default()[position as usize].push(op.tag);
            }
        });
    }
    let differ = |[sent, received]: &[Vec<i64>; 2]| sent.iter().zip(received).any(|(a, b)| a != b);
    tags.into_iter().filter(|(_, tags)| differ(tags)).map(|(direction, _)| direction).collect()
}
