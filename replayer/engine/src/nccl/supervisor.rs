//! Starts a worker for each rank, watches their shards for progress, and takes them all down again.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use commtrace_schemas::folder::shard_paths;
use commtrace_schemas::shard::Header;

use super::protocol::{self, Ids, Order, Report};
use super::worker::{ABORT_GRACE, WORKER_FLAG};
use super::{Gpus, environment};
use crate::script::Scripts;
use crate::{Ending, Error, Settings, Snapshot, Watcher};

const POLL: Duration = Duration::from_millis(50);
/// How long a worker may take to open its GPU and allocate, unless the hang timeout is longer.
const START_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) fn run(
    gpus: &Gpus,
    library: Option<&Path>,
    scripts: &Scripts<'_>,
    settings: Settings,
    folder: &Path,
    watcher: &Watcher<'_>,
) -> Result<Snapshot, Error> {
    let library = commtrace_nccl_sys::locate(library)?
        .path()
        .ok_or_else(|| Error::Start("NCCL's file has no name".to_owned()))?;
    let (sender, reports) = mpsc::channel();
    let mut crew = Crew { workers: Vec::new(), reports };
    let (shared, mut led) = (scripts.iter().len() > gpus.count, BTreeSet::new());
    let cannot_start =
        |rank: usize| move |error| Error::Start(format!("cannot start a process for rank {rank}: {error}"));
    for rank in 0..scripts.iter().len() {
        crew.workers
            .push(Worker::start(rank, shared, scripts.tuning(rank), sender.clone()).map_err(cannot_start(rank))?);
    }
    let mut silence_ns = 0;
    for (rank, script) in scripts.iter().enumerate() {
        silence_ns = script.longest_compute_ns().max(silence_ns);
        let leads = script.comms.keys().copied().filter(|&comm| led.insert(comm)).collect();
        let order = Order {
            script,
            settings,
            gpu: rank % gpus.count,
            library: library.clone(),
            folder: folder.to_owned(),
            leads,
        };
        protocol::send(&crew.workers[rank].socket, &order).map_err(cannot_start(rank))?;
    }
    let ids = crew.gather_ids(START_TIMEOUT.max(settings.hang_timeout), watcher)?;
    for (rank, worker) in crew.workers.iter().enumerate() {
        protocol::send(&worker.socket, &ids).map_err(cannot_start(rank))?;
    }
    let ending = crew.watch(folder, settings.hang_timeout.saturating_add(Duration::from_nanos(silence_ns)), watcher)?;
    if ending == Ending::Cancelled {
        drop(crew); // each worker notes that it was interrupted
    }
    Snapshot::take(folder, ending)
}

struct Worker {
    child: Child,
    socket: UnixStream,
}

impl Worker {
    /// Each of its reports goes to `reports`, and then `None` when it has gone.
    fn start(
        rank: usize,
        shared: bool,
        tuning: BTreeMap<String, String>,
        reports: Sender<(usize, Option<Report>)>,
    ) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        // NCCL logs to standard output, which is for results. Ctrl-C is for the supervisor, which then ends the rest.
        command.arg(WORKER_FLAG).stdin(OwnedFd::from(theirs)).stdout(io::stderr()).process_group(0);
        environment::set(&mut command, rank, shared, tuning);
        let mut input = BufReader::new(socket.try_clone()?);
        thread::Builder::new().spawn(move || {
            while let Some(report) = protocol::receive(&mut input) {
                let _ = reports.send((rank, Some(report)));
            }
            reports.send((rank, None)).ok()
        })?;
        Ok(Self { child: command.spawn()?, socket })
    }
}

struct Crew {
    workers: Vec<Worker>,
    reports: Receiver<(usize, Option<Report>)>,
}

