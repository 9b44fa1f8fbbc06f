//! A call that the job is in, from the record that is written before it to the one after.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_recorder::device::{CaptureGuard, LibraryEvent, Stream};
use commtrace_recorder::{Launch, Ticket, WaitMode};
use commtrace_schemas::{Op, OpKey, PgId, ThreadId, Unseen};
use nccl_profiler_commtrace::Cover;

use crate::api::custom::in_custom_op;
use crate::api::{bracket, record};
use crate::data::{Completion, InFlight};
use crate::forms::{Form, Location, Value};
use crate::repeats;
use crate::routes::Route;
use crate::session::{JobThread, Session, current_stream};

thread_local! {
    /// Set while the thread is in a call.
    static INSIDE: Cell<Option<Recorded>> = const { Cell::new(None) };
    /// The library's own stream, if the thread's last op ran on one.
    static LIBRARY_STREAM: Cell<Option<usize>> = const { Cell::new(None) };
    static EXPECTS_FUTURE: Cell<bool> = const { Cell::new(false) };
    static KEEPS_LAST_OP: Cell<bool> = const { Cell::new(false) };
    static LAST_OP: Cell<Option<Arc<Handle>>> = const { Cell::new(None) };
}

/// The events that the library has recorded in a call. The last ones of an op stand at its end.
#[derive(Clone, Copy, Default)]
struct Recorded {
    /// The stream of the latest.
    stream: Option<usize>,
    /// The latest and the one before it, if the op [takes](Ticket::takes_library_event) one. torch records the op's
    /// end, and then an event for its future.
    events: Option<[Option<LibraryEvent>; 2]>,
    /// The call's key, if it is an op.
    key: Option<OpKey>,
}

pub fn watch_for_op() {
    KEEPS_LAST_OP.set(true);
    LAST_OP.set(None);
}

/// The last op that this thread has issued since [`watch_for_op`].
pub fn take_last_op() -> Option<Arc<Handle>> {
    KEEPS_LAST_OP.set(false);
    LAST_OP.take()
}

/// Whether this thread is in a recorded call, so that its events and syncs are the library's and not the job's.
pub fn is_inside() -> bool {
    INSIDE.get().is_some()
}

pub fn cover() -> Cover {
    INSIDE.get().map_or(Cover::None, |call| call.key.map_or(Cover::Other, Cover::Op))
}

/// Says that C++ may be about to take the last op's future unseen. An event on that op's stream then is the future's.
pub fn expect_future() {
    EXPECTS_FUTURE.set(true);
}

/// Notes an event that has been recorded, and returns whether it is the library's.
pub fn library_recorded(event: usize, stream: usize) -> bool {
    INSIDE.with(|inside| {
        let is_for_future = EXPECTS_FUTURE.take() && LIBRARY_STREAM.get() == Some(stream);
        let Some(before) = inside.get() else { return is_for_future };
        let (events, dropped) = match before.events {
            Some([last, earlier]) => {
                let is_same = before.stream == Some(stream);
                (Some([Some(LibraryEvent::new(event)), last.filter(|_| is_same)]), earlier.map(LibraryEvent::handle))
            }
            None => (None, Some(event)),
        };
        inside.set(Some(Recorded { stream: Some(stream), events, ..before }));
        dropped.into_iter().for_each(|event| record(|session| session.recorder.release_event(event)));
        true
    })
}

/// Whether an event is that of the future of the op that this thread is in, which nothing follows.
pub fn is_futures_event(event: usize) -> bool {
    matches!(INSIDE.get(), Some(Recorded { events: Some([Some(last), Some(_)]), .. }) if last.handle() == event)
}

/// An op or batch that the job holds a `Work` or a future for.
pub struct Handle {
    pub session: &'static Session,
    pub ticket: Ticket,
    /// Whether a wait for it has been written.
    pub awaited: AtomicBool,
    /// Whether the wait at the end of a backward pass will cover it.
    pub bracketed: AtomicBool,
    pub data: Option<Arc<InFlight>>,
}

impl Handle {
    pub fn new(session: &'static Session, ticket: Ticket, data: Option<Arc<InFlight>>) -> Arc<Self> {
        Arc::new(Self { session, ticket, awaited: AtomicBool::new(false), bracketed: AtomicBool::new(false), data })
    }

    /// Notes a wait for it, and returns whether that is the first. Two threads at once may both be told so.
    pub fn note_wait(&self) -> bool {
        let is_first = !self.awaited.load(Relaxed);
        self.awaited.store(true, Relaxed);
        is_first
    }

