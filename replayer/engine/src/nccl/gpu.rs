//! One rank's GPU as a backend. Everything that the loop needs is allocated before it starts.

mod creation;
mod registration;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Once, OnceLock};

use commtrace_model::{CommId, Instr, LaneId, LaunchId, Line, MarkId, QueueId};
use commtrace_nccl_sys::Nccl;
use commtrace_schemas::GraphId;
use parking_lot::RwLock;

use super::calls::Calls;
use super::communicator::Communicator;
use super::compute::Computer;
use super::cuda::{Buffer, Context, Event, Result, Stream};
use super::graphs::{Addresses, GAP_BYTES, Graphs};
use super::ring::Ring;
use super::verifier::Verifier;
use crate::data::Pool;
use crate::executor::{Backend, Flow};
use crate::journal::Journal;
use crate::lanes::Lanes;
use crate::protocol::{Ids, Order, Report};
use crate::script::Script;
use crate::soak::{RoundInputs, RoundResult};
use crate::stretches::{Stretch, gaps_in, stretches};
use crate::timeline::{Drift, Timeline};
use crate::wiring::Ways;
use crate::workers::orders::Gate;
use crate::{Ending, Error};

/// The value of `last_queue` when the host's last act was no launch.
const NO_QUEUE: u32 = u32::MAX;

/// What comes from the supervisor.
#[derive(Clone, Copy)]
pub(super) struct Answers<'a> {
    /// Set before the run starts.
    pub ids: &'a OnceLock<Ids>,
    pub gate: &'a Gate,
}

pub(super) struct Gpu<'a> {
    context: Context,
    nccl: &'a Nccl,
    script: &'a Script,
    journal: &'a Journal<'a>,
    tell: &'a (dyn Fn(Report) + Sync),
    answers: Answers<'a>,
    comms: BTreeMap<CommId, OnceLock<Communicator<'a>>>,
    /// The communicators with an op on which the ranks disagree. Each warns of NCCL's error once.
    disputed: BTreeMap<CommId, Once>,
    pool: Pool,
    memory: Buffer,
    calls: RwLock<Calls>,
    scratch: Buffer,
    /// For the replayer's own work, which no op waits for.
    side_stream: Stream,
    queues: Vec<Timeline<Ring>>,
    stretches: Vec<Stretch>,
    marks: Vec<Event>,
    verifier: Option<Verifier<'a>>,
    /// If the program has any compute, or a soak adds some.
    computer: Option<Computer>,
    graphs: Graphs,
    last_queue: AtomicU32,
    round: AtomicU32,
    lanes: Lanes,
    aborted: AtomicBool,
}

