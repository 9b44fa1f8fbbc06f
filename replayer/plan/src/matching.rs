//! Matches ops across ranks. Keys play no part here: collectives meet by their place in their group's order, and
//! messages by their place among those from one rank to another.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{Group, Op, OpKind, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::custom::is_custom;
use crate::earlier::Earlier;
use crate::splits::Splits;
use crate::{
    Comm, CommId, CommKind, History, Job, Meeting, MeetingId, Options, Seat, Skip, Transfer, connected,
    distinct_creations,
};

/// A group, a sender and a receiver.
type Direction = (PgId, [Rank; 2]);
/// A communicator's kind and group, its two ranks if it is not the group's own, and its tag if it has one.
type CommKey = (PgId, Option<[Rank; 2]>, Option<i64>);

#[derive(Default)]
pub(crate) struct Matching {
    pub comms: Vec<Comm>,
    pub splits: Splits,
    pub meetings: Vec<Meeting>,
    pub skips: Vec<Skip>,
    /// For each rank and each op that it issued, in order: its meeting and its position there.
    pub places: Vec<Vec<Option<(MeetingId, u32)>>>,
    /// The groups whose creation lies within the trace: some rank has the call, and none uses the group without it.
    pub created: FxHashSet<PgId>,
    /// By rank, the communicators in use that it had before its records begin, in an order that all ranks share.
    pub older: Vec<Vec<CommId>>,
    /// Whether a backend is to run the ops. It runs a custom op on a communicator, which the job did not.
    pub is_for_backend: bool,
    by_key: BTreeMap<CommKey, CommId>,
    sequences: FxHashMap<(CommId, Option<[Rank; 2]>), usize>,
    /// The meetings of each sequence: a communicator's collectives, or its messages in one direction.
    orders: Vec<Vec<MeetingId>>,
    /// The sequences that have had a meeting of other ops than custom ones.
    used: FxHashSet<usize>,
}

/// Where a rank's ops of one form go.
#[derive(Clone, Copy)]
struct Route {
    comm: CommId,
    message: Option<[Rank; 2]>,
    position: usize,
    /// In [`Matching::orders`].
    sequence: usize,
}

impl Matching {
    pub fn new(job: &Job, options: &Options) -> Self {
        let mut matching = Self::default();
        for group in job.groups.values() {
            matching.comm(group, CommKind::Group, (group.pg_id, None, None));
        }
        let out_of_order = out_of_order(job, options);
        matching.created.extend(distinct_creations(&job.ranks).flatten());
        for history in &job.ranks {
            let used: FxHashSet<_> = history.ops.forms().map(|op| op.key.pg_id).collect();
            for pg_id in used.iter().filter(|pg_id| !history.creations.groups.contains(pg_id)) {
                matching.created.remove(pg_id);
            }
        }
        job.ranks.iter().for_each(|history| matching.seat(job, history, options, &out_of_order));
        matching.older = Earlier::of(job).settle(job, &matching.comms, &mut matching.meetings);
        connected::mark_connecting(job, options, &matching.comms, &mut matching.meetings);
        let own = |pg_id| matching.by_key[&(pg_id, None, None)];
        matching.splits = Splits::find(job, options, own, &mut matching.comms);
        let children: FxHashSet<_> = matching.splits.by_id.values().flat_map(|split| &split.children).collect();
        matching.older.iter_mut().for_each(|comms| comms.retain(|comm| !children.contains(comm)));

        let windows: Vec<_> = job.ranks.iter().map(|history| history.window(options.steps).0).collect();
        let is_chosen = |seat: &Seat| windows[seat.rank.index()].contains(&seat.call.index());
        matching.skips.retain(|skip| is_chosen(&skip.seat));
        matching.skips.par_extend(matching.meetings.par_iter_mut().flat_map_iter(|meeting| {
            meeting.is_chosen = meeting.seats.iter().flatten().all(is_chosen);
            meeting.skipped = !meeting.is_chosen;
            if meeting.is_chosen { judge(job, options, meeting) } else { Vec::new() }
        }));
        matching
    }

    /// Adds to the older communicators those on which a custom op is the first to be replayed. The job had no need of
    /// them there, so that creating them there would stop hosts that did not stop.
    pub fn prepare_for_custom_ops(&mut self, job: &Job, options: &Options) {
        self.is_for_backend = true;
        let replayed =
            |order: &Vec<MeetingId>| order.iter().map(|id| &self.meetings[id.index()]).find(|it| !it.skipped);
        for meeting in self.orders.iter().filter_map(replayed) {
            let comm = &self.comms[meeting.comm.index()];
            let is_custom = |seat: &Seat| is_custom(job.rank(seat.rank).form(seat.op));
            if meeting.seats.iter().flatten().any(is_custom) && !options.is_eager(&job.groups[&comm.pg_id]) {
                comm.ranks.iter().for_each(|rank| self.older[rank.index()].push(meeting.comm));
            }
        }
        for comms in &mut self.older {
            comms.sort_unstable();
            comms.dedup();
        }
    }