    /// Notes that the op's future has been taken. In a backward pass, it is DDP that will wait for it.
    /// Python code may take one there for a later wait, so only C++'s is sure to be complete by the end of the pass.
    pub fn take_future(&self, by_library: bool) {
        let (session, JobThread { id, is_worker }) = (self.session, self.session.thread());
        if session.recorder.backward_stack(id, is_worker).is_some() && !self.bracketed.swap(true, Relaxed) {
            self.data.iter().filter(|_| by_library).for_each(|op| session.complete_with_backward(op));
            if session.recorder.take_future(self.ticket, id, is_worker) {
                bracket::request();
            }
        }
    }

    /// Reads the op's data, now that it is complete.
    pub fn complete(&self, how: Completion) {
        self.data.iter().for_each(|op| self.session.complete_data(op, how));
    }

    /// Writes a wait for an op that the job has found complete, unless it has had one.
    pub fn found_complete(&self) {
        if !self.awaited.load(Relaxed) {
            self.complete(Completion::Poll);
            self.session.enter_wait([self], WaitMode { blocks: true, ..WaitMode::default() }).leave(false);
        }
    }
}

/// Dropping it leaves the call as failed, which is what happens when a C++ exception passes.
pub struct Call {
    session: &'static Session,
    thread: ThreadId,
    what: What,
    is_open: bool,
    /// Only a call that is inside another one, or under capture, has any.
    rest: Option<Box<(Option<Recorded>, Option<CaptureGuard<'static>>)>>,
}

pub enum What {
    Op(Ticket),
    /// The last op that it waits for, if nothing follows that on the device yet, and the waiting stream.
    Wait(Option<(Ticket, Option<Stream>)>),
    Launch(Box<Launch>),
    /// Nothing is written of it. Its events and syncs are the library's.
    Hidden,
    Other,
}

impl Call {
    #[inline]
    pub fn new(session: &'static Session, thread: ThreadId, what: What) -> Self {
        let op = if let What::Op(ticket) = &what { Some(ticket) } else { None };
        let is_captured = op.map_or_else(|| session.recorder.is_capturing(), Ticket::is_captured);
        let rest = (is_captured || is_inside()).then(|| Self::rest(session, is_captured));
        // With blocking waits torch has no watchdog, which is what keeps an op's event.
        let events = op.is_some_and(|it| it.takes_library_event && !session.blocking_wait).then_some([None; 2]);
        INSIDE.with(|inside| inside.set(Some(Recorded { stream: None, events, key: op.map(|it| it.key) })));
        Self { session, thread, what, is_open: true, rest }
    }

    #[cold]
    fn rest(session: &'static Session, is_captured: bool) -> Box<(Option<Recorded>, Option<CaptureGuard<'static>>)> {
        Box::new((INSIDE.get(), is_captured.then(|| session.recorder.guard_capture())))
    }

    /// Leaves the call. For an op that was issued, returns what a wait for it needs.
    #[inline(never)]
    pub fn leave(&mut self, failed: bool) -> Option<Arc<Handle>> {
        self.leave_with(failed, true)
    }

    /// The same, for a hook that knows whether the job gets anything to wait on.
    #[inline]
    #[unsafe(link_section = ".text.hot")]
    pub fn leave_with(&mut self, failed: bool, has_work: bool) -> Option<Arc<Handle>> {
        std::mem::take(&mut self.is_open).then_some(())?;
        let outer = self.rest.take().and_then(|rest| rest.0);
        let Recorded { stream: ran_on, events, .. } = INSIDE.with(|inside| inside.replace(outer)).unwrap_or_default();
        // A child that was forked inside the call has no session, and must not touch its parent's.
        Session::with(|session| {
            std::ptr::eq(session, self.session).then_some(())?;
            match (&mut self.what, ran_on.zip(events.and_then(|[_, end]| end)).filter(|_| !failed)) {
                (What::Op(ticket), Some((ran_on, end))) => {
                    session.recorder.leave_op_at(self.thread, ticket, ran_on, end)
                }
                _ => self.leave_otherwise(failed, ran_on, events.unwrap_or_default()),
            }
            let What::Op(ticket) = &self.what else { return None };
            let data = session.data.is_some().then(|| session.leave_data(ticket, failed, has_work)).flatten();
            LIBRARY_STREAM.with(|it| it.set(ran_on.filter(|&it| ticket.stream.is_some_and(|own| own.handle != it))));
            (has_work || KEEPS_LAST_OP.get()).then(|| hand_out(session, ticket, failed, data))?
        })
    }

