//! One rank's GPU as a backend. Everything that the loop needs is allocated before it starts.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Once, OnceLock};

use commtrace_nccl_sys::Nccl;
use commtrace_plan::{CommId, CommKind, LaneId, LaunchId, MarkId, QueueId};
use parking_lot::{Condvar, Mutex};

use super::calls::Calls;
use super::communicator::Communicator;
use super::cuda::{Buffer, Context, Event, Result, Stream};
use super::protocol::{Ids, Report};
use super::stretches::{Stretch, stretches};
use super::timeline::Timeline;
use super::verifier::Verifier;
use crate::data::{Pool, Wire};
use crate::executor::{Backend, Flow};
use crate::journal::Journal;
use crate::script::Script;
use crate::{Ending, Error, Settings};

/// The value of `last_queue` when the host's last act was no launch.
const NO_QUEUE: u32 = u32::MAX;

pub(super) struct Gpu<'a> {
    nccl: &'a Nccl,
    script: &'a Script,
    journal: &'a Journal<'a>,
    tell: &'a (dyn Fn(Report) + Sync),
    /// Set before the run starts.
    pub ids: OnceLock<Ids>,
    comms: BTreeMap<CommId, OnceLock<Communicator<'a>>>,
    /// The communicators with an op on which the ranks disagree. Each warns of NCCL's error once.
    disputed: BTreeMap<CommId, Once>,
    pool: Pool,
    memory: Buffer,
    calls: Calls,
    scratch: Buffer,
    /// For the replayer's own work, which no op waits for.
    side_stream: Stream,
    queues: Vec<Timeline>,
    stretches: Vec<Stretch>,
    marks: Vec<Event>,
    verifier: Option<Verifier<'a>>,
    last_queue: AtomicU32,
    round: AtomicU32,
    lines: Mutex<Vec<u64>>,
    line_waker: Condvar,
    aborted: AtomicBool,
}

impl<'a> Gpu<'a> {
    pub fn new(
        context: &Context,
        nccl: &'a Nccl,
        script: &'a Script,
        journal: &'a Journal<'a>,
        settings: Settings,
        tell: &'a (dyn Fn(Report) + Sync),
    ) -> Result<Self> {
        let (program, pool, side_stream) = (&script.program, Pool::new(script, true), Stream::new()?);
        let memory = Buffer::zeroed(pool.bytes as usize, side_stream).or_else(|_| {
            let (needed, free, place) = (pool.bytes, context.free_bytes()?, format!("GPU {}", context.index));
            Err(Error::Memory { needed, free, place, advice: "free the GPU, use more GPUs, or use --backend cpu" }
                .to_string())
        })?;
        let mut launches = vec![0; program.queues];
        program.launches.iter().for_each(|launch| launches[launch.queue.index()] += 1);
        let gpu = Self {
            nccl,
            script,
            journal,
            tell,
            ids: OnceLock::new(),
            comms: script.comms.keys().map(|&id| (id, OnceLock::new())).collect(),
            disputed: script.disputed_comms().map(|id| (id, Once::new())).collect(),
            calls: Calls::new(script, &pool, memory.address)?,
            pool,
            memory,
            scratch: Buffer::zeroed(1, side_stream)?,
            side_stream,
            queues: launches.into_iter().map(Timeline::new).collect::<Result<_>>()?,
            stretches: stretches(script, !settings.time_every_op && settings.verify.is_none()),
            marks: (0..program.marks).map(|_| Event::new(false)).collect::<Result<_>>()?,
            verifier: settings.verify.map(|seed| Verifier::new(context, script, seed, side_stream)).transpose()?,
            last_queue: AtomicU32::new(NO_QUEUE),
            round: AtomicU32::new(0),
            lines: Mutex::new(vec![0; program.lanes.len()]),
            line_waker: Condvar::new(),
            aborted: AtomicBool::new(false),
        };
        side_stream.synchronize().map(|()| gpu)
    }

    /// Reports the launches that have completed.
    pub fn report(&self) -> Result<()> {
        self.queues.iter().try_for_each(|queue| queue.report(self.journal))
    }

    pub fn health(&self) -> Result<()> {
        self.comms.keys().try_for_each(|&id| self.has_given_up(id).map(drop))
    }

    /// Whether NCCL's threads have stopped over an op on which the ranks disagree, as when a message is longer than its
    /// receiver expects. That op never completes: the trace's own hang. On other communicators, an error is a failure.
    fn has_given_up(&self, id: CommId) -> Result<bool> {
        let Some(Err(error)) = self.comms[&id].get().map(Communicator::health) else { return Ok(false) };
        let Some(warning) = self.disputed.get(&id) else { return Err(error) };
        let pg_id = self.script.comms[&id].pg_id;
        warning.call_once(|| (self.tell)(Report::Warning(format!("group {pg_id} can go no further: {error}"))));
        Ok(true)
    }

