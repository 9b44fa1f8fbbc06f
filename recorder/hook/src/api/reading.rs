//! Reading a trace, for `commtrace.load`.

mod objects;
mod rows;
mod slots;

use std::path::PathBuf;

use commtrace_schemas::{Entry, Error, PgId, Rank, Trace, jsonl};
use objects::Objects;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyModule};
use rows::Rows;
use rustc_hash::FxHashSet;

/// A rank's records, which are kept small until someone asks for them.
#[pyclass(frozen, module = "commtrace._native")]
pub struct Records {
    rank: Rank,
    rows: Rows,
}

#[pymethods]
impl Records {
    /// All of them, or those of one type, as JSON Lines.
    fn json_lines(&self, py: Python<'_>, event: Option<&str>) -> PyResult<Vec<u8>> {
        let mut lines = Vec::new();
        py.detach(|| jsonl::write_entries(Some(self.rank), self.rows.entries(event), &mut lines))?;
        Ok(lines)
    }
}

/// A rank's ops, its waits, its `end` record as JSON, and all its records.
type RankParts<'py> = (Bound<'py, PyList>, Bound<'py, PyList>, Vec<u8>, Records);

/// The world's records as JSON Lines, the ranks, and what was wrong with the trace as a whole.
///
/// `types` is the module that defines `Op`, `Wait`, `Key` and `Frame`.
#[pyfunction]
pub fn read_trace<'py>(
    path: PathBuf,
    world: Option<String>,
    types: &Bound<'py, PyModule>,
) -> PyResult<(Vec<u8>, Vec<RankParts<'py>>, Vec<String>)> {
    let py = types.py();
    let trace = py.detach(|| Trace::open(&path, world.as_deref())).map_err(|error| match &error {
        Error::Read { cause, .. } => std::io::Error::new(cause.kind(), error.to_string()).into(),
        _ => PyValueError::new_err(error.to_string()),
    })?;
    let mut lines = Vec::new();
    jsonl::write_entries(None, trace.world_entries(), &mut lines)?;
    let direct = trace.groups.iter().filter(|group| group.comm_id.as_ref().is_some_and(|id| !id.is_empty()));
    let direct: FxHashSet<PgId> = direct.map(|group| group.pg_id).collect();
    let mut objects = Objects::new(types)?;
    let ranks = trace.ranks().map(|rank| {
        py.check_signals()?;
        let (rows, calls) = py.detach(|| rows::read(&trace, rank, &direct));
        let (ops, waits) = objects.of_rank(rank, &rows, &calls)?;
        let mut end = Vec::new();
        jsonl::write_entries(None, calls.end.map(Entry::untimed), &mut end)?;
        Ok((ops, waits, end, Records { rank, rows }))
    });
    Ok((lines, ranks.collect::<PyResult<_>>()?, trace.warnings))
}
