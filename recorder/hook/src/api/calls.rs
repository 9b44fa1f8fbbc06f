//! The calls that Python sees: all of them under the portable hook, and some under the native one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_recorder::{BatchKind, Caller, Stepper, WaitMode};
use commtrace_schemas::{Op, OpKind, PgId, Rank, StepSource};
use pyo3::prelude::*;

use super::custom::in_custom_op;
use super::{bracket, record};
use crate::call::{self, What};
use crate::data::{Completion, InFlight};
use crate::forms;
use crate::interruptions::Interruptible;
use crate::session::{JobThread, Session, current_stream};
use crate::torch_abi::{self, address_of, gpu};

/// The portable hook is not told when a `Work` is destroyed. Past this many, it forgets those that have had a wait.
const MAX_WORKS: usize = 1 << 16;

/// One of torch's ops.
#[pyclass(frozen, module = "commtrace._native")]
pub struct Form(forms::Form);

#[pymethods]
impl Form {
    #[staticmethod]
    fn of(name: &str, arguments: Vec<String>) -> Option<Self> {
        forms::Form::new(name, &arguments).map(Self)
    }
}

/// An op or batch that can be waited for.
#[pyclass(frozen, module = "commtrace._native")]
pub struct Handle(pub(super) Arc<call::Handle>);

impl Handle {
    fn record(&self, body: impl FnOnce(&call::Handle)) {
        Session::with(|session| std::ptr::eq(session, self.0.session).then(|| body(&self.0)));
    }
}

#[pymethods]
impl Handle {
    #[staticmethod]
    fn of(work: &Bound<'_, PyAny>) -> Option<Self> {
        Session::with(|session| {
            let address = address_of(work).ok()?;
            // The `Work` of an op that a custom op covers has no handle, and may have the address of one that is gone.
            let is_stale = |handle: &Arc<call::Handle>| handle.awaited.load(Relaxed) && in_custom_op();
            session.works.lock().get(&address).filter(|handle| !is_stale(handle)).cloned().map(Self)
        })
    }

    #[getter]
    fn awaited(&self) -> bool {
        self.0.awaited.load(Relaxed)
    }

    #[getter]
    fn bracketed(&self) -> bool {
        self.0.bracketed.load(Relaxed)
    }

    #[getter]
    fn any_source(&self) -> bool {
        self.0.ticket.from_any_source
    }

    fn attach(&self, work: &Bound<'_, PyAny>, native: bool) {
        let Ok(address) = address_of(work) else { return };
        self.record(|handle| {
            if native {
                // SAFETY: the Python side passes a `Work`, and `native` only while the native hook is installed.
                return unsafe { torch_abi::adopt(address, self.0.clone()) };
            }
            let mut works = handle.session.works.lock();
            if works.len() >= MAX_WORKS {
                let mut room = 0..MAX_WORKS / 2;
                works.retain(|_, handle| !handle.awaited.load(Relaxed) && room.next().is_some());
            }
            works.insert(address, self.0.clone());
        });
    }

    fn take_future(&self, by_library: bool) {
        self.record(|handle| handle.take_future(by_library));
    }

    fn future_completed(&self) {
        self.record(|handle| handle.complete(Completion::Future));
    }

    fn found_complete(&self) {
        self.record(call::Handle::found_complete);
    }

    fn received_from(&self, sender: u32) {
        self.record(|handle| handle.session.recorder.received_from(&handle.ticket, Rank(sender)));
    }
}

/// A call that has been entered. Its `with` block leaves it.
#[pyclass(module = "commtrace._native")]
pub struct Call {
    entered: Option<call::Call>,
    handle: Option<Arc<call::Handle>>,
    /// The ops that are complete once it is left.
    completes: Vec<(Arc<InFlight>, Completion)>,
}

