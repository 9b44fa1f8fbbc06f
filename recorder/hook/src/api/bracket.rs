//! Brackets the wait for DDP's buckets, with which a backward pass ends.
//!
//! DDP waits for its futures in a callback that it queues with the autograd engine after its last bucket. A callback
//! that is queued at the first bucket runs before that one, and a callback queued from there runs after it.
//!
//! None of this is Python. That would give the job's signal handlers a turn in the middle of the pass, and one that
//! raised there would leave DDP unable to take another step.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use commtrace_recorder::WaitMode;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::record;
use crate::data::{Completion, InFlight};
use crate::interruptions::Interruptible;
use crate::session::{JobThread, Session};

struct Engine {
    queue_callback: Py<PyAny>,
    on_error: Py<PyAny>,
    enter: Py<PyAny>,
    leave: Py<PyAny>,
}

static ENGINE: OnceLock<Engine> = OnceLock::new();

thread_local! {
    /// The ops in the bracket that this thread is in, whose outputs are read when it is left.
    static UNREAD: RefCell<Vec<Arc<InFlight>>> = const { RefCell::new(Vec::new()) };
}

#[pyfunction]
pub fn use_autograd_engine(py: Python<'_>, queue_callback: Py<PyAny>, on_error: Py<PyAny>) -> PyResult<()> {
    let (enter, leave) = (wrap_pyfunction!(enter, py)?.into(), wrap_pyfunction!(leave, py)?.into());
    ENGINE.get_or_init(|| Engine { queue_callback, on_error, enter, leave });
    Ok(())
}

/// Asks for the bracket, at the end of the running pass.
pub fn request() {
    Python::try_attach(|py| queue(py, |engine| &engine.enter));
}

fn queue(py: Python<'_>, callback: fn(&Engine) -> &Py<PyAny>) {
    // A RuntimeError says that the engine is not running after all.
    if let Some(engine) = ENGINE.get()
        && let Err(error) = engine.queue_callback.call1(py, (callback(engine),))
        && !error.is_instance_of::<PyRuntimeError>(py)
    {
        engine.on_error.call1(py, (error,)).or_pass_on();
    }
}

/// What torch does in this wait is not hidden, as it is in a `Call`: other callbacks of the job's may run before it is
/// left.
#[pyfunction]
fn enter(py: Python<'_>) {
    Session::with(|session| {
        let JobThread { id, is_worker } = session.thread();
        let tickets = session.recorder.bracket(id, is_worker);
        let caller = session.caller(tickets.first()?.stream.map(|stream| stream.device));
        for (index, ticket) in tickets.iter().enumerate() {
            let mode = WaitMode { blocks: false, by_future: true, follows_wait: index > 0 };
            session.recorder.enter_wait(ticket, caller, mode);
        }
        if session.data.is_some() {
            UNREAD.set(session.take_from_backward(Some(&Vec::from_iter(tickets.iter().map(|ticket| ticket.key)))));
        }
        queue(py, |engine| &engine.leave);
        Some(())
    });
}

#[pyfunction]
fn leave() {
    record(|session| {
        session.recorder.leave(session.thread().id, false);
        UNREAD.take().iter().for_each(|op| session.complete_data(op, Completion::Future));
    });
}
