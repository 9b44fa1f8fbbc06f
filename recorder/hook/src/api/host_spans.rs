//! What the job does between its calls: garbage collections, waits for data and compilations.

use std::cell::Cell;

use commtrace_recorder::{OsThread, StackSource};
use commtrace_schemas::HostSpanKind;
use commtrace_schemas::shard::now_ns;
use pyo3::prelude::*;

use super::record;

/// Reading where a thread is takes up to a tenth of this.
const LEAST_PLACED_NS: u64 = 2_000_000;

fn write(kind: HostSpanKind, start_ns: u64) {
    record(|session| {
        let place = || session.stacks.reader.place(OsThread::current());
        session.recorder.host_span(kind, start_ns, |ns| if ns < LEAST_PLACED_NS { Vec::new() } else { place() });
    });
}

/// The time on the recorder's clock.
#[pyfunction]
pub fn clock_ns() -> u64 {
    now_ns()
}

/// For `gc.callbacks`. It has no Python frame, in which a signal handler's exception would be lost.
#[pyfunction]
pub fn collecting(phase: &str, _info: &Bound<'_, PyAny>) {
    thread_local!(static START_NS: Cell<Option<u64>> = const { Cell::new(None) });
    if let (Some(start_ns), "stop") = (START_NS.replace((phase == "start").then(now_ns)), phase) {
        write(HostSpanKind::Gc, start_ns);
    }
}

#[pyfunction]
pub fn waited_for_input(start_ns: u64) {
    write(HostSpanKind::Input, start_ns);
}

#[pyfunction]
pub fn compiled(start_ns: u64) {
    write(HostSpanKind::Compile, start_ns);
}
