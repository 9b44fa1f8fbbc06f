//! Tells the job's exceptions from the recorder's own.
//!
//! Python runs a signal's handler in whichever Python code comes next, also the recorder's. What the handler raises is
//! the job's: it must arrive there, and says nothing against the recorder. Nothing here runs Python code, so nothing
//! here can be interrupted in turn.

use std::ffi::{c_int, c_void};

use pyo3::exceptions::PyException;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyTuple};

/// Whether a signal handler raised `error`, or it is of a kind that asks a program to stop.
pub fn interrupts(py: Python<'_>, error: &PyErr) -> bool {
    !error.is_instance_of::<PyException>(py)
        || error.traceback(py).is_some_and(|traceback| has_handler(traceback.into_any()).unwrap_or(false))
}

#[pyfunction]
pub fn is_interruption(error: Bound<'_, PyAny>) -> bool {
    interrupts(error.py(), &PyErr::from_value(error))
}

/// Whether a traceback has a handler's frame. There are two signs, since a handler may uninstall itself, or delete
/// its arguments, before it raises.
fn has_handler(mut entry: Bound<'_, PyAny>) -> PyResult<bool> {
    let handlers = installed_handlers(entry.py())?;
    while !entry.is_none() {
        let frame = entry.getattr("tb_frame")?;
        let code = frame.getattr("f_code")?;
        if handlers.iter().any(|handler| handler.is(&code)) || holds_its_caller(&frame)? {
            return Ok(true);
        }
        entry = entry.getattr("tb_next")?;
    }
    Ok(false)
}

/// The code object of each: that of a function or method, a `partial`'s function, or an object's `__call__`.
fn installed_handlers(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let handler_of = py.import("_signal")?.getattr("getsignal")?;
    let code_of = |signal: c_int| {
        let handler = handler_of.call1((signal,)).ok()?;
        let function = handler.getattr("func").unwrap_or(handler);
        function.getattr("__code__").or_else(|_| function.getattr("__call__")?.getattr("__code__")).ok()
    };
    Ok((1..=libc::SIGRTMAX()).filter_map(code_of).collect())
}

/// A handler is given a signal's number and the frame that it interrupts, by name or as `*args`.
fn holds_its_caller(frame: &Bound<'_, PyAny>) -> PyResult<bool> {
    let caller = frame.getattr("f_back")?;
    let locals = frame.py().get_type::<PyDict>().call1((frame.getattr("f_locals")?,))?.cast_into::<PyDict>()?;
    let mut values = Vec::new();
    for value in locals.values() {
        match value.cast_into::<PyTuple>() {
            Ok(arguments) => values.extend(arguments),
            Err(other) => values.push(other.into_inner()),
        }
    }
    let is_call = |pair: &[Bound<'_, PyAny>]| pair[0].is_exact_instance_of::<PyInt>() && pair[1].is(&caller);
    Ok(!caller.is_none() && values.windows(2).any(is_call))
}

/// Has `interruption` raised by the next Python code of this thread, for a caller that cannot return an error.
pub fn raise_later(py: Python<'_>, interruption: PyErr) {
    extern "C" fn raise(boxed: *mut c_void) -> c_int {
        // SAFETY: Python makes a pending call once, with the GIL held, and with the box that it was given below.
        unsafe { Box::from_raw(boxed.cast::<PyErr>()).restore(Python::assume_attached()) };
        -1
    }
    // SAFETY: the GIL is held, and Python takes a reference of its own to the type.
    unsafe {
        let is_main = libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid());
        let kind = interruption.get_type(py);
        // Pending calls run on the main thread. Another can only have been interrupted by a type, as it is here.
        if !is_main || ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(interruption)).cast()) != 0 {
            ffi::PyThreadState_SetAsyncExc(libc::pthread_self() as _, kind.as_ptr());
        }
    }
}

pub trait Interruptible<T> {
    /// Drops an error, as `ok` does, except that an interruption goes on to the job.
    fn or_pass_on(self) -> Option<T>;
}

impl<T> Interruptible<T> for PyResult<T> {
    #[inline]
    fn or_pass_on(self) -> Option<T> {
        self.map_err(pass_on).ok()
    }
}

#[cold]
fn pass_on(error: PyErr) {
    Python::attach(|py| {
        if interrupts(py, &error) {
            raise_later(py, error);
        }
    });
}
