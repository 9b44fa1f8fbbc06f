//! Passes the events of NCCL's proxy thread to the counters of their connection.
//!
//! With PXN, a process's data is sent by the proxy thread of another, where its context means nothing. So no context is
//! followed here, only looked up, and a planned op's handle names its communicator in a way that holds in all processes.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use commtrace_recorder::device::{Connection, Connections, Counters};
use commtrace_recorder::lock;

use crate::abi::{Handle, ProxyOp};

/// The states of a step.
const SEND_WAIT: c_int = 9;
const RECV_WAIT: c_int = 10;
const RECV_FLUSH_WAIT: c_int = 11;
const SEND_PEER_WAIT: c_int = 20;

/// A handle is the address of its counters, with one of these in the low bits.
const TAG: usize = 0b111;
const OF_STEP: usize = 0b010;
const OF_OP: usize = 0b110;

/// By the address of each context, and by the handle of each communicator's ops, which is odd.
static KNOWN: Mutex<BTreeMap<usize, Arc<Connections>>> = Mutex::new(BTreeMap::new());

/// The handle of every planned op of a communicator.
pub(crate) fn handle_of_ops(comm_id: u64) -> usize {
    (comm_id as u32 as usize) << 2 | 0b11
}

pub(crate) fn add(context: Handle, of_ops: usize, connections: &Arc<Connections>) {
    lock(&KNOWN).extend([context.addr(), of_ops].map(|key| (key, connections.clone())));
}

pub(crate) fn remove(context: Handle, of_ops: usize) {
    let known = &mut *lock(&KNOWN);
    known.remove(&context.addr());
    known.remove(&of_ops);
}

/// `rank` is that for which the thread works.
pub(crate) fn start_op(context: Handle, planned: Handle, rank: c_int, op: &ProxyOp) -> Option<Handle> {
    let known = lock(&KNOWN);
    let own = known.get(&context.addr()).filter(|_| op.pid as u32 == std::process::id());
    let connections = own.or_else(|| known.get(&planned.addr()))?;
    let (ends, is_send) = ([u32::try_from(rank).ok()?, op.peer.try_into().ok()?], op.is_send != 0);
    let (from, to) = (ends[usize::from(!is_send)], ends[usize::from(is_send)]);
    let counters = connections.counters(Connection { from, to, is_send, channel: op.channel.into() });
    Some(std::ptr::from_ref(counters).cast_mut().cast::<c_void>().map_addr(|address| address | OF_OP))
}

/// NCCL may start a step again and again without stopping it, so a step has no state of its own.
pub(crate) fn start_step(op: Handle) -> Option<Handle> {
    (op.addr() & TAG == OF_OP).then(|| op.map_addr(|address| address & !TAG | OF_STEP))
}

pub(crate) fn is_ours(handle: Handle) -> bool {
    [OF_STEP, OF_OP].contains(&(handle.addr() & TAG))
}

/// # Safety
///
/// The handle must be one that this plugin has given, or null.
unsafe fn counters_of_step(handle: Handle) -> Option<&'static Counters> {
    // SAFETY: only the functions above give a handle with this tag, and counters are never freed.
    (handle.addr() & TAG == OF_STEP).then(|| unsafe { &*handle.map_addr(|address| address & !TAG).cast() })
}

/// # Safety
///
/// The handle must be one that this plugin has given, or null, and the arguments those that NCCL gave for the state.
pub(crate) unsafe fn record_state(handle: Handle, state: c_int, arguments: *const c_void) {
    // SAFETY: the caller vouches for both. A step's arguments begin with the size of its transfer.
    let (Some(counters), bytes) = (unsafe { counters_of_step(handle) }, || unsafe { arguments.cast::<u64>().as_ref() })
    else {
        return;
    };
    match state {
        SEND_PEER_WAIT => counters.ready(),
        SEND_WAIT => counters.sending(bytes().copied().unwrap_or(0)),
        RECV_WAIT => counters.post(),
        RECV_FLUSH_WAIT => counters.received(bytes().copied().unwrap_or(0)),
        _ => {}
    }
}

/// # Safety
///
/// The handle must be one that this plugin has given.
pub(crate) unsafe fn stop(handle: Handle) {
    // SAFETY: the caller vouches for it.
    unsafe { counters_of_step(handle) }.into_iter().for_each(Counters::freed);
}
