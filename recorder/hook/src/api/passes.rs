//! Steps of a known kind, such as a server's forward passes, and the waits for work between them.

use commtrace_schemas::{GraphMode, Step, StepPhase, StepSource};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::calls::marker;
use super::record;

fn mark(source: StepSource, phase: Option<&str>, graph_mode: Option<&str>, tokens: Option<u64>) {
    let phase = phase.map(|word| StepPhase::from_name(word).unwrap_or_default());
    let graph_mode = graph_mode.map(|word| GraphMode::from_name(word).unwrap_or_default());
    let step = Step { source, phase, graph_mode, tokens, ..Step::default() };
    record(|session| session.recorder.mark(step, marker(session)));
}

/// Raises `ValueError` for a word that the format does not have.
#[pyfunction]
pub fn check_step(phase: Option<&str>, graph_mode: Option<&str>) -> PyResult<()> {
    let check = |name: &str, word: Option<&str>, words: &[&str]| match word {
        Some(word) if !words[1..].contains(&word) => {
            Err(PyValueError::new_err(format!("{name} must be one of {}, not {word:?}", words[1..].join(", "))))
        }
        _ => Ok(()),
    };
    check("phase", phase, StepPhase::WORDS).and(check("graph_mode", graph_mode, GraphMode::WORDS))
}

#[pyfunction]
#[pyo3(signature = (phase=None, graph_mode=None, tokens=None))]
pub fn step(phase: Option<&str>, graph_mode: Option<&str>, tokens: Option<u64>) {
    mark(StepSource::User, phase, graph_mode, tokens);
}

#[pyfunction]
pub fn begin_pass() {
    record(|session| session.recorder.begin_pass());
}

#[pyfunction]
pub fn end_pass(phase: &str, graph_mode: Option<&str>, tokens: Option<u64>) {
    mark(StepSource::Framework, Some(phase), graph_mode, tokens);
}

#[pyfunction]
pub fn enter_idle(what: &str) {
    record(|session| session.recorder.enter_idle(session.thread().id, what));
}

#[pyfunction]
pub fn leave_idle() {
    record(|session| session.recorder.leave_idle(session.thread().id));
}
