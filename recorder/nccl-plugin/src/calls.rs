//! A thread's calls, from the first in an NCCL group to the group's end.
//!
//! NCCL only queues a call. It is `ncclGroupEnd` that connects to peers and launches, and so can hang. The calls are
//! therefore written when that begins, as one batch of collectives and one of messages for each communicator.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_recorder::device::Stream;
use commtrace_recorder::{BatchKind, Caller, Ticket};
use commtrace_schemas::{Dtype, Op, OpKind, Rank, ReduceOp, ThreadId};

use crate::Cover;
use crate::abi::{CollApi, P2pApi};
use crate::comm::{Awaited, Comm, Place};

const UNSEEN: &str = "NCCL does not tell the reduce op or the buffers of a direct call; a replay sums, out of place";
const SPLIT: &str = "one NCCL group held calls that the trace has as separate batches, which a replay launches in turn";

thread_local! {
    static QUEUED: Cell<Vec<Batch>> = const { Cell::new(Vec::new()) };
    static ENTERED: Cell<Vec<Entered>> = const { Cell::new(Vec::new()) };
}

/// A call as NCCL tells of it.
pub(crate) struct Call<'a> {
    function: &'a str,
    datatype: &'a str,
    count: u64,
    root: Option<u32>,
    stream: usize,
    /// Whether NCCL chooses an algorithm for it and runs it once.
    is_tuned: bool,
}

struct Batch {
    comm: Arc<Comm>,
    place: Place,
    /// Each with its token.
    members: Vec<(Op, Caller, usize)>,
}

struct Entered {
    comm: Arc<Comm>,
    place: Place,
    thread: ThreadId,
    ticket: Ticket,
}

impl<'a> Call<'a> {
    pub fn collective(call: &'a CollApi) -> Self {
        let (function, datatype) = (call.function.get().unwrap_or_default(), call.datatype.get().unwrap_or_default());
        let (count, root) = (call.count as u64, call.root.try_into().ok());
        Self { function, datatype, count, root, stream: call.stream, is_tuned: call.is_captured == 0 }
    }

    pub fn message(call: &'a P2pApi) -> Self {
        let (function, datatype) = (call.function.get().unwrap_or_default(), call.datatype.get().unwrap_or_default());
        Self { function, datatype, count: call.count as u64, root: None, stream: call.stream, is_tuned: false }
    }

    fn op(&self, comm: &Comm) -> Option<Op> {
        let (share, total) = (self.count, self.count.saturating_mul(comm.identity.size.into()));
        let at_root = if self.root == Some(comm.identity.rank) { total } else { 0 };
        let (kind, in_count, out_count) = match self.function {
            "AllReduce" => (OpKind::AllReduce, share, share),
            "Broadcast" => (OpKind::Broadcast, share, share),
            "Reduce" => (OpKind::Reduce, share, share),
            "AllGather" => (OpKind::AllGather, share, total),
            "ReduceScatter" => (OpKind::ReduceScatter, total, share),
            "AlltoAll" => (OpKind::AllToAll, total, total),
            "Gather" => (OpKind::Gather, share, at_root),
            "Scatter" => (OpKind::Scatter, at_root, share),
            "Send" => (OpKind::Send, share, 0),
            "Recv" => (OpKind::Recv, 0, share),
            _ => return None,
        };
        Some(Op {
            kind,
            dtype: dtype(self.datatype),
            in_count: Some(in_count),
            out_count: Some(out_count),
            root: self.root.filter(|_| kind.has_root()).map(Rank),
            reduce_op: kind.reduces().then_some(ReduceOp::Unknown),
            ..Op::default()
        })
    }
}

fn dtype(name: &str) -> Dtype {
    match name {
        "ncclFloat8e4m3" => Dtype::Float8E4m3fn,
        "ncclFloat8e5m2" => Dtype::Float8E5m2,
        // It is the one type for which NCCL has no name.
        "Unknown" => Dtype::Uint8,
        _ => name.strip_prefix("nccl").and_then(|name| Dtype::from_name(&name.to_lowercase())).unwrap_or_default(),
    }
}

/// Takes a call, and returns the token by which NCCL is to name it when it has planned it.
pub(crate) fn add(comm: &Arc<Comm>, call: Call<'_>) -> Option<usize> {
    static TOKENS: AtomicUsize = AtomicUsize::new(1);
    let (place, token) = (comm.call_begins()?, TOKENS.fetch_add(1, Relaxed));
    let recorder = place.host.recorder();
    match place.host.cover() {
        Cover::Op(key) if call.is_tuned => comm.expect(token, Awaited::Tuning(key)),
        Cover::Op(_) | Cover::Other => return None,
        Cover::None => {
            let Some(op) = call.op(comm) else {
                recorder.note(&format!("direct calls of NCCL's {} are not in the trace", call.function));
                return None;
            };
            let stream = comm.device.map(|device| Stream { device, handle: call.stream });
            let caller = Caller { stream, ..recorder.contain(|| place.host.caller(comm.device))? };
            queue(comm, place, (op, caller, token));
        }
    }
    Some(token)
}

fn queue(comm: &Arc<Comm>, place: Place, member: (Op, Caller, usize)) {
    let (mut batches, is_p2p) = (QUEUED.take(), member.0.kind.is_p2p());
    match batches.iter_mut().find(|it| Arc::ptr_eq(&it.comm, comm) && it.members[0].0.kind.is_p2p() == is_p2p) {
        Some(batch) => batch.members.push(member),
        None => {
            if batches.iter().any(|other| std::ptr::eq(other.place.host.recorder(), place.host.recorder())) {
                place.host.recorder().note(SPLIT);
            }
            batches.push(Batch { comm: comm.clone(), place, members: vec![member] });
        }
    }
    QUEUED.set(batches);
}

pub(crate) fn enter_group() {
    let mut entered = ENTERED.take();
    for batch in QUEUED.take() {
        let host = batch.place.host;
        entered.extend(host.recorder().contain(|| batch.enter()).flatten());
    }
    ENTERED.set(entered);
}

pub(crate) fn leave_group() {
    enter_group();
    for Entered { comm, place, thread, ticket } in ENTERED.take() {
        comm.call_returns(ticket);
        place.host.recorder().contain(|| place.host.recorder().leave(thread, false));
    }
}

impl Batch {
    fn enter(self) -> Option<Entered> {
        let Self { comm, place, members } = self;
        let (recorder, thread, is_batch) = (place.host.recorder(), members[0].1.thread, members.len() > 1);
        if recorder.mark_used(place.pg_id) {
            recorder.note(UNSEEN);
        }
        if is_batch {
            recorder.open_batch(place.pg_id, thread, BatchKind::Block);
        }
        let (mut last, mut ops) = (None, Vec::new());
        for (member, (op, caller, token)) in (0..).zip(members) {
            ops.push(op);
            let ticket = *last.insert(recorder.enter_op(place.pg_id, caller, &mut ops)?);
            if ticket.key.is_p2p {
                comm.expect(token, Awaited::Peer(ticket, is_batch.then_some(member)));
            } else if ticket.needs_marker && !ticket.is_captured() {
                comm.expect(token, Awaited::Tuning(ticket.key));
            }
        }
        let ticket = if is_batch { recorder.close_block(place.pg_id, thread) } else { last }?;
        comm.begin_launch(&ticket);
        Some(Entered { comm, place, thread, ticket })
    }
}
