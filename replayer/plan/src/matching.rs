//! Matches ops across ranks. Keys play no part here: collectives meet by their place in their group's order, and
//! messages by their place among those from one rank to another.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{Group, Op, OpKind, PgId, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Action, Comm, CommId, CommKind, Job, Meeting, MeetingId, Options, Seat, Skip, Transfer};

/// A group, a sender and a receiver.
type Direction = (PgId, [Rank; 2]);
/// A communicator's kind and group, its two ranks if it is not the group's own, and its tag if it has one.
type CommKey = (PgId, Option<[Rank; 2]>, Option<i64>);

#[derive(Default)]
pub(crate) struct Matching {
    pub comms: Vec<Comm>,
    pub meetings: Vec<Meeting>,
    pub skips: Vec<Skip>,
    /// For each rank and each op that it issued, in order: its meeting and its position there.
    pub places: Vec<Vec<Option<(MeetingId, usize)>>>,
    /// The groups for which any rank's trace has a creation.
    pub created: FxHashSet<PgId>,
    by_key: BTreeMap<CommKey, CommId>,
}

impl Matching {
    pub fn new(job: &Job, options: &Options) -> Self {
        let mut matching = Self::default();
        for group in job.groups.values() {
            matching.comm(group, CommKind::Group, (group.pg_id, None, None));
        }
        let out_of_order = out_of_order(job, options);
        let mut sequences = FxHashMap::<_, Vec<MeetingId>>::default();
        for history in &job.ranks {
            let (rank, mut places, mut counts) = (history.rank, Vec::new(), FxHashMap::<_, usize>::default());
            let created =
                history.calls.iter().filter_map(|c| if let Action::NewGroup(id) = c.action { Some(id) } else { None });
            matching.created.extend(created);
            for (call, issue) in history.issues() {
                for &id in &issue.ops {
                    let (op, seat) = (history.op(id), Seat { rank, call, op: id });
                    let Some((message, position)) = role(job, rank, op) else {
                        matching.skips.extend(seat.transfer(job).err().map(|reason| Skip { seat, reason }));
                        places.push(None);
                        continue;
                    };
                    let (group, batched) = (&job.groups[&op.key.pg_id], op.member.is_some() || issue.ops.len() > 1);
                    let (kind, ranks, tag) = match message {
                        Some(pair) if options.runs_on_host(group) => (
                            CommKind::Channel,
                            Some(pair),
                            out_of_order.contains(&(group.pg_id, pair)).then_some(op.tag),
                        ),
                        Some([a, b]) if !batched && !options.is_eager(group) => {
                            (CommKind::Pair, Some([a.min(b), a.max(b)]), None)
                        }
                        _ => (CommKind::Group, None, None),
                    };
                    let comm = matching.comm(group, kind, (group.pg_id, ranks, tag));
                    let ordinal = *counts.entry((comm, message, position)).and_modify(|count| *count += 1).or_default();
                    let sequence = sequences.entry((comm, message)).or_default();
                    if ordinal == sequence.len() {
                        sequence.push(MeetingId::new(matching.meetings.len()));
                        let (ordinal, seats) = (ordinal as u64, vec![None; message.map_or(group.ranks.len(), |_| 2)]);
                        matching.meetings.push(Meeting {
                            comm,
                            message,
                            ordinal,
                            seats,
                            difference: None,
                            skipped: false,
                            is_chosen: true,
                        });
                    }
                    matching.meetings[sequence[ordinal].index()].seats[position] = Some(seat);
                    places.push(Some((sequence[ordinal], position)));
                }
            }
            matching.places.push(places);
        }
        let windows: Vec<_> = job.ranks.iter().map(|history| history.window(options.steps).0).collect();
        let is_chosen = |seat: &Seat| windows[seat.rank.index()].contains(&seat.call.index());
        matching.skips.retain(|skip| is_chosen(&skip.seat));
        for meeting in &mut matching.meetings {
            meeting.is_chosen = meeting.seats.iter().flatten().all(is_chosen);
            meeting.skipped = !meeting.is_chosen;
            if meeting.is_chosen {
                judge(job, options, meeting, &mut matching.skips);
            }
        }
        matching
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
    for history in &job.ranks {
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
fn judge(job: &Job, options: &Options, meeting: &mut Meeting, skips: &mut Vec<Skip>) {
    let view = |seat: &Seat| {
        let transfer = seat.transfer(job)?;
        options.refuses.and_then(|refuses| refuses(&transfer)).map_or(Ok(transfer), Err)
    };
    match meeting.seats.iter().flatten().map(view).collect::<Result<Vec<_>, String>>() {
        Ok(views) => meeting.difference = Transfer::difference_among(&views),
        Err(reason) => {
            meeting.skipped = true;
            let partner = || format!("a partner cannot be replayed: {reason}");
            let skip = |&seat: &Seat| Skip { seat, reason: view(&seat).err().unwrap_or_else(partner) };
            skips.extend(meeting.seats.iter().flatten().map(skip));
        }
    }
}
