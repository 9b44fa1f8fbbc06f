//! What a piece of work took, by which the next is spaced out.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// CPU time, of all threads. The wall's would grow on a busy host or a slow folder, where pausing wins nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost(Duration);

impl Cost {
    /// The time after which it has been this share of a core.
    pub fn pause(self, share: f64) -> Duration {
        self.0.div_f64(share)
    }
}

pub(super) fn measured<T>(cost: &mut Cost, work: impl FnOnce() -> T) -> T {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let (before, result) = (used(), work());
    *cost = Cost(used().saturating_sub(before));
    result
}
