//! Waits that end on time.

use std::time::Duration;

use commtrace_schemas::shard::now_ns;

/// A sleep can end this much too late, so the last of a wait is spent awake.
const AWAKE_NS: u64 = 300_000;
/// The most of a lane's own work that counts towards its next pause. Any more was time blocked in a library.
const MAX_CREDIT_NS: u64 = 200_000;

/// How long a thread that must act at `deadline_ns` may sleep now.
pub(crate) fn may_sleep(deadline_ns: u64) -> Option<Duration> {
    deadline_ns.checked_sub(now_ns() + AWAKE_NS).map(Duration::from_nanos)
}

/// Places a lane's pauses. The job's gaps include what its calls cost its host, so what the replay's calls cost is
/// taken off the next pause. Time in which the lane was stopped is not.
#[derive(Default)]
pub(crate) struct Pacer {
    /// When the last pause was due to end, or the last stop did.
    since_ns: u64,
}

impl Pacer {
    pub fn resume(&mut self) {
        self.since_ns = now_ns();
    }

    /// Calls `pulse` at the start, and then several times a second. An error from it ends the pause.
    pub fn pause<E>(&mut self, ns: u64, pulse: impl Fn() -> Result<(), E>) -> Result<(), E> {
        self.since_ns = self.since_ns.max(now_ns() - MAX_CREDIT_NS) + ns;
        pulse()?;
        while let Some(rest) = may_sleep(self.since_ns) {
            std::thread::sleep(rest.min(Duration::from_millis(50)));
            pulse()?;
        }
        while now_ns() < self.since_ns {
            std::thread::yield_now();
        }
        Ok(())
    }
}
