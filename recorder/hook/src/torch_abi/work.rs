//! Sees the waits on a `c10d::Work`, also those made from C++.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};

use commtrace_recorder::WaitMode;
use commtrace_schemas::{Rank, Unseen};

use super::returned::{Returned, as_method};
use super::work_class::{Base, SLOTS, Table};
use crate::call::Handle;
use crate::data::Completion;
use crate::session::Session;

const DELETING_DESTRUCTOR: usize = 1;

static BASE: OnceLock<Base> = OnceLock::new();
/// The classes that have been met, as a list that needs no lock and so survives a fork.
static CLASSES: AtomicPtr<Class> = AtomicPtr::new(std::ptr::null_mut());

struct Class {
    next: *const Class,
    /// Its objects' vtable pointer.
    original: *const usize,
    /// Or the note that says why its objects are left alone.
    copy: Result<&'static Vtable, String>,
}

/// A copy of one class's vtable. An object's vtable pointer points at `slots`.
#[repr(C)]
struct Vtable {
    original: *const usize,
    prefix: [usize; 2],
    slots: [usize; SLOTS],
}

pub fn link() -> Result<(), String> {
    let base = Base::link()?;
    BASE.get_or_init(|| base);
    Ok(())
}

/// Makes every wait on `work` a wait for `handle`, or says in the trace why it cannot.
///
/// # Safety
///
/// `work` must be a live object of at least a word, and the native hook must have been installed.
pub unsafe fn adopt(work: usize, handle: Arc<Handle>) {
    // SAFETY: the word is the object's.
    let vtable = unsafe { &*(work as *const AtomicUsize) };
    match &class_of(vtable.load(Acquire) as *const usize).copy {
        Ok(copy) => {
            // A handle may hold tensors, and letting go of one can take the GIL.
            let replaced = handle.session.works.lock().insert(work, handle);
            drop(replaced);
            // The backend's threads may be calling through it, and find the same behaviour on either side of this.
            vtable.store(copy.slots.as_ptr() as usize, Release);
        }
        Err(note) => {
            Session::with(|session| {
                session.recorder.note(note);
                session.recorder.mark_unseen(Unseen::Waits);
                Some(())
            });
        }
    }
}

fn class_of(vtable: *const usize) -> &'static Class {
    let head = CLASSES.load(Acquire);
    // SAFETY: the list's pointers are null, or come from boxes that are never freed.
    let mut classes = unsafe { std::iter::successors(head.as_ref(), |class| class.next.as_ref()) };
    let is_copy = |class: &Class| class.copy.as_ref().is_ok_and(|copy| copy.slots.as_ptr() == vtable);
    classes.find(|class| class.original == vtable || is_copy(class)).unwrap_or_else(|| meet_class(vtable, head))
}

#[cold]
fn meet_class(original: *const usize, head: *mut Class) -> &'static Class {
    let base = BASE.wait();
    let copy = base.check(original as usize).map(|Table { prefix, mut slots }| {
        slots[DELETING_DESTRUCTOR] = delete as *const () as usize;
        slots[base.wait] = wait as *const () as usize;
        slots[base.get_future] = as_method!(get_future);
        slots[base.is_completed] = is_completed as *const () as usize;
        &*Box::leak(Box::new(Vtable { original, prefix, slots }))
    });
    let copy = copy.map_err(|why| format!("the waits for some ops are not seen, because {why}"));
    let class = Box::leak(Box::new(Class { next: head, original, copy }));
    // No class is ever left off the list, or its copy would be taken for a stranger's.
    while let Err(newer) = CLASSES.compare_exchange(class.next.cast_mut(), class, Release, Acquire) {
        class.next = newer;
    }
    class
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
        let (ticket, is_first, data) =
            session.works.lock().get(&work).map(|handle| (handle.ticket, handle.note_wait(), handle.data.clone()))?;
        let learns_source = (is_first && ticket.from_any_source).then_some((session, ticket));
        Some((session.enter_wait_for([(&ticket, is_first)], mode), learns_source, data))
    });
    // SAFETY: this is called through an adopted object's vtable, in place of a function of the same type.
    let completed =
        unsafe { original::<extern "C-unwind" fn(usize, i64) -> bool>(work, BASE.wait().wait) }(work, timeout_ms);
    if let Some((mut call, learns_source, data)) = entered {
        call.leave(!completed);
        if let Some(op) = data.filter(|_| completed) {
            crate::api::record(|session| session.complete_data(&op, Completion::Wait));
        }
        if let Some((session, ticket)) = learns_source.filter(|_| completed) {
            // SAFETY: as above. A receive from any source has a sender once it has completed.
            let sender = unsafe { original::<extern "C-unwind" fn(usize) -> i32>(work, BASE.wait().source_rank) }(work);
            session.recorder.received_from(&ticket, Rank(sender as u32));
        }
    }
    completed
}

unsafe extern "C-unwind" fn get_future(result: *mut *mut c_void, work: usize) -> *mut *mut c_void {
    with_handle(work, |handle| handle.take_future(true));
    let _call = for_job(|session| Some(session.enter_get_future()));
    // SAFETY: this is called through an adopted object's vtable, in place of a function of the same type, whose
    // caller has room for the pointer to a future.
    unsafe {
        result.write(original::<extern "C-unwind" fn(usize) -> Returned>(work, BASE.wait().get_future)(work).pointer);
    }
    result
}

unsafe extern "C-unwind" fn is_completed(work: usize) -> bool {
    // SAFETY: this is called through an adopted object's vtable, in place of a function of the same type.
    let completed = unsafe { original::<extern "C-unwind" fn(usize) -> bool>(work, BASE.wait().is_completed) }(work);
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
