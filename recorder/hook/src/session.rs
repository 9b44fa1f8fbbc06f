//! The recording that is under way in this process, if any.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, Once};

use commtrace_recorder::device::Stream;
use commtrace_recorder::{BriefLock, Caller, OsThread, Recorder};
use commtrace_schemas::{ThreadId, Unseen};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::call::Handle;
use crate::data::Data;
use crate::handled::Handled;
use crate::interruptions::{interrupts, raise_later};
use crate::routes::Routes;
use crate::stacks::Stacks;
use crate::torch_abi::gpu;

/// Sessions are never freed, so that a hook on another thread, or a signal handler, can hold one without counting.
static CURRENT: AtomicPtr<Session> = AtomicPtr::new(null_mut());
const NO_DEVICE: u32 = u32::MAX;
/// How often the job's exceptions are held back in one call. Someone who presses Ctrl-C twice should not have to wait.
const MAX_INTERRUPTIONS: usize = 2;

pub struct Session {
    pub recorder: Arc<Recorder>,
    pub stacks: Stacks,
    pub handled: Option<Handled>,
    /// The Python side's answer to what only it can do: `meet_group`.
    adapter: Py<PyAny>,
    pub device_kind: String,
    /// Whether the job has told NCCL to block the host in every wait.
    pub blocking_wait: bool,
    /// By name or description.
    pub idle_groups: Vec<String>,
    pub routes: Routes,
    /// Only if ops' data is recorded.
    pub data: Option<Data>,
    /// By the address of a C++ `Work`.
    pub works: BriefLock<FxHashMap<usize, Arc<Handle>>>,
    device: AtomicU32,
    other_device: Once,
}

/// What the user and the job have set, of the session's fields.
pub struct SessionOptions {
    pub device_kind: String,
    pub blocking_wait: bool,
    pub idle_groups: Vec<String>,
    pub keeps_data: bool,
}

#[derive(Clone, Copy)]
pub struct JobThread {
    pub id: ThreadId,
    /// Whether it belongs to the autograd engine.
    pub is_worker: bool,
}

impl Session {
    pub fn begin(
        recorder: Arc<Recorder>,
        stacks: Stacks,
        handled: Option<Handled>,
        adapter: Py<PyAny>,
        SessionOptions { device_kind, blocking_wait, idle_groups, keeps_data }: SessionOptions,
    ) {
        recorder.end_with_process();
        let (routes, works) = (Routes::new(), BriefLock::default());
        let (device, other_device) = (AtomicU32::new(NO_DEVICE), Once::new());
        let session = Self {
            recorder,
            stacks,
            handled,
            adapter,
            device_kind,
            blocking_wait,
            idle_groups,
            routes,
            data: keeps_data.then(Data::default),
            works,
            device,
            other_device,
        };
        CURRENT.store(Box::into_raw(Box::new(session)), Release);
        static FORKS: Once = Once::new();
        FORKS.call_once(hook_forks);
    }

