//! The thread that finds which markers the device has reached.
//!
//! The job's own calls of the driver contend with this thread's, so it asks as little as it can.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use commtrace_schemas::shard::now_ns;
use rustc_hash::FxHashMap;

use super::markers::{Marker, Signal};
use super::readings::Readings;
use super::{Driver, Stamp, Stream};
use crate::Recorder;

const POLL: Duration = Duration::from_millis(10);
const LONGEST_POLLS: u32 = 5;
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
            let mut state = self.state();
            std::mem::swap(&mut state.markers.new, &mut new);
            state.markers.held += new.len();
            drop(state);
            let of_library =
                |(_, it): &(_, Marker)| if let Signal::Library(end) = it.signal { Some(end) } else { None };
            self.markers.library.supersede(new.iter().filter_map(of_library));
            for (stream, marker) in new.drain(..) {
                devices.entry(stream.device).or_default().pending.entry(stream.handle).or_default().push_back(marker);
            }
            for (&device, Device { pending, readings }) in &mut devices {
                let Some(driver) = self.driver_in_use() else { break };
                for (&handle, queue) in pending {
                    self.take_reached(driver, Stream { device, handle }, queue, &mut reached);
                    if let Some(marker) = queue.front_mut() {
                        self.follow_stuck_twin(driver, device, marker);
                    }
                }
                if reached.is_empty() {
                    continue;
                }
                for (timed, mut spare) in
                    [false, true].into_iter().zip(readings.take_in(self, driver, device, &reached))
                {
                    self.markers.pool.lock().spare(device, timed).append(&mut spare);
                }
                self.state().markers.held -= reached.len();
                reached.clear();
            }
            self.collect_fingerprints();
            // Only times get worse for waiting, and each poll gets in the way of the job's own calls.
            let is_due = || {
                self.markers.is_awaited.swap(false, Relaxed)
                    || (self.markers.in_use.load(Relaxed) && self.times_device())
            };
            (0..LONGEST_POLLS).find(|_| {
                std::thread::sleep(POLL);
                is_due()
            });
        }
    }

    /// Gives the device a short while to complete what it holds, and then leaves the driver alone for good.
    pub fn flush_device(&self, has_failed: bool) {
        let patience = if has_failed { PATIENCE_AFTER_FAILURE } else { PATIENCE };
        let (deadline, markers) = (Instant::now() + patience, &self.markers);
        let is_waiting = || markers.in_use.load(Relaxed) && self.is_active() && !self.is_device_read();
        while is_waiting() && Instant::now() < deadline {
            markers.is_awaited.store(true, Relaxed);
            std::thread::sleep(POLL / 4);
        }
        markers.in_use.store(false, Relaxed);
    }

    /// Whether all is written that the device has been asked for.
    pub(crate) fn is_device_read(&self) -> bool {
        // A graph's kernels have reported by the time that its marker is reached.
        let has_markers = !self.state().markers.all_read();
        !self.collect_fingerprints() && !has_markers
    }

    /// Takes off the markers that a stream has reached, each with whether the driver could say so.
    fn take_reached(
        &self,
        driver: &dyn Driver,
        stream: Stream,
        queue: &mut VecDeque<Marker>,
        reached: &mut Vec<(usize, Marker, bool)>,
    ) {
        let pending_ns = now_ns();
        // A marker without an event is reached with the one before it.
        let ask = |at: usize| {
            let answer = |marker: &Marker| match marker.signal {
                Signal::Timed(Stamp { event, .. }) | Signal::Untimed(event) => {
                    Some(driver.reached(stream.device, event))
                }
                Signal::Library(end) => Some(self.markers.library.reached(driver, stream.device, end)),
                Signal::AsBefore => None,
            };
            queue.range(..=at).rev().find_map(answer).unwrap_or(Some(true))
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
}
