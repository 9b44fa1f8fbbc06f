//! Puts a device's times on the host's clock, without ever waiting for the device.
//!
//! The driver tells only the time between two events. But no event is reached before the host has recorded it, or
//! while a poll finds it pending, and an idle stream reaches one at once. So the offset between the clocks is the least
//! that keeps every event from being early. It sinks a little faster than clocks drift, and each event that would be
//! early lifts it again.

use super::{Driver, Event};

/// The offset sinks by one part in this many.
const SINK: i64 = 10_000;
/// The driver gives a float's worth of digits, so times are taken from an event that is at most this far away.
const REACH_NS: i64 = 1_000_000_000;

#[derive(Default)]
pub(super) struct Clock {
    /// An event that is kept out of the pool, and its time.
    anchor: Option<(Event, i64)>,
    /// What turns the device's time into the host's, and the device's time at which that held.
    offset: Option<(i64, i64)>,
}

impl Clock {
    /// The device's time of an event that has been reached. Events that are free again go to `spare`.
    pub fn read(&mut self, driver: &dyn Driver, device: u32, event: Event, spare: &mut Vec<Event>) -> Option<i64> {
        let Some((anchor, anchor_ns)) = self.anchor else { return Some(self.anchor.insert((event, 0)).1) };
        let since = driver.elapsed_ns(device, anchor, event);
        match since.filter(|since| since.abs() > REACH_NS) {
            Some(since) => {
                self.anchor = Some((event, anchor_ns + since));
                spare.push(anchor);
            }
            None => spare.push(event),
        }
        Some(anchor_ns + since?)
    }

    /// Takes in that the device's time `at` lies within these times of the host.
    pub fn bound(&mut self, at: i64, not_before_ns: u64, not_after_ns: u64) {
        let (offset, as_of) = self.offset.unwrap_or((i64::MIN, at));
        let sunk = offset.saturating_sub((at - as_of).max(0) / SINK);
        self.offset = Some((sunk.min(not_after_ns as i64 - at).max(not_before_ns as i64 - at), as_of.max(at)));
    }

    pub fn on_host(&self, at: i64) -> u64 {
        (at + self.offset.map_or(0, |(offset, _)| offset)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::Clock;

    #[test]
    fn it_follows_a_drift_either_way_and_is_not_misled_by_a_busy_stream() {
        for drift in [1.00005, 0.99995] {
            let mut clock = Clock::default();
            for ms in 0..100_000u64 {
                let truth = 5_000_000_000 + ms * 1_000_000;
                let (at, backlog) = ((ms as f64 * 1e6 * drift) as i64, if ms % 100 == 0 { 0 } else { 7_000_000 });
                clock.bound(at, truth - backlog, truth + 10_000_000);
                assert!(clock.on_host(at).abs_diff(truth) < 20_000, "at {ms} ms");
            }
        }
    }
}
