//! Follows the job's calls on the device.
//!
//! The recorder puts events of its own, markers, on the job's streams: after an op on the stream that runs it and, if
//! it keeps device times, before each call on the caller's stream. No stream waits for a marker, so the job's order of
//! work is unchanged, and a marker holds no communicator, graph or tensor. A thread of its own polls the markers,
//! because a driver call can block for as long as the job hangs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::OpKey;
use commtrace_schemas::shard::{now_ns, prefetch_after};

use super::{Driver, Event, Loan, Stream};
use crate::progress::{Flight, Subject};
use crate::{BriefLock, Recorder};

#[derive(Default)]
pub(crate) struct Markers {
    /// Whether the job has used a device, and has not begun to exit.
    pub in_use: AtomicBool,
    /// What the job's threads and the polling thread hand each other.
    pub(super) exchange: BriefLock<Exchange>,
}

#[derive(Default)]
pub(super) struct Exchange {
    /// The markers that have been set since the last poll.
    pub new: Vec<(Stream, Marker)>,
    /// How many the polling thread holds.
    pub held: usize,
    /// By device, the events that are free.
    spare: Vec<Vec<Event>>,
}

impl Exchange {
    pub fn spare(&mut self, device: u32) -> &mut Vec<Event> {
        if self.spare.len() <= device as usize {
            self.spare.resize_with(device as usize + 1, Vec::new);
        }
        &mut self.spare[device as usize]
    }
}

/// An event on a stream and, if device times are kept, the host's time just before it was put there.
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
    /// Set if the stamp's event is the library's.
    pub loan: Option<Loan>,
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
    pub fn push(&self, stream: Stream, stamp: Option<Stamp>, purpose: Purpose) {
        self.add(stream, Marker { stamp, purpose, loan: None, pending_ns: 0 });
    }

    #[inline]
    fn add(&self, stream: Stream, marker: Marker) {
        let new = &mut self.exchange.lock().new;
        new.push((stream, marker));
        prefetch_after(new.as_ptr_range().end.cast::<u8>().wrapping_sub(1));
    }

    /// Whether every marker that has been set has been dealt with.
    pub fn all_read(&self) -> bool {
        let exchange = self.exchange.lock();
        exchange.new.is_empty() && exchange.held == 0
    }
}

impl Recorder {
    /// Whether device times are kept for the calls that are made now.
    pub(crate) fn times_device(&self) -> bool {
        self.settings.times_device && self.is_in_range()
    }

    /// Whether it matters now what the device has completed.
    pub(crate) fn follows_device(&self) -> bool {
        self.is_in_range() || self.settings.hang_timeout.is_some()
    }

    /// Puts an event on a stream that is not being captured, if device times are kept.
    pub(crate) fn stamp(&self, stream: Stream) -> Option<Stamp> {
        self.times_device().then(|| self.put_event(stream))?
    }

    /// Gives back a stamp that will not be read.
    pub(crate) fn discard(&self, stream: Stream, stamp: Option<Stamp>) {
        if let Some(stamp) = stamp {
            self.markers.exchange.lock().spare(stream.device).push(stamp.event);
        }
    }

    /// Has the time written at which `stream` gets to a wait or another call, if device times are kept.
    pub(crate) fn time_call(&self, stream: Stream, purpose: Purpose) {
        if self.times_device() {
            self.put_marker(stream, purpose);
        }
    }

    pub(crate) fn put_marker(&self, stream: Stream, purpose: Purpose) {
        if let Some(stamp) = self.put_event(stream) {
            self.markers.push(stream, Some(stamp), purpose);
        }
    }

    /// Times a wait that comes straight after another on its stream.
    pub(crate) fn time_next_wait(&self, stream: Stream, key: OpKey) {
        if self.times_device() && self.driver_in_use().is_some() {
            self.markers.push(stream, None, Purpose::Wait(key));
        }
    }

    /// Follows `subject`, which is complete once `stream` has done all that it holds now.
    pub(crate) fn watch(&self, subject: Subject, start: Option<Stamp>, stream: Stream, needed: bool) {
        let Some(end) = self.follows_device().then(|| self.put_event(stream)).flatten() else {
            return self.discard(stream, start);
        };
        let marker = Marker { stamp: Some(end), purpose: Purpose::End(subject, start), loan: None, pending_ns: 0 };
        self.take_off(subject, stream, marker, needed);
    }

    /// Counts `subject` as in flight until the polling thread finds that `stream` has reached `marker`.
    #[inline]
    pub(super) fn take_off(&self, subject: Subject, stream: Stream, marker: Marker, needed: bool) {
        let mut state = self.state();
        let needed_ns = needed.then_some(state.log.moved_ns);
        state.flights.add(subject, Flight { needed_ns, is_written: self.is_in_range() });
        drop(state);
        self.markers.add(stream, marker);
    }

    pub(super) fn driver_in_use(&self) -> Option<&dyn Driver> {
        self.settings.driver.as_deref().filter(|_| self.markers.in_use.load(Relaxed))
    }

    fn put_event(&self, stream: Stream) -> Option<Stamp> {
        let (driver, timed) = (self.driver_in_use()?, self.settings.times_device);
        let (spare, host_ns) = (self.markers.exchange.lock().spare(stream.device).pop(), timed.then(now_ns));
        Some(Stamp { event: driver.mark(stream, spare, timed)?, host_ns: host_ns.unwrap_or(0) })
    }
}
