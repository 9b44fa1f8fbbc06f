//! Queues for a library whose waits block the host, as gloo's do: each is a thread, which stands in for a stream.
//!
//! An op of an NCCL group starts when its queue and its communicator have come to it. An op of a gloo group starts when
//! the lane launches it, as it did in the job, so that gloo can run several at once; its queue only waits for it. That
//! does not do under `--verify`, since a queue's ops share their buffers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};

use commtrace_model::sim::connections::{PASSES, Turn, turns};
use commtrace_model::{CommId, LaunchId, MarkId, QueueId};
use commtrace_schemas::Group;
use commtrace_schemas::shard::now_ns;
use parking_lot::Mutex;

use super::bridge::Result;
use super::rank::{Queues, Shared};
use crate::executor::Flow;
use crate::lanes::Counter;
use crate::pause::Pacer;

pub(super) struct Threads<'a> {
    shared: &'a Shared<'a>,
    queues: Vec<(Sender<Task>, Progress)>,
    /// The launches of each communicator, and whether they start at once.
    comms: BTreeMap<CommId, (Progress, bool)>,
    /// A queue, and how many tasks it had been given.
    marks: Vec<Mutex<(QueueId, u64)>>,
}

#[derive(Default)]
struct Progress {
    given: AtomicU64,
    done: Counter,
}

pub(super) enum Task {
    /// `turn` is how many launches come before it on its communicator.
    Launch {
        id: LaunchId,
        round: u32,
        turn: u64,
        started_ns: Option<u64>,
    },
    Await(QueueId, u64),
    Compute(u64),
}

impl<'a> Threads<'a> {
    /// Also each queue's tasks, for [`Self::serve`].
    pub fn new(shared: &'a Shared<'a>) -> (Self, Vec<Receiver<Task>>) {
        let script = shared.script;
        let channels = (0..script.program.queues).map(|_| mpsc::channel());
        let (queues, tasks) = channels.map(|(sender, tasks)| ((sender, Progress::default()), tasks)).unzip();
        let at_once = |pg_id| shared.checks.is_none() && script.group(pg_id).is_some_and(Group::runs_on_host);
        let comms = script.comms.iter().map(|(&id, comm)| (id, (Progress::default(), at_once(comm.pg_id)))).collect();
        let marks = (0..script.program.marks).map(|_| Mutex::default()).collect();
        (Self { shared, queues, comms, marks }, tasks)
    }

    /// Is a queue's thread. It returns only with an error.
    pub fn serve(&self, queue: QueueId, tasks: Receiver<Task>) -> Flow {
        let (Shared { script, journal, .. }, mut free_ns) = (self.shared, 0);
        for (done, task) in (1..).zip(tasks) {
            match task {
                Task::Launch { id, round, turn, started_ns } => {
                    let (launches, _) = &self.comms[&script.program.launch(id).comm];
                    launches.done.wait_for(turn);
                    let run = || {
                        let ready_ns = started_ns.map_or_else(|| self.start(id), |at| Ok(at.max(free_ns)))?;
                        self.shared.on_form("finish", id)?;
                        free_ns = now_ns();
                        journal.done(id, round, free_ns, Some(free_ns.saturating_sub(ready_ns)));
                        Ok(())
                    };
                    self.shared.checked(id, round, run).map_err(|error| script.failure(id, round, &error))?;
                    launches.done.set(turn + 1);
                }
                Task::Await(other, tasks) => self.progress(other).done.wait_for(tasks),
                Task::Compute(ns) => {
                    let mut pacer = Pacer::default();
                    pacer.resume();
                    pacer.pause(ns, || Flow::Ok(()))?;
                }
            }
            self.progress(queue).done.set(done);
        }
        Ok(())
    }

    /// Returns when that was.
    fn start(&self, launch: LaunchId) -> Result<u64> {
        let now = now_ns();
        self.shared.on_form("start", launch).map(|()| now)
    }

    fn progress(&self, queue: QueueId) -> &Progress {
        &self.queues[queue.index()].1
    }

    /// A queue that has stopped has said why, and the supervisor is ending the run.
    fn give(&self, queue: QueueId, task: Task) -> Result<()> {
        self.progress(queue).given.fetch_add(1, Relaxed);
        let _ = self.queues[queue.index()].0.send(task);
        Ok(())
    }

    /// On NCCL a first use stops the host until its partners have come, and jobs hang there, so it does here too.
    fn meet_first_uses(&self, id: LaunchId) -> Result<()> {
        let script = self.shared.script;
        let parts = script.program.launch(id).parts.iter().zip(&script.batch(id).items);
        let firsts = parts.filter_map(|(part, item)| Some((item.distance?, (part.matched, item.transfer.size))));
        turns(firsts.collect()).try_for_each(|Turn { pass, parts }| {
            let numbers = parts.into_iter().flat_map(|(matched, size)| [matched.index() * PASSES + pass, size]);
            self.shared.torch.call("meet", &Vec::from_iter(numbers.map(|number| number as u64))).map(drop)
        })
    }
}

impl Queues for Threads<'_> {
    fn launch(&self, id: LaunchId, round: u32) -> Result<()> {
        if round == 0 {
            self.meet_first_uses(id)?;
        }
        let launch = self.shared.script.program.launch(id);
        let (launches, at_once) = &self.comms[&launch.comm];
        let started_ns = at_once.then(|| self.start(id)).transpose()?;
        self.give(launch.queue, Task::Launch { id, round, turn: launches.given.fetch_add(1, Relaxed), started_ns })
    }

    fn mark(&self, mark: MarkId, queue: QueueId) -> Result<()> {
        *self.marks[mark.index()].lock() = (queue, self.progress(queue).given.load(Relaxed));
        Ok(())
    }

    fn hold(&self, mark: MarkId, queue: QueueId) -> Result<()> {
        let (other, tasks) = *self.marks[mark.index()].lock();
        self.give(queue, Task::Await(other, tasks))
    }

    fn block(&self, mark: MarkId) -> Result<()> {
        let (queue, tasks) = *self.marks[mark.index()].lock();
        self.progress(queue).done.wait_for(tasks);
        Ok(())
    }

    fn compute(&self, queue: QueueId, ns: u64) -> Result<()> {
        self.give(queue, Task::Compute(ns))
    }

    fn drain(&self) -> Flow {
        self.queues.iter().for_each(|(_, Progress { given, done })| done.wait_for(given.load(Relaxed)));
        Ok(())
    }
}
