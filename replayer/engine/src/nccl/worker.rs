//! The process that runs one rank, or several that share a GPU.

use std::env;
use std::io::{BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use commtrace_nccl_sys::Nccl;
use commtrace_schemas::Rank;
use parking_lot::Mutex;

use super::communicator::Communicator;
use super::cuda::{Context, Result};
use super::environment::{HOST_ID, host_id};
use super::gpu::Gpu;
use super::rank::{Runner, journal};
use crate::Ending;
use crate::protocol::{self, Ids, Order, Report};

/// An executable that uses the `nccl` backend must call [`run_worker`] when this is its first argument. The next two
/// are NCCL's file and the folder for the shards.
pub const WORKER_FLAG: &str = "--replay-worker";

/// How often completions are read from the device, and calls are written.
const POLL: Duration = Duration::from_millis(10);
/// How long aborting the communicators may take. Exiting frees the GPU in any case.
pub(super) const ABORT_GRACE: Duration = Duration::from_secs(3);

pub fn run_worker() -> ! {
    let Ok([library, folder]) = <[_; 2]>::try_from(Vec::from_iter(env::args_os().skip(2).map(PathBuf::from))) else {
        exit(1)
    };
    let Ok(socket) = std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else { exit(1) };
    let mut input = BufReader::new(&socket);
    let Some(order) = protocol::receive::<Order>(&mut input) else { exit(1) };
    let output = Mutex::new(&socket);
    // If the agent has gone, the listener below ends this process.
    let report = |rank: Rank, report: Report| drop(protocol::send(*output.lock(), &(rank, report)));
    let (sender, orders) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            protocol::receive::<Ids>(&mut input).map(|ids| sender.send(ids));
            let _ = input.read(&mut [0]);
            drop(sender);
            thread::sleep(ABORT_GRACE);
            exit(1)
        });
        let Err(error) = run(&order, &library, &folder, &orders, &report);
        report(order.scripts[0].program.rank, Report::Ended(Ending::Failed(error)));
        exit(1)
    })
}

/// Returns only if the ranks cannot start. `orders` brings the ids, and closes when the ranks are to stop.
fn run(
    order: &Order,
    library: &Path,
    folder: &Path,
    orders: &Receiver<Ids>,
    report: &(dyn Fn(Rank, Report) + Sync),
) -> Result<std::convert::Infallible> {
    let (scripts, context, ids) = (&order.scripts, Context::open(order.gpu)?, OnceLock::new());
    let ranks: Vec<_> = scripts.iter().map(|script| script.program.rank).collect();
    let libraries = load(library, &ranks)?;
    let journals = scripts.iter().map(|script| journal(script, &context, &libraries[0], library, folder));
    let journals = journals.collect::<Result<Vec<_>>>()?;
    let tellers: Vec<_> = ranks.iter().map(|&rank| move |said| report(rank, said)).collect();
    let mut runners = Vec::new();
    for (((script, nccl), journal), tell) in scripts.iter().zip(&libraries).zip(&journals).zip(&tellers) {
        let gpu = Gpu::new(&context, nccl, script, journal, order.settings, &ids, tell)?;
        runners.push(Runner { context, script, journal, gpu, rounds: order.settings.rounds, tell });
    }
    let made = order.leads.iter().map(|&comm| Ok((comm, Communicator::new_id(&libraries[0])?)));
    report(ranks[0], Report::Ready(made.collect::<Result<_>>()?));
    let Ok(given) = orders.recv() else { exit(0) };
    ids.get_or_init(|| given);

    let together = Barrier::new(runners.len());
    thread::scope(|scope| {
        for runner in &runners {
            scope.spawn(|| runner.run(&together));
        }
        let mut healthy = vec![true; runners.len()];
        while orders.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
            runners.iter().zip(&mut healthy).for_each(|(runner, healthy)| *healthy = runner.poll(*healthy));
        }
        journals.iter().for_each(|journal| journal.interrupt());
        // All at once: an abort waits for the device, where another rank's kernel may be spinning.
        thread::scope(|scope| runners.iter().for_each(|runner| drop(scope.spawn(|| runner.gpu.abort()))));
        exit(0)
    })
}

/// An NCCL for each rank. Each reads the name of its host once, when it first creates a communicator.
fn load(path: &Path, ranks: &[Rank]) -> Result<Vec<Nccl>> {
    let copies = thread::scope(|scope| {
        let threads: Vec<_> = ranks[1..].iter().map(|_| scope.spawn(|| Nccl::load_private(path))).collect();
        let copies = threads.into_iter().map(|thread| thread.join().expect("loading does not panic"));
        [Nccl::load(path)].into_iter().chain(copies).collect::<std::result::Result<Vec<_>, _>>()
    });
    let copies = copies.map_err(|error| error.to_string())?;
    thread::scope(|scope| {
        for (nccl, &rank) in copies.iter().zip(ranks).filter(|_| ranks.len() > 1) {
            // SAFETY: the variable is set already, so only a pointer to its value changes, and glibc never frees the old one.
            unsafe { env::set_var(HOST_ID, host_id(rank)) };
            let alone = Communicator::create(nccl, &Communicator::new_id(nccl)?, 1, 0, None, std::iter::empty())?;
            // SAFETY: it is not used again. This takes half a second, so the next copy does not wait for it.
            scope.spawn(move || unsafe { alone.abort() });
        }
        Result::Ok(())
    })?;
    Ok(copies)
}

/// Exits without running CUDA's and NCCL's exit handlers, which may wait for threads that never return.
fn exit(code: i32) -> ! {
    // SAFETY: both can be called at any time. The flush is for NCCL's own log.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(code)
    }
}
