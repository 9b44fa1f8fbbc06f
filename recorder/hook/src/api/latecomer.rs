//! A shard for a rank that has not come to `init_process_group` while others wait there. It says where the rank is.

use std::path::PathBuf;
use std::sync::OnceLock;

use commtrace_recorder::environment;
use commtrace_schemas::folder::{Awaiting, awaiting};
use commtrace_schemas::shard::{self, ShardWriter, file_name, now_ns};
use commtrace_schemas::{End, EndState, Process, Rank, Record, Run, Stall, ThreadId, ThreadStack};
use pyo3::prelude::*;

use super::endings::Failure;
use super::setup::parse;
use crate::stacks::{find_torch, frames_from};

#[pyclass(frozen, module = "commtrace._native")]
pub struct Latecomer {
    folder: PathBuf,
    since_ns: u64,
    written: OnceLock<PathBuf>,
}

#[pymethods]
impl Latecomer {
    #[new]
    fn new(folder: PathBuf) -> Self {
        Self { folder, since_ns: now_ns(), written: OnceLock::new() }
    }

    /// Writes the shard anew if a world waits for the rank, which is at `frame` or has died of `failure`. Returns whether
    /// this process can still be that rank.
    fn report(
        &self,
        frame: Bound<'_, PyAny>,
        seat: (u32, u32, u32),
        process: &str,
        failure: Option<Failure>,
    ) -> PyResult<bool> {
        let (py, process, job_id) = (frame.py(), parse::<Process>(process)?, environment::job_id());
        let (rank, world_size, attempt) = seat;
        find_torch(py);
        let main = ThreadStack { frames: frames_from(frame)?, thread: Some(ThreadId(0)), name: None };
        let stall = Stall { since_ns: self.since_ns, threads: vec![main].into(), early: false };
        let records = match failure {
            Some(failure) => vec![Record::from(process), failure.into_end().into()],
            None => vec![process.into(), stall.into(), End::new(EndState::Stalled).into()],
        };
        let is_own = |run: &Run| (run.world_size, run.attempt, &run.job_id) == (world_size, attempt, &job_id);
        py.detach(|| match awaiting(&self.folder, Rank(rank), is_own) {
            Awaiting::World(run) => Ok(self.write(&run, Rank(rank), &records).is_ok()),
            found => Ok(matches!(found, Awaiting::Nobody)),
        })
    }

    /// Removes the shard, if there is one.
    fn withdraw(&self, py: Python<'_>) {
        if let Some(path) = self.written.get() {
            py.detach(|| drop(std::fs::remove_file(path)));
        }
    }
}

impl Latecomer {
    /// Its name is not the one that the rank's own shard will take, and it is whole whenever it is there.
    fn write(&self, run: &Run, rank: Rank, records: &[Record]) -> std::io::Result<()> {
        let path = self.folder.join(file_name(run, rank).replace("-pid", "-late-pid"));
        let draft = path.with_extension("part");
        let mut writer = ShardWriter::create_at(draft.clone(), run, rank, shard::Bound::NONE)?;
        let written = records.iter().try_for_each(|record| writer.append(Some(now_ns()), record));
        written.and_then(|()| std::fs::rename(&draft, &path)).inspect_err(|_| drop(std::fs::remove_file(&draft)))?;
        self.written.get_or_init(|| path);
        Ok(())
    }
}
