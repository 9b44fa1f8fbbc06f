//! Says when a run is hung: when no rank has completed anything for a time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use commtrace_model::CommId;

use crate::protocol::Pulse;

/// How long a worker may take to open its GPU and allocate, unless the hang timeout is longer. Creating a communicator
/// is slow on a large or busy machine, so once all its ranks have come, that gets as long.
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Watchdog {
    timeout: Duration,
    last_move: Instant,
    /// By node.
    pulses: Vec<Pulse>,
    /// For each communicator that is being created, how many of its ranks have yet to begin, and how many to finish.
    creating: BTreeMap<CommId, (usize, usize)>,
}

impl Watchdog {
    pub fn new(timeout: Duration, nodes: usize) -> Self {
        Self { timeout, last_move: Instant::now(), pulses: vec![Pulse::default(); nodes], creating: BTreeMap::new() }
    }

    pub fn pulse(&mut self, node: usize, pulse: Pulse) {
        if self.pulses.get_mut(node).is_some_and(|last| std::mem::replace(last, pulse) != pulse) {
            self.last_move = Instant::now();
        }
    }

    pub fn connecting(&mut self, comm: CommId, ranks: usize) {
        self.creating.entry(comm).or_insert((ranks, ranks)).0 -= 1;
    }

    pub fn connected(&mut self, comm: CommId) {
        self.creating.entry(comm).and_modify(|(_, unfinished)| *unfinished -= 1);
        self.moved(); // the longer limit ends here, and the rank's shard has yet to move
    }

    pub fn moved(&mut self) {
        self.last_move = Instant::now();
    }

    pub fn ops_completed(&self) -> u64 {
        self.pulses.iter().map(|pulse| pulse.ops_completed).sum()
    }

    pub fn still_for(&self) -> Duration {
        self.last_move.elapsed()
    }

    pub fn is_hung(&self) -> bool {
        let is_creating = || self.creating.values().any(|&(absent, unfinished)| absent == 0 && unfinished > 0);
        let still = self.still_for();
        still > self.timeout && (still > START_TIMEOUT || !is_creating())
    }
}
