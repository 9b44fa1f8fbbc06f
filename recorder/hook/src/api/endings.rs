//! How the recording ends.

use commtrace_recorder::{OsThread, signals};
use commtrace_schemas::{End, EndState};
use pyo3::prelude::*;

use super::record;
use crate::handled;
use crate::session::Session;

#[derive(FromPyObject)]
pub struct Failure {
    exception: Option<String>,
    /// File, line and function, innermost first.
    traceback: Vec<(String, Option<u32>, String)>,
    signal: Option<i32>,
    exit_code: Option<i32>,
}

impl Failure {
    pub(super) fn into_end(self) -> End {
        let Self { exception, traceback, signal, exit_code } = self;
        let frame = |(file, line, function)| crate::stacks::frame(file, line, function);
        let traceback = traceback.into_iter().map(frame).collect();
        End { exception, traceback, signal, exit_code, ..End::new(EndState::Died) }
    }
}

#[pyfunction]
pub fn dying(failure: Failure) {
    record(|session| session.recorder.dying(failure.into_end()));
}

#[pyfunction]
pub fn suspect(failure: Failure) {
    record(|session| session.recorder.suspect(failure.into_end()));
}

/// The job may catch it, and go on without the group.
#[pyfunction]
pub fn creation_failed(error: Bound<'_, PyAny>) {
    record(|session| session.recorder.handling(handled::describe(session.thread().id, Some(&error))));
    handled::forget();
}

/// Of the calling thread.
#[pyfunction]
pub fn has_issued_ops() -> bool {
    Session::with(|session| session.recorder.issuer(OsThread::current())).is_some()
}

/// The calling thread has come to its end, or to that of a task that has failed.
#[pyfunction]
pub fn thread_ended(error: Option<Bound<'_, PyAny>>) {
    Session::with(|session| {
        let thread = session.recorder.issuer(OsThread::current())?;
        session.recorder.thread_ended(handled::describe(thread, error.as_ref()));
        handled::forget();
        Some(())
    });
}

/// Lets go of the device and the interpreter, ahead of the end.
#[pyfunction]
pub fn wind_down(py: Python<'_>, failed: bool) {
    py.detach(|| {
        record(|session| {
            session.recorder.flush_device(failed);
            session.stacks.close();
        });
    });
}

#[pyfunction]
pub fn exit(status: i32) {
    record(|session| session.recorder.exit(status));
    // Direct NCCL calls can have recordings of their own.
    commtrace_recorder::Recorder::exit_all(status);
}

#[pyfunction]
pub fn finish(py: Python<'_>, failure: Option<Failure>) {
    let end = failure.map_or(End::new(EndState::Finished), Failure::into_end);
    py.detach(|| record(|session| session.recorder.finish(end)));
    crate::torch_abi::gpu::untrace();
}

#[pyfunction]
pub fn intercept_signal(signal: i32) {
    signals::intercept(signal);
}
