//! The handles that NCCL holds for events that concern both plugins.
//!
//! NCCL names an event as a parent after it has stopped: at the launch, or for a captured call at each launch of its
//! graph. It never says when it has done so for the last time. So such a handle is a marked serial number and no
//! address, and one that has been forgotten is only an unknown parent.

use std::collections::VecDeque;
use std::ptr::{null_mut, without_provenance_mut};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::abi::{Handle, event};

const SERIAL_BITS: u32 = 40;
/// The top bits of a serial number tell a proxy op's steps apart, of which NCCL has this many under way.
const STEP_SHIFT: u32 = SERIAL_BITS - 4;
const STEPS: usize = 8;
/// No address has these top bits, and they are no likely start of a number.
const MARK: usize = 0xc0_77ac << SERIAL_BITS;
/// Stands for an op that the other plugin was not told of, and for all that descends from it.
pub(super) const UNTOLD: Handle = without_provenance_mut(MARK);
/// More than the groups and calls that can await their launch.
const MOST_STOPPED: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Shared {
    pub kind: u64,
    /// NCCL's context for its communicator.
    pub context: Handle,
    pub ours: Handle,
    pub theirs: Handle,
    /// What the other plugin asked for as it began, by which NCCL would also choose among its descendants.
    pub asked: u64,
    pub is_captured: bool,
}

pub(super) struct Handles {
    last: usize,
    shared: FxHashMap<Handle, Shared>,
    /// Oldest first.
    stopped: VecDeque<Handle>,
    /// By the other plugin's handle for a planned op, what it had asked for then.
    asked: FxHashMap<Handle, u64>,
}

pub(super) fn is_marked(handle: Handle) -> bool {
    handle.addr() >> SERIAL_BITS == MARK >> SERIAL_BITS
}

impl Shared {
    pub const NONE: Self =
        Self { kind: 0, context: null_mut(), ours: null_mut(), theirs: null_mut(), asked: 0, is_captured: false };
}

impl Handles {
    pub const fn new() -> Self {
        let shared = FxHashMap::with_hasher(FxBuildHasher);
        Self { last: 0, shared, stopped: VecDeque::new(), asked: FxHashMap::with_hasher(FxBuildHasher) }
    }

    pub fn unused(&mut self) -> Handle {
        self.last = self.last % ((1 << STEP_SHIFT) - 1) + 1;
        without_provenance_mut(MARK | self.last)
    }

    pub fn add(&mut self, event: Shared) -> Handle {
        let handle = self.unused();
        self.shared.insert(handle, event);
        handle
    }

    /// NCCL may start a step again and again without stopping it, so each start takes the place of the last.
    pub fn add_step(&mut self, op: Handle, step: usize, event: Shared) -> Handle {
        let handle = without_provenance_mut(op.addr() | (1 + step % STEPS) << STEP_SHIFT);
        self.shared.insert(handle, event);
        handle
    }

    pub fn note_planned(&mut self, theirs: Handle, asked: u64) {
        if self.asked.len() == MOST_STOPPED {
            self.asked.clear();
        }
        self.asked.insert(theirs, asked);
    }

    pub fn asked_for(&self, planned: Handle) -> Option<u64> {
        self.asked.get(&planned).copied()
    }

    pub fn get(&mut self, handle: Handle) -> Option<&mut Shared> {
        self.shared.get_mut(&handle)
    }

    pub fn stop(&mut self, handle: Handle) {
        let Some(stopped) = self.shared.get(&handle).filter(|it| !it.is_captured) else { return };
        if stopped.kind & (event::GROUP_API | event::COLL_API | event::P2P_API) == 0 {
            self.shared.remove(&handle);
            return;
        }
        if self.stopped.len() == MOST_STOPPED {
            self.stopped.pop_front().map(|oldest| self.shared.remove(&oldest));
        }
        self.stopped.push_back(handle);
    }

    /// A communicator outlives its graphs.
    pub fn forget_captured(&mut self, context: Handle) {
        self.shared.retain(|_, event| !event.is_captured || event.context != context);
    }
}
