//! Walks one rank's script, and hands each instruction to a backend.

use commtrace_model::{CommId, Instr, LaneId, LaunchId, Line, MarkId, QueueId};
use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState, GraphId, HostSync};

use crate::journal::Journal;
use crate::pause::Pacer;
use crate::script::Script;
use crate::soak::{Delay, Jitter, RoundInputs, RoundResult};
use crate::{Ending, RunConfig};

/// An error is the ending that stops the lane.
pub(crate) type Flow = Result<(), Ending>;

/// One rank's hardware. The methods mean what the instructions of the same names do, and each lane calls them from a
/// thread of its own. The backend reports each launch that completes to the rank's journal.
pub(crate) trait Backend: Sync {
    fn connect(&self, comm: CommId) -> Flow;
    fn launch(&self, launch: LaunchId, round: u32) -> Flow;
    fn mark(&self, mark: MarkId, queue: QueueId) -> Flow;
    fn hold(&self, mark: MarkId, queue: QueueId) -> Flow;
    fn block(&self, mark: MarkId) -> Flow;
    fn compute(&self, queue: QueueId, ns: u64) -> Flow;
    /// Runs lines that never stop the host, as one graph if it has such a thing.
    fn graph(&self, _graph: GraphId, _origin: QueueId, body: &[Line], round: u32) -> Flow {
        self.one_by_one(body, round)
    }
    /// Runs a graph's lines as plain ones.
    fn one_by_one(&self, body: &[Line], round: u32) -> Flow {
        body.iter().try_for_each(|line| match line.instr {
            Instr::Launch(id) => self.launch(id, round),
            Instr::Mark(mark, queue) => self.mark(mark, queue),
            Instr::Await(mark, queue) => self.hold(mark, queue),
            Instr::Compute(queue, _, ns) => self.compute(queue, ns),
            _ => Ok(()),
        })
    }
    /// Comes now and then while the host pauses.
    fn pulse(&self) -> Flow;
    /// The bytes in use on the rank's device.
    fn used_memory(&self) -> Option<u64>;
    /// Stops the host until all the rank's queues are empty and reported.
    fn drain(&self) -> Flow;
    /// Takes on a soak's next round. The rank is drained, and no rank has begun that round.
    fn set_inputs(&self, inputs: RoundInputs) -> Flow;
    /// Hands in a soak's round, stops the host until all ranks have, and says whether another follows.
    fn gate(&self, round: u32, result: RoundResult) -> Result<bool, Ending>;
    /// Says how many lines a lane has run, over all rounds.
    fn publish(&self, lane: LaneId, lines: u64);
    /// Stops the host until another lane has published that many.
    fn after(&self, lane: LaneId, lines: u64) -> Flow;
}

pub(crate) struct Executor<'a, B> {
    pub script: &'a Script,
    pub journal: &'a Journal<'a>,
    pub backend: &'a B,
    pub config: RunConfig,
}

