//! One rank of a worker, from its first communicator to its last op.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Barrier;
use std::thread;

use commtrace_model::LaneId;
use commtrace_nccl_sys::Nccl;
use commtrace_schemas::Process;

use super::cuda::{Context, Result};
use super::gpu::Gpu;
use crate::executor::{Backend, Executor, Flow};
use crate::journal::Journal;
use crate::protocol::Report;
use crate::script::Script;
use crate::wiring::Wiring;
use crate::workers::environment;
use crate::{Ending, Error, RunConfig};

/// Room for the calls and returns between two polls, at the rate that NCCL takes them.
const BACKLOG: usize = 8192;

/// `library` is the file that `nccl` came from.
pub(super) fn journal<'a>(
    script: &'a Script,
    config: RunConfig,
    context: &Context,
    nccl: &Nccl,
    library: &Path,
    folder: &Path,
) -> Result<Journal<'a>> {
    let (device, cuda) = context.describe()?;
    let process = Process {
        versions: BTreeMap::from([("nccl".to_owned(), nccl.version()), ("cuda".to_owned(), cuda)]).into(),
        library: Some(library.display().to_string()),
        settings: environment::in_effect().into(),
        ..Process::default()
    };
    Journal::create(folder, script, config, process, device, BACKLOG)
        .map_err(|error| Error::records(folder)(error).to_string())
}

pub(super) struct Runner<'a> {
    pub context: Context,
    pub script: &'a Script,
    pub journal: &'a Journal<'a>,
    pub gpu: Gpu<'a>,
    pub config: RunConfig,
    pub tell: &'a (dyn Fn(Report) + Sync),
}

impl<'a> Runner<'a> {
    /// `together` is for all the worker's ranks.
    pub fn run(&self, together: &Barrier) {
        self.journal.moved();
        let wire = || self.script.wiring.iter().try_for_each(|wiring| self.wire(wiring, together));
        if let Err(ending) = self.bind().and_then(|()| wire()) {
            return self.end(ending);
        }
        thread::scope(|scope| {
            for lane in (1..self.script.program.lanes.len()).map(LaneId::new) {
                scope.spawn(move || self.run_lane(lane));
            }
            self.run_lane(LaneId(0));
        });
    }

    /// Writes what has happened since the last time, and says whether the device is still worth asking.
    pub fn poll(&self, is_healthy: bool) -> bool {
        self.journal.flush();
        self.journal.beat();
        let ask = || self.gpu.report().and_then(|()| self.gpu.health());
        is_healthy && ask().map_err(|error| self.end(Ending::Failed(error))).is_ok()
    }

    /// Creates and connects everything. NCCL frees memory as it creates a communicator, which waits for the kernels of
    /// all ranks in the process, so none may run one before all are through.
    fn wire(&self, wiring: &Wiring, together: &Barrier) -> Flow {
        let executor = self.executor();
        wiring.keys().try_for_each(|&comm| executor.start_up(comm, || self.gpu.connect(comm)))?;
        together.wait();
        for (&comm, peers) in wiring.iter().filter(|(_, peers)| !peers.is_empty()) {
            let open = |(&peer, &ways)| self.gpu.open(comm, peer, ways).map(|()| self.journal.moved());
            executor.start_up(comm, || peers.iter().try_for_each(open).map_err(Ending::Failed))?;
        }
        together.wait();
        Ok(())
    }

    fn run_lane(&self, lane: LaneId) {
        match self.bind().and_then(|()| self.executor().run_lane(lane)) {
            Ok(()) if lane != LaneId(0) => {}
            Ok(()) => self.end(Ending::Completed),
            // Other ranks may still be moving, so the supervisor says when the run is hung.
            Err(Ending::Hung) => {}
            Err(ending) => self.end(ending),
        }
    }

    fn bind(&self) -> Flow {
        self.context.bind().map_err(Ending::Failed)
    }

    fn executor(&self) -> Executor<'_, Gpu<'a>> {
        Executor { script: self.script, journal: self.journal, backend: &self.gpu, config: self.config }
    }

    fn end(&self, ending: Ending) {
        self.journal.flush();
        (self.tell)(Report::Ended(ending));
    }
}
