//! Python stacks: the calling thread's, for each call, one thread's for a sample, and all threads', at a stall.
//!
//! None may wait for the GIL. torch calls the hook with its own locks held, and the thread that has stalled may be
//! the very one that holds the GIL. So frames are read straight from the interpreter's memory, by a [`Layout`] that
//! has first been checked against what Python itself reports. On an interpreter that fails the check, stacks come
//! from Python's own interface, with the GIL.

mod known;
mod layout;
mod lines;
mod memory;
mod with_gil;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use commtrace_recorder::{OsThread, Recorder, StackSource};
use commtrace_schemas::{Frame, StackId};
use known::Known;
use layout::Layout;
pub use layout::mix;
pub use memory::Memory;
use pyo3::ffi;
use pyo3::prelude::*;
pub use with_gil::{frame_at, frames_from};

use crate::interruptions::Interruptible;

/// How many frames a stack keeps, from the innermost.
pub const MAX_DEPTH: usize = 128;

static TORCH_FOLDER: OnceLock<String> = OnceLock::new();

pub fn frame(file: String, line: Option<u32>, function: String) -> Frame {
    Frame::of_python(file, line, function, TORCH_FOLDER.get().map(String::as_str))
}

/// From here on, torch's frames are told from the job's.
pub fn find_torch(py: Python<'_>) {
    if let Some(folder) = torch_folder(py).or_pass_on().flatten() {
        TORCH_FOLDER.get_or_init(|| folder);
    }
}

/// As frames have it, which in a packed program differs from `torch.__file__`.
fn torch_folder(py: Python<'_>) -> PyResult<Option<String>> {
    let function = py.import("sys")?.getattr("modules")?.get_item("torch")?.getattr("typename")?;
    let file: String = function.getattr("__code__")?.getattr("co_filename")?.extract()?;
    Ok(file.strip_suffix("__init__.py").filter(|folder| folder.ends_with("torch/")).map(str::to_owned))
}

/// Reads the stacks of all threads, for the monitor.
#[derive(Clone)]
pub struct Reader {
    layout: Option<Layout>,
    /// The `PyInterpreterState`, or 0 once it is about to be destroyed.
    interpreter: Arc<AtomicUsize>,
}

pub struct Stacks {
    pub reader: Reader,
    known: Known,
}

impl Stacks {
    pub fn new(py: Python<'_>) -> Self {
        find_torch(py);
        // SAFETY: the GIL is held.
        let interpreter = Arc::new(AtomicUsize::new(unsafe { ffi::PyInterpreterState_Get() } as usize));
        let layout = Layout::of(py).filter(|layout| layout.agrees_with_python(py));
        Self { reader: Reader { layout, interpreter }, known: Known::new() }
    }

    pub fn needs_gil(&self) -> bool {
        self.reader.layout.is_none()
    }

    /// Whether Python knows this thread.
    pub fn has_python_thread() -> bool {
        this_thread_state() != 0
    }

    /// Stops reading other threads' stacks, because the interpreter is about to be destroyed.
    pub fn close(&self) {
        self.reader.interpreter.store(0, Relaxed);
    }

    /// The calling thread's stack.
    #[inline]
    pub fn current(&self, recorder: &Recorder) -> Option<StackId> {
        let thread = Some(this_thread_state()).filter(|&thread| thread != 0)?;
        let Some(layout) = &self.reader.layout else { return self.write_with_gil(recorder) };
        // SAFETY: it is this thread's own state, and the layout has been checked.
        let fingerprint = unsafe { layout.own_fingerprint(thread) };
        self.known.get(fingerprint).or_else(|| self.write_new(recorder, layout, fingerprint))
    }

    #[cold]
    fn write_new(&self, recorder: &Recorder, layout: &Layout, fingerprint: u64) -> Option<StackId> {
        if self.known.is_full() {
            recorder.note("the job has too many different call stacks, so later ones are missing");
            return None;
        }
        // SAFETY: the layout has been checked, and this thread's frames keep their code, names and line tables alive.
        let frames = layout.frames(&unsafe { Memory::direct() }, this_thread_state());
        let id = (!frames.is_empty()).then(|| recorder.stack(frames))?;
        self.known.insert(fingerprint, id);
        Some(id)
    }

    #[cold]
    fn write_with_gil(&self, recorder: &Recorder) -> Option<StackId> {
        Some(recorder.stack(Python::try_attach(|py| with_gil::this_thread(py).or_pass_on())??))
    }
}

impl StackSource for Reader {
    fn all_threads(&self) -> Vec<(OsThread, Vec<Frame>)> {
        match (&self.layout, self.interpreter.load(Relaxed)) {
            (_, 0) => Vec::new(),
            (Some(layout), interpreter) => layout.all_threads(interpreter),
            (None, _) => with_gil::all_threads(),
        }
    }

    fn place(&self, thread: OsThread) -> Vec<Frame> {
        let interpreter = Some(self.interpreter.load(Relaxed)).filter(|&interpreter| interpreter != 0);
        self.layout.zip(interpreter).map_or_else(Vec::new, |(layout, interpreter)| layout.place(interpreter, thread))
    }
}

pub fn this_thread_state() -> usize {
    // SAFETY: this reads a thread-local, and is documented to work without the GIL.
    unsafe { ffi::PyGILState_GetThisThreadState() as usize }
}
