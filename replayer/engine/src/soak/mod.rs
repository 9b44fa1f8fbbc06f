//! A soak: the same programs again and again, each round with other data, timing and splits.
//!
//! A round is a function of its seed, which every rank works out for itself from the soak's seed and the round's
//! number. Between two rounds each rank hands in a [`RoundResult`] and waits at a gate, until the one [`Coordinator`]
//! has them all and says whether there is another. So no rank is ever a round ahead: all stop at the same round, a
//! fault belongs to one round, and that round can be run alone. Only the communicators and the buffers outlive a round.
//! Each rank's shard is replaced at the gate, so the run's trace is always that of the latest round.

mod coordinator;
mod fault;
mod inputs;
mod jitter;
mod splits;

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

pub use coordinator::Soaked;
pub(crate) use coordinator::{Coordinator, RoundResult};
pub use fault::{Fault, FaultKind};
pub(crate) use inputs::RoundInputs;
pub(crate) use jitter::{Delay, Jitter};
use serde::{Deserialize, Serialize};
pub(crate) use splits::{SplitBounds, SplitBoundsByOp};

use crate::data::mix;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Soak {
    pub seed: u64,
    /// No round begins after this long. [`crate::RunConfig::rounds`] is the other limit.
    pub duration: Option<Duration>,
    /// The number that every round has, if they do not count from 1.
    pub only_round: Option<u64>,
    /// The longest delay before a launch.
    pub jitter: Duration,
    pub vary_splits: bool,
    pub fault: Option<Fault>,
}

/// One with a random seed, which only [`crate::RunConfig::rounds`] ends.
impl Default for Soak {
    fn default() -> Self {
        let (seed, jitter) = (RandomState::new().hash_one(()) >> 32, Duration::from_millis(1));
        Self { seed, duration: None, only_round: None, jitter, vary_splits: false, fault: None }
    }
}

impl Soak {
    /// The number of the round that so many came before.
    pub fn number(&self, round: u32) -> u64 {
        self.only_round.unwrap_or(u64::from(round) + 1)
    }

    /// It has 53 bits, so that any reader of JSON keeps it exact.
    pub fn seed_of(&self, number: u64) -> u64 {
        mix([self.seed, number]) >> 11
    }
}

/// What a round's seed is drawn on for, besides the data. They keep the draws apart.
#[derive(Clone, Copy)]
#[repr(u64)]
enum Draw {
    Jitter = 1 << 32,
    Shape,
    Share,
}