impl<'a> Gpu<'a> {
    pub fn new(
        context: &Context,
        nccl: &'a Nccl,
        script: &'a Script,
        journal: &'a Journal<'a>,
        &Order { config, is_time_sliced, .. }: &Order,
        answers: Answers<'a>,
        tell: &'a (dyn Fn(Report) + Sync),
    ) -> Result<Self> {
        let (program, pool, side_stream) = (&script.program, Pool::new(script, true), Stream::new(0)?);
        let memory = registration::allocate(nccl, script, pool.bytes as usize, side_stream).or_else(|_| {
            let (needed, free, place) = (pool.bytes, context.memory()?.0, format!("GPU {}", context.index));
            Err(Error::Memory { needed, free, place, advice: "free the GPU, use more GPUs, or pass --scale-sizes" }
                .to_string())
        })?;
        let (inputs, computes) = (RoundInputs::new(script, config, 0), script.computes() || !config.jitter().is_zero());
        // Ranks that share a GPU share its clock, and a probe would take a time slice or one of the threads' queues.
        let is_alone = !is_time_sliced && script.wiring.is_none();
        let drift = is_alone.then(|| Drift::new(Ring::new(Drift::<Ring>::EVENTS, side_stream)?)).transpose()?;
        let gpu = Self {
            context: *context,
            nccl,
            script,
            journal,
            tell,
            answers,
            comms: script.comms.keys().map(|&id| (id, OnceLock::new())).collect(),
            disputed: script.disputed_comms().map(|id| (id, Once::new())).collect(),
            calls: RwLock::new(Calls::new(script, &inputs, &pool, memory.address)?),
            pool,
            memory,
            scratch: Buffer::zeroed(2, side_stream)?,
            side_stream,
            queues: Timeline::of(program, drift, |queue, len| Ring::new(len, Stream::new(program.priorities[queue])?))?,
            stretches: stretches(script, !config.time_every_op && config.verify.is_none()),
            marks: (0..program.marks).map(|_| Event::new(false)).collect::<Result<_>>()?,
            verifier: config.verify.map(|_| Verifier::new(script, inputs, side_stream)).transpose()?,
            computer: computes.then(|| Computer::new(side_stream, is_time_sliced)).transpose()?,
            graphs: Graphs::default(),
            last_queue: AtomicU32::new(NO_QUEUE),
            round: AtomicU32::new(0),
            lanes: Lanes::new(program.lanes.len()),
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
            scope.spawn(|| self.context.bind().map(|()| self.graphs.destroy()));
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

    /// Sets up the connections for sends and receives with the rank at position `peer`.
    pub fn open(&self, id: CommId, peer: usize, ways: Ways) -> Result<()> {
        // SAFETY: the scratch bytes are for this alone.
        unsafe { self.communicator(id)?.open(peer, ways, self.scratch.address, self.side_stream) }
    }

    fn communicator(&self, id: CommId) -> Result<&Communicator<'a>> {
        let comm = self.comms[&id].get().filter(|_| !self.aborted.load(Relaxed));
        comm.ok_or_else(|| "it has no communicator".to_owned())
    }

    fn call(&self, id: LaunchId) -> Result<()> {
        let launch = self.script.program.launch(id);
        // SAFETY: the calls were laid out in the pool.
        unsafe { self.communicator(launch.comm)?.launch(self.calls.read().of(id), self.stream(launch.queue)) }
    }

    fn stream(&self, queue: QueueId) -> Stream {
        self.queues[queue.index()].ring.stream
    }

    fn launch_graph(&self, graph: GraphId, origin: QueueId, body: &[Line], stretch: Stretch, round: u32) -> Result<()> {
        let (queue, shape) = (&self.queues[origin.index()], (graph, origin, stretch.len, gaps_in(body).count()));
        let first_work = body.iter().find(|line| matches!(line.instr, Instr::Launch(_) | Instr::Compute(..)));
        let begins_with_gap = first_work.is_some_and(|line| matches!(line.instr, Instr::Compute(..)));
        let start_ns = if begins_with_gap { Computer::start_on(queue.ring.stream)? } else { None };
        let capture = |Addresses { gaps: mut gap, note }| {
            let mut note = begins_with_gap.then_some(note);
            body.iter().try_for_each(|line| match (line.instr, &self.computer) {
                (Instr::Launch(id), _) => self.call(id),
                (Instr::Mark(mark, queue), _) => self.marks[mark.index()].record(self.stream(queue)),
                (Instr::Await(mark, queue), _) => self.stream(queue).wait(self.marks[mark.index()]),
                (Instr::Compute(queue, ..), Some(computer)) => {
                    gap += GAP_BYTES;
                    // SAFETY: the graph has a time for each of its gaps there, for as long as it lives.
                    unsafe { computer.capture(gap - GAP_BYTES, note.take(), self.stream(queue)) }
                }
                _ => Ok(()),
            })
        };
        let gaps_ns = gaps_in(body).map(|ns| self.computer.as_ref().map_or(ns, |computer| computer.shorten(ns)));
        let Addresses { note, .. } = self.graphs.prepare(shape, gaps_ns, queue.ring.stream, capture)?;
        self.last_queue.store(NO_QUEUE, Relaxed);
        queue.begin(false)?;
        if let Some((computer, start_ns)) = self.computer.as_ref().zip(start_ns) {
            // SAFETY: the note is the graph's.
            unsafe { computer.leave_note(note, start_ns, queue.ring.stream) }?;
        }
        self.graphs.launch(shape, queue.ring.stream)?;
        queue.end(stretch, round)
    }

    /// What an error in a launch comes to.
    fn failure(&self, launch: LaunchId, round: u32, error: &str) -> Ending {
        // NCCL refuses every call on a communicator that it has given up, and whether the host got there first is chance.
        if !self.aborted.load(Relaxed) && self.has_given_up(self.script.program.launch(launch).comm) == Ok(true) {
            return Ending::Hung;
        }
        self.script.failure(launch, round, error)
    }

    fn enqueue(&self, id: LaunchId, round: u32) -> Result<()> {
        let (launch, base) = (self.script.program.launch(id), self.memory.address);
        let queue = &self.queues[launch.queue.index()];
        let back_to_back = self.last_queue.swap(launch.queue.0, Relaxed) == launch.queue.0 && self.verifier.is_none();
        if let Some(verifier) = &self.verifier {
            self.round.store(round, Relaxed);
            verifier.fill(id, round, &self.pool, base, queue.ring.stream)?;
        }
        let stretch = self.stretches[id.index()];
        if id == stretch.first {
            queue.begin(back_to_back)?;
        }
        self.call(id)?;
        if Some(id) == stretch.launches().next_back() {
            queue.end(stretch, round)?;
        }
        self.verifier.as_ref().map_or(Ok(()), |verifier| verifier.check(id, round, &self.pool, base, queue.ring.stream))
    }
}

impl Backend for Gpu<'_> {
    fn connect(&self, comm: CommId) -> Flow {
        self.act(|| self.create_or_split(comm))
    }

