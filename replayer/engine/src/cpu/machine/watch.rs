//! The caller's own thread, which reports progress and keeps the gate between a soak's rounds.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use commtrace_schemas::Rank;
use parking_lot::MutexGuard;

use super::{Machine, State};
use crate::soak::{Conductor, Lap};
use crate::{Ending, Watcher};

#[derive(Default)]
pub(super) struct Gate {
    laps: Vec<(Rank, Lap)>,
    /// How many rounds the conductor has answered for, and its last answer.
    pub answers: u32,
    pub goes_on: bool,
}

impl<'a> Machine<'a> {
    /// Returns when the run has ended.
    pub fn watch(&self, watcher: &Watcher<'_>, conductor: &mut Option<Conductor<'_>>) -> Ending {
        let mut state = self.state.lock();
        loop {
            let completed = state.completed;
            MutexGuard::unlocked(&mut state, || (watcher.on_progress)(completed));
            if let Some(conductor) = conductor.as_mut().filter(|_| state.gate.laps.len() == self.ranks.len()) {
                self.open_gate(&mut state, conductor);
            }
            if watcher.cancelled.load(Relaxed) && conductor.as_mut().is_none_or(Conductor::gives_up) {
                self.finish(&mut state, Ending::Cancelled);
            }
            if let Some(ending) = &state.ending {
                return ending.clone();
            }
            self.watcher_waker.wait_for(&mut state, Duration::from_millis(50));
        }
    }

    /// With the last lap of a round, the watcher counts as moving.
    pub(super) fn hand_in(&self, state: &mut State<'a>, rank: Rank, lap: Lap) {
        state.gate.laps.push((rank, lap));
        if state.gate.laps.len() == self.ranks.len() {
            state.moving += 1;
            self.watcher_waker.notify_one();
        }
    }

    fn open_gate(&self, state: &mut State<'a>, conductor: &mut Conductor<'_>) {
        let answers = state.gate.laps.drain(..).map(|(rank, lap)| conductor.take(rank, lap));
        state.gate.goes_on = answers.fold(None, Option::or) == Some(true);
        state.gate.answers += 1;
        self.ranks.iter().for_each(|rank| self.wake(state, rank.script.program.rank));
        self.one_stops(state);
    }
}
