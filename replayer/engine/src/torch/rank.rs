//! One rank as a backend: all that is the same whether its queues are threads or a device's streams.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use commtrace_model::{CommId, LaneId, LaunchId, Line, MarkId, QueueId};
use commtrace_schemas::GraphId;
use parking_lot::RwLock;

use super::bridge::{Bridge, Result};
use super::brief;
use crate::Ending;
use crate::data::{Checks, Pool, Span};
use crate::executor::{Backend, Flow};
use crate::journal::Journal;
use crate::lanes::Lanes;
use crate::protocol::Report;
use crate::script::Script;
use crate::soak::{RoundInputs, RoundResult};
use crate::workers::orders::Gate;

/// What a rank's lanes and queues all use.
pub(super) struct Shared<'a> {
    pub torch: &'a dyn Bridge,
    pub script: &'a Script,
    pub journal: &'a Journal<'a>,
    pub tell: &'a (dyn Fn(Report) + Sync),
    pub gate: &'a Gate,
    pub pool: Pool,
    /// By launch.
    pub forms: Vec<u64>,
    pub checks: Option<RwLock<Checks<'a>>>,
}

impl Shared<'_> {
    /// Calls a method that takes a launch's form.
    pub fn on_form(&self, method: &str, launch: LaunchId) -> Result<()> {
        self.torch.run(method, [self.forms[launch.index()]])
    }

    /// Runs `op`, and under `--verify` fills its inputs before and checks its outputs after, in the order of its queue.
    pub fn checked(&self, launch: LaunchId, round: u32, op: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(checks) = &self.checks else { return op() };
        let queue = self.script.program.launch(launch).queue.0.into();
        let fill = |Span { offset, count, size, table, phase, .. }| {
            self.torch.run("fill", [queue, offset, count, size, table, phase])
        };
        checks.read().before(launch, round, &self.pool, fill)?;
        op()?;
        let checks = checks.read();
        checks.damage(launch, &self.pool).map_or(Ok(()), fill)?;
        checks.after(launch, round, &self.pool, |Span { offset, count, size, table, phase, tolerance }, label| {
            self.torch.run("check", [queue, offset, count, size, table, phase, tolerance, label])
        })
    }
}

/// Where a rank's work waits its turn. The methods are those of [`Backend`].
pub(super) trait Queues: Sync {
    fn launch(&self, launch: LaunchId, round: u32) -> Result<()>;
    fn mark(&self, mark: MarkId, queue: QueueId) -> Result<()>;
    fn hold(&self, mark: MarkId, queue: QueueId) -> Result<()>;
    fn block(&self, mark: MarkId) -> Result<()>;
    fn compute(&self, queue: QueueId, ns: u64) -> Result<()>;
    /// `None` if graphs cannot be launched as such.
    fn graph(&self, _graph: GraphId, _origin: QueueId, _body: &[Line], _round: u32) -> Option<Flow> {
        None
    }
    fn drain(&self) -> Flow;
    /// Comes between a soak's rounds.
    fn tie_clocks(&self) -> Result<()> {
        Ok(())
    }
    /// Comes now and then from a thread of its own, to report what has completed or failed.
    fn poll(&self) -> Flow {
        Ok(())
    }
}

pub(super) struct TorchRank<'a> {
    shared: &'a Shared<'a>,
    queues: &'a dyn Queues,
    lanes: Lanes,
    round: AtomicU32,
}

impl<'a> TorchRank<'a> {
    pub fn new(shared: &'a Shared<'a>, queues: &'a dyn Queues) -> Self {
        Self { shared, queues, lanes: Lanes::new(shared.script.program.lanes.len()), round: AtomicU32::new(0) }
    }
}

impl Backend for TorchRank<'_> {
    fn connect(&self, id: CommId) -> Flow {
        let Shared { torch, script, tell, .. } = self.shared;
        let parent = script.splits.get(&id).map(|split| split.parent);
        let comm = &script.comms[&parent.unwrap_or(id)];
        tell(Report::Connecting(id, comm.ranks.len()));
        let failure = |error| Ending::Failed(format!("creating a communicator of group {}: {error}", comm.pg_id));
        let result = match parent {
            Some(_) => torch.run("join_split", [id.0.into(), comm.ranks.len() as u64]),
            None => torch.run("connect", [id.0.into()]),
        };
        result.map_err(failure).map(|()| tell(Report::Connected(id)))
    }

    fn launch(&self, launch: LaunchId, round: u32) -> Flow {
        self.round.store(round, Relaxed);
        self.queues.launch(launch, round).map_err(|error| self.shared.script.failure(launch, round, &error))
    }

    fn mark(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.queues.mark(mark, queue).map_err(Ending::Failed)
    }

    fn hold(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.queues.hold(mark, queue).map_err(Ending::Failed)
    }

    fn block(&self, mark: MarkId) -> Flow {
        // The poll knows which op the device was at.
        self.queues.block(mark).map_err(|error| self.queues.poll().err().unwrap_or(Ending::Failed(error)))
    }

    fn compute(&self, queue: QueueId, ns: u64) -> Flow {
        self.queues.compute(queue, ns).map_err(Ending::Failed)
    }

    fn graph(&self, graph: GraphId, origin: QueueId, body: &[Line], round: u32) -> Flow {
        self.queues.graph(graph, origin, body, round).unwrap_or_else(|| self.one_by_one(body, round))
    }

    fn pulse(&self) -> Flow {
        self.shared.journal.moved();
        Ok(())
    }

    fn used_memory(&self) -> Option<u64> {
        self.shared.torch.call("used_memory", &[]).ok()?
    }

    fn drain(&self) -> Flow {
        self.queues.drain()?;
        let Some(checks) = &self.shared.checks else { return Ok(()) };
        let Some(label) = self.shared.torch.call("verdict", &[]).map_err(Ending::Failed)? else { return Ok(()) };
        Err(checks.read().wrong(label, self.round.load(Relaxed)).map_or_else(Ending::Failed, Ending::WrongData))
    }

    fn set_inputs(&self, inputs: RoundInputs) -> Flow {
        let Shared { torch, script, pool, forms, checks, .. } = self.shared;
        if let Some(checks) = checks {
            let next = checks.read().next(inputs);
            torch.get::<()>("set_inputs", &brief::next_round(script, &next, pool, forms)).map_err(Ending::Failed)?;
            *checks.write() = next;
        }
        self.queues.tie_clocks().map_err(Ending::Failed)
    }

    fn gate(&self, round: u32, result: RoundResult) -> std::result::Result<bool, Ending> {
        Ok(self.shared.gate.pass(round, result, self.shared.tell))
    }

    fn publish(&self, lane: LaneId, lines: u64) {
        self.lanes.publish(lane, lines);
    }

    fn after(&self, lane: LaneId, lines: u64) -> Flow {
        self.lanes.after(lane, lines);
        Ok(())
    }
}
