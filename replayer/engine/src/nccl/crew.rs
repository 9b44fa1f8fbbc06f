//! The workers of one node: starts them, passes on what they say, and takes them down again.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use commtrace_schemas::folder::shard_paths;
use commtrace_schemas::shard::Header;
use parking_lot::Mutex;

use super::environment;
use super::worker::{ABORT_GRACE, WORKER_FLAG};
use crate::cluster::Outbox;
use crate::protocol::{self, Event, Ids, Order, Pulse, Report, Surroundings};
use crate::{Ending, Error};

pub(super) struct Crew<'a> {
    library: PathBuf,
    /// Where the shards go.
    folder: &'a Path,
    events: Outbox<Event>,
    workers: Vec<Worker>,
    /// Set when the run begins.
    shards: Vec<PathBuf>,
}

struct Worker {
    child: Arc<Mutex<Child>>,
    socket: UnixStream,
}

impl<'a> Crew<'a> {
    /// `library` is the NCCL that the user chose, if any.
    pub fn new(library: Option<&Path>, folder: &'a Path, events: Outbox<Event>) -> Result<Self, Error> {
        let library = commtrace_nccl_sys::locate(library)?.path();
        let library = library.ok_or_else(|| Error::Start("NCCL's file has no name".to_owned()))?;
        Ok(Self { library, folder, events, workers: Vec::new(), shards: Vec::new() })
    }

    pub fn start(&mut self, surroundings: &Surroundings, order: &Order) -> Result<(), Error> {
        let ranks: Vec<_> = order.scripts.iter().map(|script| script.program.rank).collect();
        let Some(&first) = ranks.first() else { return Ok(()) };
        let mut start = || {
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = Command::new(env::current_exe()?);
            command.arg(WORKER_FLAG).arg(&self.library).arg(self.folder).stdin(OwnedFd::from(theirs));
            // NCCL logs to standard output, which is for results. Ctrl-C is for this process, which then ends the rest.
            command.stdout(io::stderr()).process_group(0);
            environment::set(&mut command, &ranks, order.scripts[0].wiring.is_some(), surroundings);
            let (mut input, child) = (BufReader::new(socket.try_clone()?), Arc::new(Mutex::new(command.spawn()?)));
            drop(command); // it holds the worker's end of the socket
            self.workers.push(Worker { child: Arc::clone(&child), socket });
            let (events, others) = (self.events.clone(), ranks.len() - 1);
            thread::Builder::new().spawn(move || {
                while let Some((rank, report)) = protocol::receive(&mut input) {
                    events.send(Event::Report(rank, report));
                }
                events.send(Event::Report(first, Report::Ended(Ending::Failed(last_words(&child, others)))));
            })?;
            protocol::send(&self.workers[self.workers.len() - 1].socket, order)
        };
        start().map_err(|error| Error::Start(format!("cannot start a process for rank {first}: {error}")))
    }

    /// Lets the workers run. One that has gone has said so.
    pub fn go(&mut self, ids: &Ids) -> Result<(), Error> {
        self.shards = shard_paths(self.folder)?;
        self.workers.iter().for_each(|worker| drop(protocol::send(&worker.socket, ids)));
        Ok(())
    }

    pub fn pulse(&self) -> Result<Pulse, Error> {
        self.shards.iter().try_fold(Pulse::default(), |sum, path| {
            let status = Header::read(path)?.status;
            let moves = sum.moves.wrapping_add(status.stuck_since_ns.unwrap_or(0));
            Ok(Pulse { ops_completed: sum.ops_completed + status.progress, moves })
        })
    }

    /// Tells each worker to abort its communicators and exit, and kills those that do not.
    pub fn stop(&mut self) {
        for worker in &self.workers {
            let _ = worker.socket.shutdown(Shutdown::Write);
        }
        let deadline = Instant::now() + ABORT_GRACE + Duration::from_secs(1);
        for Worker { child, .. } in self.workers.drain(..) {
            while matches!(child.lock().try_wait(), Ok(None)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
            let _ = end(&child);
        }
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

fn end(child: &Mutex<Child>) -> io::Result<std::process::ExitStatus> {
    let mut child = child.lock();
    child.kill().and_then(|()| child.wait())
}

/// Why a worker has gone, which ran one rank and so many others.
fn last_words(child: &Mutex<Child>, others: usize) -> String {
    let status = end(child).map_or_else(|error| error.to_string(), |status| status.to_string());
    match others {
        0 => format!("its process ended ({status})"),
        _ => format!("the process that it shares with {others} more ended ({status}); try --share-gpu processes"),
    }
}
