//! Walks one rank's script, and hands each instruction to a backend.

use commtrace_plan::{CommId, Instr, LaneId, LaunchId, Line, MarkId, QueueId};
use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState, HostSync, Step, ThreadId};

use crate::Ending;
use crate::journal::Journal;
use crate::script::Script;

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
    /// Stops the host until all the rank's queues are empty and reported.
    fn drain(&self) -> Flow;
    /// Says how many lines a lane has run, over all rounds.
    fn publish(&self, lane: LaneId, lines: u64);
    /// Stops the host until another lane has published that many.
    fn after(&self, lane: LaneId, lines: u64) -> Flow;
}

pub(crate) struct Executor<'a, B> {
    pub script: &'a Script,
    pub journal: &'a Journal<'a>,
    pub backend: &'a B,
    pub rounds: u32,
}

impl<B: Backend> Executor<'_, B> {
    /// Runs one lane through all rounds. Lane 0 ends each round, once the others have run out.
    pub fn run_lane(&self, lane: LaneId) -> Flow {
        let lanes = &self.script.program.lanes;
        for round in 0..self.rounds {
            if lane != LaneId(0) {
                self.backend.after(LaneId(0), self.count(LaneId(0), round, 0))?;
            }
            let mut run = 0;
            for lines in lanes[lane.index()].chunk_by(|a, b| a.call == b.call) {
                let returns = lines[0].call.is_some_and(|call| self.journal.enter(call, round));
                for line in lines {
                    self.run_line(lane, line, round)?;
                    run += 1;
                    if lanes.len() > 1 {
                        self.backend.publish(lane, self.count(lane, round, run));
                    }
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

    fn run_line(&self, lane: LaneId, line: &Line, round: u32) -> Flow {
        match line.instr {
            Instr::Connect(comm) if round == 0 => self.start_up(comm, || self.backend.connect(comm)),
            Instr::Launch(id) if round == 0 && self.script.batch(id).sets_up => {
                self.start_up(self.script.program.launch(id).comm, || self.backend.launch(id, round))
            }
            Instr::Launch(id) => self.backend.launch(id, round),
            Instr::Mark(mark, queue) => self.backend.mark(mark, queue),
            Instr::Await(mark, queue) => self.backend.hold(mark, queue),
            Instr::Block(mark) => self.backend.block(mark),
            Instr::After(other, lines) => self.backend.after(other, self.count(other, round, lines as usize)),
            Instr::Step => {
                self.journal.write(Step { thread: ThreadId(lane.0), ..Step::default() });
                Ok(())
            }
            Instr::Connect(_) | Instr::Pass => Ok(()),
        }
    }

    /// Does something whose time counts as start-up.
    fn start_up(&self, comm: CommId, action: impl FnOnce() -> Flow) -> Flow {
        self.journal.flush(); // if the library is going to crash, it is most likely here
        let start_ns = now_ns();
        action()?;
        self.journal.connected(&self.script.comms[&comm], start_ns);
        Ok(())
    }

    fn end_round(&self, round: u32) -> Flow {
        for other in (1..self.script.program.lanes.len()).map(LaneId::new) {
            self.backend.after(other, self.count(other, round + 1, 0))?;
        }
        let last = round + 1 == self.rounds;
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

    /// How many lines a lane has run at a place in a round. The end of a round counts as one more line.
    fn count(&self, lane: LaneId, round: u32, lines: usize) -> u64 {
        u64::from(round) * (self.script.program.lanes[lane.index()].len() as u64 + 1) + lines as u64
    }
}