    /// Ends whatever is running, and frees the communicators. Nothing but the lanes may use this value afterwards.
    pub fn abort(&self) {
        self.aborted.store(true, Relaxed);
        // All at once: an abort waits for the device, where another communicator's kernel may be spinning.
        std::thread::scope(|scope| {
            for comm in self.comms.values().filter_map(OnceLock::get) {
                // SAFETY: the lanes look at `aborted` before each call. One that is inside a call is let out by this.
                scope.spawn(|| unsafe { comm.abort() });
            }
        });
    }

    /// Does something that is no launch.
    fn act(&self, action: impl FnOnce() -> Result<()>) -> Flow {
        self.last_queue.store(NO_QUEUE, Relaxed);
        action().map_err(Ending::Failed)
    }

    fn create(&self, id: CommId) -> Result<()> {
        let (script, comm) = (self.script, &self.script.comms[&id]);
        let unique_id = self.ids.get().and_then(|ids| ids.get(&id)).ok_or("a communicator has no id")?;
        let position =
            comm.ranks.iter().position(|&rank| rank == script.program.rank).ok_or("the rank is no member")?;
        let batches = script.program.launches.iter().zip(&script.launches).filter(|(launch, _)| launch.comm == id);
        let wires = batches.flat_map(|(_, batch)| &batch.items).map(|item| Wire::of(&item.transfer));
        (self.tell)(Report::Connecting(id, comm.ranks.len()));
        let created = Communicator::create(self.nccl, unique_id, comm.ranks.len(), position, wires)?;
        if comm.kind == CommKind::Channel && comm.ranks.len() == 2 {
            // SAFETY: the scratch byte is for this alone.
            unsafe { created.open_channel(position == 0, self.scratch.address, self.side_stream) }?;
        }
        (self.tell)(Report::Connected(id));
        self.comms[&id].get_or_init(|| created);
        Ok(())
    }

    fn enqueue(&self, id: LaunchId, round: u32) -> Result<()> {
        let (launch, base) = (self.script.program.launch(id), self.memory.address);
        let comm =
            self.comms[&launch.comm].get().filter(|_| !self.aborted.load(Relaxed)).ok_or("it has no communicator")?;
        let queue = &self.queues[launch.queue.index()];
        let back_to_back = self.last_queue.swap(launch.queue.0, Relaxed) == launch.queue.0 && self.verifier.is_none();
        if let Some(verifier) = &self.verifier {
            self.round.store(round, Relaxed);
            verifier.fill(id, round, &self.pool, base, queue.stream)?;
        }
        let stretch = self.stretches[id.index()];
        if id == stretch.first {
            queue.begin(back_to_back)?;
        }
        // SAFETY: the calls were laid out in the pool.
        unsafe { comm.launch(self.calls.of(id), queue.stream) }?;
        if Some(id) == stretch.launches().next_back() {
            queue.end(stretch, round)?;
        }
        self.verifier.as_ref().map_or(Ok(()), |verifier| verifier.check(id, round, &self.pool, base, queue.stream))
    }
}

impl Backend for Gpu<'_> {
    fn connect(&self, comm: CommId) -> Flow {
        let pg_id = self.script.comms[&comm].pg_id;
        self.act(|| self.create(comm).map_err(|error| format!("creating a communicator of group {pg_id}: {error}")))
    }

    fn launch(&self, launch: LaunchId, round: u32) -> Flow {
        self.enqueue(launch, round).map_err(|error| {
            // NCCL refuses every call on such a communicator, and whether the host got there first is chance.
            if !self.aborted.load(Relaxed) && self.has_given_up(self.script.program.launch(launch).comm) == Ok(true) {
                return Ending::Hung;
            }
            let (kind, key) = (self.script.batch(launch).items[0].transfer.kind, self.script.key_of(launch, round));
            Ending::Failed(format!("{kind} {}: {error}", key.unwrap_or_default()))
        })
    }

    fn mark(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.marks[mark.index()].record(self.queues[queue.index()].stream).map_err(Ending::Failed)
    }

    fn hold(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.act(|| self.queues[queue.index()].stream.wait(self.marks[mark.index()]))
    }

    fn block(&self, mark: MarkId) -> Flow {
        self.act(|| self.marks[mark.index()].synchronize())
    }

    fn drain(&self) -> Flow {
        self.act(|| self.queues.iter().try_for_each(|queue| queue.stream.synchronize()).and_then(|()| self.report()))?;
        let verdict =
            self.verifier.as_ref().map(|verifier| verifier.verdict(self.round.load(Relaxed), self.side_stream));
        verdict.transpose().map_err(Ending::Failed)?.flatten().map_or(Ok(()), |wrong| Err(Ending::WrongData(wrong)))
    }

    fn publish(&self, lane: LaneId, lines: u64) {
        self.lines.lock()[lane.index()] = lines;
        self.line_waker.notify_all();
    }

    fn after(&self, lane: LaneId, lines: u64) -> Flow {
        self.act(|| {
            self.line_waker.wait_while(&mut self.lines.lock(), |run| run[lane.index()] < lines);
            Ok(())
        })
    }
}
