//! The hot path: entering and leaving ops and waits.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::{GraphId, Op, OpKey, OpKind, PgId, Rank, Record, Return, StackId, ThreadId, Wait};
use rustc_hash::FxBuildHasher;

use crate::brief::BriefGuard;
use crate::device::{LibraryEvent, Probe, Purpose, Signal, Stamp, Stream};
use crate::groups::BatchKind;
use crate::progress::Subject;
use crate::range::Phase;
use crate::recorder::{Recorder, State};
use crate::repeats::Repeat;
use crate::shard::Shard;
use crate::threads::{Blocker, OpenCall};

/// Who makes a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub thread: ThreadId,
    pub stack: Option<StackId>,
    /// The thread's current stream, if the call is about a device.
    pub stream: Option<Stream>,
}

/// What a wait must know of its op. The hook keeps it beside the job's own handle.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub key: OpKey,
    /// The stream that was current at the call.
    pub stream: Option<Stream>,
    /// Whether the op is a receive whose sender is known only once it has completed.
    pub from_any_source: bool,
    pub(crate) member: Option<u32>,
    /// The place in its batch of its call's first op.
    pub(crate) first_member: u32,
    pub(crate) graph: Option<GraphId>,
    pub(crate) is_async: bool,
    pub(crate) is_barrier: bool,
    /// Whether the library puts it on the caller's stream.
    pub(crate) is_on_stream: bool,
    /// Whether it is in a coalescing block that is still open.
    pub(crate) in_block: bool,
    /// Whether it runs on a device, where no marker follows it yet.
    pub needs_marker: bool,
    /// Whether the library's own event can stand in for that marker.
    pub takes_library_event: bool,
    /// Stands before it on the caller's stream, until that marker takes it over.
    pub(crate) start: Option<Stamp>,
}

impl Ticket {
    pub fn is_captured(&self) -> bool {
        self.graph.is_some()
    }

    pub fn is_async(&self) -> bool {
        self.is_async
    }

    /// Whether it is launched only when its coalescing block is closed.
    pub fn is_in_block(&self) -> bool {
        self.in_block
    }

    /// Whether a wait on `stream` holds up neither it nor the host. torch makes one after each sync op that has a `Work`.
    pub fn is_idle_wait(&self, stream: impl FnOnce() -> Option<Stream>, blocks: bool) -> bool {
        self.is_on_stream && !self.is_barrier && !blocks && stream() == self.stream
    }
}

/// How the job waits.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitMode {
    /// Whether the host stops even where the library would let it run ahead.
    pub blocks: bool,
    pub by_future: bool,
    /// Whether it comes straight after another wait, with no work in between.
    pub follows_wait: bool,
}

impl Recorder {
    /// Writes the ops of one call, and leaves `ops` empty. Their roots and peers come as ranks within the group.
    pub fn enter_op(&self, pg_id: PgId, caller: Caller, ops: &mut Vec<Op>) -> Option<Ticket> {
        self.enter_op_to_repeat(pg_id, caller, ops, None)
    }

