//! Backward passes. They run on threads without a stack of the job's, and end with DDP's wait for its buckets.

use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::{StackId, ThreadId};

use crate::progress::Subject;
use crate::recorder::State;
use crate::{Caller, Recorder, Ticket};

/// An outermost `backward()` call that has not returned.
pub(crate) struct Pass {
    caller: ThreadId,
    stack: Option<StackId>,
    /// How many passes run inside it, as under reentrant checkpointing.
    nested: u32,
    /// The ops whose futures were taken in it and not yet waited for, and when each was taken.
    pub futures: Vec<(Ticket, u64)>,
    /// Whether the hook has been asked to bracket the wait for them.
    bracket_requested: bool,
    /// The thread that has entered that wait.
    waiter: Option<ThreadId>,
}

impl Pass {
    pub fn forget(&mut self, waited: &Ticket) {
        self.futures.retain(|(ticket, _)| ticket.key != waited.key || ticket.member != waited.member);
    }

    /// Whether the hook must now arrange to bracket the wait at the end of this pass.
    fn request_bracket(&mut self) -> bool {
        self.nested == 0 && !self.futures.is_empty() && !std::mem::replace(&mut self.bracket_requested, true)
    }
}

impl State {
    /// The pass that a thread runs. A worker of the autograd engine is taken to work for the latest one.
    fn pass(&mut self, thread: ThreadId, is_worker: bool) -> Option<&mut Pass> {
        self.passes.iter_mut().rfind(|pass| is_worker || pass.caller == thread)
    }
}

impl Recorder {
    pub fn enter_backward(&self, caller: Caller, is_worker: bool) {
        let mut state = self.state();
        state.rounds.see_pass();
        state.threads.states[caller.thread.index()].trains = true;
        match state.pass(caller.thread, is_worker) {
            Some(outer) => outer.nested += 1,
            None => state.passes.push(Pass {
                caller: caller.thread,
                stack: caller.stack,
                nested: 0,
                futures: Vec::new(),
                bracket_requested: false,
                waiter: None,
            }),
        }
        self.open_passes.store(state.passes.len(), Relaxed);
    }

    /// Returns whether the hook must bracket the wait at the end of the pass around this one.
    pub fn leave_backward(&self, thread: ThreadId, is_worker: bool, failed: bool) -> bool {
        let mut state = self.state();
        let Some(pass) = state.pass(thread, is_worker) else { return false };
        if pass.nested > 0 {
            pass.nested -= 1;
            return pass.request_bracket();
        }
        if let Some(waiter) = pass.waiter {
            state.leave(waiter, failed);
        }
        state.passes.retain(|pass| pass.caller != thread);
        self.open_passes.store(state.passes.len(), Relaxed);
        false
    }

    /// If a thread runs a backward pass, the stack of the `backward()` call.
    #[inline]
    pub fn backward_stack(&self, thread: ThreadId, is_worker: bool) -> Option<Option<StackId>> {
        (self.open_passes.load(Relaxed) > 0).then(|| self.join_pass(thread, is_worker))?
    }

    fn join_pass(&self, thread: ThreadId, is_worker: bool) -> Option<Option<StackId>> {
        let state = &mut *self.state();
        let &mut Pass { caller, stack, .. } = state.pass(thread, is_worker)?;
        if caller != thread {
            state.threads.set_caller(thread, caller, &mut state.log);
        }
        Some(stack)
    }

    /// Notes that a backward pass has taken an op's future, and returns whether the hook must bracket its last wait.
    pub fn take_future(&self, ticket: Ticket, thread: ThreadId, is_worker: bool) -> bool {
        let state = &mut *self.state();
        let now = state.log.moved_ns;
        let Some(pass) = state.pass(thread, is_worker) else { return false };
        pass.forget(&ticket);
        pass.futures.push((ticket, now));
        let request = pass.request_bracket();
        state.flights.need(Subject::Op(ticket.key), now);
        request
    }

    /// Hands over the ops for which `thread` is about to wait. If the pass fails, that wait is left with it.
    pub fn bracket(&self, thread: ThreadId, is_worker: bool) -> Vec<Ticket> {
        let mut state = self.state();
        let Some(pass) = state.pass(thread, is_worker) else { return Vec::new() };
        (pass.waiter, pass.bracket_requested) = (Some(thread), false);
        pass.futures.drain(..).map(|(ticket, _)| ticket).collect()
    }
}
