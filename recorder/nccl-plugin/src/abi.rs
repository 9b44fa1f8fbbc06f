//! NCCL's profiler interface, version 5, as far as it is used.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::in_charge;

pub(crate) const SUCCESS: c_int = 0;

/// The types of events.
pub(crate) mod event {
    /// NCCL has planned a collective, or a send or receive. These come at the launch, perhaps on another thread.
    pub const COLL: u64 = 1 << 1;
    pub const P2P: u64 = 1 << 2;
    /// From a thread's first call in an outermost group, to the end of `ncclGroupEnd`. A lone call is such a group.
    pub const GROUP_API: u64 = 1 << 8;
    pub const COLL_API: u64 = 1 << 9;
    pub const P2P_API: u64 = 1 << 10;
    pub const KERNEL_LAUNCH: u64 = 1 << 11;
    /// From version 6 on.
    pub const COPY_ENGINE_LAUNCH: u64 = 1 << 12;

    /// The kernels' own events are left out: they add work to every op, and change how graphs are launched.
    pub const ALL: u64 = COLL | P2P | GROUP_API | COLL_API | P2P_API | KERNEL_LAUNCH | COPY_ENGINE_LAUNCH;
}

/// The state of a group whose `ncclGroupEnd` has begun. Up to there, nothing waits for another rank.
pub(crate) const GROUP_END_BEGINS: c_int = 24;

pub(crate) type Handle = *mut c_void;
type Init = unsafe extern "C" fn(*mut Handle, u64, *mut c_int, Text, c_int, c_int, c_int, *const ()) -> c_int;

#[repr(C)]
pub struct Table {
    pub(crate) name: Text,
    pub(crate) init: Init,
    pub(crate) start_event: unsafe extern "C" fn(Handle, *mut Handle, *const Event) -> c_int,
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
    rank: c_int,
    pub of: Details,
}

#[repr(C)]
pub(crate) union Details {
    pub coll_api: CollApi,
    pub p2p_api: P2pApi,
    pub coll: Coll,
    pub p2p: P2p,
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
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Coll {
    seq: u64,
    function: Text,
    buffers: [usize; 2],
    count: usize,
    root: c_int,
    datatype: Text,
    channels_and_warps: [u8; 2],
    pub algorithm: Text,
    pub protocol: Text,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct P2p {
    function: Text,
    buffer: usize,
    datatype: Text,
    count: usize,
    pub peer: c_int,
}

/// A table that passes each call on to the copy that is in charge.
pub(crate) const fn forwarding() -> Table {
    macro_rules! forward {
        ($($function:ident($($argument:ident: $type:ty),*))*) => {{
            $(unsafe extern "C" fn $function($($argument: $type),*) -> c_int {
                // SAFETY: the arguments are NCCL's, for a function of the same contract.
                unsafe { (in_charge().$function)($($argument),*) }
            })*
            Table { name: NAME, $($function),* }
        }};
    }
    forward! {
        init(comm: *mut Handle, id: u64, mask: *mut c_int, name: Text, nodes: c_int, size: c_int, rank: c_int, log: *const ())
        start_event(comm: Handle, handle: *mut Handle, event: *const Event)
        stop_event(handle: Handle)
        record_event_state(handle: Handle, state: c_int, arguments: *const c_void)
        finalize(comm: Handle)
    }
}
