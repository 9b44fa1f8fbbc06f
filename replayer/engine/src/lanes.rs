//! How far each of a rank's lanes has run, for the others to wait on.

use commtrace_model::LaneId;
use parking_lot::{Condvar, Mutex};

/// A count that only grows.
#[derive(Default)]
pub(crate) struct Counter {
    count: Mutex<u64>,
    waker: Condvar,
}

impl Counter {
    pub fn set(&self, count: u64) {
        *self.count.lock() = count;
        self.waker.notify_all();
    }

    pub fn wait_for(&self, count: u64) {
        self.waker.wait_while(&mut self.count.lock(), |reached| *reached < count);
    }
}

pub(crate) struct Lanes(Vec<Counter>);

impl Lanes {
    pub fn new(lanes: usize) -> Self {
        Self((0..lanes).map(|_| Counter::default()).collect())
    }

    pub fn publish(&self, lane: LaneId, lines: u64) {
        self.0[lane.index()].set(lines);
    }

    pub fn after(&self, lane: LaneId, lines: u64) {
        self.0[lane.index()].wait_for(lines);
    }
}
