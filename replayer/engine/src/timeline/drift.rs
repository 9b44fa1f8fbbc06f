//! Follows how a device's clock drifts from the host's, without ever waiting for the device.
//!
//! Each GPU has its own oscillator, which is off by up to 100 parts in a million. After a minute, ranks that are
//! simultaneous would seem milliseconds apart. So an event is recorded now and then on a stream that has no other work.
//! It happens after the host has recorded it and before the host sees it done, and the correction moves only as far as
//! it must to keep the event between those two times. A probe that was held up has wide bounds, and changes nothing.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use commtrace_schemas::shard::now_ns;
use parking_lot::Mutex;

use super::{Events, Result};

/// In this time, clocks drift apart by about as much as a probe is uncertain.
const PROBE_EVERY_NS: u64 = 50_000_000;
/// How long the host spins for a probe. An idle stream takes a few microseconds.
const SPIN_NS: u64 = 200_000;
/// A first tie that is less certain than this is tried again, so many times at most.
const TIGHT_NS: u64 = 50_000;
const TRIES: usize = 8;

pub(crate) struct Drift<E> {
    ring: E,
    probes: Mutex<Probes>,
    correction_ns: AtomicI64,
}

struct Probes {
    /// The place of the last one that has happened, and its time by the device's clock, from the host's at the start.
    place: usize,
    device_ns: u64,
    /// When the newest was recorded, and whether it has yet to be seen done.
    recorded_ns: u64,
    is_pending: bool,
}

impl<E: Events> Drift<E> {
    /// How many events its ring needs.
    pub const EVENTS: usize = 2;

    pub fn new(ring: E) -> Result<Self> {
        let device_ns = tie(&ring, 0)?;
        let probes = Mutex::new(Probes { place: 0, device_ns, recorded_ns: device_ns, is_pending: false });
        Ok(Self { ring, probes, correction_ns: AtomicI64::new(0) })
    }

    /// How much more time has passed on the host than on the device. It probes first, if that is due.
    pub fn correction_ns(&self) -> Result<i64> {
        if let Some(mut probes) = self.probes.try_lock() {
            self.probe(&mut probes)?;
        }
        Ok(self.correction_ns.load(Relaxed))
    }

    fn probe(&self, probes: &mut Probes) -> Result<()> {
        let (next, now) = (1 - probes.place, now_ns());
        if !probes.is_pending {
            if now.saturating_sub(probes.recorded_ns) < PROBE_EVERY_NS {
                return Ok(());
            }
            (probes.recorded_ns, probes.is_pending) = (now, true);
            self.ring.record(next)?;
        }
        let since = loop {
            match self.ring.ns_between(probes.place, next)? {
                Some(since) => break since,
                None if now_ns().saturating_sub(probes.recorded_ns) > SPIN_NS => return Ok(()),
                None => std::hint::spin_loop(),
            }
        };
        let (seen_ns, device_ns) = (now_ns(), probes.device_ns + since.round() as u64);
        let [least, most] = [probes.recorded_ns, seen_ns].map(|host_ns| host_ns as i64 - device_ns as i64);
        self.correction_ns.store(self.correction_ns.load(Relaxed).max(least).min(most), Relaxed);
        (probes.place, probes.device_ns, probes.is_pending) = (next, device_ns, false);
        Ok(())
    }
}

/// Records an event on an idle stream, and gives the host's time at which it happened.
pub(super) fn tie(ring: &impl Events, place: usize) -> Result<u64> {
    let mut seen_ns = 0;
    for _ in 0..TRIES {
        let recorded_ns = now_ns();
        ring.record(place)?;
        while ring.ns_between(place, place)?.is_none() {
            if now_ns().saturating_sub(recorded_ns) > PROBE_EVERY_NS {
                return Ok(now_ns()); // a device that does not answer is the watchdog's matter
            }
            std::thread::yield_now();
        }
        seen_ns = now_ns();
        if seen_ns.saturating_sub(recorded_ns) <= TIGHT_NS {
            break;
        }
    }
    Ok(seen_ns)
}
