//! Sees what torch does with GPU streams and events, from Python or C++.
//!
//! torch reports these to one `c10::impl::PyInterpreter`, if `GPUTrace` holds one. Its own implementation takes the GIL
//! and calls Python. Ours is a table of plain functions, laid out by the order of the declarations in the header that
//! came with this torch. Both hooks use it: it needs nothing that differs between processors.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use commtrace_recorder::SyncTarget;
use commtrace_recorder::device::Stamp;

use super::symbol;
use crate::call;
use crate::session::Session;

/// A `trace_gpu_*` method. Those that take fewer handles leave the rest undefined.
type Callback = extern "C-unwind" fn(this: usize, device_type: i8, first: usize, second: usize);

const CUDA: i8 = 1;
const CALLBACKS: [(&str, Callback); 6] = [
    ("trace_gpu_event_record", event_recorded),
    ("trace_gpu_event_wait", event_awaited),
    ("trace_gpu_event_deletion", event_deleted),
    ("trace_gpu_device_synchronization", device_syncs),
    ("trace_gpu_stream_synchronization", stream_syncs),
    ("trace_gpu_event_synchronization", event_syncs),
];

/// The address of our `PyInterpreter`.
static INTERPRETER: OnceLock<usize> = OnceLock::new();

thread_local! {
    /// torch reports a stream's wait only afterwards. Where Python has told of one beforehand, this is its marker.
    pub static BEFORE_WAIT: Cell<Option<Stamp>> = const { Cell::new(None) };
}

/// The calling thread's current stream on a device, through torch's stable C interface.
pub fn current_stream(device: u32) -> Option<usize> {
    static GETTER: OnceLock<Option<unsafe extern "C" fn(i32, *mut usize) -> i32>> = OnceLock::new();
    let mut stream = 0;
    // SAFETY: the type is that of the stable interface, and the pointer is to a local.
    let status = unsafe {
        (*GETTER.get_or_init(|| symbol("aoti_torch_get_current_cuda_stream").ok()))?(device as i32, &mut stream)
    };
    (status == 0).then_some(stream)
}

/// `GPUTrace::gpuTraceState` and `GPUTrace::haveState`.
fn state() -> Result<(&'static AtomicUsize, &'static AtomicBool), String> {
    // SAFETY: these are a pointer and a flag, in a library that stays loaded.
    unsafe { Ok((symbol("_ZN3c104impl8GPUTrace13gpuTraceStateE")?, symbol("_ZN3c104impl8GPUTrace9haveStateE")?)) }
}

pub fn is_traced() -> bool {
    INTERPRETER.get().is_some_and(|&ours| state().is_ok_and(|(holder, _)| holder.load(Acquire) == ours))
}

/// Takes the callbacks, until [`untrace`]. `slots` names the virtual functions of `PyInterpreterVTable` in order.
///
/// # Safety
///
/// `slots` must have passed the self-test.
pub unsafe fn trace(slots: &[String]) -> Result<(), String> {
    let (holder, is_held) = state()?;
    if is_held.load(Acquire) {
        return if is_traced() { Ok(()) } else { Err("torch's CUDA sanitizer is in use".to_owned()) };
    }
    let callback =
        |slot: &String| CALLBACKS.iter().find(|(name, _)| name == slot).map_or(ignore as Callback, |it| it.1);
    let interpreter = *INTERPRETER.get_or_init(|| {
        // The interpreter points to an object, and that to the table. torch follows both at each allocation, so the three
        // are kept together.
        let words = Vec::from_iter([0, 0].into_iter().chain(slots.iter().map(|slot| callback(slot) as usize))).leak();
        let address = words.as_mut_ptr().expose_provenance();
        words[..2].copy_from_slice(&[1, 2].map(|word| address + word * size_of::<usize>()));
        address
    });
    holder.store(interpreter, Release);
    is_held.store(true, Release);
    Ok(())
}

/// Spares the job torch's calls of them, which come at each allocation too.
pub fn untrace() {
    if let (true, Ok((_, is_held))) = (is_traced(), state()) {
        is_held.store(false, Release);
    }
}

/// Calls one of the callbacks that torch holds, so that the self-test can see which of torch's own is at `slot`.
///
/// # Safety
///
/// It may crash, so this process must be the self-test.
pub unsafe fn probe(slot: usize, first: usize, second: usize) -> Result<(), String> {
    let interpreter = state()?.0.load(Acquire) as *const *const *const Callback;
    // SAFETY: none is claimed. The self-test exists to find out.
    unsafe { (**interpreter).add(slot).read()(*interpreter as usize, CUDA, first, second) };
    Ok(())
}

fn with_session(device_type: i8, body: impl FnOnce(&'static Session)) {
    Session::with(|session| (device_type == CUDA && session.on_job_thread()).then(|| body(session)));
}

#[inline]
fn with_data(body: impl FnOnce(&'static Session)) {
    // Also once the recording has stopped, a capture needs its fences to join NCCL's stream again.
    if let Some(session) = Session::latest().filter(|session| session.data.is_some()) {
        session.recorder.contain(|| body(session));
    }
}

#[unsafe(link_section = ".text.hot")]
extern "C-unwind" fn ignore(_: usize, _: i8, _: usize, _: usize) {}

#[unsafe(link_section = ".text.hot")]
extern "C-unwind" fn event_recorded(_: usize, device_type: i8, event: usize, stream: usize) {
    with_data(|session| session.event_changed(event, Some(stream)));
    if device_type == CUDA && !call::library_recorded(event, stream) {
        with_session(device_type, |session| session.recorder.record_event(event, stream, session.thread_in_lane()));
    }
}

extern "C-unwind" fn event_awaited(_: usize, device_type: i8, event: usize, stream: usize) {
    with_data(|session| session.event_awaited(event, stream));
    if !call::is_inside() {
        with_session(device_type, |session| {
            let (mut before, thread) = (BEFORE_WAIT.take(), session.thread_in_lane());
            session.recorder.wait_event(event, stream, thread, &mut before);
            BEFORE_WAIT.set(before);
        });
    }
}

#[unsafe(link_section = ".text.hot")]
extern "C-unwind" fn event_deleted(_: usize, _: i8, event: usize, _: usize) {
    with_data(|session| session.event_changed(event, None));
    if !call::is_futures_event(event) {
        crate::api::record(|session| session.recorder.delete_event(event));
    }
}

extern "C-unwind" fn device_syncs(_: usize, device_type: i8, _: usize, _: usize) {
    host_syncs(device_type, SyncTarget::Device);
}

extern "C-unwind" fn stream_syncs(_: usize, device_type: i8, stream: usize, _: usize) {
    host_syncs(device_type, SyncTarget::Stream(stream));
}

extern "C-unwind" fn event_syncs(_: usize, device_type: i8, event: usize, _: usize) {
    host_syncs(device_type, SyncTarget::Event(event));
}

fn host_syncs(device_type: i8, target: SyncTarget) {
    if !call::is_inside() {
        with_session(device_type, |session| session.recorder.synchronize(target, session.caller_without_gil()));
    }
}
