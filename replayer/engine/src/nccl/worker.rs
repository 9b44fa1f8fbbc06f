//! The process that runs one rank.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use commtrace_nccl_sys::Nccl;
use commtrace_plan::LaneId;
use commtrace_schemas::Process;
use parking_lot::Mutex;

use super::communicator::Communicator;
use super::cuda::{Context, Result};
use super::gpu::Gpu;
use super::protocol::{self, Ids, Order, Report};
use crate::executor::Executor;
use crate::journal::Journal;
use crate::{Ending, Error};

/// An executable that uses the `nccl` backend must call [`run_worker`] when this is its first argument.
pub const WORKER_FLAG: &str = "--replay-worker";

/// How often completions are read from the device, and calls are written.
const POLL: Duration = Duration::from_millis(10);
/// Room for the calls and returns of that long, at the rate that NCCL takes them.
const BACKLOG: usize = 8192;
/// How long aborting the communicators may take. Exiting frees the GPU in any case.
pub(super) const ABORT_GRACE: Duration = Duration::from_secs(3);

pub fn run_worker() -> ! {
    let Ok(socket) = std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else { exit(1) };
    let mut input = BufReader::new(&socket);
    let Some(order) = protocol::receive::<Order>(&mut input) else { exit(1) };
    let output = Mutex::new(&socket);
    // If the supervisor has gone, the listener below ends this process.
    let report = |report: Report| drop(protocol::send(*output.lock(), &report));
    let (sender, orders) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            protocol::receive::<Ids>(&mut input).map(|ids| sender.send(ids));
            let _ = input.read(&mut [0]);
            drop(sender);
            thread::sleep(ABORT_GRACE);
            exit(1)
        });
        if let Err(error) = run(&order, orders, &report) {
            report(Report::Ended(Ending::Failed(error)));
        }
        exit(1)
    })
}

/// Returns only if the rank cannot start. `orders` brings the ids, and closes when the rank is to stop.
fn run(order: &Order, orders: Receiver<Ids>, report: &(dyn Fn(Report) + Sync)) -> Result<()> {
    let (script, context) = (&order.script, Context::open(order.gpu)?);
    let nccl = Nccl::load(&order.library).map_err(|error| error.to_string())?;
    let (device, cuda) = context.describe()?;
    let process = Process {
        versions: BTreeMap::from([("nccl".to_owned(), nccl.version()), ("cuda".to_owned(), cuda)]),
        library: Some(order.library.display().to_string()),
        settings: super::environment::in_effect(),
        ..Process::default()
    };
    let journal = Journal::create(&order.folder, script, process, device, BACKLOG);
    let journal = journal.map_err(|error| Error::records(&order.folder)(error).to_string())?;
    let gpu = Gpu::new(&context, &nccl, script, &journal, order.settings, report)?;
    let ids = order.leads.iter().map(|&comm| Ok((comm, Communicator::new_id(&nccl)?)));
    report(Report::Ready(ids.collect::<Result<_>>()?));
    let Ok(ids) = orders.recv() else { exit(0) };
    gpu.ids.get_or_init(|| ids);
    journal.moved();

    let executor = Executor { script, journal: &journal, backend: &gpu, rounds: order.settings.rounds };
    let end = |ending| {
        journal.flush();
        report(Report::Ended(ending));
    };
    let run_lane = |lane| match context.bind().map_err(Ending::Failed).and_then(|()| executor.run_lane(lane)) {
        Ok(()) if lane != LaneId(0) => {}
        Ok(()) => end(Ending::Completed),
        // Other ranks may still be moving, so the supervisor says when the run is hung.
        Err(Ending::Hung) => {}
        Err(ending) => end(ending),
    };
    let (journal, gpu, end) = (&journal, &gpu, &end);
    thread::scope(|scope| {
        scope.spawn(move || {
            let fail = |error| end(Ending::Failed(error));
            let mut watching = context.bind().map_err(fail);
            while orders.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                journal.flush();
                journal.status.beat();
                watching = watching.and_then(|()| gpu.report().and_then(|()| gpu.health()).map_err(fail));
            }
            journal.interrupt();
            gpu.abort();
            exit(0)
        });
        for lane in (1..script.program.lanes.len()).map(LaneId::new) {
            scope.spawn(move || run_lane(lane));
        }
        run_lane(LaneId(0));
    });
    Ok(())
}

/// Exits without running CUDA's and NCCL's exit handlers, which may wait for threads that never return.
fn exit(code: i32) -> ! {
    // SAFETY: both can be called at any time. The flush is for NCCL's own log.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(code)
    }
}
