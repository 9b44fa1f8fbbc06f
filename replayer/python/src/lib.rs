//! `commtrace._engine`: runs the engine inside a worker of `replay --backend torch`, and carries its calls to
//! `commtrace._replay`. It is apart from the recorder's module, which every recorded process maps.

use std::path::PathBuf;

use commtrace_engine::torch::{self, Bridge};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

#[pymodule]
mod _engine {
    #[pymodule_export]
    use super::run_worker;
}

/// Obeys the order on standard input, and then ends the process. `open_rank` makes the rank's object from its brief.
#[pyfunction]
fn run_worker(py: Python<'_>, folder: PathBuf, open_rank: Py<PyAny>) {
    py.detach(|| torch::run_worker(&folder, |brief| in_python(|py| open_rank.call1(py, (brief,))).map(Rank)))
}

struct Rank(Py<PyAny>);

impl Bridge for Rank {
    fn call(&self, method: &str, arguments: &[u64]) -> Result<Option<u64>, String> {
        in_python(|py| self.0.call_method1(py, method, PyTuple::new(py, arguments)?)?.extract(py))
    }

    fn ask(&self, method: &str, question: &str) -> Result<String, String> {
        in_python(|py| self.0.call_method1(py, method, (question,))?.extract(py))
    }

    fn attached(&self, body: Box<dyn FnOnce() + Send + '_>) {
        Python::attach(|py| py.detach(body));
    }
}

/// torch raises a library's errors as `RuntimeError`. Any other exception keeps its type's name.
fn in_python<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
    Python::attach(|py| {
        body(py).map_err(|error| {
            let is_plain = error.is_instance_of::<PyRuntimeError>(py);
            let text = if is_plain { error.value(py).to_string() } else { error.to_string() };
            text.split_whitespace().collect::<Vec<_>>().join(" ")
        })
    })
}
