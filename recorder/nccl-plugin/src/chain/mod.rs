//! NCCL loads one profiler plugin. This one loads the plugin that it has displaced, and passes each event to both.
//!
//! The other plugin is to see what it would see alone. NCCL therefore holds that plugin's own contexts and handles
//! wherever it can, as it does for a planned op. It even hands those to other processes, where they
//! can only be passed on unread. An event that this plugin needs too has a handle of [`handles`].
//!
//! NCCL's activation mask is the union of the two plugins', and is brought up to date at each event. NCCL reads it
//! before a call's first event, so a change that the other plugin makes between two calls reaches the events of the
//! kernels one call late.

mod early_events;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod early_nccl;
mod find;
mod handles;
mod other;

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use commtrace_recorder::lock;
use handles::{Handles, Shared, UNTOLD, is_marked};
use other::Other;

use crate::abi::{Event, Handle, Joining, SUCCESS, event};
use crate::in_charge;

/// The events that get a handle of [`handles`]. This plugin needs none for a planned op.
const SHARED: u64 = event::ALL & !(event::COLL | event::P2P) | event::PLAN;

/// Both plugins, for the NCCLs that speak one version of the interface. Its functions are those of a `Table`, with
/// their contracts, and never hold the lock while a plugin runs.
pub(crate) struct Chain {
    version: u8,
    has_other: OnceLock<bool>,
    state: Mutex<State>,
}

struct State {
    /// It is unloaded with its last communicator, as NCCL would do it.
    other: Weak<Other>,
    /// By the context that NCCL holds.
    comms: BTreeMap<Handle, Comm>,
    handles: Handles,
}

// SAFETY: its pointers are the plugins' handles, which any thread may pass them, and the address of an atomic.
unsafe impl Send for State {}

#[derive(Clone)]
struct Comm {
    ours: Handle,
    /// `None` if the other plugin has refused the communicator.
    theirs: Option<Handle>,
    other: Option<Arc<Other>>,
    /// NCCL's own, or null for a communicator of another process.
    mask: *const AtomicI32,
}

impl Comm {
    fn update_mask(&self) {
        // This plugin's events are needed even while nothing is recorded, since only they bring it here.
        let union = (event::ALL | self.other.as_ref().map_or(0, |other| other.asked())) as c_int;
        // SAFETY: NCCL is loaded while it has the communicator, and reads the mask atomically.
        if let Some(mask) = unsafe { self.mask.as_ref() }.filter(|mask| mask.load(Relaxed) != union) {
            mask.store(union, Relaxed);
        }
    }
}

impl State {
    fn comm(&self, context: Handle) -> Comm {
        self.comms.get(&context).cloned().unwrap_or_else(|| {
            let theirs = Some(context).filter(|&context| !is_marked(context));
            Comm { ours: null_mut(), theirs, other: self.other.upgrade(), mask: std::ptr::null() }
        })
    }

    /// What each plugin has for the event that NCCL calls `handle`.
    fn event(&mut self, handle: Handle) -> Shared {
        match is_marked(handle) {
            true => self.handles.get(handle).copied().unwrap_or(Shared::NONE),
            false => Shared { theirs: handle, ..Shared::NONE },
        }
    }
}

impl Chain {
    pub const fn new(version: u8) -> Self {
        let state = State { other: Weak::new(), comms: BTreeMap::new(), handles: Handles::new() };
        Self { version, has_other: OnceLock::new(), state: Mutex::new(state) }
    }

    /// Itself, unless the first communicator found no other plugin.
    pub fn if_needed(&self) -> Option<&Self> {
        (self.has_other.get() == Some(&true)).then_some(self)
    }

    /// `None`, with nothing done, if there is no other plugin.
    pub unsafe fn init(&self, comm: &Joining, mask: *mut c_int) -> Option<Handle> {
        let load = || {
            let known = &mut lock(&self.state).other;
            known
                .upgrade()
                .or_else(|| Other::load(self.version).map(Arc::new))
                .inspect(|it| *known = Arc::downgrade(it))
        };
        let mut first = None;
        if !*self.has_other.get_or_init(|| first.insert(load()).is_some()) {
            return None;
        }
        let (other, mut ours) = (first.unwrap_or_else(load), null_mut());
        // SAFETY: each plugin gets NCCL's arguments, with a context and a mask of its own to write to.
        let theirs = unsafe {
            (in_charge().init)(&mut ours, comm.id, &mut 0, comm.name, comm.nodes, comm.size, comm.rank, comm.log);
            other.as_ref().and_then(|other| other.init(comm))
        };
        let (comm, state) = (Comm { ours, theirs, other, mask: mask.cast() }, &mut *lock(&self.state));
        // A plugin may have one context for all communicators, or none.
        let context = theirs.filter(|theirs| !theirs.is_null() && !state.comms.contains_key(theirs));
        let context = context.unwrap_or_else(|| state.handles.unused());
        comm.update_mask();
        state.comms.insert(context, comm);
        Some(context)
    }