    #[inline(never)]
    fn leave_otherwise(&mut self, failed: bool, ran_on: Option<usize>, events: [Option<LibraryEvent>; 2]) {
        let (recorder, thread) = (&self.session.recorder, self.thread);
        events.into_iter().flatten().for_each(|it| recorder.release_event(it.handle()));
        match &mut self.what {
            What::Op(ticket) => recorder.leave_op(thread, ticket, ran_on, failed),
            What::Launch(launch) => recorder.leave_launch(thread, launch, failed),
            What::Hidden => {}
            what @ (What::Wait(_) | What::Other) => {
                if let (What::Wait(Some((ticket, stream))), false) = (what, failed) {
                    recorder.waited(ticket, *stream);
                }
                // A return is from all of a thread's calls, so one that is made in a custom op ends with that op.
                if !in_custom_op() {
                    recorder.leave(thread, failed);
                }
            }
        }
    }
}

#[inline(never)]
fn hand_out(
    session: &'static Session,
    ticket: &Ticket,
    failed: bool,
    data: Option<Arc<InFlight>>,
) -> Option<Arc<Handle>> {
    let handle = (!failed).then(|| Handle::new(session, *ticket, data));
    if KEEPS_LAST_OP.get() {
        LAST_OP.set(handle.clone());
    }
    handle
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if self.is_open {
            self.leave(true);
        }
    }
}

impl Session {
    /// Whether an op that is issued now may be [entered again](Self::enter_again).
    #[inline]
    pub fn may_repeat(&self) -> bool {
        self.recorder.follows_by_library() && !in_custom_op() && self.data.is_none()
    }

    /// Enters a call of the op `form`, unless it communicates nothing or is part of a custom op. `hash` is that by
    /// which it will be known again.
    pub fn enter_op(
        &'static self,
        form: &Form,
        arguments: &[impl Value],
        route: Route,
        hash: Option<u64>,
    ) -> Option<Call> {
        thread_local!(static OPS: RefCell<Vec<Op>> = const { RefCell::new(Vec::new()) });
        if in_custom_op() {
            return None;
        }
        let location = form.location(arguments)?;
        let (pg_id, device) = match location {
            Location::Host => (route.host?, None),
            Location::Cuda(index) => (route.device?, Some(index)),
            Location::Other(index) => (route.device.inspect(|_| self.use_other_device(index))?, None),
            Location::Nowhere => return None,
        };
        if let Some(index) = device {
            self.use_device(index);
        }
        let caller = self.caller(device);
        self.note_handled(caller.thread);
        let mut ops = OPS.with_borrow_mut(std::mem::take);
        if form.describe(arguments, &mut ops).is_none() {
            self.recorder
                .note(&format!("calls of c10d::{} are missing: their arguments were not understood", form.name));
            self.recorder.mark_unseen(Unseen::Ops);
            return None;
        }
        let members = self.members(pg_id, &ops, location, caller, || form.tensors(arguments, ops.len()));
        let mut repeat = None;
        let ticket = self.recorder.enter_op_to_repeat(pg_id, caller, &mut ops, hash.map(|_| &mut repeat));
        hash.zip(repeat).into_iter().for_each(|(hash, repeat)| repeats::remember(hash, repeat));
        OPS.with_borrow_mut(|kept| std::mem::swap(kept, &mut ops));
        ticket.zip(members).into_iter().for_each(|(ticket, members)| self.enter_data(ticket, members, true));
        Some(Call::new(self, caller.thread, What::Op(ticket?)))
    }

    /// Enters one wait of the job's, for any number of ops.
    pub fn enter_wait<'a>(&'static self, handles: impl IntoIterator<Item = &'a Handle>, mode: WaitMode) -> Call {
        let handles = handles.into_iter().filter(|handle| std::ptr::eq(handle.session, self));
        self.enter_wait_for(handles.map(|handle| (&handle.ticket, handle.note_wait())), mode)
    }

    /// The same, by each op's ticket and whether this is the first wait for it.
    #[inline]
    pub fn enter_wait_for<'a>(
        &'static self,
        ops: impl IntoIterator<Item = (&'a Ticket, bool)>,
        mode: WaitMode,
    ) -> Call {
        let mut what = What::Hidden;
        for (ticket, is_first) in ops {
            let device = ticket.stream.map(|stream| stream.device);
            let blocks = mode.blocks || (self.blocking_wait && !mode.by_future);
            if !mode.by_future && ticket.is_idle_wait(|| device.and_then(current_stream), blocks) {
                continue;
            }
            let caller = self.caller(device);
            self.recorder.enter_wait(ticket, caller, WaitMode { blocks, ..mode });
            what = What::Wait((is_first && ticket.needs_marker).then_some((*ticket, caller.stream)));
        }
        Call::new(self, self.thread().id, what)
    }

    /// Enters a `Work`'s `getFuture`, in which a backend may record an event on its own stream.
    pub fn enter_get_future(&'static self) -> Call {
        Call::new(self, self.thread().id, What::Hidden)
    }

    /// Enters the launch of a coalescing block, whose members have been written.
    pub fn launch_block(&'static self, pg_id: PgId) -> Option<Call> {
        let thread = self.thread().id;
        Some(Call::new(self, thread, What::Op(self.recorder.close_block(pg_id, thread)?)))
    }
}
