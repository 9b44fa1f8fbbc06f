//! Groups: their creation, their two counters, and batches.

use commtrace_schemas::{DestroyGroup, Group, Init, NewGroup, Op, OpKey, PgId, Rank, Record, Registration, ThreadId};

use crate::recorder::State;
use crate::start_up::Used;
use crate::threads::Blocker;
use crate::{Caller, Recorder, Ticket, WorldId};

pub(crate) struct GroupState {
    pub world: WorldId,
    pub record: Group,
    pub on_host: bool,
    /// Whether its backend keeps an event after each op until that is complete.
    pub keeps_end_events: bool,
    /// When an op on it last completed.
    pub progress_ns: u64,
    pub used: Used,
    /// The threads that have issued ops on it, and whether all of those are in the background.
    pub issuers: Vec<ThreadId>,
    pub is_in_background: bool,
    pub is_destroyed: bool,
    /// The last seq of a collective, and of a p2p op.
    counters: [u64; 2],
    batch: Option<Batch>,
    first_batch: FirstBatch,
}

/// A group's first batch of p2p ops. NCCL may create the communicator inside its first member and never come back, so
/// all its members are written with that one.
#[derive(Default)]
enum FirstBatch {
    #[default]
    ToCome,
    Announced(Vec<Op>),
    Written(OpKey),
}

/// How a batch ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BatchKind {
    /// A coalescing block. Its members are launched when it is closed, and have one handle between them.
    Block,
    /// This many p2p ops. Each is launched by its own call, and has its own handle.
    Counted(u32),
}

struct Batch {
    kind: BatchKind,
    thread: ThreadId,
    members: u32,
    /// The ticket of its latest member.
    ticket: Option<Ticket>,
}

/// Where the ops of one call stand in their group.
pub(crate) struct Slot {
    pub key: OpKey,
    /// The batch that they are in, and the first one's place in it.
    pub batch: Option<(BatchKind, u32)>,
}

impl GroupState {
    /// Gives a key to a call of `count` ops.
    pub fn take_slot(&mut self, thread: ThreadId, is_p2p: bool, count: u32) -> Slot {
        // A counted batch is cut short only by an error in the job, of which nothing tells the recorder.
        self.batch.take_if(|batch| match batch.kind {
            BatchKind::Counted(total) => batch.members >= total || (batch.thread == thread && !is_p2p),
            BatchKind::Block => false,
        });
        let batch = self.batch.as_mut().filter(|batch| batch.thread == thread);
        let shared = batch.as_ref().and_then(|batch| batch.ticket).map(|ticket| ticket.key);
        let shared = shared.filter(|key| key.is_p2p == is_p2p);
        let key = shared.unwrap_or_else(|| {
            let counter = &mut self.counters[usize::from(is_p2p)];
            *counter += 1;
            OpKey { seq: *counter, is_p2p, pg_id: self.record.pg_id }
        });
        let batch = batch.map(|batch| {
            let first = if shared.is_some() { batch.members } else { 0 };
            batch.members = first + count;
            (batch.kind, first)
        });
        Slot { key, batch }
    }

    /// The last `seq`, unless a batch is open.
    #[inline]
    pub fn counter_outside_batch(&mut self, is_p2p: bool) -> Option<&mut u64> {
        let is_outside = self.batch.is_none() && !matches!(self.first_batch, FirstBatch::Announced(_));
        is_outside.then(|| &mut self.counters[usize::from(is_p2p)])
    }

    /// Adds to a call's `ops` the later members of a first batch, or takes away those that were written in that way.
    pub fn write_ahead(&mut self, slot: &Slot, ops: &mut Vec<Op>) {
        let alike =
            |a: &Op, b: &Op| (a.kind, a.peer, a.in_count, a.out_count) == (b.kind, b.peer, b.in_count, b.out_count);
        match (&mut self.first_batch, slot.batch, &ops[..]) {
            (FirstBatch::Written(key), ..) if *key == slot.key => ops.clear(),
            (FirstBatch::Announced(members), Some((BatchKind::Block, 0)), [op]) if alike(op, &members[0]) => {
                ops.extend(members.drain(1..));
                self.first_batch = FirstBatch::Written(slot.key);
            }
            (FirstBatch::Announced(_), ..) => self.first_batch = FirstBatch::ToCome,
            _ => {}
        }
    }

    /// Makes the next member of the open batch share this ticket's key.
    pub fn join_batch(&mut self, ticket: Ticket) {
        if let Some(batch) = &mut self.batch {
            batch.ticket = Some(ticket);
        }
    }

    /// Ends `thread`'s batch, and returns a ticket for all of it.
    pub fn end_batch(&mut self, thread: ThreadId) -> Option<Ticket> {
        let ticket = self.batch.take_if(|batch| batch.thread == thread)?.ticket?;
        Some(Ticket { in_block: false, ..ticket })
    }

