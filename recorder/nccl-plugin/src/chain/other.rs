//! Calls the other plugin in the version of the interface that it speaks, and says which events it is due.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use super::early_events;
use super::find::Found;
use crate::abi::{Event, Handle, Init, Joining, SUCCESS, Table, Text, event};

type InitTo3 = unsafe extern "C" fn(*mut Handle, *mut c_int) -> c_int;
type Init4 = unsafe extern "C" fn(*mut Handle, *mut c_int, Text, u64, c_int, c_int, c_int, *const ()) -> c_int;

pub(super) struct Other {
    version: u8,
    /// Before version 5, its `init` and its events are of other types than a `Table` says.
    table: Table,
    /// Its activation mask, which it may keep the address of and change at any time.
    mask: &'static AtomicI32,
    _library: Found,
}

// SAFETY: NCCL too calls a plugin from any thread.
unsafe impl Send for Other {}

impl Other {
    /// `spoken` is the version in which NCCL calls this plugin.
    pub fn load(spoken: u8) -> Option<Self> {
        static MASK: AtomicI32 = AtomicI32::new(0);
        let library = Found::load()?;
        let (version, table) = library.newest_table(spoken)?;
        // SAFETY: every version's table has these six words.
        Some(Self { version, table: unsafe { table.read() }, mask: &MASK, _library: library })
    }

    /// The types of events that it asks for now.
    pub fn asked(&self) -> u64 {
        let asked = u64::from(self.mask.load(Relaxed) as u32) & self.known();
        if asked & event::KERNEL_PHASE != 0 { asked | event::KERNEL_CHANNEL } else { asked }
    }

    /// The types of events that its version has.
    fn known(&self) -> u64 {
        match self.version {
            1 | 2 => event::KERNEL_CHANNEL - 1,
            3 | 4 => event::GROUP_API - 1,
            5 => event::COPY_ENGINE_LAUNCH - 1,
            6 => event::KERNEL_PHASE - 1,
            _ => u64::MAX,
        }
    }

    /// Whether NCCL would tell it of an event. That is also so where it has `asked` for one that descends from it.
    pub fn is_due(&self, kind: u64, asked: u64) -> bool {
        use event::*;
        const OF_AN_OP: u64 = PROXY_OP | PROXY_STEP | KERNEL_CHANNEL | NET_PLUGIN;
        let causes = match kind {
            GROUP_API => !PROXY_CONTROL,
            COLL_API => COLL_API | COLL | OF_AN_OP | COPY_ENGINE,
            P2P_API => P2P_API | P2P | OF_AN_OP,
            PLAN => PLAN | COLL | P2P | OF_AN_OP,
            COLL | P2P => kind | OF_AN_OP,
            COPY_ENGINE_LAUNCH => COPY_ENGINE,
            KERNEL_LAUNCH => kind,
            PROXY_OP => PROXY_OP | PROXY_STEP | NET_PLUGIN,
            PROXY_STEP => PROXY_STEP | NET_PLUGIN,
            // NCCL reports the others only because that plugin has asked.
            _ => return kind & self.known() != 0,
        };
        kind & self.known() != 0 && asked & causes != 0
    }

    /// Its context for a new communicator, unless it fails.
    ///
    /// # Safety
    ///
    /// `comm` must be as NCCL has just given it.
    pub unsafe fn init(&self, comm: &Joining) -> Option<Handle> {
        let (Joining { id, name, nodes, size, rank, log }, mut context) = (*comm, null_mut());
        let (init, mask) = (self.table.init, self.mask.as_ptr());
        // SAFETY: these are the function's types in each version.
        let status = unsafe {
            match self.version {
                ..4 => transmute::<Init, InitTo3>(init)(&mut context, mask),
                4 => transmute::<Init, Init4>(init)(&mut context, mask, name, id, nodes, size, rank, log),
                _ => init(&mut context, id, mask, name, nodes, size, rank, log),
            }
        };
        (status == SUCCESS).then_some(context)
    }

    /// Its handle for the event, or null. NCCL ignores the errors of this function and the next ones.
    ///
    /// # Safety
    ///
    /// The context and the event's parents must be the plugin's own, and the event one that it is due.
    pub unsafe fn start(&self, context: Handle, event: &mut Event) -> Handle {
        let mut handle = null_mut();
        // SAFETY: each version gets its own form. That of version 4 begins as the later ones do, with the low byte of
        // the type.
        unsafe {
            let mut start = |event| (self.table.start_event)(context, &mut handle, event);
            if let Some(&mut plan) = event.plan().filter(|_| self.version < 5) {
                event.parent = plan;
            }
            match early_events::convert(event, self.version) {
                Some(mut early) => start((&raw mut early).cast()),
                None => start(event),
            };
        }
        handle
    }

    /// # Safety
    ///
    /// The handle must be null or the plugin's own, and the arguments those that NCCL gave for the state.
    pub unsafe fn record_state(&self, handle: Handle, state: c_int, arguments: *const c_void) {
        const PROXY_STEP: std::ops::Range<c_int> = 8..13;
        const PROXY_CONTROL: std::ops::Range<c_int> = 13..19;
        // SAFETY: up to version 3, the arguments take two words, and only the proxy's control states have one: an int.
        unsafe {
            let record = |arguments| _ = (self.table.record_event_state)(handle, state, arguments);
            match self.version {
                _ if handle.is_null() => {}
                ..4 if PROXY_STEP.contains(&state) => record([0_u64; 2].as_mut_ptr().cast()),
                ..4 if PROXY_CONTROL.contains(&state) => {
                    record([arguments.cast::<u32>().read().into(), 0_u64].as_mut_ptr().cast());
                }
                ..4 => {}
                // A later version's new states are those of its new events.
                _ => record(arguments),
            }
        }
    }

    /// # Safety
    ///
    /// The handle must be null or the plugin's own.
    pub unsafe fn stop(&self, handle: Handle) {
        if !handle.is_null() {
            // SAFETY: the caller vouches for it.
            unsafe { (self.table.stop_event)(handle) };
        }
    }

    /// # Safety
    ///
    /// The context must have come from `init`, and is not to be used again.
    pub unsafe fn finalize(&self, context: Handle) {
        if !context.is_null() {
            // SAFETY: the caller vouches for it.
            unsafe { (self.table.finalize)(context) };
        }
    }
}
