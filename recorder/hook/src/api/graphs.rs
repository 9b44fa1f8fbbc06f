//! A CUDA graph of the job's, from its capture until it is gone.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use commtrace_recorder::Caller;
use commtrace_recorder::device::{Stream, Twin};
use commtrace_schemas::GraphId;
use pyo3::prelude::*;

use crate::call::{Call, What};
use crate::session::Session;
use crate::stacks::Memory;
use crate::torch_abi::address_of;

/// A `CUDAGraph` has the handle that it launches within so many bytes of its start.
const SEARCHED_BYTES: usize = 64;

/// Dropping it retires its twin.
#[pyclass(frozen, module = "commtrace._native")]
pub struct Graph {
    session: &'static Session,
    id: GraphId,
    /// On which it is captured.
    stream: Stream,
    /// Set once, to none if the graph may change.
    twin: OnceLock<Option<Arc<Twin>>>,
    /// The address at which torch keeps the handle that it launches, or 0.
    slot: AtomicUsize,
    process: u32,
}

impl Graph {
    fn record<T>(&self, body: impl FnOnce(&'static Session) -> Option<T>) -> Option<T> {
        Session::with(|session| std::ptr::eq(session, self.session).then(|| body(session))?)
    }

    fn twin(&self) -> Option<&Arc<Twin>> {
        self.twin.get()?.as_ref()
    }

    fn caller(&self, stream: Option<usize>) -> Caller {
        on_stream(self.session.caller(Some(self.stream.device)), stream)
    }
}

fn on_stream(caller: Caller, handle: Option<usize>) -> Caller {
    Caller { stream: caller.stream.map(|it| Stream { handle: handle.unwrap_or(it.handle), ..it }), ..caller }
}

/// Each `stream` is the driver's handle. Without one, it is torch's current stream.
#[pymethods]
impl Graph {
    /// For a capture that has just begun.
    #[staticmethod]
    #[pyo3(signature = (device, stream = None))]
    fn begin(device: u32, stream: Option<usize>) -> Option<Self> {
        Session::with(|session| {
            let caller = on_stream(session.caller_with_stack(Some(device)), stream);
            let (id, stream) =
                (session.recorder.begin_capture(caller), caller.stream.unwrap_or(Stream { device, handle: 0 }));
            Some(Self { session, id, stream, twin: <_>::default(), slot: 0.into(), process: std::process::id() })
        })
    }

    /// For a capture that is about to end. Returns whether the graph communicates, so that its launches matter.
    fn end(&self) -> bool {
        let end = |session: &Session| {
            self.twin.get_or_init(|| session.recorder.make_twin(self.id, self.stream));
            Some(session.recorder.end_capture(self.id))
        };
        self.record(end).unwrap_or(false)
    }

    /// Makes the twin ready. For a `torch.cuda.CUDAGraph`, `owner` is that and the handle that it launches.
    #[pyo3(signature = (*, stream = None, owner = None))]
    fn prepare(&self, stream: Option<usize>, owner: Option<(Bound<'_, PyAny>, usize)>) {
        self.record(|_| {
            let twin = self.twin()?;
            if let Some((owner, handle)) = owner {
                let (start, memory) = (address_of(&owner).ok()?, Memory::open());
                let mut words = (start..start.saturating_add(SEARCHED_BYTES)).step_by(size_of::<usize>());
                let Some(slot) = words.find(|&at| handle != 0 && memory.word(at) == Some(handle)) else {
                    twin.retire();
                    return None;
                };
                self.slot.store(slot, Relaxed);
            }
            twin.prepare(self.caller(stream).stream?);
            Some(())
        });
    }

    /// For a graph that the job may change, after which its twin would compute something else.
    fn retire_twin(&self) {
        if let Some(twin) = self.twin.get_or_init(|| None).as_ref().filter(|_| self.process == std::process::id()) {
            twin.retire();
        }
    }

    /// `owner` is the one that it was prepared with, if any.
    #[pyo3(signature = (owner, stream = None))]
    fn enter_launch(&self, owner: Py<PyAny>, stream: Option<usize>) -> Launch {
        let entered = self.record(|session| {
            let caller = self.caller(stream);
            let launch = session.recorder.enter_launch(self.id, self.twin(), caller);
            Some((launch.twin(), Call::new(session, caller.thread, What::Launch(launch.into()))))
        });
        let (twin, call) = entered.unzip();
        let (twin, slot) = (twin.flatten(), self.slot.load(Relaxed));
        // SAFETY: the slot is an aligned word of `owner`'s C++ object, which the swap keeps alive.
        let swap = twin.filter(|_| slot != 0).map(|twin| unsafe { Swap::new(owner, slot, twin) });
        Launch { swap, call, twin }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.retire_twin();
        // A forked child cannot use the driver.
        if self.process != std::process::id() {
            std::mem::forget(self.twin.take());
        }
    }
}

/// Has torch launch a twin, with all that it does around a launch, such as advancing the random numbers.
struct Swap {
    slot: &'static AtomicUsize,
    own: usize,
    _owner: Py<PyAny>,
}

impl Swap {
    /// # Safety
    ///
    /// `slot` must be the address of an aligned word that lives as long as `owner`.
    unsafe fn new(owner: Py<PyAny>, slot: usize, twin: usize) -> Self {
        // SAFETY: the caller vouches for the word, and the reference is not used once `owner` is dropped.
        let slot = unsafe { AtomicUsize::from_ptr(slot as *mut usize) };
        Self { slot, own: slot.swap(twin, Relaxed), _owner: owner }
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        self.slot.store(self.own, Relaxed);
    }
}

/// A launch that has been entered. Its `with` block leaves it.
#[pyclass(module = "commtrace._native")]
pub struct Launch {
    swap: Option<Swap>,
    call: Option<Call>,
    /// The handle to launch in place of the job's.
    #[pyo3(get)]
    twin: Option<usize>,
}

#[pymethods]
impl Launch {
    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __exit__(&mut self, kind: &Bound<'_, PyAny>, _error: &Bound<'_, PyAny>, _traceback: &Bound<'_, PyAny>) {
        self.leave(!kind.is_none());
    }

    fn leave(&mut self, failed: bool) {
        self.swap = None;
        self.call.take().map(|mut call| call.leave(failed));
    }
}
