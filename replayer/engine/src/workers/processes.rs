//! The workers of one node: starts them, passes on what they say, and takes them down again.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use commtrace_schemas::folder::shard_paths;
use commtrace_schemas::shard::Header;
use parking_lot::Mutex;

use super::orders::ABORT_GRACE;
use super::{Tools, environment};
use crate::cluster::Outbox;
use crate::protocol::{self, Event, Ids, Order, Pulse, Report, WorkerEnv};
use crate::torch::{self, Python};
use crate::{Ending, Error, WORKER_FLAG};

/// A process that is stuck in a driver outlives SIGKILL, and is left behind after this long.
const KILL_GRACE: Duration = Duration::from_secs(30);

pub(super) struct Workers<'a> {
    tools: &'a Tools,
    /// Found for the first worker.
    program: Option<Program>,
    /// Where the shards go.
    folder: &'a Path,
    events: Outbox<Event>,
    workers: Vec<Worker>,
    /// Set when the run begins.
    shards: Vec<PathBuf>,
    /// Once set, nothing more is passed on.
    is_muted: Arc<AtomicBool>,
}

/// What a worker is made of.
enum Program {
    /// This executable, and this NCCL.
    Nccl(PathBuf),
    Torch(Python),
}

impl Program {
    fn find(tools: &Tools, order: &Order) -> Result<Self, Error> {
        if let Some(torch) = &order.torch {
            if let Some(name) = torch.custom_ops.iter().find(|&name| !tools.custom_ops.contains_key(name)) {
                return Err(Error::Start(format!("it has no --custom-op for {name}; each process names its own code")));
            }
            return Python::find(tools.python.as_deref()).map(Self::Torch).map_err(Error::Start);
        }
        let library = commtrace_nccl_sys::locate(tools.nccl.as_deref())?.path();
        library.map(Self::Nccl).ok_or_else(|| Error::Start("NCCL's file has no name".to_owned()))
    }

    /// It lacks only its last argument, the folder for the shards.
    fn command(&self, tools: &Tools, is_local: bool) -> io::Result<Command> {
        Ok(match self {
            Self::Nccl(library) => {
                let mut command = Command::new(env::current_exe()?);
                command.arg(WORKER_FLAG).arg(library);
                command
            }
            Self::Torch(python) => python.worker(&tools.custom_ops, is_local),
        })
    }
}

struct Worker {
    child: Arc<Mutex<Child>>,
    socket: UnixStream,
}

impl<'a> Workers<'a> {
    pub fn new(tools: &'a Tools, folder: &'a Path, events: Outbox<Event>) -> Self {
        Self { tools, program: None, folder, events, workers: Vec::new(), shards: Vec::new(), is_muted: Arc::default() }
    }

    pub fn start(&mut self, worker_env: &WorkerEnv, order: &Order) -> Result<(), Error> {
        let ranks: Vec<_> = order.scripts.iter().map(|script| script.program.rank).collect();
        let Some(&first) = ranks.first() else { return Ok(()) };
        let program = match &mut self.program {
            Some(program) => program,
            none => none.insert(Program::find(self.tools, order)?),
        };
        let mut start = || {
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = program.command(self.tools, worker_env.is_local)?;
            command.arg(self.folder).stdin(OwnedFd::from(theirs));
            // NCCL logs to standard output, which is for results. Ctrl-C is for this process, which then ends the rest.
            command.stdout(io::stderr()).process_group(0);
            environment::set(&mut command, &ranks, order.scripts[0].wiring.is_some(), worker_env);
            let (mut input, child) = (BufReader::new(socket.try_clone()?), Arc::new(Mutex::new(command.spawn()?)));
            drop(command); // it holds the worker's end of the socket
            self.workers.push(Worker { child: Arc::clone(&child), socket });
            let (events, is_muted, others) = (self.events.clone(), Arc::clone(&self.is_muted), ranks.len() - 1);
            let pass_on = move |rank, report| {
                if !is_muted.load(Relaxed) {
                    events.send(Event::Report(rank, report));
                }
            };
            // Only a torch worker writes each call before it makes it.
            let shards = order.torch.is_some().then(|| self.folder.to_owned());
            thread::Builder::new().spawn(move || {
                while let Some((rank, report)) = protocol::receive(&mut input) {
                    pass_on(rank, report);
                }
                let (status, words) = last_words(&child, others);
                let crashed = shards.filter(|_| status.is_some_and(|status| !status.success()));
                let op = crashed.and_then(|folder| torch::op_in_flight(&folder, first)).map(|op| op + ": ");
                pass_on(first, Report::Ended(Ending::Failed(op.unwrap_or_default() + &words)));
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

    /// Says whether a soak has another round.
    pub fn next(&self, goes_on: bool) {
        self.workers.iter().for_each(|worker| drop(protocol::send(&worker.socket, &goes_on)));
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

    /// Stops them, with no event that could be taken for one of the next run.
    pub fn discard(self) {
        self.is_muted.store(true, Relaxed);
    }
}

impl Drop for Workers<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

fn end(child: &Mutex<Child>) -> io::Result<ExitStatus> {
    child.lock().kill()?;
    let deadline = Instant::now() + KILL_GRACE;
    while Instant::now() < deadline {
        if let Some(status) = child.lock().try_wait()? {
            return Ok(status);
        }
        thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other("it does not die, as when a driver hangs"))
}

/// How a worker ended, which ran one rank and so many others, and what to say of it.
fn last_words(child: &Mutex<Child>, others: usize) -> (Option<ExitStatus>, String) {
    let ended = end(child);
    let status = ended.as_ref().map_or_else(|error| error.to_string(), |status| status.to_string());
    let words = match others {
        0 => format!("its process ended ({status})"),
        _ => format!("the process that it shares with {others} more ended ({status}); try --share-gpu processes"),
    };
    (ended.ok(), words)
}