    /// Gives each of a rank's ops its seat.
    fn seat(&mut self, job: &Job, history: &History, options: &Options, out_of_order: &BTreeSet<Direction>) {
        let (rank, mut places) = (history.rank, Vec::with_capacity(history.ops.len()));
        let (mut routes, mut counts) = (FxHashMap::default(), FxHashMap::<_, usize>::default());
        for (call, issue) in history.issues() {
            for &id in &issue.ops {
                let (seat, in_batch) = (Seat { rank, call, op: id }, issue.ops.len() > 1);
                let route = *routes
                    .entry((history.ops.form_number(id), in_batch))
                    .or_insert_with(|| self.route(job, rank, history.form(id), in_batch, options, out_of_order));
                let Some(Route { comm, message, position, sequence }) = route else {
                    self.skips.extend(seat.transfer(job).err().map(|reason| Skip { seat, reason }));
                    places.push(None);
                    continue;
                };
                let ordinal = *counts.entry((sequence, position)).and_modify(|count| *count += 1).or_default();
                let order = &mut self.orders[sequence];
                if ordinal == order.len() {
                    order.push(MeetingId::new(self.meetings.len()));
                    self.meetings.push(Meeting {
                        comm,
                        message,
                        ordinal: ordinal as u64,
                        is_first: !is_custom(history.form(id)) && self.used.insert(sequence),
                        connects: false,
                        seats: vec![None; message.map_or(self.comms[comm.index()].ranks.len(), |_| 2)],
                        difference: None,
                        skipped: false,
                        is_chosen: true,
                    });
                }
                self.meetings[order[ordinal].index()].seats[position] = Some(seat);
                places.push(Some((order[ordinal], position as u32)));
            }
        }
        self.places.push(places);
    }

    fn route(
        &mut self,
        job: &Job,
        rank: Rank,
        op: &Op,
        in_batch: bool,
        options: &Options,
        out_of_order: &BTreeSet<Direction>,
    ) -> Option<Route> {
        let (message, position) = role(job, rank, op)?;
        let (group, batched) = (&job.groups[&op.key.pg_id], op.member.is_some() || in_batch);
        let (kind, ranks, tag) = match message {
            Some(pair) if options.runs_on_host(group) => {
                (CommKind::Channel, Some(pair), out_of_order.contains(&(group.pg_id, pair)).then_some(op.tag))
            }
            Some([a, b]) if !batched && options.has_pairs(group) => (CommKind::Pair, Some([a.min(b), a.max(b)]), None),
            _ => (CommKind::Group, None, None),
        };
        let comm = self.comm(group, kind, (group.pg_id, ranks, tag));
        let sequence = *self.sequences.entry((comm, message)).or_insert_with(|| {
            self.orders.push(Vec::new());
            self.orders.len() - 1
        });
        Some(Route { comm, message, position, sequence })
    }

    /// A group's communicators, its own first, in an order that all ranks share.
    pub fn comms_of(&self, pg_id: PgId) -> impl Iterator<Item = CommId> {
        self.by_key.range((pg_id, None, None)..).take_while(move |(key, _)| key.0 == pg_id).map(|(_, &id)| id)
    }

    fn comm(&mut self, group: &Group, kind: CommKind, key: CommKey) -> CommId {
        *self.by_key.entry(key).or_insert_with(|| {
            let mut ranks = key.1.map_or_else(|| group.ranks.clone(), Vec::from);
            ranks.dedup();
            self.comms.push(Comm { pg_id: group.pg_id, kind, ranks });
            CommId::new(self.comms.len() - 1)
        })
    }
}

/// The sender and receiver if the op is a message, and its position. `None` if it cannot meet anything.
fn role(job: &Job, rank: Rank, op: &Op) -> Option<(Option<[Rank; 2]>, usize)> {
    let position = job.position(op.key.pg_id, rank)?;
    let peer = || op.peer.filter(|&peer| job.position(op.key.pg_id, peer).is_some());
    Some(match op.kind {
        OpKind::Send => (Some([rank, peer()?]), 0),
        OpKind::Recv => (Some([peer()?, rank]), 1),
        _ => (None, position),
    })
}

/// The directions in which gloo's messages are received in another order of tags than they are sent. Only these need
/// a channel for each tag; elsewhere matching by order alone comes to the same.
fn out_of_order(job: &Job, options: &Options) -> BTreeSet<Direction> {
    let mut tags = FxHashMap::<Direction, [Vec<i64>; 2]>::default();
    let on_host = |history: &&History| job.groups_of(history.rank).any(|id| options.runs_on_host(&job.groups[&id]));
    for history in job.ranks.iter().filter(on_host) {
        for op in history.issued_ops().filter(|op| op.kind.is_p2p()) {
            if let Some((Some(pair), position)) = role(job, history.rank, op)
                && options.runs_on_host(&job.groups[&op.key.pg_id])
            {
                tags.entry((op.key.pg_id, pair)).or_default()[position].push(op.tag);
            }
        }
    }
    let differ = |[sent, received]: &[Vec<i64>; 2]| sent.iter().zip(received).any(|(a, b)| a != b);
    tags.into_iter().filter(|(_, tags)| differ(tags)).map(|(direction, _)| direction).collect()
}

/// Notes whether a meeting's ranks agree. If one of its ops cannot be replayed, none is: the rest would only hang.
fn judge(job: &Job, options: &Options, meeting: &mut Meeting) -> Vec<Skip> {
    let view = |seat: &Seat| {
        let transfer = seat.transfer(job)?;
        options.refuses.and_then(|refuses| refuses(&transfer)).map_or(Ok(transfer), Err)
    };
    match meeting.seats.iter().flatten().map(view).collect::<Result<Vec<_>, String>>() {
        Ok(views) => {
            meeting.difference = Transfer::difference_among(&views);
            Vec::new()
        }
        Err(reason) => {
            meeting.skipped = true;
            let partner = || format!("a partner cannot be replayed: {reason}");
            let skip = |&seat: &Seat| Skip { seat, reason: view(&seat).err().unwrap_or_else(partner) };
            meeting.seats.iter().flatten().map(skip).collect()
        }
    }
}