impl Crew {
    fn gather_ids(&mut self, timeout: Duration, watcher: &Watcher<'_>) -> Result<Ids, Error> {
        let (mut ids, mut missing, start) = (Ids::new(), BTreeSet::from_iter(0..self.workers.len()), Instant::now());
        while let Some(&first) = missing.first() {
            match self.next_report() {
                Some((rank, Report::Ready(made))) => {
                    ids.extend(made);
                    missing.remove(&rank);
                }
                Some((_, Report::Ended(Ending::Failed(error)))) => return Err(Error::Start(error)),
                _ if watcher.cancelled.load(Relaxed) => {
                    return Err(Error::Start("interrupted while starting".to_owned()));
                }
                _ if start.elapsed() > timeout => {
                    return Err(Error::Start(format!(
                        "rank {first} could not open its GPU within {timeout:?}; try nvidia-smi"
                    )));
                }
                _ => {}
            }
        }
        Ok(ids)
    }

    /// Waits for the run to end. It is hung when no rank has completed anything for `timeout`. Creating a communicator
    /// is slow on a large or busy machine, so once all its ranks have come, that gets as long as a worker's start does.
    fn watch(&mut self, folder: &Path, timeout: Duration, watcher: &Watcher<'_>) -> Result<Ending, Error> {
        let (shards, mut running) = (shard_paths(folder)?, self.workers.len());
        let (mut last_move, mut last_seen) = (None, Instant::now());
        // For each communicator, how many of its ranks have yet to begin creating it, and how many to finish.
        let mut creating = BTreeMap::new();
        while running > 0 {
            match self.next_report() {
                Some((_, Report::Ended(Ending::Completed))) => running -= 1,
                Some((_, Report::Ended(ending))) => return Ok(ending),
                Some((_, Report::Connecting(comm, ranks))) => creating.entry(comm).or_insert((ranks, ranks)).0 -= 1,
                Some((_, Report::Connected(comm))) => {
                    creating.entry(comm).and_modify(|(_, unfinished)| *unfinished -= 1);
                    last_seen = Instant::now(); // the longer limit ends here, and the rank's shard has yet to move
                }
                Some((rank, Report::Warning(text))) => (watcher.on_warning)(&format!("rank {rank}: {text}")),
                _ if watcher.cancelled.load(Relaxed) => return Ok(Ending::Cancelled),
                _ => {}
            }
            let statuses =
                shards.iter().map(|path| Ok(Header::read(path)?.status)).collect::<Result<Vec<_>, Error>>()?;
            (watcher.on_progress)(statuses.iter().map(|status| status.progress).sum());
            let moves =
                Some(statuses.iter().fold(0u64, |sum, status| sum.wrapping_add(status.stuck_since_ns.unwrap_or(0))));
            let is_creating = creating.values().any(|&(absent, unfinished)| absent == 0 && unfinished > 0);
            let timeout = if is_creating { timeout.max(START_TIMEOUT) } else { timeout };
            if moves != last_move {
                (last_move, last_seen) = (moves, Instant::now());
            } else if running > 0 && last_seen.elapsed() > timeout {
                return Ok(Ending::Hung);
            }
        }
        Ok(Ending::Completed)
    }

    /// The next report, if one comes soon. A failure names its rank, and a worker that has gone counts as one.
    fn next_report(&mut self) -> Option<(usize, Report)> {
        let (rank, report) = self.reports.recv_timeout(POLL).ok()?;
        let error = match report {
            Some(Report::Ended(Ending::Failed(error))) => error,
            Some(report) => return Some((rank, report)),
            None => {
                let child = &mut self.workers[rank].child;
                let status = child.kill().and_then(|()| child.wait());
                format!(
                    "its process ended ({})",
                    status.map_or_else(|error| error.to_string(), |status| status.to_string())
                )
            }
        };
        Some((rank, Report::Ended(Ending::Failed(format!("rank {rank}: {error}")))))
    }
}

impl Drop for Crew {
    /// Tells each worker to abort its communicators and exit, and kills those that do not.
    fn drop(&mut self) {
        for worker in &self.workers {
            let _ = worker.socket.shutdown(Shutdown::Write);
        }
        let deadline = Instant::now() + ABORT_GRACE + Duration::from_secs(1);
        for Worker { child, .. } in &mut self.workers {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
