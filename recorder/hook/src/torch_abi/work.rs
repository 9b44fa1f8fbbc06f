//! Sees the waits on a `c10d::Work`, also those made from C++.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};

use commtrace_recorder::WaitMode;
use commtrace_recorder::device::Loan;
use commtrace_schemas::Rank;

use super::end_event::EndEvent;
use super::symbol;
use crate::call::Handle;
use crate::session::Session;

/// More virtual functions than any `Work` has. What follows a shorter vtable is other constant data of its library.
const SLOTS: usize = 48;
const DELETING_DESTRUCTOR: usize = 1;

/// The places of `Work`'s virtual functions.
struct Slots {
    wait: usize,
    get_future: usize,
    is_completed: usize,
    source_rank: usize,
}

static PLACES: OnceLock<Slots> = OnceLock::new();
/// The copies that have been made, as a list that needs no lock and so survives a fork.
static COPIES: AtomicPtr<Vtable> = AtomicPtr::new(std::ptr::null_mut());

/// A copy of one class's vtable. An object's vtable pointer points at `slots`.
#[repr(C)]
struct Vtable {
    next: *const Vtable,
    original: *const usize,
    end_event: OnceLock<Option<EndEvent>>,
    /// The offset to the top of the object, and the type's identity.
    prefix: [usize; 2],
    slots: [usize; SLOTS],
}

pub fn link() -> Result<(), String> {
    // SAFETY: the symbols are read as addresses only, and a vtable's symbol is at its prefix.
    let place = |name| unsafe {
        let (function, vtable) = (symbol::<usize>(name)?, symbol::<*const usize>("_ZTVN4c10d4WorkE")?);
        (0..SLOTS).find(|slot| *vtable.add(2 + slot) == function).ok_or_else(|| format!("{name} is not virtual"))
    };
    let slots = Slots {
        wait: place("_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE")?,
        get_future: place("_ZN4c10d4Work9getFutureEv")?,
        is_completed: place("_ZN4c10d4Work11isCompletedEv")?,
        source_rank: place("_ZNK4c10d4Work10sourceRankEv")?,
    };
    PLACES.get_or_init(|| slots);
    Ok(())
}

/// Makes every wait on `work` a wait for `handle`.
///
/// # Safety
///
/// `work` must be a live `Work`, and the native hook must have been installed.
pub unsafe fn adopt(work: usize, handle: Arc<Handle>) {
    handle.session.works.lock().insert(work, handle);
    // SAFETY: an object's first word points into its vtable. The backend's threads may be calling through it, and
    // find the same behaviour on either side of this atomic store.
    unsafe {
        let vtable = &*(work as *const AtomicUsize);
        vtable.store(copy_of(vtable.load(Relaxed) as *const usize).slots.as_ptr() as usize, Release);
    }
}

/// Borrows the event after `work`'s op, if its class has one to lend. `recorded` has the op's last two events.
///
/// # Safety
///
/// `work` must be a live `Work` that its op has just returned, and the native hook must have been installed.
#[inline]
pub unsafe fn borrow_end(work: usize, recorded: [usize; 2]) -> Option<Loan> {
    // SAFETY: an object's first word points into its vtable, and the event is looked for once for each class.
    unsafe {
        let class = copy_of((*(work as *const AtomicUsize)).load(Relaxed) as *const usize);
        class.end_event.get_or_init(|| EndEvent::find(work, recorded)).as_ref()?.borrow(work, recorded)
    }
}

