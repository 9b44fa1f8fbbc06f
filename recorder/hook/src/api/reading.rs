//! Reading a trace, for `commtrace.load`.

use std::path::PathBuf;

use commtrace_schemas::{Error, Trace, jsonl};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// A trace in its JSON Lines form, and what was wrong with it as a whole.
#[pyfunction]
pub fn read_trace(py: Python<'_>, path: PathBuf, world: Option<String>) -> PyResult<(Vec<u8>, Vec<String>)> {
    py.detach(|| {
        let trace = Trace::open(&path, world.as_deref()).map_err(|error| match &error {
            Error::Read { cause, .. } => std::io::Error::new(cause.kind(), error.to_string()).into(),
            _ => PyValueError::new_err(error.to_string()),
        })?;
        let mut lines = Vec::new();
        jsonl::write(&trace, &mut lines)?;
        Ok((lines, trace.warnings))
    })
}