impl<B: Backend> Executor<'_, B> {
    /// Whether the rank creates its communicators as it comes to them.
    fn connects_in(&self, round: u32) -> bool {
        round == 0 && self.script.wiring.is_none()
    }

    /// Runs one lane through all rounds. Lane 0 ends each round, once the others have run out.
    pub fn run_lane(&self, lane: LaneId) -> Flow {
        let (lanes, mut pacer) = (&self.script.program.lanes, Pacer::default());
        for round in 0..self.config.rounds {
            if lane != LaneId(0) {
                self.backend.after(LaneId(0), self.count(LaneId(0), round, 0))?;
            }
            if round > 0 && self.journal.has_ended() {
                break;
            }
            pacer.resume();
            let (lines, mut run) = (self.config.lines(self.script, lane, round), 0);
            let publish = |run| (lanes.len() > 1).then(|| self.backend.publish(lane, self.count(lane, round, run)));
            while let Some(first) = lines.get(run) {
                if let Some(count) = self.run_graph(lane, &lines[run..], round)? {
                    run += count;
                    publish(run);
                    continue;
                }
                let count =
                    first.call.map_or(1, |_| lines[run..].iter().take_while(|it| it.call == first.call).count());
                if let Some(soak) = &self.config.soak {
                    self.delay(Jitter::new(soak, round, self.script), &lines[run..run + count], &mut pacer)?;
                }
                let returns = first.call.is_some_and(|call| self.journal.enter(call, round));
                for line in &lines[run..run + count] {
                    self.run_line(lane, line, round, &mut pacer)?;
                    run += 1;
                    publish(run);
                }
                if returns {
                    self.journal.leave(lane);
                }
            }
            if lane == LaneId(0) {
                self.end_round(round)?;
            }
            self.backend.publish(lane, self.count(lane, round + 1, 0));
        }
        Ok(())
    }

    /// If `lines` begin with a graph launch, runs it whole and returns how many they were. One that could stop the
    /// host, as a communicator's first use does, is left to be run line by line.
    fn run_graph(&self, lane: LaneId, lines: &[Line], round: u32) -> Result<Option<usize>, Ending> {
        let Instr::Graph(graph, origin, count) = lines[0].instr else { return Ok(None) };
        let body = &lines[1..=count as usize];
        let stops = |line: &Line| match line.instr {
            Instr::Launch(id) => round == 0 && self.script.batch(id).sets_up,
            Instr::Connect(_) => self.connects_in(round),
            other => matches!(other, Instr::Block(_) | Instr::After(..)),
        };
        if body.iter().any(stops) {
            return Ok(None);
        }
        for call in body.chunk_by(|a, b| a.call == b.call).filter_map(|lines| lines[0].call) {
            self.journal.enter(call, round);
        }
        self.backend.graph(graph, origin, body, round)?;
        self.journal.leave(lane);
        Ok(Some(1 + body.len()))
    }

    fn run_line(&self, lane: LaneId, line: &Line, round: u32, pacer: &mut Pacer) -> Flow {
        let stop = match line.instr {
            Instr::Connect(comm) if self.connects_in(round) => self.connect(comm),
            Instr::Launch(id) if round == 0 && self.script.batch(id).sets_up => {
                self.start_up(self.script.program.launch(id).comm, || self.backend.launch(id, round))
            }
            Instr::Block(mark) => self.backend.block(mark),
            Instr::After(other, lines) => self.backend.after(other, self.count(other, round, lines as usize)),
            Instr::Launch(id) => return self.backend.launch(id, round),
            Instr::Mark(mark, queue) => return self.backend.mark(mark, queue),
            Instr::Await(mark, queue) => return self.backend.hold(mark, queue),
            Instr::Pause(ns) => return pacer.pause(ns, || self.backend.pulse()),
            Instr::Compute(queue, stream, ns) => {
                self.journal.compute(lane, stream, ns);
                return self.backend.compute(queue, ns);
            }
            Instr::FirstStep(_) if round > 0 && self.config.soak.is_none() => return Ok(()),
            Instr::Step(stream) | Instr::FirstStep(stream) => {
                self.journal.step(lane, stream);
                return Ok(());
            }
            Instr::Connect(_) | Instr::Graph(..) | Instr::Pass => return Ok(()),
        };
        pacer.resume();
        stop
    }

    /// A split counts as the start-up of the communicator that the rank gets from it.
    fn connect(&self, id: CommId) -> Flow {
        let connect = || self.backend.connect(id);
        match self.script.splits.get(&id).map_or(Some(id), |split| split.child) {
            Some(comm) => self.start_up(comm, connect),
            None => connect(),
        }
    }

    /// Spends a soak's delays for the launches among a call's lines, before the call is entered.
    fn delay(&self, jitter: Jitter, lines: &[Line], pacer: &mut Pacer) -> Flow {
        lines.iter().try_for_each(|line| {
            let Instr::Launch(id) = line.instr else { return Ok(()) };
            match jitter.before(id) {
                None => Ok(()),
                Some(Delay::Queue(ns)) => self.backend.compute(self.script.program.launch(id).queue, ns),
                Some(Delay::Host(ns)) => {
                    pacer.resume();
                    pacer.pause(ns, || self.backend.pulse())
                }
            }
        })
    }

    /// Does something whose time and memory count as start-up.
    pub fn start_up(&self, comm: CommId, action: impl FnOnce() -> Flow) -> Flow {
        self.journal.flush(); // if the library is going to crash, it is most likely here
        let (start_ns, before) = (now_ns(), self.backend.used_memory());
        action()?;
        let grown = before.zip(self.backend.used_memory()).map(|(before, after)| after.saturating_sub(before));
        self.journal.connected(&self.script.comms[&comm], start_ns, grown);
        Ok(())
    }

    fn end_round(&self, round: u32) -> Flow {
        for other in (1..self.script.program.lanes.len()).map(LaneId::new) {
            self.backend.after(other, self.count(other, round + 1, 0))?;
        }
        if self.config.soak.is_some() {
            return self.end_soak_round(round);
        }
        let last = round + 1 == self.config.rounds;
        if last && !self.script.unfinished.is_empty() {
            self.script.unfinished.iter().for_each(|entry| self.journal.write(entry.record.clone()));
            return self.backend.drain();
        }
        self.journal.write(HostSync::default());
        self.backend.drain()?;
        self.journal.leave(LaneId(0));
        if last {
            self.journal.write(End::new(EndState::Finished));
        }
        Ok(())
    }

    /// Wrong data stops no rank here, so that all end the round and each can say what it found.
    fn end_soak_round(&self, round: u32) -> Flow {
        self.journal.write(HostSync::default());
        let wrong = match self.backend.drain() {
            Err(Ending::WrongData(wrong)) => Some(wrong),
            other => other.map(|()| None)?,
        };
        self.journal.leave(LaneId(0));
        self.journal.write(End::new(EndState::Finished));
        // Before the gate: a copy to the device could wait behind the next round's op of a rank that shares it.
        let next = RoundInputs::new(self.script, self.config, round + 1);
        self.backend.set_inputs(next.clone())?;
        if self.backend.gate(round, RoundResult { ops: self.journal.measured(), wrong })? {
            self.journal.renew(&next).map_err(|error| Ending::Failed(error.to_string()))?;
        }
        Ok(())
    }

    /// How many lines a lane has run at a place in a round. The end of a round counts as one more line.
    fn count(&self, lane: LaneId, round: u32, lines: usize) -> u64 {
        u64::from(round) * (self.script.program.lanes[lane.index()].len() as u64 + 1) + lines as u64
    }
}
