//! Follows ops to their completion on the device.
//!
//! After an op, the recorder puts an event of its own, a marker, on the stream that runs the op. No stream waits for a
//! marker, so the job's order of work is unchanged, and a marker holds no communicator, graph or tensor. A thread of
//! its own polls the markers, because a driver call can block for as long as the job hangs.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::{Driver, Event, Stream};
use crate::progress::Subject;
use crate::{Recorder, lock};

const POLL: Duration = Duration::from_millis(10);
const POLL_UNUSED: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Markers {
    /// Whether the job has used a device, and has not begun to exit.
    pub in_use: AtomicBool,
    queues: Mutex<FxHashMap<Stream, Queue>>,
}

/// One stream's markers, which it reaches in order.
#[derive(Default)]
struct Queue {
    pending: VecDeque<(Event, Subject)>,
    spare: Vec<Event>,
}

impl Markers {
    fn queue<T>(&self, stream: Stream, use_queue: impl FnOnce(&mut Queue) -> T) -> T {
        use_queue(lock(&self.queues).entry(stream).or_default())
    }
}

impl Recorder {
    /// Follows `subject`, which is complete once `stream` has done all that it holds now.
    pub(crate) fn watch(&self, subject: Subject, stream: Stream, needed: bool) {
        let Some(driver) = self.settings.driver.as_ref().filter(|_| self.markers.in_use.load(Relaxed)) else { return };
        let spare = self.markers.queue(stream, |queue| queue.spare.pop());
        if let Some(event) = driver.mark(stream, spare) {
            let mut state = self.state();
            let needed_ns = needed.then_some(state.log.moved_ns);
            state.flights.add(subject, needed_ns);
            drop(state);
            self.markers.queue(stream, |queue| queue.pending.push_back((event, subject)));
        }
    }

    pub(crate) fn poll_markers(&self) {
        let Some(driver) = self.settings.driver.as_deref() else { return };
        while self.is_active() {
            let streams: Vec<_> = lock(&self.markers.queues).keys().copied().collect();
            streams.into_iter().for_each(|stream| self.poll_stream(driver, stream));
            std::thread::sleep(if self.markers.in_use.load(Relaxed) { POLL } else { POLL_UNUSED });
        }
    }

    fn poll_stream(&self, driver: &dyn Driver, stream: Stream) {
        while self.markers.in_use.load(Relaxed)
            && let Some((event, subject)) = self.markers.queue(stream, |queue| queue.pending.front().copied())
        {
            let reached = driver.reached(stream.device, event);
            if reached == Some(false) {
                return;
            }
            self.markers.queue(stream, |queue| {
                queue.pending.pop_front();
                queue.spare.push(event);
            });
            self.state().land(subject, reached.is_some());
        }
    }

    /// Gives the device a short while to complete what it holds, and then leaves the driver alone for good.
    pub fn flush_device(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        let is_waiting = || self.markers.in_use.load(Relaxed) && self.is_active() && !self.state().flights.is_empty();
        while is_waiting() && Instant::now() < deadline {
            std::thread::sleep(POLL / 4);
        }
        self.markers.in_use.store(false, Relaxed);
    }
}