    pub unsafe fn start_event(&self, context: Handle, handle: *mut Handle, event: *mut Event) -> c_int {
        // SAFETY: NCCL makes the event for this call, and does not read it afterwards.
        let event = unsafe { &mut *event };
        let (comm, parent, asked_when_planned) = {
            let state = &mut *lock(&self.state);
            (state.comm(context), state.event(event.parent), state.handles.asked_for(event.parent))
        };
        let (kind, is_untold, nccls_parent) = (event.kind, event.parent == UNTOLD, event.parent);
        let mut started = Shared { kind, context, is_captured: event.is_captured_call(), ..Shared::NONE };
        if kind & event::ALL != 0 {
            event.parent = parent.ours;
            // SAFETY: the context and the parent are this plugin's.
            unsafe { (in_charge().start_event)(comm.ours, &mut started.ours, event) };
        }
        let mut is_told = false;
        // A plan is reported for the sake of its ops, and so with the first of them that calls for it.
        if let Some((other, theirs)) = comm.other.as_deref().zip(comm.theirs).filter(|_| kind != event::PLAN) {
            let follows_parent = kind & (event::COLL | event::P2P | event::KERNEL_LAUNCH | event::PROXY_STEP) != 0;
            started.asked = match kind {
                event::PROXY_OP if is_untold => 0,
                event::PROXY_OP => asked_when_planned.unwrap_or_else(|| other.asked()),
                _ if follows_parent && parent.kind != 0 => parent.asked,
                _ => other.asked(),
            };
            event.parent = parent.theirs;
            is_told = !is_untold && other.is_due(kind, started.asked);
            // SAFETY: the context and the parents are the other plugin's.
            unsafe {
                if let Some(plan) = event.plan() {
                    *plan = self.their_plan(*plan, other, theirs, started.asked);
                }
                started.theirs = if is_told { other.start(theirs, event) } else { null_mut() };
            }
        }
        comm.update_mask();
        if is_told && kind & (event::COLL | event::P2P) != 0 {
            lock(&self.state).handles.note_planned(started.theirs, started.asked);
        }
        let for_nccl = if (kind, parent.kind) == (event::PROXY_STEP, event::PROXY_OP) {
            // SAFETY: an event's type says which details it has.
            lock(&self.state).handles.add_step(nccls_parent, unsafe { event.of.proxy_step } as usize, started)
        } else if kind & SHARED != 0 || is_marked(started.theirs) {
            lock(&self.state).handles.add(started)
        } else if is_told {
            started.theirs
        } else {
            UNTOLD
        };
        // SAFETY: NCCL passes a place to write to.
        unsafe { handle.write(for_nccl) };
        SUCCESS
    }

    /// The other plugin's handle for a plan, which it is told of here if it has `asked` for that and has not been yet.
    ///
    /// # Safety
    ///
    /// The context must be that plugin's.
    unsafe fn their_plan(&self, handle: Handle, other: &Other, context: Handle, asked: u64) -> Handle {
        let mut plan = lock(&self.state).event(handle);
        if plan.kind == event::PLAN && plan.asked == 0 && other.is_due(event::PLAN, asked) {
            // SAFETY: a plan has no parent.
            plan = Shared { theirs: unsafe { other.start(context, &mut Event::of_plan()) }, asked, ..plan };
            lock(&self.state).handles.get(handle).into_iter().for_each(|kept| *kept = plan);
        }
        plan.theirs
    }

    pub unsafe fn stop_event(&self, handle: Handle) -> c_int {
        let (event, comm) = self.look_up(handle);
        // SAFETY: each plugin gets its own handle.
        unsafe {
            comm.other.iter().for_each(|other| other.stop(event.theirs));
            (in_charge().stop_event)(event.ours);
        }
        comm.update_mask();
        if event.kind != 0 {
            lock(&self.state).handles.stop(handle);
        }
        SUCCESS
    }

    pub unsafe fn record_event_state(&self, handle: Handle, state: c_int, arguments: *const c_void) -> c_int {
        let (event, comm) = self.look_up(handle);
        // SAFETY: each plugin gets its own handle.
        unsafe {
            (in_charge().record_event_state)(event.ours, state, arguments);
            comm.other.iter().for_each(|other| other.record_state(event.theirs, state, arguments));
        }
        SUCCESS
    }

    fn look_up(&self, handle: Handle) -> (Shared, Comm) {
        let state = &mut *lock(&self.state);
        let event = state.event(handle);
        (event, state.comm(event.context))
    }

    pub unsafe fn finalize(&self, context: Handle) -> c_int {
        let mut state = lock(&self.state);
        let Some(comm) = state.comms.remove(&context) else { return SUCCESS };
        state.handles.forget_captured(context);
        drop(state);
        // SAFETY: each plugin gets its own context.
        unsafe {
            (in_charge().finalize)(comm.ours);
            comm.other.iter().zip(comm.theirs).for_each(|(other, theirs)| other.finalize(theirs));
        }
        SUCCESS
    }
}
