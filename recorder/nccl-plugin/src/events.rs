//! The functions that NCCL calls. Each succeeds, whatever becomes of the recording.
//!
//! An event's handle is [`GROUP`], a call's odd token, for a launch the address of its communicator, or one of [`proxy`].

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_recorder::device::Connections;

use crate::abi::{Event, GROUP_END_BEGINS, Handle, NAME, SUCCESS, Table, Text, event};
use crate::calls::{self, Call};
use crate::comm::{Comm, Identity};
use crate::proxy;

pub(crate) static TABLE: Table = Table { name: NAME, init, start_event, stop_event, record_event_state, finalize };

const GROUP: usize = 1;

/// Keeps a panic out of NCCL.
fn contained<T: Default>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_default()
}

/// # Safety
///
/// `context` must be null, or have come from `init` and not have been finalized.
unsafe fn comm_at(context: Handle) -> Option<ManuallyDrop<Arc<Comm>>> {
    // SAFETY: `init` made it of an `Arc`, whose count is left as it is.
    (!context.is_null()).then(|| ManuallyDrop::new(unsafe { Arc::from_raw(context.cast()) }))
}

unsafe extern "C" fn init(
    context: *mut Handle,
    id: u64,
    mask: *mut c_int,
    name: Text,
    _nodes: c_int,
    size: c_int,
    rank: c_int,
    log: *const (),
) -> c_int {
    let comm = contained(|| {
        let (handle_of_ops, rank) = (proxy::handle_of_ops(id), rank.try_into().ok()?);
        let (id, name) = (format!("{id:016x}"), name.get().filter(|name| !name.is_empty()).map(str::to_owned));
        let connections = Arc::new(Connections::new(id.clone(), rank));
        let identity = Identity { id, name, size: size.try_into().ok()?, rank, handle_of_ops, connections };
        let comm = Arc::new(Comm::join(identity, log)?);
        proxy::add(Arc::as_ptr(&comm).cast_mut().cast(), handle_of_ops, &comm.identity.connections);
        Some(comm)
    });
    // SAFETY: NCCL passes two places to write to. The mask is one for the process, which it reads atomically.
    unsafe {
        if comm.is_some() {
            AtomicI32::from_ptr(mask).store(event::ALL as c_int, Relaxed);
        }
        *context = comm.map_or(null_mut(), |comm| Arc::into_raw(comm).cast_mut().cast());
    }
    SUCCESS
}

unsafe extern "C" fn start_event(context: Handle, handle: *mut Handle, event: *mut Event) -> c_int {
    // SAFETY: NCCL passes a context of ours, a place to write to, and an event whose type says which details it has.
    unsafe {
        let Event { kind, parent, rank, of } = &*event;
        let comm = if kind & (event::PROXY_OP | event::PROXY_STEP) == 0 { comm_at(context) } else { None };
        let planned = || Some(without_provenance_mut(comm.as_ref()?.identity.handle_of_ops));
        let token = |call: Call<'_>| {
            let token = calls::add(comm.as_ref()?, call)?;
            Some(without_provenance_mut(token << 1 | 1))
        };
        let found = contained(|| match *kind {
            event::GROUP_API => Some(without_provenance_mut(GROUP)),
            event::COLL_API => token(Call::collective(&of.coll_api)),
            event::P2P_API => token(Call::message(&of.p2p_api)),
            event::KERNEL_LAUNCH | event::COPY_ENGINE_LAUNCH => Some(context),
            event::COLL => {
                comm.as_ref()?.tuned(parent.addr() >> 1, of.coll.algorithm.get(), of.coll.protocol.get());
                planned()
            }
            event::P2P => {
                comm.as_ref()?.peer_found(parent.addr() >> 1, of.p2p.peer.try_into().ok()?);
                planned()
            }
            event::PROXY_OP => proxy::start_op(context, *parent, *rank, &of.proxy_op),
            event::PROXY_STEP => proxy::start_step(*parent),
            _ => None,
        });
        *handle = found.unwrap_or(null_mut());
    }
    SUCCESS
}

unsafe extern "C" fn stop_event(handle: Handle) -> c_int {
    contained(|| match handle.addr() {
        GROUP => calls::leave_group(),
        // SAFETY: NCCL passes a handle of ours.
        _ if proxy::is_ours(handle) => unsafe { proxy::stop(handle) },
        // SAFETY: any other even handle is the context of a communicator that is launching an op.
        even if even % 2 == 0 => unsafe { comm_at(handle) }.iter().for_each(|comm| comm.launch_reported()),
        _ => {}
    });
    SUCCESS
}

unsafe extern "C" fn record_event_state(handle: Handle, state: c_int, arguments: *const c_void) -> c_int {
    if (handle.addr(), state) == (GROUP, GROUP_END_BEGINS) {
        contained(calls::enter_group);
    }
    // SAFETY: NCCL passes a handle of ours, and the state's arguments.
    contained(|| unsafe { proxy::record_state(handle, state, arguments) });
    SUCCESS
}

unsafe extern "C" fn finalize(context: Handle) -> c_int {
    // SAFETY: NCCL passes a context of ours, for the last time.
    let comm = unsafe { comm_at(context) }.map(ManuallyDrop::into_inner);
    contained(|| {
        if let Some(comm) = &comm {
            proxy::remove(context, comm.identity.handle_of_ops);
            comm.end();
        }
    });
    SUCCESS
}