    fn launch(&self, launch: LaunchId, round: u32) -> Flow {
        self.enqueue(launch, round).map_err(|error| self.failure(launch, round, &error))
    }

    fn graph(&self, graph: GraphId, origin: QueueId, body: &[Line], round: u32) -> Flow {
        let Some(stretch) = Stretch::of_graph(body) else { return self.one_by_one(body, round) };
        let launched = self.launch_graph(graph, origin, body, stretch, round);
        launched.map_err(|error| {
            self.failure(stretch.first, round, &format!("in a CUDA graph, which --graphs off avoids: {error}"))
        })
    }

    fn compute(&self, queue: QueueId, ns: u64) -> Flow {
        self.act(|| self.computer.iter().try_for_each(|computer| computer.launch(ns, self.stream(queue))))
    }

    fn pulse(&self) -> Flow {
        self.journal.moved();
        self.act(|| Ok(()))
    }

    fn used_memory(&self) -> Option<u64> {
        self.context.memory().ok().map(|(_, used)| used)
    }

    fn mark(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.marks[mark.index()].record(self.stream(queue)).map_err(Ending::Failed)
    }

    fn hold(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.act(|| self.stream(queue).wait(self.marks[mark.index()]))
    }

    fn block(&self, mark: MarkId) -> Flow {
        self.act(|| self.marks[mark.index()].synchronize())
    }

    fn drain(&self) -> Flow {
        self.act(|| {
            self.queues.iter().try_for_each(|queue| queue.ring.stream.synchronize()).and_then(|()| self.report())
        })?;
        let verdict =
            self.verifier.as_ref().map(|verifier| verifier.verdict(self.round.load(Relaxed), self.side_stream));
        verdict.transpose().map_err(Ending::Failed)?.flatten().map_or(Ok(()), |wrong| Err(Ending::WrongData(wrong)))
    }

    fn set_inputs(&self, inputs: RoundInputs) -> Flow {
        self.act(|| {
            if !inputs.varied.is_empty() {
                *self.calls.write() = Calls::new(self.script, &inputs, &self.pool, self.memory.address)?;
            }
            self.queues.iter().try_for_each(Timeline::tie_clocks)?;
            self.verifier.as_ref().map_or(Ok(()), |verifier| verifier.replace(inputs, self.side_stream))
        })
    }

    fn gate(&self, round: u32, result: RoundResult) -> std::result::Result<bool, Ending> {
        Ok(self.answers.gate.pass(round, result, self.tell))
    }

    fn publish(&self, lane: LaneId, lines: u64) {
        self.lanes.publish(lane, lines);
    }

    fn after(&self, lane: LaneId, lines: u64) -> Flow {
        self.act(|| {
            self.lanes.after(lane, lines);
            Ok(())
        })
    }
}
