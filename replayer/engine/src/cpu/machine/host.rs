//! The machine as one rank's lanes see it.

use std::sync::atomic::Ordering::Relaxed;

use commtrace_model::sim::Until;
use commtrace_model::{CommId, LaneId, LaunchId, MarkId, QueueId};
use commtrace_schemas::Rank;

use super::{Condition, Machine, State};
use crate::Ending;
use crate::executor::{Backend, Flow};
use crate::soak::{RoundInputs, RoundResult};

pub(crate) struct Host<'m, 'a> {
    pub machine: &'m Machine<'a>,
    pub rank: Rank,
}

impl<'a> Host<'_, 'a> {
    /// Changes the state, and then sleeps until the condition that the change returns holds.
    fn act(&self, change: impl FnOnce(&mut State<'a>) -> Option<Condition>) -> Flow {
        let (machine, index) = (self.machine, self.rank.index());
        let mut state = machine.state.lock();
        let condition = change(&mut state);
        machine.act_on_notices(&mut state);
        if let Some(condition) = condition.filter(|&condition| !state.holds(self.rank, condition)) {
            state.ranks[index].asleep.push(condition);
            machine.one_stops(&mut state);
            while state.ending.is_none() && state.ranks[index].asleep.contains(&condition) {
                machine.host_wakers[index].wait(&mut state);
            }
        }
        state.ending.clone().map_or(Ok(()), Err)
    }
}

impl Backend for Host<'_, '_> {
    fn connect(&self, comm: CommId) -> Flow {
        self.act(|state| Some(Condition::Model(state.sim.connect(self.rank, comm))))
    }

    fn launch(&self, launch: LaunchId, round: u32) -> Flow {
        self.act(|state| {
            state.ranks[self.rank.index()].round = round;
            Some(Condition::Model(state.sim.launch(self.rank, launch)))
        })
    }

    fn mark(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.machine.state.lock().sim.mark(self.rank, mark, queue);
        Ok(())
    }

    fn hold(&self, mark: MarkId, queue: QueueId) -> Flow {
        self.act(|state| {
            state.sim.hold(self.rank, mark, queue);
            None
        })
    }

    fn block(&self, mark: MarkId) -> Flow {
        self.act(|_| Some(Condition::Model(Until::Passed(mark))))
    }

    fn compute(&self, queue: QueueId, ns: u64) -> Flow {
        self.act(|state| {
            state.sim.compute(self.rank, queue, ns);
            None
        })
    }

    fn pulse(&self) -> Flow {
        if self.machine.has_ended.load(Relaxed) { self.act(|_| None) } else { Ok(()) }
    }

    fn used_memory(&self) -> Option<u64> {
        None
    }

    fn drain(&self) -> Flow {
        self.act(|_| Some(Condition::Model(Until::Drained)))?;
        self.machine.ranks[self.rank.index()].first_wrong().map_or(Ok(()), |wrong| Err(Ending::WrongData(wrong)))
    }

    fn set_inputs(&self, inputs: RoundInputs) -> Flow {
        if let Some(checks) = &self.machine.ranks[self.rank.index()].memory.checks {
            let next = checks.read().next(inputs);
            *checks.write() = next;
        }
        Ok(())
    }

    fn gate(&self, round: u32, result: RoundResult) -> Result<bool, Ending> {
        self.act(|state| {
            self.machine.hand_in(state, self.rank, result);
            Some(Condition::Answered(round))
        })?;
        Ok(self.machine.state.lock().gate.goes_on)
    }

    fn publish(&self, lane: LaneId, lines: u64) {
        let mut state = self.machine.state.lock();
        state.ranks[self.rank.index()].lines[lane.index()] = lines;
        self.machine.wake(&mut state, self.rank);
    }

    fn after(&self, lane: LaneId, lines: u64) -> Flow {
        self.act(|_| Some(Condition::Lines(lane, lines)))
    }
}
