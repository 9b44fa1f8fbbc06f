//! The process that runs one rank, or several that share a GPU.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Barrier, OnceLock};
use std::thread;

use commtrace_nccl_sys::{Config, Nccl};
use commtrace_schemas::Rank;

use super::communicator::Communicator;
use super::cuda::{Context, Result};
use super::gpu::{Answers, Gpu};
use super::rank::{Runner, journal};
use crate::protocol::{Ids, Order, Report};
use crate::workers::environment::{HOST_ID, host_id};
use crate::workers::orders::{Gate, POLL, Reporter, exit, obey};

/// An executable that uses the `nccl` backend must call [`run_worker`] when this is its first argument. The next two
/// are NCCL's file and the folder for the shards.
pub const WORKER_FLAG: &str = "--replay-worker";

pub fn run_worker() -> ! {
    let Ok([library, folder]) = <[_; 2]>::try_from(Vec::from_iter(env::args_os().skip(2).map(PathBuf::from))) else {
        exit(1)
    };
    obey(|order, orders, report, gate| run(&order, &library, &folder, orders, report, gate))
}

fn run(
    order: &Order,
    library: &Path,
    folder: &Path,
    orders: &Receiver<Ids>,
    report: Reporter<'_>,
    gate: &Gate,
) -> Result<std::convert::Infallible> {
    let (scripts, context, ids) = (&order.scripts, Context::open(order.gpu)?, OnceLock::new());
    let ranks: Vec<_> = scripts.iter().map(|script| script.program.rank).collect();
    let libraries = load(library, &ranks)?;
    let journals = scripts.iter().map(|script| journal(script, order.config, &context, &libraries[0], library, folder));
    let journals = journals.collect::<Result<Vec<_>>>()?;
    let tellers: Vec<_> = ranks.iter().map(|&rank| move |said| report(rank, said)).collect();
    let mut runners = Vec::new();
    for (((script, nccl), journal), tell) in scripts.iter().zip(&libraries).zip(&journals).zip(&tellers) {
        let gpu = Gpu::new(&context, nccl, script, journal, order, Answers { ids: &ids, gate }, tell)?;
        runners.push(Runner { context, script, journal, gpu, config: order.config, tell });
    }
    let made = order.leads.iter().map(|&root| Ok((root, Communicator::new_id(&libraries[0])?)));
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
            let alone =
                Communicator::create(nccl, &[&Communicator::new_id(nccl)?], 1, 0, Config::of(&BTreeMap::new()))?;
            // SAFETY: it is not used again. This takes half a second, so the next copy does not wait for it.
            scope.spawn(move || unsafe { alone.abort() });
        }
        Result::Ok(())
    })?;
    Ok(copies)
}
