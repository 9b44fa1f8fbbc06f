//! Stacks by Python's own interface: the reference for the layout, and the fallback where that fails.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use commtrace_recorder::OsThread;
use commtrace_schemas::Frame;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::MAX_DEPTH;

const PATIENCE: Duration = Duration::from_millis(500);

pub fn this_thread(py: Python<'_>) -> PyResult<Vec<Frame>> {
    frames_from(py.import("sys")?.call_method0("_getframe")?)
}

pub fn frames_from(mut frame: Bound<'_, PyAny>) -> PyResult<Vec<Frame>> {
    let mut frames = Vec::new();
    while !frame.is_none() && frames.len() < MAX_DEPTH {
        frames.push(frame_at(&frame, &frame.getattr("f_lineno")?)?);
        frame = frame.getattr("f_back")?;
    }
    Ok(frames)
}

pub fn frame_at(frame: &Bound<'_, PyAny>, line: &Bound<'_, PyAny>) -> PyResult<Frame> {
    let code = frame.getattr("f_code")?;
    let text = |name| PyResult::Ok(code.getattr(name)?.cast::<PyString>()?.to_string_lossy().into_owned());
    Ok(super::frame(text("co_filename")?, line.extract().ok().filter(|&line| line > 0), text("co_name")?))
}

/// Gives nothing if the GIL cannot be had soon. At most one thread is ever left waiting for it.
pub fn all_threads() -> Vec<(OsThread, Vec<Frame>)> {
    static WAITING: AtomicBool = AtomicBool::new(false);
    let read = move |py: Python<'_>| -> PyResult<Vec<_>> {
        let frames = py.import("sys")?.call_method0("_current_frames")?.cast_into::<PyDict>()?;
        frames.iter().map(|(id, frame)| Ok((OsThread(id.extract()?), frames_from(frame)?))).collect()
    };
    let (sender, receiver) = mpsc::channel();
    if !WAITING.swap(true, Relaxed) {
        let _ = std::thread::Builder::new().spawn(move || {
            let threads = Python::try_attach(|py| read(py).unwrap_or_default());
            WAITING.store(false, Relaxed);
            sender.send(threads)
        });
    }
    receiver.recv_timeout(PATIENCE).ok().flatten().unwrap_or_default()
}
