//! The thread that finds which markers the device has reached.
//!
//! The job's own calls of the driver contend with this thread's, so it asks as little as it can.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use commtrace_schemas::shard::now_ns;
use rustc_hash::FxHashMap;

use super::markers::Marker;
use super::readings::Readings;
use super::{Driver, Stream};
use crate::Recorder;

const POLL: Duration = Duration::from_millis(10);
const POLL_UNUSED: Duration = Duration::from_millis(100);
/// How long the end of a recording waits for the device's last ops, if the job is well and if it is not.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Device {
    /// By stream, which reaches them in order.
    pending: FxHashMap<usize, VecDeque<Marker>>,
    readings: Readings,
}

impl Recorder {
    pub(crate) fn poll_markers(&self) {
        let (mut devices, mut new, mut reached) = (FxHashMap::<u32, Device>::default(), Vec::new(), Vec::new());
        while self.is_active() {
            let mut exchange = self.markers.exchange.lock();
            std::mem::swap(&mut exchange.new, &mut new);
            exchange.held += new.len();
            drop(exchange);
            for (stream, marker) in new.drain(..) {
                devices.entry(stream.device).or_default().pending.entry(stream.handle).or_default().push_back(marker);
            }
            for (&device, Device { pending, readings }) in &mut devices {
                let Some(driver) = self.driver_in_use() else { break };
                for (&handle, queue) in pending {
                    take_reached(driver, Stream { device, handle }, queue, &mut reached);
                }
                reached.iter_mut().for_each(|(_, marker, _)| marker.end_loan());
                let mut spare = readings.take_in(self, driver, device, &reached);
                let mut exchange = self.markers.exchange.lock();
                exchange.spare(device).append(&mut spare);
                exchange.held -= reached.len();
                reached.clear();
            }
            std::thread::sleep(if self.markers.in_use.load(Relaxed) { POLL } else { POLL_UNUSED });
        }
    }

    /// Gives the device a short while to complete what it holds, and then leaves the driver alone for good.
    pub fn flush_device(&self, has_failed: bool) {
        let patience = if has_failed { PATIENCE_AFTER_FAILURE } else { PATIENCE };
        let (deadline, markers) = (Instant::now() + patience, &self.markers);
        let is_waiting = || markers.in_use.load(Relaxed) && self.is_active() && !markers.all_read();
        while is_waiting() && Instant::now() < deadline {
            std::thread::sleep(POLL / 4);
        }
        markers.in_use.store(false, Relaxed);
    }
}

/// Takes off the markers that a stream has reached, each with whether the driver could say so.
fn take_reached(
    driver: &dyn Driver,
    stream: Stream,
    queue: &mut VecDeque<Marker>,
    reached: &mut Vec<(usize, Marker, bool)>,
) {
    let pending_ns = now_ns();
    // A marker without an event is reached with the one before it.
    let ask = |at: usize| {
        let stamp = queue.range(..=at).rev().find_map(|marker| marker.stamp);
        stamp.map_or(Some(true), |stamp| driver.reached(stream.device, stamp.event))
    };
    // A search by halves, which tries the last marker first: most often the stream has reached them all.
    let (mut count, mut certain, mut end) = (0, 0, queue.len());
    while count < end {
        let at = if end == queue.len() { end - 1 } else { count.midpoint(end - 1) };
        match ask(at) {
            Some(false) => end = at,
            Some(true) => (count, certain) = (at + 1, at + 1),
            None => count = at + 1,
        }
    }
    reached.extend(queue.drain(..count).enumerate().map(|(at, marker)| (stream.handle, marker, at < certain)));
    if let Some(first) = queue.front_mut() {
        first.pending_ns = pending_ns;
    }
}
