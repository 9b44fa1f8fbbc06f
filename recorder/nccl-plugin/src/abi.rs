//! NCCL's profiler interface, version 5, as far as it is used.

use std::ffi::{CStr, c_char, c_int, c_void};

pub(crate) const SUCCESS: c_int = 0;

/// The types of events.
pub(crate) mod event {
    /// The ops of one kernel, from before the first of the next two events to after the last. NCCL calls it a group.
    pub const PLAN: u64 = 1 << 0;
    /// NCCL has planned a collective, or a send or receive. These come at the launch, perhaps on another thread.
    pub const COLL: u64 = 1 << 1;
    pub const P2P: u64 = 1 << 2;
    pub const PROXY_OP: u64 = 1 << 3;
    pub const PROXY_STEP: u64 = 1 << 4;
    pub const PROXY_CONTROL: u64 = 1 << 5;
    pub const KERNEL_CHANNEL: u64 = 1 << 6;
    pub const NET_PLUGIN: u64 = 1 << 7;
    /// From a thread's first call in an outermost group, to the end of `ncclGroupEnd`. A lone call is such a group.
    pub const GROUP_API: u64 = 1 << 8;
    pub const COLL_API: u64 = 1 << 9;
    pub const P2P_API: u64 = 1 << 10;
    pub const KERNEL_LAUNCH: u64 = 1 << 11;
    /// From version 6 on.
    pub const COPY_ENGINE_LAUNCH: u64 = 1 << 12;
    /// The launch, and its syncs and batches.
    pub const COPY_ENGINE: u64 = 0b111 << 12;
    /// From version 7 on.
    pub const KERNEL_PHASE: u64 = 1 << 15;

    /// The kernels' own events are left out: they add work to every op, and change how graphs are launched.
    pub const ALL: u64 =
        COLL | P2P | PROXY_OP | PROXY_STEP | GROUP_API | COLL_API | P2P_API | KERNEL_LAUNCH | COPY_ENGINE_LAUNCH;
}

/// The state of a group whose `ncclGroupEnd` has begun. Up to there, nothing waits for another rank.
pub(crate) const GROUP_END_BEGINS: c_int = 24;

pub(crate) type Handle = *mut c_void;
pub(crate) type Init =
    unsafe extern "C" fn(*mut Handle, u64, *mut c_int, Text, c_int, c_int, c_int, *const ()) -> c_int;

#[repr(C)]
pub struct Table {
    pub(crate) name: Text,
    pub(crate) init: Init,
    pub(crate) start_event: unsafe extern "C" fn(Handle, *mut Handle, *mut Event) -> c_int,
    pub(crate) stop_event: unsafe extern "C" fn(Handle) -> c_int,
    pub(crate) record_event_state: unsafe extern "C" fn(Handle, c_int, *const c_void) -> c_int,
    pub(crate) finalize: unsafe extern "C" fn(Handle) -> c_int,
}

// SAFETY: its one pointer is to a constant.
unsafe impl Sync for Table {}

pub(crate) const NAME: Text = Text(c"commtrace".as_ptr());

/// A C string or null, which lives as long as the call that it came with.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Option<&str> {
        // SAFETY: a `Text` is made only above and by NCCL, and is not kept beyond the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_str().ok())?
    }
}

#[repr(C)]
pub(crate) struct Event {
    pub kind: u64,
    /// For a planned op, the handle that the plugin gave its call.
    pub parent: Handle,
    pub rank: c_int,
    pub of: Details,
}

impl Event {
    /// A plan has no details.
    pub fn of_plan() -> Self {
        Self { kind: event::PLAN, parent: std::ptr::null_mut(), rank: 0, of: Details { none: [0; _] } }
    }

    /// For a planned op, the handle of its plan.
    pub fn plan(&mut self) -> Option<&mut Handle> {
        // SAFETY: an event's type says which details it has.
        unsafe {
            match self.kind {
                event::COLL => Some(&mut self.of.coll.plan),
                event::P2P => Some(&mut self.of.p2p.plan),
                _ => None,
            }
        }
    }

    pub fn is_captured_call(&self) -> bool {
        // SAFETY: an event's type says which details it has.
        unsafe {
            match self.kind {
                event::COLL_API => self.of.coll_api.is_captured != 0,
                event::P2P_API => self.of.p2p_api.is_captured != 0,
                _ => false,
            }
        }
    }
}

#[repr(C)]
pub(crate) union Details {
    pub coll_api: CollApi,
    pub p2p_api: P2pApi,
    pub coll: Coll,
    pub p2p: P2p,
    pub proxy_op: ProxyOp,
    pub proxy_step: c_int,
    none: [u8; size_of::<Coll>()],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct CollApi {
    pub function: Text,
    pub count: usize,
    pub datatype: Text,
    pub root: c_int,
    pub stream: usize,
    pub is_captured: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct P2pApi {
    pub function: Text,
    pub count: usize,
    pub datatype: Text,
    pub stream: usize,
    is_captured: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Coll {
    pub seq: u64,
    pub function: Text,
    pub buffers: [usize; 2],
    pub count: usize,
    pub root: c_int,
    pub datatype: Text,
    pub channels_and_warps: [u8; 2],
    pub algorithm: Text,
    pub protocol: Text,
    plan: Handle,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct P2p {
    pub function: Text,
    pub buffer: usize,
    pub datatype: Text,
    pub count: usize,
    pub peer: c_int,
    channels: u8,
    plan: Handle,
}

/// What the proxy thread does for an op on one channel, with one peer, in one direction.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct ProxyOp {
    /// The process whose op it is.
    pub pid: c_int,
    pub channel: u8,
    pub peer: c_int,
    steps_and_their_size: [c_int; 2],
    pub is_send: c_int,
}

/// What NCCL says of a new communicator.
#[derive(Clone, Copy)]
pub(crate) struct Joining {
    pub id: u64,
    pub name: Text,
    pub nodes: c_int,
    pub size: c_int,
    pub rank: c_int,
    pub log: *const (),
}