/// # Safety
///
/// `original` must be the vtable pointer of a `Work`.
unsafe fn copy_of(original: *const usize) -> &'static Vtable {
    let head = COPIES.load(std::sync::atomic::Ordering::Acquire);
    // SAFETY: copies are never freed, and a vtable has its prefix before it and readable data after it.
    unsafe {
        let mut copies = std::iter::successors(head.as_ref(), |copy| copy.next.as_ref());
        if let Some(copy) = copies.find(|copy| copy.original == original || copy.slots.as_ptr() == original) {
            return copy;
        }
        let (places, mut slots) = (PLACES.wait(), original.cast::<[usize; SLOTS]>().read());
        slots[DELETING_DESTRUCTOR] = delete as *const () as usize;
        slots[places.wait] = wait as *const () as usize;
        slots[places.get_future] = get_future as *const () as usize;
        slots[places.is_completed] = is_completed as *const () as usize;
        let prefix = original.sub(2).cast::<[usize; 2]>().read();
        let copy = Box::into_raw(Box::new(Vtable { next: head, original, end_event: OnceLock::new(), prefix, slots }));
        // A copy that loses a race with another thread's is left off the list, and works all the same.
        let _ = COPIES.compare_exchange(head, copy, Release, Relaxed);
        &*copy
    }
}

/// The class's own function at `slot`.
///
/// # Safety
///
/// `work` must have been adopted, and `F` must be the function's type.
unsafe fn original<F: Copy>(work: usize, slot: usize) -> F {
    // SAFETY: an adopted object's vtable pointer points at the slots of a `Vtable`.
    unsafe {
        let copy = (*(work as *const *const Vtable)).byte_sub(std::mem::offset_of!(Vtable, slots));
        (*copy).original.add(slot).cast::<F>().read()
    }
}

/// Runs `body` if it is the job that calls. gloo's barrier and NCCL's waits use a `Work` for themselves.
fn for_job<T>(body: impl FnOnce(&'static Session) -> Option<T>) -> Option<T> {
    Session::with(|session| (!crate::call::is_inside() && session.on_job_thread()).then(|| body(session))?)
}

fn with_handle(work: usize, body: impl FnOnce(&Handle)) {
    for_job(|session| {
        let handle = session.works.lock().get(&work).cloned();
        handle.as_deref().map(body)
    });
}

unsafe extern "C-unwind" fn wait(work: usize, timeout_ms: i64) -> bool {
    let mode = WaitMode { blocks: timeout_ms != 0, ..WaitMode::default() };
    let entered = for_job(|session| {
        let (ticket, is_first) = session.works.lock().get(&work).map(|handle| (handle.ticket, handle.note_wait()))?;
        let learns_source = (is_first && ticket.from_any_source).then_some((session, ticket));
        Some((session.enter_wait_for([(&ticket, is_first)], mode), learns_source))
    });
    // SAFETY: this is called through an adopted object's vtable, in place of a function of the same type.
    let completed =
        unsafe { original::<extern "C-unwind" fn(usize, i64) -> bool>(work, PLACES.wait().wait) }(work, timeout_ms);
    if let Some((mut call, learns_source)) = entered {
        call.leave(!completed);
        if let Some((session, ticket)) = learns_source.filter(|_| completed) {
            // SAFETY: as above. A receive from any source has a sender once it has completed.
            let sender =
                unsafe { original::<extern "C-unwind" fn(usize) -> i32>(work, PLACES.wait().source_rank) }(work);
            session.recorder.received_from(&ticket, Rank(sender as u32));
        }
    }
    completed
}

/// On x86-64, the hidden pointer for the result comes before `this`.
unsafe extern "C-unwind" fn get_future(result: usize, work: usize) -> usize {
    with_handle(work, Handle::take_future);
    // SAFETY: this is called through an adopted object's vtable, in place of a function of the same type.
    let get_future = unsafe { original::<extern "C-unwind" fn(usize, usize) -> usize>(work, PLACES.wait().get_future) };
    get_future(result, work)
}

unsafe extern "C-unwind" fn is_completed(work: usize) -> bool {
    // SAFETY: this is called through an adopted object's vtable, in place of a function of the same type.
    let completed = unsafe { original::<extern "C-unwind" fn(usize) -> bool>(work, PLACES.wait().is_completed) }(work);
    if completed {
        with_handle(work, Handle::found_complete);
    }
    completed
}

unsafe extern "C-unwind" fn delete(work: usize) {
    Session::with(|session| session.works.lock().remove(&work));
    // SAFETY: this is called through an adopted object's vtable, in place of a function of the same type.
    let delete = unsafe { original::<extern "C-unwind" fn(usize)>(work, DELETING_DESTRUCTOR) };
    delete(work);
}