fn enter(body: impl FnOnce(&'static Session) -> Option<call::Call>) -> Call {
    Call { entered: Session::with(body), handle: None, completes: Vec::new() }
}

#[pymethods]
impl Call {
    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __exit__(&mut self, kind: &Bound<'_, PyAny>, _error: &Bound<'_, PyAny>, _traceback: &Bound<'_, PyAny>) {
        self.leave(!kind.is_none());
    }

    fn leave(&mut self, failed: bool) {
        self.handle = self.entered.take().and_then(|mut call| call.leave(failed));
        for (op, how) in std::mem::take(&mut self.completes).into_iter().filter(|_| !failed) {
            record(|session| session.complete_data(&op, how));
        }
    }

    #[getter]
    fn handle(&self) -> Option<Handle> {
        self.handle.clone().map(Handle)
    }
}

#[pyfunction]
pub fn watch_for_op() {
    call::watch_for_op();
}

#[pyfunction]
pub fn take_last_op() -> Option<Handle> {
    call::take_last_op().map(Handle)
}

#[pyfunction]
pub fn enter_op(form: &Form, group: usize, arguments: Vec<Bound<'_, PyAny>>) -> Call {
    enter(|session| session.enter_op(&form.0, &arguments, session.routes.get(group)?, None))
}

#[pyfunction]
#[pyo3(signature = (handles, *, blocks = false, by_future = false, is_guessed = false))]
pub fn enter_wait(handles: Vec<Bound<'_, Handle>>, blocks: bool, by_future: bool, is_guessed: bool) -> Call {
    let (is_empty, handles) = (handles.is_empty(), handles.iter().map(|handle| &*handle.get().0));
    let how = if by_future { Completion::Future } else { Completion::Wait };
    let is_read =
        |handle: &&call::Handle| !is_guessed && Session::latest().is_some_and(|it| std::ptr::eq(it, handle.session));
    let completes = handles.clone().filter(is_read).filter_map(|handle| Some((handle.data.clone()?, how))).collect();
    let mode = WaitMode { blocks, by_future, follows_wait: false };
    Call { completes, ..enter(|session| (!is_empty).then(|| session.enter_wait(handles, mode))) }
}

#[pyfunction]
pub fn expect_future() {
    call::expect_future();
}

#[pyfunction]
pub fn enter_get_future() -> Call {
    enter(|session| Some(session.enter_get_future()))
}

fn enter_for_groups(pg_ids: Vec<u32>, write: impl Fn(&Session, PgId, Caller)) -> Call {
    enter(|session| {
        let caller = (!pg_ids.is_empty()).then(|| session.caller_with_stack(None))?;
        session.note_handled(caller.thread);
        pg_ids.into_iter().for_each(|pg_id| write(session, PgId(pg_id), caller));
        Some(call::Call::new(session, caller.thread, What::Other))
    })
}

#[pyfunction]
pub fn enter_creation(pg_ids: Vec<u32>) -> Call {
    enter_for_groups(pg_ids, |session, pg_id, caller| session.recorder.enter_creation(pg_id, caller))
}

#[pyfunction]
pub fn enter_destruction(pg_ids: Vec<u32>) -> Call {
    enter_for_groups(pg_ids, |session, pg_id, caller| session.recorder.enter_destruction(pg_id, caller))
}

#[pyfunction]
pub fn open_batch(pg_id: u32, count: Option<u32>) {
    let kind = count.map_or(BatchKind::Block, BatchKind::Counted);
    if !in_custom_op() {
        record(|session| session.recorder.open_batch(PgId(pg_id), session.thread().id, kind));
    }
}

/// `members` gives, for each op of the batch: whether it sends, its tensor, its peer within the group, and its tag.
#[pyfunction]
pub fn announce_batch(pg_id: u32, members: &Bound<'_, PyAny>) {
    let op = |member: PyResult<Bound<'_, PyAny>>| {
        let (sends, tensor, peer, tag): (bool, Bound<'_, PyAny>, u32, i64) = member.or_pass_on()?.extract().ok()?;
        let forms::Tensor { dtype, count, address } = forms::Value::tensor(&tensor)?;
        let (peer, empty) = (Some(Rank(peer)), Some(0));
        let op = Op { dtype, is_async: true, peer, tag, in_count: empty, out_count: empty, ..Op::default() };
        Some(match sends {
            true => Op { kind: OpKind::Send, in_count: Some(count), in_addr: address, ..op },
            false => Op { kind: OpKind::Recv, out_count: Some(count), out_addr: address, ..op },
        })
    };
    if !in_custom_op() {
        record(|session| session.recorder.announce_batch(PgId(pg_id), || members.try_iter().ok()?.map(op).collect()));
    }
}

#[pyfunction]
pub fn launch_block(pg_id: Option<u32>) -> Call {
    enter(|session| session.launch_block(PgId(pg_id?)))
}

#[pyfunction]
pub fn enter_backward() {
    record(|session| session.recorder.enter_backward(session.caller(None), session.thread().is_worker));
}

#[pyfunction]
pub fn leave_backward(failed: bool) {
    record(|session| {
        let JobThread { id, is_worker } = session.thread();
        if session.recorder.leave_backward(id, is_worker, failed) {
            bracket::request();
        } else if failed {
            session.take_from_backward(None);
        }
    });
}

/// Whether the step under way gets device times.
#[pyfunction]
pub fn times_device() -> bool {
    Session::current().is_some_and(|session| session.recorder.times_device())
}

#[pyfunction]
pub fn enter_stream_wait(stream: usize) {
    record(|session| gpu::BEFORE_WAIT.set(session.recorder.before_stream_wait(stream)));
}

#[pyfunction]
pub fn leave_stream_wait() {
    if let Some(unused) = gpu::BEFORE_WAIT.take() {
        record(|session| session.recorder.forgo(unused));
    }
}

/// An optimizer or else a framework's engine has stepped.
#[pyfunction]
pub fn stepped(is_optimizer: bool, id: u32, duration_ns: u64) {
    let source = if is_optimizer { StepSource::Optimizer } else { StepSource::Framework };
    record(|session| session.recorder.stepped(Stepper { source, id, duration_ns }, marker(session)));
}

pub(super) fn marker(session: &'static Session) -> Caller {
    Caller { thread: session.thread_in_lane(), stack: None, stream: session.device().and_then(current_stream) }
}
