//! Waits that end on time.

#[cfg_attr(test, path = "pause/fake_clock.rs")]
pub(crate) mod clock;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use clock::now_ns;

/// A sleep can end this much too late, so the last of a wait is spent awake where a core is free for that.
const AWAKE_NS: u64 = 300_000;
/// The most of a lane's own work that counts towards its next pause. Any more was time blocked in a library.
const MAX_CREDIT_NS: u64 = 200_000;
/// A pause is broken off this often, and less often the more lanes share a core.
const PULSE: Duration = Duration::from_millis(50);
const SLOWEST_PULSE: Duration = Duration::from_millis(500);

/// The lanes that run in this process.
static LANES: AtomicUsize = AtomicUsize::new(0);

/// At least 1.
fn lanes_a_core() -> u32 {
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    LANES.load(Relaxed).div_ceil(*CORES).max(1) as u32
}

/// How long a thread that must act at `deadline_ns` may sleep now. Where many lanes share a core, one that stayed awake
/// would only keep others from it, so each sleeps to the end. A rank's second lane mostly idles, so two are not many.
pub(crate) fn may_sleep(deadline_ns: u64) -> Option<Duration> {
    let awake_ns = if lanes_a_core() > 2 { 0 } else { AWAKE_NS };
    deadline_ns.checked_sub(now_ns() + awake_ns).map(Duration::from_nanos)
}

/// Places a lane's pauses. The job's gaps include what its calls cost its host, so what the replay's calls cost is
/// taken off the next pause, as is what a sleep overran. Time in which the lane was stopped is not.
pub(crate) struct Pacer {
    /// When the last pause was due to end, or the last stop did.
    since_ns: u64,
}

/// Lets this thread's sleeps end late by a microsecond for each thread that shares its core, where the kernel's default
/// is 50 in all. A few then wake on time, and a crowd, which must queue for the core anyway, shares its interrupts.
pub(crate) fn sleep_among(threads_a_core: usize) {
    let slack_ns = (threads_a_core as u64 * 1000).clamp(1, MAX_CREDIT_NS);
    // SAFETY: this call takes a number and touches no memory.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, slack_ns as libc::c_ulong) };
}

impl Default for Pacer {
    fn default() -> Self {
        LANES.fetch_add(1, Relaxed);
        Self { since_ns: 0 }
    }
}

impl Drop for Pacer {
    fn drop(&mut self) {
        LANES.fetch_sub(1, Relaxed);
    }
}

impl Pacer {
    pub fn resume(&mut self) {
        self.since_ns = now_ns();
    }

    /// Calls `pulse` at the start, and then at least twice a second. An error from it ends the pause.
    pub fn pause<E>(&mut self, ns: u64, pulse: impl Fn() -> Result<(), E>) -> Result<(), E> {
        self.since_ns = self.since_ns.max(now_ns() - MAX_CREDIT_NS) + ns;
        pulse()?;
        while let Some(rest) = may_sleep(self.since_ns) {
            clock::sleep(rest.min(SLOWEST_PULSE.min(PULSE * lanes_a_core())));
            pulse()?;
        }
        while now_ns() < self.since_ns {
            clock::spin();
        }
        Ok(())
    }
}
