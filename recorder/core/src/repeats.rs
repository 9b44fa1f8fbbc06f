//! The short way for an untimed op that is the same as an earlier one but for its `seq`, as nearly all of a job's are.

use commtrace_schemas::shard::Repeatable;
use commtrace_schemas::{OpKind, ThreadId};

use crate::device::Stream;
use crate::range::Phase;
use crate::{Recorder, Ticket};

/// An op that has been written, alone in its call and outside any batch or graph.
#[derive(Clone, Copy)]
pub struct Repeat {
    pub(crate) written: Repeatable,
    pub(crate) ticket: Ticket,
    pub(crate) stream: Stream,
    pub(crate) thread: ThreadId,
    pub(crate) kind: OpKind,
    /// What tells the steps that begin with it from others.
    pub(crate) kind_of_step: u64,
}

impl Repeat {
    #[inline]
    pub fn device(&self) -> u32 {
        self.stream.device
    }
}

impl Recorder {
    /// As [`Self::enter_op`], for a call from the same thread and place with the same arguments. If it gives nothing, nothing
    /// has been done, and the call must go that way.
    #[inline]
    pub fn enter_again(&self, repeat: &Repeat, stream: Stream) -> Option<Ticket> {
        let is_captured = || self.settings.driver.as_ref().is_none_or(|it| it.capture(stream.handle).is_some());
        if stream != repeat.stream || (stream.handle != 0 && is_captured()) {
            return None;
        }
        let (mut ticket, mut guard) = (repeat.ticket, self.state());
        let state = &mut *guard;
        let group = &mut state.groups[ticket.key.pg_id.index()];
        let (world, counter) = (group.world, group.counter_outside_batch(ticket.key.is_p2p)?);
        let now = state.log.tick();
        let shard = state.log.shard_mut(world).filter(|shard| shard.phase == Phase::Inside)?;
        shard.writer.repeat(now, &repeat.written, *counter + 1).then_some(())?;
        *counter += 1;
        ticket.key.seq = *counter;
        state.open_op(repeat.thread, ticket.key.pg_id, repeat.kind, now);
        self.switch_timing(state.schedule.see_issue(|| repeat.kind_of_step, state.log.progress()));
        drop(guard);
        if self.times_device() {
            (ticket.takes_library_event, ticket.start) = (false, self.stamp(stream));
        }
        Some(ticket)
    }
}
