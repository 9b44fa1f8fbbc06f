//! NCCL calls that a job makes through ctypes, as a Python wrapper around each function sees them.
//!
//! Within an NCCL group a call is only queued. It is the group's end that connects and launches, and so can hang. The
//! calls are written then, as one batch of collectives and one of messages for each communicator.

use std::cell::{Cell, RefCell};

use commtrace_kernels::View;
use commtrace_recorder::device::Stream;
use commtrace_recorder::{BatchKind, Caller, Ticket};
use commtrace_schemas::{Dtype, Op, OpKind, PgId, Rank, ReduceOp};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};

use super::custom::in_custom_op;
use crate::call::{Call, What};
use crate::data::Held;
use crate::forms::Location;
use crate::session::Session;

/// By their numbers in nccl.h.
const DTYPES: [Dtype; 12] = {
    use Dtype::*;
    [Int8, Uint8, Int32, Uint32, Int64, Uint64, Float16, Float32, Float64, Bfloat16, Float8E4m3fn, Float8E5m2]
};
const REDUCE_OPS: [ReduceOp; 5] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];
const SPLIT: &str = "one NCCL group held calls that the trace has as separate batches, which a replay launches in turn";

thread_local! {
    /// How many NCCL groups the thread is in.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static QUEUED: RefCell<Vec<Batch>> = const { RefCell::new(Vec::new()) };
}

struct Batch {
    session: &'static Session,
    pg_id: PgId,
    members: Vec<Member>,
}

struct Member {
    op: Op,
    caller: Caller,
    /// The address of its input, which the record of a broadcast does not have.
    source: Option<u64>,
}

/// One of NCCL's functions, with the place of each of its arguments.
#[pyclass(frozen, module = "commtrace._native")]
pub struct NcclFunction {
    kind: OpKind,
    input: Option<usize>,
    output: Option<usize>,
    count: usize,
    dtype: usize,
    reduce_op: Option<usize>,
    /// Of the root, or of the peer.
    rank: Option<usize>,
    stream: usize,
}

/// A communicator's `pg_id`, its size and its device.
#[derive(Clone, Copy, FromPyObject)]
struct Communicator(u32, u32, u32);

#[pymethods]
impl NcclFunction {
    #[new]
    fn new(kind: &str, parameters: Vec<String>) -> PyResult<Self> {
        let lacks = |what: &str| PyValueError::new_err(format!("{kind} has no {what} among {parameters:?}"));
        let place = |names: &[&str]| {
            parameters.iter().position(|it| names.contains(&it.as_str())).ok_or_else(|| lacks(names[0]))
        };
        let place_if = |is_needed: bool, names: &[&str]| is_needed.then(|| place(names)).transpose();
        let kind = OpKind::from_name(kind).ok_or_else(|| lacks("kind"))?;
        Ok(Self {
            kind,
            input: place_if(kind != OpKind::Recv, &["sendbuff"])?,
            output: place_if(kind != OpKind::Send, &["recvbuff"])?,
            count: place(&["count"])?,
            dtype: place(&["datatype"])?,
            reduce_op: place_if(kind.reduces(), &["op"])?,
            rank: place_if(kind.has_root() || kind.is_p2p(), &["root", "dest", "src"])?,
            stream: place(&["stream"])?,
        })
    }

    fn enter(&self, communicator: Communicator, arguments: &Bound<'_, PyTuple>) -> PyResult<Option<NcclCall>> {
        let Communicator(pg_id, size, device) = communicator;
        if in_custom_op() {
            return Ok(None);
        }
        let (op, source) = self.describe(arguments, size)?;
        let stream = Some(Stream { device, handle: number(arguments, self.stream)? as usize });
        Ok(Session::with(|session| {
            session.use_device(device);
            let (pg_id, caller) = (PgId(pg_id), Caller { stream, ..session.caller(None) });
            session.note_handled(caller.thread);
            let what = if DEPTH.get() == 0 {
                What::Op(enter_op(session, pg_id, Member { op, caller, source })?)
            } else {
                queue(session, pg_id, Member { op, caller, source });
                What::Hidden
            };
            Some(NcclCall(vec![Call::new(session, caller.thread, what)]))
        }))
    }
}