    /// The same, which also says how the call can be [entered again](Self::enter_again), if it can.
    pub fn enter_op_to_repeat(
        &self,
        pg_id: PgId,
        caller: Caller,
        ops: &mut Vec<Op>,
        repeat: Option<&mut Option<Repeat>>,
    ) -> Option<Ticket> {
        let &Op { kind, is_async, peer, in_count, .. } = ops.first()?;
        let place = self.place(caller.stream);
        let mut guard = self.state();
        let state = &mut *guard;
        let group = &mut state.groups[pg_id.index()];
        let slot = group.take_slot(caller.thread, kind.is_p2p(), ops.len() as u32);
        let first_member = slot.batch.map(|(_, first)| first).or((ops.len() > 1).then_some(0));
        let graph = place.graph.filter(|_| !group.on_host);
        let mut ticket = Ticket {
            key: slot.key,
            stream: caller.stream,
            from_any_source: kind == OpKind::Recv && peer.is_none() && group.on_host,
            member: first_member.filter(|_| matches!(slot.batch, Some((BatchKind::Counted(_), _)))),
            first_member: first_member.unwrap_or(0),
            graph,
            is_async,
            is_barrier: kind == OpKind::Barrier,
            is_on_stream: !is_async && kind != OpKind::Custom && caller.stream.is_some() && !group.on_host,
            in_block: matches!(slot.batch, Some((BatchKind::Block, _))),
            needs_marker: caller.stream.is_some() && !group.on_host,
            takes_library_event: false,
            start: None,
        };
        if slot.batch.is_some() {
            group.join_batch(ticket);
        }
        if let Some(graph) = graph {
            state.graphs.add_group(graph, pg_id);
        }
        let (now, of_this_call) = (state.log.tick(), ops.len() as u32);
        let uses_group = kind != OpKind::Custom;
        let first_use = uses_group.then(|| group.first_use(peer.filter(|_| kind.is_p2p()), slot.batch.is_some()));
        group.write_ahead(&slot, ops);
        for (index, op) in (0..).zip(ops.iter_mut()) {
            (op.key, op.graph) = (slot.key, graph);
            (op.stack, op.stream, op.thread) = (caller.stack, place.stream, caller.thread);
            op.peer = op.peer.and_then(|peer| group.global(peer));
            op.root = op.root.and_then(|root| group.global(root));
            op.member = first_member.map(|first| first + index);
            op.same_call = (1..of_this_call).contains(&index);
        }
        let mut written = None;
        for record in ops.drain(..).map(Record::from) {
            state.log.write(group.world, Some(now), &record);
            let shard = state.log.shard_mut(group.world).filter(|_| repeat.is_some());
            written = shard.and_then(|shard| shard.writer.repeatable(&record));
        }
        if !group.issuers.contains(&caller.thread) {
            group.issuers.push(caller.thread);
        }
        let (is_plain, keeps_end_events) = (ticket.needs_marker && graph.is_none(), group.keeps_end_events);
        let kind_of_step = || FxBuildHasher.hash_one((caller.stack, pg_id, in_count.and_then(u64::checked_ilog2)));
        state.open_op(caller.thread, pg_id, kind, now);
        if is_plain {
            self.switch_timing(state.schedule.see_issue(kind_of_step, state.log.progress()));
        }
        drop(guard);
        ticket.takes_library_event =
            is_plain && keeps_end_events && uses_group && !ticket.in_block && !self.times_device();
        if let (Some(repeat), Some(written), Some(stream), true) =
            (repeat, written, caller.stream, ticket.takes_library_event)
        {
            *repeat =
                Some(Repeat { written, ticket, stream, thread: caller.thread, kind, kind_of_step: kind_of_step() });
        }
        if ticket.takes_library_event {
            self.markers.library.in_use.store(true, Relaxed);
        }
        if let Some(peer) = first_use.flatten() {
            let device = caller.stream.filter(|_| graph.is_none()).map(|stream| stream.device);
            self.begin_connecting(caller.thread, pg_id, peer, device);
        }
        if !ticket.in_block {
            self.stamp_start(&mut ticket);
        }
        Some(ticket)
    }

    pub(crate) fn stamp_start(&self, ticket: &mut Ticket) {
        match ticket.stream.filter(|_| ticket.needs_marker) {
            Some(stream) if ticket.is_captured() => self.probe(ticket, Probe::Reached, stream),
            Some(stream) if self.times_device() => ticket.start = self.stamp(stream),
            _ => {}
        }
    }

    /// Follows an op, which is complete once `stream` has done all that it holds now.
    pub(crate) fn follow(&self, ticket: &Ticket, start: Option<Stamp>, stream: Stream, needed: bool) {
        match ticket.graph {
            Some(_) => self.probe(ticket, Probe::Done, stream),
            None => self.watch(Subject::Op(ticket.key), start, stream, needed),
        }
    }

    /// Leaves an op that [takes](Ticket::takes_library_event) the event `end`, which follows it on the stream `ran_on`.
    #[inline]
    pub fn leave_op_at(&self, thread: ThreadId, ticket: &mut Ticket, ran_on: usize, end: LibraryEvent) {
        let mut state = self.state();
        if let Some(called_on) = ticket.stream.filter(|_| self.follows_device() && self.driver_in_use().is_some()) {
            let stream = Stream { handle: ran_on, ..called_on };
            state.take_off(Subject::Op(ticket.key), None, stream, Signal::Library(end), !ticket.is_async);
        }
        ticket.needs_marker = false;
        self.leave_locked(state, thread, false);
    }

    /// Leaves an op or a block's launch. `ran_on` is the stream that the library put it on, if the hook saw that.
    pub fn leave_op(&self, thread: ThreadId, ticket: &mut Ticket, ran_on: Option<usize>, failed: bool) {
        if failed {
            self.state().groups[ticket.key.pg_id.index()].end_batch(thread);
        } else if ticket.in_block {
            // The block's launch is the call that can hang, so its members stay entered until then.
            ticket.needs_marker = false;
            return;
        } else if let Some(called_on) = ticket.stream.filter(|_| ticket.needs_marker)
            && let Some(handle) = if ticket.is_async { ran_on } else { Some(called_on.handle) }
        {
            ticket.needs_marker = false;
            let start = ticket.start.take();
            self.follow(ticket, start, Stream { handle, ..called_on }, !ticket.is_async);
        }
        if let Some(stream) = ticket.stream {
            self.discard(stream, ticket.start.take());
        }
        self.leave(thread, failed);
    }

