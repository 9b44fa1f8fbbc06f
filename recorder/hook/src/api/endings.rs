//! How the recording ends.

use commtrace_recorder::signals;
use commtrace_schemas::{End, EndState};
use pyo3::prelude::*;

use super::record;

#[derive(FromPyObject)]
pub struct Failure {
    exception: Option<String>,
    /// File, line and function, innermost first.
    traceback: Vec<(String, Option<u32>, String)>,
    signal: Option<i32>,
    exit_code: Option<i32>,
}

impl Failure {
    fn into_end(self) -> End {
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
}

#[pyfunction]
pub fn intercept_signal(signal: i32) {
    signals::intercept(signal);
}
