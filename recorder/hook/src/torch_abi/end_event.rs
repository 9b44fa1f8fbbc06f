//! Borrows the CUDA event that torch's NCCL backend puts after each op.
//!
//! A `WorkNCCL` has that event in a `std::shared_ptr`, whose last owner hands it back to a cache. The recorder becomes
//! one more owner, as torch's watchdog does. So the event is not recorded again while it is polled, and no tensor or
//! communicator is held.
//!
//! The self-test has no GPU, so nothing here is assumed. The pointer is searched for in the first such `Work`, by reads
//! that cannot crash. It is taken only if the run-time types are the expected ones, and it leads to an event that torch
//! was just seen to record. Otherwise the recorder puts an event of its own on the stream.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use commtrace_recorder::device::{Event, Loan};

use crate::stacks::Memory;

const WORK_TYPE: &[u8] = b"N4c10d16ProcessGroupNCCL8WorkNCCLE\0";
/// How the name of the control block's type starts: libstdc++'s, for a `CUDAEvent` with the cache's deleter.
const OWNER_TYPE: &[u8] = b"St19_Sp_counted_deleterIPN3c104cuda9CUDAEventEZN4c10d14CUDAEventCache";
/// A `WorkNCCL` is longer than this.
const SEARCHED_BYTES: usize = 384;
/// `CUDAEvent::event_`
const HANDLE: usize = 8;

/// libstdc++'s `_Sp_counted_base`.
#[repr(C)]
struct Owner {
    vtable: &'static OwnerVtable,
    owners: AtomicI32,
    /// The weak pointers, and one for all the owners.
    watchers: AtomicI32,
}

#[repr(C)]
struct OwnerVtable {
    destructors: [usize; 2],
    dispose: unsafe extern "C" fn(*const Owner),
    destroy: unsafe extern "C" fn(*const Owner),
}

/// Where one class of `Work` has the pointer.
pub struct EndEvent {
    offset: usize,
    owner_vtable: usize,
}

impl EndEvent {
    /// `recorded` has the last events of the op that has just returned `work`, latest first.
    #[cold]
    pub fn find(work: usize, recorded: [usize; 2]) -> Option<Self> {
        let memory = Memory::open();
        let at = |offset: usize, event: usize| {
            let (object, owner) = (memory.word(work + offset)?, memory.word(work + offset + 8)?);
            let is_it = memory.word(object.checked_add(HANDLE)?)? == event && has_type(&memory, owner, OWNER_TYPE)?;
            is_it.then_some(Self { offset, owner_vtable: memory.word(owner)? })
        };
        has_type(&memory, work, WORK_TYPE)?.then_some(())?;
        // With torch's own timing on, an earlier event stands before the op.
        let mut events = recorded.into_iter().filter(|&event| event != 0);
        events.find_map(|event| (0..SEARCHED_BYTES).step_by(8).find_map(|offset| at(offset, event)))
    }

    /// # Safety
    ///
    /// `work` must be a live `Work` of the class in which this was found, which no other thread changes.
    #[inline]
    pub unsafe fn borrow(&self, work: usize, recorded: [usize; 2]) -> Option<Loan> {
        // SAFETY: this class has a `shared_ptr<CUDAEvent>` here, which is null or keeps both objects alive.
        unsafe {
            let [object, owner] = ((work + self.offset) as *const [usize; 2]).read();
            if object == 0 || owner == 0 || *(owner as *const usize) != self.owner_vtable {
                return None;
            }
            let event = Some(*((object + HANDLE) as *const usize)).filter(|it| *it != 0 && recorded.contains(it))?;
            (*(owner as *const Owner)).owners.fetch_add(1, Relaxed);
            Some(Loan::new(Event(event), owner, give_back))
        }
    }
}

/// Whether the name of a polymorphic object's type starts with `name`.
fn has_type(memory: &Memory, object: usize, name: &[u8]) -> Option<bool> {
    let type_info = memory.word(memory.word(object)?.checked_sub(8)?)?;
    let found = memory.bytes(memory.word(type_info.checked_add(8)?)?, name.len() + 1)?;
    // A star marks a type that is local to its library.
    Some(found.strip_prefix(b"*").unwrap_or(&found).starts_with(name))
}

/// Does what the destructor of a `shared_ptr` does.
///
/// # Safety
///
/// The caller must be one of the owners, and is none afterwards.
unsafe fn give_back(owner: usize) {
    let owner = owner as *const Owner;
    // SAFETY: the block lives until its last watcher is gone. The cache's deleter takes a lock, and may run anywhere.
    unsafe {
        if (*owner).owners.fetch_sub(1, AcqRel) == 1 {
            ((*owner).vtable.dispose)(owner);
            if (*owner).watchers.fetch_sub(1, AcqRel) == 1 {
                ((*owner).vtable.destroy)(owner);
            }
        }
    }
}
