//! A replay from end to end: what is asked for, every choice that follows from it, the run, and its verdict.
//!
//! 1. [`Size::apply`] gives a trace the ranks and the message sizes that are asked for.
//! 2. [`Prepared::new`] chooses the backend, cuts and plans the job, and refuses what cannot end well.
//! 3. [`Prepared::run`] runs it, reads the run's own trace back, and gives an [`Outcome`].
//!
//! Nothing here prints. Messages name the options by their flags, which is how the manual has them.

/// Returns [`crate::Error::Refused`].
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(crate::Error::Refused(format!($($message)*)))
    };
}

mod hardware;
mod outcome;
mod prepare;
mod size;
mod timing;
mod trim;
pub mod versus;

use std::collections::BTreeMap;
use std::time::Duration;

use commtrace_schemas::Init;
pub use hardware::{BackendChoice, Hardware, SharingChoice};
pub use outcome::Outcome;
pub use prepare::Prepared;
pub use size::{MissingRanks, Size};
pub use timing::{ComputeScale, PaceChoice, Timing};
pub use trim::{Trimmed, trim};

use crate::soak::Soak;

/// How a job is to be replayed. Each field is the flag of its name, and the default is `replay` with no flags.
#[derive(Clone)]
pub struct Request {
    pub hardware: Hardware,
    pub timing: Timing,
    /// `None` launches CUDA graphs as such wherever the backend can.
    pub graphs: Option<bool>,
    /// How many times the job runs. For a soak, the most that it may.
    pub rounds: u32,
    /// The seed of the data, if every output is to be checked. A soak's always is, with the soak's seed.
    pub verify: Option<u64>,
    pub soak: Option<Soak>,
    pub time_every_op: bool,
    pub hang_timeout: Duration,
    pub init: Option<Init>,
    pub serialize_groups: bool,
    pub allow_skips: bool,
    pub strict: bool,
    /// For [`commtrace_schemas::Run::replay_options`]: the options that bear on the run's time, as the user wrote them.
    pub as_written: BTreeMap<String, String>,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            hardware: Hardware::default(),
            timing: Timing::default(),
            graphs: None,
            rounds: 1,
            verify: None,
            soak: None,
            time_every_op: false,
            hang_timeout: crate::RunConfig::default().hang_timeout,
            init: None,
            serialize_groups: false,
            allow_skips: false,
            strict: false,
            as_written: BTreeMap::new(),
        }
    }
}

/// Takes what the user should know of the choices that are made.
pub trait Log {
    fn note(&self, text: &str);
    fn warn(&self, text: &str);
}