    /// The global rank of a member. One that does not exist, which the library will refuse, has none. Those of an
    /// NCCL communicator are left for the merge to find.
    pub fn global(&self, member: Rank) -> Option<Rank> {
        self.record.ranks.get(member.index()).copied().or(self.record.seat.as_ref().map(|_| member))
    }
}

impl State {
    pub fn is_member(&self, group: &GroupState) -> bool {
        group.record.ranks.contains(&self.log.rank(group.world))
    }
}

impl Recorder {
    /// Writes a group, under an id that replaces the one in `group`.
    pub fn define_group(&self, world: WorldId, group: Group) -> PgId {
        let mut state = self.state();
        let pg_id = PgId(state.groups.len() as u32);
        let record = Group { pg_id, ..group };
        state.log.write(world, None, &record.clone().into());
        let on_host = record.runs_on_host();
        let keeps_end_events = record.backend.as_deref() == Some("nccl") && !record.nccl2 && record.seat.is_none();
        state.groups.push(GroupState {
            world,
            record,
            on_host,
            keeps_end_events,
            progress_ns: 0,
            used: Used::default(),
            issuers: Vec::new(),
            is_in_background: false,
            is_destroyed: false,
            counters: [0; 2],
            batch: None,
            first_batch: FirstBatch::ToCome,
        });
        pg_id
    }

    /// Says that the job idles in ops on a group, so that no wait there is a hang.
    pub fn mark_idle(&self, pg_id: PgId) {
        self.redefine(pg_id, |group| !std::mem::replace(&mut group.idle, true));
    }

    /// Says that the job has registered memory with a group's communicator.
    pub fn mark_registered(&self, pg_id: PgId, as_windows: bool) {
        let how = Some(if as_windows { Registration::Windows } else { Registration::Buffers });
        self.redefine(pg_id, |group| {
            group.registered != Some(Registration::Windows) && std::mem::replace(&mut group.registered, how) != how
        });
    }

    /// Writes a group again if `change` says that it has changed it, and returns that.
    pub(crate) fn redefine(&self, pg_id: PgId, change: impl FnOnce(&mut Group) -> bool) -> bool {
        let state = &mut *self.state();
        let group = &mut state.groups[pg_id.index()];
        let has_changed = change(&mut group.record);
        if has_changed {
            state.log.write(group.world, None, &group.record.clone().into());
        }
        has_changed
    }

    pub fn enter_creation(&self, pg_id: PgId, Caller { thread, stack, .. }: Caller) {
        let mut state = self.state();
        state.enter(thread, Blocker::Meeting(pg_id), &Record::from(NewGroup { pg_id, stack, thread }));
        let group = &state.groups[pg_id.index()];
        let connects = group.record.init == Init::Eager && state.is_member(group);
        let device = state.streams.device.filter(|_| !group.on_host);
        drop(state);
        if connects {
            self.begin_connecting(thread, pg_id, None, device);
        }
    }

    pub fn enter_destruction(&self, pg_id: PgId, Caller { thread, stack, .. }: Caller) {
        let mut state = self.state();
        state.groups[pg_id.index()].is_destroyed = true;
        state.enter(thread, Blocker::Group(pg_id), &Record::from(DestroyGroup { pg_id, stack, thread }));
        // NCCL does not let go of a communicator that a graph uses.
        let twins = state.graphs.twins_on(pg_id);
        drop(state);
        twins.iter().for_each(|twin| twin.retire());
    }

    /// Makes the next ops that `thread` issues on a group one batch.
    pub fn open_batch(&self, pg_id: PgId, thread: ThreadId, kind: BatchKind) {
        self.state().groups[pg_id.index()].batch = Some(Batch { kind, thread, members: 0, ticket: None });
    }

    /// Tells the members of the batch that has just been opened. They are asked for only for a GPU group's first.
    pub fn announce_batch(&self, pg_id: PgId, members: impl FnOnce() -> Option<Vec<Op>>) {
        let can_hang = |group: &GroupState| !group.on_host && !matches!(group.first_batch, FirstBatch::Written(_));
        let is_first = can_hang(&self.state().groups[pg_id.index()]);
        if let Some(members) = is_first.then(members).flatten().filter(|members| !members.is_empty()) {
            self.state().groups[pg_id.index()].first_batch = FirstBatch::Announced(members);
        }
    }

    /// Ends a coalescing block just before it is launched. The launch is then left with [`Self::leave_op`].
    pub fn close_block(&self, pg_id: PgId, thread: ThreadId) -> Option<Ticket> {
        let mut ticket = self.state().groups[pg_id.index()].end_batch(thread)?;
        self.stamp_start(&mut ticket);
        Some(ticket)
    }
}
