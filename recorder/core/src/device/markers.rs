//! Follows the job's calls on the device.
//!
//! The recorder puts events of its own, markers, on the job's streams: after an op on the stream that runs it and, if
//! it keeps device times, before each call on the caller's stream. No stream waits for a marker, so the job's order of
//! work is unchanged, and a marker holds no communicator, graph or tensor. A thread of its own polls the markers,
//! because a driver call can block for as long as the job hangs.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use commtrace_schemas::OpKey;
use commtrace_schemas::shard::now_ns;
use rustc_hash::FxHashMap;

use super::readings::Readings;
use super::{Driver, Event, Stream};
use crate::progress::Subject;
use crate::{Recorder, lock};

const POLL: Duration = Duration::from_millis(10);
const POLL_UNUSED: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Markers {
    /// Whether the job has used a device, and has not begun to exit.
    pub in_use: AtomicBool,
    /// How many markers have been set and not yet been dealt with.
    unread: AtomicUsize,
    devices: Mutex<FxHashMap<u32, Device>>,
}

#[derive(Default)]
struct Device {
    /// By stream, which reaches them in order.
    pending: FxHashMap<usize, VecDeque<Marker>>,
    spare: Vec<Event>,
}

/// An event on a stream, and the host's time just before it was put there.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub(super) event: Event,
    pub(super) host_ns: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Marker {
    /// A wait that follows another at once needs none.
    pub stamp: Option<Stamp>,
    pub purpose: Purpose,
    /// The last time at which it was seen pending.
    pub pending_ns: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// It follows an op or a graph launch. The stamp is the one before that, on the caller's stream.
    End(Subject, Option<Stamp>),
    Wait(OpKey),
    /// It stands at the call that was made at this time, or behind it.
    Call {
        call_ns: u64,
        passed: bool,
    },
}

impl Markers {
    fn of<T>(&self, device: u32, use_device: impl FnOnce(&mut Device) -> T) -> T {
        use_device(lock(&self.devices).entry(device).or_default())
    }

    pub fn push(&self, stream: Stream, stamp: Option<Stamp>, purpose: Purpose) {
        self.unread.fetch_add(1, Relaxed);
        let marker = Marker { stamp, purpose, pending_ns: 0 };
        self.of(stream.device, |device| device.pending.entry(stream.handle).or_default().push_back(marker));
    }

    /// Takes off the markers that a stream has reached, each with whether the driver could say so.
    fn take_reached(&self, driver: &dyn Driver, stream: Stream, reached: &mut Vec<(usize, Marker, bool)>) {
        let queue = |use_queue: &dyn Fn(&mut VecDeque<Marker>) -> Option<Marker>| {
            self.of(stream.device, |device| use_queue(device.pending.get_mut(&stream.handle)?))
        };
        while self.in_use.load(Relaxed)
            && let Some(marker) = queue(&|queue| queue.front().copied())
        {
            let pending_ns = now_ns();
            let answer = marker.stamp.map_or(Some(true), |stamp| driver.reached(stream.device, stamp.event));
            if answer == Some(false) {
                queue(&|queue| Some(std::mem::replace(queue.front_mut()?, Marker { pending_ns, ..marker })));
                return;
            }
            queue(&VecDeque::pop_front);
            reached.push((stream.handle, marker, answer.is_some()));
        }
    }
}

impl Recorder {
    /// Puts an event on a stream that is not being captured, if device times are kept.
    pub(crate) fn stamp(&self, stream: Stream) -> Option<Stamp> {
        self.settings.times_device.then(|| self.put_event(stream))?
    }

    /// Gives back a stamp that will not be read.
    pub(crate) fn discard(&self, stream: Stream, stamp: Option<Stamp>) {
        if let Some(stamp) = stamp {
            self.markers.of(stream.device, |device| device.spare.push(stamp.event));
        }
    }

    /// Has the time written at which `stream` gets to a wait or another call.
    pub(crate) fn time_call(&self, stream: Stream, purpose: Purpose) {
        if let Some(stamp) = self.stamp(stream) {
            self.markers.push(stream, Some(stamp), purpose);
        }
    }

    /// The same for a wait that comes straight after another on its stream.
    pub(crate) fn time_next_wait(&self, stream: Stream, key: OpKey) {
        if self.settings.times_device && self.driver_in_use().is_some() {
            self.markers.push(stream, None, Purpose::Wait(key));
        }
    }

    /// Follows `subject`, which is complete once `stream` has done all that it holds now.
    pub(crate) fn watch(&self, subject: Subject, start: Option<Stamp>, stream: Stream, needed: bool) {
        let Some(end) = self.put_event(stream) else { return self.discard(stream, start) };
        let mut state = self.state();
        let needed_ns = needed.then_some(state.log.moved_ns);
        state.flights.add(subject, needed_ns);
        drop(state);
        self.markers.push(stream, Some(end), Purpose::End(subject, start));
    }

    fn driver_in_use(&self) -> Option<&dyn Driver> {
        self.settings.driver.as_deref().filter(|_| self.markers.in_use.load(Relaxed))
    }

    fn put_event(&self, stream: Stream) -> Option<Stamp> {
        let driver = self.driver_in_use()?;
        let (spare, host_ns) = (self.markers.of(stream.device, |device| device.spare.pop()), now_ns());
        Some(Stamp { event: driver.mark(stream, spare, self.settings.times_device)?, host_ns })
    }

    pub(crate) fn poll_markers(&self) {
        let Some(driver) = self.settings.driver.as_deref() else { return };
        let (mut readings, mut reached) = (FxHashMap::<u32, Readings>::default(), Vec::new());
        while self.is_active() {
            let streams_of =
                |(&index, device): (&u32, &Device)| (index, Vec::from_iter(device.pending.keys().copied()));
            let devices: Vec<_> = lock(&self.markers.devices).iter().map(streams_of).collect();
            for (device, handles) in devices {
                for handle in handles {
                    self.markers.take_reached(driver, Stream { device, handle }, &mut reached);
                }
                let mut spare = readings.entry(device).or_default().take_in(self, driver, device, &reached);
                self.markers.of(device, |device| device.spare.append(&mut spare));
                self.markers.unread.fetch_sub(reached.len(), Relaxed);
                reached.clear();
            }
            std::thread::sleep(if self.markers.in_use.load(Relaxed) { POLL } else { POLL_UNUSED });
        }
    }

    /// Gives the device a short while to complete what it holds, and then leaves the driver alone for good.
    pub fn flush_device(&self, patience: Duration) {
        let (deadline, markers) = (Instant::now() + patience, &self.markers);
        let is_waiting = || markers.in_use.load(Relaxed) && self.is_active() && markers.unread.load(Relaxed) > 0;
        while is_waiting() && Instant::now() < deadline {
            std::thread::sleep(POLL / 4);
        }
        markers.in_use.store(false, Relaxed);
    }
}
