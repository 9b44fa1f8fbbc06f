//! Ops that a library declares itself. What it asks of torch inside one, or inside a wait for one, is part of that op.

use std::cell::Cell;
use std::sync::Arc;

use commtrace_recorder::{Ticket, WaitMode};
use commtrace_schemas::{Dtype, Op, OpKind, PgId, Rank, ReduceOp, ThreadId};
use pyo3::prelude::*;

use super::calls::Handle;
use super::{record, values};
use crate::call::{self, What};
use crate::data::{Completion, InFlight, Tensors};
use crate::forms::{Location, Value};
use crate::session::Session;

thread_local!(static COVERED: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is in a custom op or in a wait for one, so that any op that it issues is in the trace already.
#[pyfunction]
#[inline]
pub fn in_custom_op() -> bool {
    COVERED.get()
}

/// The elements that an op takes or gives, its splits, and its buffer's address.
type Side = (Option<u64>, Vec<u64>, Option<u64>);

/// The Python side's `Declaration`. Its root is a rank within the group.
#[derive(FromPyObject)]
pub struct Declaration(String, Option<String>, String, Side, Side, Option<u32>, Option<String>, bool, bool);

impl From<Declaration> for Op {
    fn from(Declaration(name, like, dtype, input, output, root, reduce_op, in_place, is_async): Declaration) -> Self {
        let ((in_count, in_splits, in_addr), (out_count, out_splits, out_addr)) = (input, output);
        Self {
            kind: OpKind::Custom,
            name: Some(name),
            like: like.and_then(|like| OpKind::from_name(&like)),
            dtype: Dtype::from_name(&dtype).unwrap_or_default(),
            root: root.map(Rank),
            reduce_op: reduce_op.and_then(|name| ReduceOp::from_name(&name)),
            out_addr: out_addr.filter(|_| out_addr != in_addr),
            in_count,
            in_splits,
            in_addr,
            out_count,
            out_splits,
            in_place,
            is_async,
            ..Self::default()
        }
    }
}

/// A custom op, or a wait for one, that has been entered.
#[pyclass(module = "commtrace._native")]
pub struct CustomCall {
    /// With whether the thread was covered before.
    entered: Option<(call::Call, bool)>,
    op: Option<(&'static Session, ThreadId, Ticket)>,
    /// The op that is complete once it is left.
    completes: Option<Arc<InFlight>>,
}

impl CustomCall {
    fn new(call: call::Call, op: Option<(&'static Session, ThreadId, Ticket)>) -> Self {
        Self { entered: Some((call, COVERED.replace(true))), op, completes: None }
    }
}

#[pymethods]
impl CustomCall {
    /// `stream` is the one that an async op was put on. The events that a library records do not tell: its last may
    /// stand before the op as well as after it.
    #[pyo3(signature = (failed, stream = None))]
    fn leave(&mut self, failed: bool, stream: Option<usize>) -> Option<Handle> {
        let (mut call, was_covered) = self.entered.take()?;
        COVERED.set(was_covered);
        let handle = self.op.take().and_then(|(session, thread, mut ticket)| {
            Session::with(|now| {
                std::ptr::eq(now, session).then(|| session.recorder.leave_op(thread, &mut ticket, stream, failed))?;
                let data = session.data.as_ref().and_then(|_| session.leave_data(&ticket, failed, false));
                (!failed).then(|| Handle(call::Handle::new(session, ticket, data)))
            })
        });
        call.leave(failed);
        if let Some(op) = self.completes.take().filter(|_| !failed) {
            record(|session| session.complete_data(&op, Completion::Wait));
        }
        handle
    }
}

impl Drop for CustomCall {
    fn drop(&mut self) {
        self.leave(true, None);
    }
}

/// `device` is an index, and whether it is a CUDA device's. `tensors` are the input and the output.
#[pyfunction]
pub fn enter_custom_op(
    pg_id: u32,
    device: Option<(u32, bool)>,
    declaration: Declaration,
    tensors: [Option<Bound<'_, PyAny>>; 2],
) -> Option<CustomCall> {
    Session::with(|session| {
        match device {
            Some((index, true)) => session.use_device(index),
            Some((index, false)) => session.use_other_device(index),
            None => {}
        }
        let caller = session.caller(device.and_then(|(index, is_cuda)| is_cuda.then_some(index)));
        session.note_handled(caller.thread);
        let mut ops = vec![Op::from(declaration)];
        let location =
            device.map_or(
                Location::Host,
                |(index, is_cuda)| {
                    if is_cuda { Location::Cuda(index) } else { Location::Other(index) }
                },
            );
        let sides = || {
            let ([input, output], op) = (&tensors, &ops[0]);
            vec![
                [(input, op.in_count), (output, op.out_count)]
                    .map(|(it, count)| side(it, op, count, location).unwrap_or_default()),
            ]
        };
        let members = session.members(PgId(pg_id), &ops, location, caller, sides);
        let ticket = session.recorder.enter_op(PgId(pg_id), caller, &mut ops)?;
        members.into_iter().for_each(|members| session.enter_data(ticket, members, false));
        let call = call::Call::new(session, caller.thread, What::Other);
        Some(CustomCall::new(call, Some((session, caller.thread, ticket))))
    })
}

/// As much of a tensor as was declared, if it is where the op runs. The rest may be room to spare.
fn side(tensor: &Option<Bound<'_, PyAny>>, op: &Op, count: Option<u64>, location: Location) -> Option<Tensors> {
    let tensor = tensor.as_ref().filter(|tensor| tensor.location() == Some(location))?;
    Some(vec![values::hold(tensor, Some(count?.checked_mul(op.dtype.size()?)?))?])
}

/// Enters a call whose ops are left out of the trace. A group that is created in it is not, and returns with it.
#[pyfunction]
pub fn enter_unrecorded() -> Option<CustomCall> {
    Session::with(|session| Some(CustomCall::new(call::Call::new(session, session.thread().id, What::Other), None)))
}

#[pyfunction]
pub fn enter_custom_wait(handle: &Handle, blocks: bool) -> Option<CustomCall> {
    // torch's setting that makes every wait block the host is for its own ops, so this one does not go through it.
    Session::with(|session| {
        let handle = Some(&handle.0).filter(|handle| std::ptr::eq(handle.session, session))?;
        let (ticket, is_first) = (handle.ticket, handle.note_wait());
        let caller = session.caller(ticket.stream.map(|stream| stream.device));
        session.recorder.enter_wait(&ticket, caller, WaitMode { blocks, ..WaitMode::default() });
        let unmarked = (is_first && ticket.needs_marker).then_some((ticket, caller.stream));
        let mut call = CustomCall::new(call::Call::new(session, caller.thread, What::Wait(unmarked)), None);
        call.completes = handle.data.clone();
        Some(call)
    })
}
