//! The caller's own thread, which reports progress and keeps the gate between a soak's rounds.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use commtrace_schemas::Rank;
use parking_lot::MutexGuard;

use super::{Machine, State};
use crate::soak::{Coordinator, RoundResult};
use crate::{Ending, Watcher};

#[derive(Default)]
pub(super) struct Gate {
    results: Vec<(Rank, RoundResult)>,
    /// How many rounds the coordinator has answered for, and its last answer.
    pub answers: u32,
    pub goes_on: bool,
}

impl<'a> Machine<'a> {
    /// Returns when the run has ended.
    pub fn watch(&self, watcher: &Watcher<'_>, coordinator: &mut Option<Coordinator<'_>>) -> Ending {
        let mut state = self.state.lock();
        loop {
            let completed = state.completed;
            MutexGuard::unlocked(&mut state, || (watcher.on_progress)(completed));
            if let Some(coordinator) = coordinator.as_mut().filter(|_| state.gate.results.len() == self.ranks.len()) {
                self.open_gate(&mut state, coordinator);
            }
            if watcher.cancelled.load(Relaxed) && coordinator.as_mut().is_none_or(Coordinator::gives_up) {
                self.finish(&mut state, Ending::Cancelled);
            }
            if let Some(ending) = &state.ending {
                return ending.clone();
            }
            self.watcher_waker.wait_for(&mut state, Duration::from_millis(50));
        }
    }

    /// With the last result of a round, the watcher counts as moving.
    pub(super) fn hand_in(&self, state: &mut State<'a>, rank: Rank, result: RoundResult) {
        state.gate.results.push((rank, result));
        if state.gate.results.len() == self.ranks.len() {
            state.moving += 1;
            self.watcher_waker.notify_one();
        }
    }

    fn open_gate(&self, state: &mut State<'a>, coordinator: &mut Coordinator<'_>) {
        let answers = state.gate.results.drain(..).map(|(rank, result)| coordinator.take(rank, result));
        state.gate.goes_on = answers.fold(None, Option::or) == Some(true);
        state.gate.answers += 1;
        self.ranks.iter().for_each(|rank| self.wake(state, rank.script.program.rank));
        self.one_stops(state);
    }
}
