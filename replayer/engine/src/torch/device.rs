//! Queues for a library that works on its device's streams, as NCCL, RCCL, HCCL and XCCL do.

use commtrace_model::{CommId, Instr, LaunchId, Line, MarkId, QueueId};
use commtrace_schemas::GraphId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::bridge::{Bridge, Result};
use super::rank::{Queues, Shared};
use crate::executor::Flow;
use crate::protocol::Report;
use crate::stretches::{Stretch, stretches};
use crate::timeline::{Drift, Events, Timeline};
use crate::{Ending, RunConfig};

/// torch hands out so many streams in turn. With more, the side stream may be one that is being captured.
const POOLED_STREAMS: usize = 32;

/// What makes two launches of a graph alike: its id, the queue whose buffers it uses, and how many of its ops run.
type Shape = (GraphId, QueueId, usize);

pub(super) struct Streams<'a> {
    shared: &'a Shared<'a>,
    queues: Vec<Timeline<Ring<'a>>>,
    stretches: Vec<Stretch>,
    /// If the device has graphs: Python's number for each that has been captured.
    graphs: Option<Mutex<FxHashMap<Shape, u64>>>,
}

struct Ring<'a> {
    torch: &'a dyn Bridge,
    queue: u64,
}

impl Events for Ring<'_> {
    fn record(&self, place: usize) -> Result<()> {
        self.torch.run("tick", [self.queue, place as u64])
    }

    fn ns_between(&self, earlier: usize, later: usize) -> Result<Option<f64>> {
        Ok(self.torch.call("ns_between", &[self.queue, earlier as u64, later as u64])?.map(|ns| ns as f64))
    }
}

impl<'a> Streams<'a> {
    pub fn new(shared: &'a Shared<'a>, config: RunConfig, has_graphs: bool) -> Result<Self> {
        let &Shared { torch, script, .. } = shared;
        let ring = |queue: usize, len: usize| {
            torch.run("make_ring", [queue as u64, len as u64]).map(|()| Ring { torch, queue: queue as u64 })
        };
        if !has_graphs && script.program.lanes.iter().flatten().any(|line| matches!(line.instr, Instr::Graph(..))) {
            (shared.tell)(Report::Note("torch has no graphs on this device, so their ops run one by one".to_owned()));
        }
        // The queue after the last is Python's side stream.
        let follow = || Drift::new(ring(script.program.queues, Drift::<Ring<'_>>::EVENTS)?);
        let drift = (script.program.queues + script.comms.len() < POOLED_STREAMS).then(follow).transpose()?;
        Ok(Self {
            shared,
            queues: Timeline::of(&script.program, drift, ring)?,
            stretches: stretches(script, !config.time_every_op && config.verify.is_none()),
            graphs: has_graphs.then(Mutex::default),
        })
    }

    fn capture(&self, origin: QueueId, body: &[Line]) -> Result<u64> {
        self.shared.torch.run("begin_capture", [origin.0.into()])?;
        body.iter().try_for_each(|line| match line.instr {
            Instr::Launch(id) => self.shared.on_form("launch", id),
            Instr::Mark(mark, queue) => self.mark(mark, queue),
            Instr::Await(mark, queue) => self.hold(mark, queue),
            Instr::Compute(queue, _, ns) => self.compute(queue, ns),
            _ => Ok(()),
        })?;
        Ok(self.shared.torch.call("end_capture", &[origin.0.into()])?.unwrap_or_default())
    }

    /// The ending for an error that no call has raised. It names the oldest op in flight, of `comm` if there is one.
    fn failure(&self, comm: Option<CommId>, error: String) -> Ending {
        let script = self.shared.script;
        let oldest = self.queues.iter().filter_map(Timeline::oldest);
        let oldest = oldest.min_by_key(|&(id, round)| (Some(script.program.launch(id).comm) != comm, round, id));
        oldest.map_or_else(|| Ending::Failed(error.clone()), |(id, round)| script.failure(id, round, &error))
    }
}

impl Queues for Streams<'_> {
    fn launch(&self, id: LaunchId, round: u32) -> Result<()> {
        let queue = &self.queues[self.shared.script.program.launch(id).queue.index()];
        let stretch = self.stretches[id.index()];
        self.shared.checked(id, round, || {
            if id == stretch.first {
                queue.begin(false)?;
            }
            self.shared.on_form("launch", id)?;
            if Some(id) == stretch.launches().next_back() { queue.end(stretch, round) } else { Ok(()) }
        })
    }

    fn mark(&self, mark: MarkId, queue: QueueId) -> Result<()> {
        self.shared.torch.run("mark", [mark.0.into(), queue.0.into()])
    }

    fn hold(&self, mark: MarkId, queue: QueueId) -> Result<()> {
        self.shared.torch.run("hold", [mark.0.into(), queue.0.into()])
    }

    fn block(&self, mark: MarkId) -> Result<()> {
        self.shared.torch.run("block", [mark.0.into()])
    }

    fn compute(&self, queue: QueueId, ns: u64) -> Result<()> {
        self.shared.torch.run("compute", [queue.0.into(), ns])
    }

    fn graph(&self, graph: GraphId, origin: QueueId, body: &[Line], round: u32) -> Option<Flow> {
        let (graphs, stretch) = (self.graphs.as_ref()?, Stretch::of_graph(body)?);
        let (queue, shape) = (&self.queues[origin.index()], (graph, origin, stretch.len));
        let launch = || {
            let known = graphs.lock().get(&shape).copied();
            let number = known.map_or_else(|| self.capture(origin, body), Ok)?;
            graphs.lock().insert(shape, number);
            queue.begin(false)?;
            self.shared.torch.run("launch_graph", [number, origin.0.into()])?;
            queue.end(stretch, round)
        };
        Some(launch().map_err(|error| {
            self.shared.script.failure(stretch.first, round, &format!("in a graph, which --graphs off avoids: {error}"))
        }))
    }

    fn drain(&self) -> Flow {
        self.shared.torch.run("drain", []).map_err(|error| self.failure(None, error))?;
        self.poll()
    }

    fn tie_clocks(&self) -> Result<()> {
        self.queues.iter().try_for_each(Timeline::tie_clocks)
    }

    fn poll(&self) -> Flow {
        let failed = self.shared.torch.call("failed_comm", &[]).map_err(|error| self.failure(None, error))?;
        if let Some(comm) = failed {
            let error = "the library has given up on its communicator; torch's log, above, says why".to_owned();
            return Err(self.failure(Some(CommId(comm as u32)), error));
        }
        self.queues.iter().try_for_each(|queue| queue.report(self.shared.journal)).map_err(|it| self.failure(None, it))
    }
}