impl NcclFunction {
    /// With the address of its input.
    fn describe(&self, arguments: &Bound<'_, PyTuple>, size: u32) -> PyResult<(Op, Option<u64>)> {
        let optional = |place: Option<usize>| place.map(|place| number(arguments, place)).transpose();
        let (kind, share) = (self.kind, number(arguments, self.count)?);
        let (in_count, out_count) = match kind {
            OpKind::AllGather => (share, share.saturating_mul(size.into())),
            OpKind::ReduceScatter => (share.saturating_mul(size.into()), share),
            OpKind::Send => (share, 0),
            OpKind::Recv => (0, share),
            _ => (share, share),
        };
        let dtype = DTYPES.get(number(arguments, self.dtype)? as usize).copied().unwrap_or_default();
        let buffer = |place| Ok::<_, PyErr>(optional(place)?.filter(|&address| address != 0 && share > 0));
        let (source, output) = (buffer(self.input)?, buffer(self.output)?);
        // Only the root of a broadcast has an input, and a size of its own.
        let input = if kind == OpKind::Broadcast { output } else { source };
        let end = |address: u64, count: u64| address.saturating_add(count.saturating_mul(dtype.size().unwrap_or(1)));
        let rank = optional(self.rank)?.and_then(|rank| rank.try_into().ok()).map(Rank);
        let op = Op {
            kind,
            dtype,
            in_count: Some(in_count),
            out_count: Some(out_count),
            in_addr: input,
            out_addr: output.filter(|_| output != input),
            in_place: input.zip(output).is_some_and(|(a, b)| a < end(b, out_count) && b < end(a, in_count)),
            reduce_op: optional(self.reduce_op)?
                .map(|code| REDUCE_OPS.get(code as usize).copied().unwrap_or(ReduceOp::Unknown))
                .filter(|&reduce_op| reduce_op != ReduceOp::Sum),
            root: rank.filter(|_| kind.has_root()),
            peer: rank.filter(|_| kind.is_p2p()),
            ..Op::default()
        };
        Ok((op, source))
    }
}

/// An integer, or what one of ctypes' holds. A null pointer is 0.
fn number(arguments: &Bound<'_, PyTuple>, place: usize) -> PyResult<u64> {
    let argument = arguments.get_item(place)?;
    if argument.is_instance_of::<PyInt>() {
        return argument.extract();
    }
    let value = argument.getattr_opt(intern!(argument.py(), "value"))?.unwrap_or(argument);
    Ok(value.extract::<Option<u64>>()?.unwrap_or(0))
}

fn queue(session: &'static Session, pg_id: PgId, member: Member) {
    let is_p2p = member.op.kind.is_p2p();
    QUEUED.with_borrow_mut(|batches| {
        batches.retain(|batch| std::ptr::eq(batch.session, session));
        match batches.iter_mut().find(|it| it.pg_id == pg_id && it.members[0].op.kind.is_p2p() == is_p2p) {
            Some(batch) => batch.members.push(member),
            None => batches.push(Batch { session, pg_id, members: vec![member] }),
        }
    });
}

fn enter_op(session: &Session, pg_id: PgId, Member { op, caller, source }: Member) -> Option<Ticket> {
    let (location, mut ops) = (Location::Cuda(caller.stream?.device), vec![op]);
    let side = |address: Option<u64>, count: Option<u64>| {
        let view = View::flat(address?, ops[0].dtype, count.filter(|&count| count > 0)?)?;
        Some(vec![Box::new(view) as Box<dyn Held>])
    };
    let Op { in_addr, out_addr, in_count, out_count, .. } = ops[0];
    let sides = || vec![[side(source, in_count), side(out_addr.or(in_addr), out_count)].map(Option::unwrap_or_default)];
    let members = session.members(pg_id, &ops, location, caller, sides);
    let ticket = session.recorder.enter_op(pg_id, caller, &mut ops)?;
    members.into_iter().for_each(|members| session.enter_data(ticket, members, false));
    Some(ticket)
}

impl Batch {
    fn enter(self) -> Option<Call> {
        let Self { session, pg_id, mut members } = self;
        let (recorder, thread) = (&session.recorder, members[0].caller.thread);
        if members.len() == 1 {
            return Some(Call::new(session, thread, What::Op(enter_op(session, pg_id, members.pop()?)?)));
        }
        recorder.open_batch(pg_id, thread, BatchKind::Block);
        // The outputs are read on the last member's stream, so a batch on several streams has no data.
        let is_on_one_stream = members.iter().all(|it| it.caller.stream == members[0].caller.stream);
        for member in members {
            match is_on_one_stream {
                true => enter_op(session, pg_id, member),
                false => recorder.enter_op(pg_id, member.caller, &mut vec![member.op]),
            };
        }
        session.launch_block(pg_id)
    }
}

/// A call, or a group's end, that has been entered.
#[pyclass(module = "commtrace._native")]
pub struct NcclCall(Vec<Call>);

#[pymethods]
impl NcclCall {
    fn leave(&mut self, failed: bool) {
        while let Some(mut call) = self.0.pop() {
            call.leave(failed);
        }
    }
}

impl Drop for NcclCall {
    fn drop(&mut self) {
        self.leave(true);
    }
}

#[pyfunction]
pub fn start_nccl_group() {
    DEPTH.set(DEPTH.get().saturating_add(1));
}

#[pyfunction]
pub fn end_nccl_group() -> Option<NcclCall> {
    DEPTH.set(DEPTH.get().saturating_sub(1));
    let mut batches = (DEPTH.get() == 0).then(|| QUEUED.take())?;
    Session::with(|session| {
        batches.retain(|batch| std::ptr::eq(batch.session, session));
        if batches.len() > 1 {
            session.recorder.note(SPLIT);
        }
        Some(NcclCall(batches.into_iter().filter_map(Batch::enter).collect()))
    })
}
