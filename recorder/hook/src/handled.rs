//! The exception that a thread handles while it makes a call. A barrier in `finally` can hide one for good.
//!
//! Whether there is one is read from the thread's state, without the GIL. Only a new one is described, with the GIL, and
//! without running any Python code: an exception's `__str__` could do anything.

use std::cell::Cell;
use std::ptr::null_mut;

use commtrace_schemas::{Frame, Handling, ThreadId};
use pyo3::exceptions::PyException;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString, PyTuple};

use crate::session::Session;
use crate::stacks::{MAX_DEPTH, Memory, frame_at, this_thread_state};

const MAX_MESSAGE: usize = 1024;

/// Byte offsets: of `exc_info` in a thread's state, and of the value and the next item in what that points to.
#[derive(Clone, Copy)]
pub struct Handled {
    stack: usize,
    value: usize,
    previous: usize,
    none: usize,
}

thread_local! {
    /// The address of the exception that was written last, or 0.
    static WRITTEN: Cell<usize> = const { Cell::new(0) };
}

impl Handled {
    /// Finds the offsets, by setting an exception and looking for it.
    pub fn of(py: Python<'_>) -> Option<Self> {
        let (value, previous) = if py.version_info().minor == 10 { (8, 24) } else { (0, 8) };
        let (probe, memory) = (PyException::new_err(()).into_value(py).into_bound(py), Memory::open());
        let holds = |at: &usize| {
            let item = memory.word(this_thread_state() + at);
            item.and_then(|item| memory.word(item.wrapping_add(value))) == Some(probe.as_ptr() as usize)
        };
        let [mut kind, mut handled, mut traceback] = [null_mut(); 3];
        // SAFETY: the GIL is held. Each call that sets is given references of its own, and the second restores the state.
        let stack = unsafe {
            ffi::PyErr_GetExcInfo(&mut kind, &mut handled, &mut traceback);
            ffi::PyErr_SetExcInfo(probe.get_type().into_ptr(), probe.clone().into_ptr(), null_mut());
            let stack = (0..512).step_by(8).find(holds);
            ffi::PyErr_SetExcInfo(kind, handled, traceback);
            stack
        };
        Some(Self { stack: stack.filter(|at| !holds(at))?, value, previous, none: py.None().as_ptr() as usize })
    }

    /// The address of what the calling thread handles, or 0.
    #[inline]
    fn current(self) -> usize {
        // SAFETY: only this thread changes its own state, and the offsets have been seen to hold.
        let word = |address: usize| unsafe { (address as *const usize).read() };
        let mut item =
            Some(this_thread_state()).filter(|&state| state != 0).map_or(0, |state| word(state + self.stack));
        // Each generator that is running has an item of its own.
        while item != 0 && [0, self.none].contains(&word(item + self.value)) {
            item = word(item + self.previous);
        }
        if item == 0 { 0 } else { word(item + self.value) }
    }
}

impl Session {
    /// Writes what this thread handles, if that has changed since its last call.
    #[inline]
    pub fn note_handled(&self, thread: ThreadId) {
        let address = self.handled.map_or(0, Handled::current);
        if WRITTEN.replace(address) != address {
            self.write_handled(thread, address);
        }
    }

    #[cold]
    fn write_handled(&self, thread: ThreadId, address: usize) {
        let of = |py: Python<'_>| {
            // SAFETY: the thread's state holds a reference to it, and the GIL is held.
            describe(thread, Some(&unsafe { Bound::from_borrowed_ptr(py, address as *mut ffi::PyObject) }))
        };
        let record = (address != 0).then(|| Python::try_attach(of)).flatten();
        self.recorder.handling(record.unwrap_or_else(|| describe(thread, None)));
    }
}

pub fn describe(thread: ThreadId, error: Option<&Bound<'_, PyAny>>) -> Handling {
    let traceback = error.and_then(|error| traceback(error).ok()).unwrap_or_default();
    Handling { thread, exception: error.and_then(|error| text(error).ok()), traceback, ended: false }
}

/// `KeyError: label`. Of its arguments only numbers and texts count.
fn text(error: &Bound<'_, PyAny>) -> PyResult<String> {
    let arguments = error
        .py()
        .get_type::<pyo3::exceptions::PyBaseException>()
        .getattr("args")?
        .call_method1("__get__", (error,))?;
    let told = arguments.cast_into::<PyTuple>()?.into_iter().filter_map(|it| match it.cast::<PyString>() {
        Ok(text) => Some(text.to_string_lossy().into_owned()),
        Err(_) => it.cast_exact::<PyInt>().ok()?.extract::<i64>().ok().map(|number| number.to_string()),
    });
    let mut message = Vec::from_iter(told).join(", ");
    if message.len() > MAX_MESSAGE {
        // Half of a credential would not be known for one.
        let cut = message.as_bytes()[..MAX_MESSAGE].iter().rposition(u8::is_ascii_whitespace);
        message.truncate(cut.unwrap_or(0));
    }
    let name = error.get_type().name()?;
    Ok(if message.is_empty() { name.to_string() } else { format!("{name}: {message}") })
}

/// Innermost first.
fn traceback(error: &Bound<'_, PyAny>) -> PyResult<Vec<Frame>> {
    let (mut entry, mut frames) = (error.getattr("__traceback__")?, Vec::new());
    while !entry.is_none() {
        frames.push(frame_at(&entry.getattr("tb_frame")?, &entry.getattr("tb_lineno")?)?);
        entry = entry.getattr("tb_next")?;
    }
    Ok(frames.into_iter().rev().take(MAX_DEPTH).collect())
}

/// Has this thread's next call say anew what it handles.
pub fn forget() {
    WRITTEN.set(usize::MAX);
}