    /// The session, if it is recording.
    pub fn current() -> Option<&'static Self> {
        Self::latest().filter(|session| session.recorder.is_active())
    }

    /// The session, also if it has ended.
    pub fn latest() -> Option<&'static Self> {
        // SAFETY: the pointer is null or comes from a box that is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// Runs `body` if a session is recording. A panic in it ends the recording, and goes no further.
    pub fn with<T>(body: impl FnOnce(&'static Self) -> Option<T>) -> Option<T> {
        let session = Self::current()?;
        session.recorder.contain(|| body(session))?
    }

    #[inline]
    pub fn thread(&'static self) -> JobThread {
        thread_local!(static KNOWN: Cell<Option<(&'static Session, JobThread)>> = const { Cell::new(None) });
        if let Some((_, thread)) = KNOWN.get().filter(|(session, _)| std::ptr::eq(*session, self)) {
            return thread;
        }
        let thread = self.meet_thread();
        KNOWN.set(Some((self, thread)));
        thread
    }

    #[cold]
    fn meet_thread(&self) -> JobThread {
        let (os_thread, name) = this_thread();
        JobThread { is_worker: is_autograd_worker(name.as_deref()), id: self.recorder.thread(os_thread, name) }
    }

    /// Whether this thread runs the job's code, rather than being a library's own, which also waits for ops.
    pub fn on_job_thread(&self) -> bool {
        thread_local!(static IS_WORKER: bool = is_autograd_worker(this_thread().1.as_deref()));
        Stacks::has_python_thread() || IS_WORKER.with(|&is_worker| is_worker)
    }

    /// Who is calling, about `device` if any.
    pub fn caller(&'static self, device: Option<u32>) -> Caller {
        if self.recorder.writes_calls() {
            self.caller_with_stack(device)
        } else {
            Caller { thread: self.thread().id, stack: None, stream: device.and_then(current_stream) }
        }
    }

    /// The same, for a call that is written also outside the range of steps.
    #[unsafe(link_section = ".text.hot")]
    pub fn caller_with_stack(&'static self, device: Option<u32>) -> Caller {
        let JobThread { id, is_worker } = self.thread();
        let stack = self.recorder.backward_stack(id, is_worker).unwrap_or_else(|| self.stacks.current(&self.recorder));
        Caller { thread: id, stack, stream: device.and_then(current_stream) }
    }

    /// Who is calling, from deep in torch, where locks may be held that a thread with the GIL is waiting for.
    pub fn caller_without_gil(&'static self) -> Caller {
        if self.stacks.needs_gil() {
            Caller { thread: self.thread_in_lane(), ..Caller::default() }
        } else {
            self.caller(None)
        }
    }

    /// This thread's id, once the trace says for whom it works.
    pub fn thread_in_lane(&'static self) -> ThreadId {
        let JobThread { id, is_worker } = self.thread();
        self.recorder.backward_stack(id, is_worker);
        id
    }

    /// The CUDA device that the rank used first.
    pub fn device(&self) -> Option<u32> {
        Some(self.device.load(Relaxed)).filter(|&device| device != NO_DEVICE)
    }

    pub fn use_device(&self, index: u32) {
        if self.device().is_none() && self.device.compare_exchange(NO_DEVICE, index, Relaxed, Relaxed).is_ok() {
            self.recorder.use_device(&self.device_kind, index, gpu::is_traced());
        }
    }

    /// Takes note of a device of another type, whose ops have neither streams nor completion.
    #[cold]
    pub fn use_other_device(&self, index: u32) {
        self.other_device.call_once(|| {
            // torch knows one type of accelerator, so it has no name for a second.
            let kind = Some(&*self.device_kind).filter(|kind| !["cuda", "rocm"].contains(kind)).unwrap_or("unknown");
            self.recorder.use_device(kind, index, false);
            self.recorder.note(&format!("the device is {kind}, so times are the host's, and completion is not seen"));
        });
    }

    /// Has the Python side write a group that has no route, from inside an op on it.
    #[cold]
    pub fn meet_group(&self, boxed: &Bound<'_, PyAny>) {
        let py = boxed.py();
        let mut interruptions = Vec::new();
        // The op goes ahead whatever is raised here, so an interrupted call is made again.
        while let Err(error) = self.adapter.call_method1(py, "meet_group", (boxed,)) {
            if !interrupts(py, &error) {
                self.recorder.abandon(&format!("the recorder failed: {error}"));
                break;
            }
            interruptions.push(error);
            if interruptions.len() == MAX_INTERRUPTIONS {
                self.recorder.note("an op is missing: signal handlers kept raising while its group was written");
                self.recorder.mark_unseen(Unseen::Ops);
                break;
            }
        }
        interruptions.into_iter().for_each(|error| raise_later(py, error));
    }
}

pub fn current_stream(device: u32) -> Option<Stream> {
    Some(Stream { device, handle: gpu::current_stream(device)? })
}

fn is_autograd_worker(thread_name: Option<&str>) -> bool {
    thread_name.is_some_and(|name| name.starts_with("pt_autograd"))
}

fn this_thread() -> (OsThread, Option<String>) {
    let mut name = [0u8; 16];
    // SAFETY: the buffer is as long as the call is told.
    unsafe { libc::pthread_getname_np(libc::pthread_self(), name.as_mut_ptr().cast(), name.len()) };
    (OsThread::current(), CStr::from_bytes_until_nul(&name).ok().map(|name| name.to_string_lossy().into_owned()))
}

fn hook_forks() {
    // The child has the parent's shards mapped, none of its threads, and perhaps a lock that one of them held.
    extern "C" fn forked() {
        CURRENT.store(null_mut(), Release);
    }
    // SAFETY: the function stays loaded, since Python never unloads an extension module.
    unsafe { libc::pthread_atfork(None, None, Some(forked)) };
}