    pub fn enter_wait(&self, ticket: &Ticket, caller: Caller, mode: WaitMode) {
        let place = self.place(caller.stream);
        let mut guard = self.state();
        let state = &mut *guard;
        let on_host = state.groups[ticket.key.pg_id.index()].on_host;
        let wait = Wait {
            key: Some(ticket.key),
            blocks: mode.blocks || on_host || ticket.is_barrier,
            stack: caller.stack,
            stream: place.stream,
            thread: caller.thread,
            member: ticket.member,
            graph: place.graph.filter(|_| !on_host),
            by_future: mode.by_future,
        };
        let on = if on_host { Blocker::Meeting(ticket.key.pg_id) } else { Blocker::Group(ticket.key.pg_id) };
        state.enter(caller.thread, on, &wait.into());
        state.flights.need(Subject::Op(ticket.key), state.log.moved_ns);
        state.passes.iter_mut().for_each(|pass| pass.forget(ticket));
        drop(guard);
        // Without a marker on the op's own stream, nothing would tell when the wait was over.
        match caller.stream.filter(|_| !on_host && !ticket.needs_marker && place.graph == ticket.graph) {
            Some(stream) if ticket.is_captured() => self.probe(ticket, Probe::Awaited, stream),
            Some(stream) if mode.follows_wait => self.time_next_wait(stream, ticket.key),
            Some(stream) => self.time_call(stream, Purpose::Wait(ticket.key)),
            None => {}
        }
    }

    /// Takes note that `stream` has been made to wait for an op. If the op's own stream was not seen, this one tells
    /// when the op has completed.
    pub fn waited(&self, ticket: &Ticket, stream: Option<Stream>) {
        if let Some(stream) = stream.filter(|_| ticket.needs_marker && self.place(stream).graph == ticket.graph) {
            self.follow(ticket, None, stream, true);
        }
    }

    /// Writes who sent to a receive from any source. `sender` is a rank within the group.
    pub fn received_from(&self, ticket: &Ticket, sender: Rank) {
        self.peer_found(ticket, ticket.member, sender);
    }

    /// Leaves every call that `thread` is in.
    pub fn leave(&self, thread: ThreadId, failed: bool) {
        self.leave_locked(self.state(), thread, failed);
    }

    #[inline]
    fn leave_locked(&self, mut state: BriefGuard<'_, State>, thread: ThreadId, failed: bool) {
        state.leave(thread, failed);
        if !state.connecting.is_empty() {
            drop(state);
            self.end_connecting(thread, failed);
        }
    }
}

impl State {
    #[inline]
    pub fn open_op(&mut self, id: ThreadId, pg_id: PgId, kind: OpKind, now: u64) {
        let thread = self.threads.moved(id, now);
        thread.calls.push(OpenCall { since_ns: now, on: Blocker::Group(pg_id) });
        thread.ops += 1;
        self.rounds.see_op(id, kind);
    }

    pub fn enter(&mut self, thread: ThreadId, on: Blocker, record: &Record) {
        let now = self.log.tick();
        match on.group() {
            Some(pg_id) => self.log.write(self.groups[pg_id.index()].world, Some(now), record),
            None => self.log.write_everywhere(Some(now), record),
        }
        self.threads.moved(thread, now).calls.push(OpenCall { since_ns: now, on });
    }

    #[unsafe(link_section = ".text.hot")]
    pub fn leave(&mut self, thread: ThreadId, failed: bool) {
        let now = self.log.tick();
        let calls = &mut self.threads.moved(thread, now).calls;
        for world in self.log.worlds() {
            let is_in = |call: &OpenCall| call.on.group().is_none_or(|id| self.groups[id.index()].world == world);
            let is_written =
                |shard: &mut Shard| !failed && shard.phase == Phase::Inside && shard.writer.come_back(now, thread);
            if calls.iter().any(is_in) && !self.log.shard_mut(world).is_some_and(is_written) {
                self.log.write(world, Some(now), &Return { thread, failed }.into());
            }
        }
        if let Some(first) = calls.first() {
            self.rounds.see_call(thread, now.saturating_sub(first.since_ns));
        }
        for call in calls.drain(..) {
            if let (Blocker::Meeting(pg_id), false) = (call.on, failed) {
                self.groups[pg_id.index()].advance(now, &self.log);
            }
        }
    }
}
