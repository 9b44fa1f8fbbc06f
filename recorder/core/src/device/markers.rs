//! Follows the job's calls on the device.
//!
//! The recorder puts events of its own, markers, on the job's streams: after an op on the stream that runs it and, in a
//! timed step, before each call on the caller's stream. No stream waits for a marker, so the job's order of work is
//! unchanged, and a marker holds no communicator, graph or tensor. A thread of its own polls the markers, because a
//! driver call can block for as long as the job hangs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::OpKey;
use commtrace_schemas::shard::{now_ns, prefetch_after};

use super::library_events::{LibraryEvent, LibraryEvents};
use super::network::Network;
use super::{Driver, Event, Stream, Twin};
use crate::progress::{Flight, Subject};
use crate::recorder::State;
use crate::{BriefLock, Recorder, Timing};

#[derive(Default)]
pub(crate) struct Markers {
    /// Whether the job has used a device, and has not begun to exit.
    pub in_use: AtomicBool,
    /// Whether the step under way is one that `Timing::Auto` leaves out.
    pub is_passed_over: AtomicBool,
    /// Whether the next poll should come soon.
    pub(super) is_awaited: AtomicBool,
    pub library: LibraryEvents,
    pub(super) pool: BriefLock<Pool>,
    pub(super) network: Network,
}

/// What the job's threads hand the polling thread.
#[derive(Default)]
pub(crate) struct Exchange {
    /// The markers that have been set since the last poll.
    pub(super) new: Vec<(Stream, Marker)>,
    /// How many the polling thread holds.
    pub(super) held: usize,
}

/// By device, the events that are free: those without times, and those with.
#[derive(Default)]
pub(super) struct Pool(Vec<[Vec<Event>; 2]>);

impl Pool {
    pub fn spare(&mut self, device: u32, timed: bool) -> &mut Vec<Event> {
        if self.0.len() <= device as usize {
            self.0.resize_with(device as usize + 1, Default::default);
        }
        &mut self.0[device as usize][usize::from(timed)]
    }
}

/// A timed event on a stream, and the host's time just before it was put there.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub(super) event: Event,
    pub(super) host_ns: u64,
}

/// What tells that a stream has come to a marker.
#[derive(Clone, Copy)]
pub(crate) enum Signal {
    Timed(Stamp),
    Untimed(Event),
    Library(LibraryEvent),
    /// For a wait that follows another at once.
    AsBefore,
}

pub(super) struct Marker {
    pub signal: Signal,
    pub purpose: Purpose,
    /// What ran in place of the job's graph, if it follows such a launch.
    pub twin: Option<Arc<Twin>>,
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

impl Marker {
    pub fn new(signal: Signal, purpose: Purpose) -> Self {
        Self { signal, purpose, twin: None, pending_ns: 0 }
    }

    pub fn stamp(&self) -> Option<Stamp> {
        if let Signal::Timed(stamp) = self.signal { Some(stamp) } else { None }
    }
}

impl Exchange {
    #[inline]
    pub fn push(&mut self, stream: Stream, signal: Signal, purpose: Purpose) {
        self.new.push((stream, Marker::new(signal, purpose)));
        prefetch_after(self.new.as_ptr_range().end.cast::<u8>().wrapping_sub(1));
    }

    /// Whether every marker that has been set has been dealt with.
    pub fn all_read(&self) -> bool {
        self.new.is_empty() && self.held == 0
    }
}

impl State {
    /// Counts `subject` as in flight until the polling thread finds that `stream` has come to `end`.
    #[inline]
    pub fn take_off(&mut self, subject: Subject, start: Option<Stamp>, stream: Stream, end: Signal, needed: bool) {
        let needed_ns = needed.then_some(self.log.moved_ns);
        self.flights.add(subject, Flight { needed_ns, is_written: self.log.is_in_range() });
        self.markers.push(stream, end, Purpose::End(subject, start));
    }
}

impl Recorder {
    /// Whether any device times are kept at this point of the job.
    #[inline]
    pub(crate) fn has_times(&self) -> bool {
        self.settings.timing != Timing::Off && self.is_in_range()
    }

    /// Whether they are kept for all the calls that are made now.
    #[inline]
    pub fn times_device(&self) -> bool {
        !self.markers.is_passed_over.load(Relaxed) && self.has_times()
    }

    /// Takes in what the schedule has decided.
    #[inline]
    pub(crate) fn switch_timing(&self, is_timed: Option<bool>) {
        if let Some(is_timed) = is_timed.filter(|_| self.settings.timing == Timing::Auto) {
            self.markers.is_passed_over.store(!is_timed, Relaxed);
        }
    }

    /// Whether it matters now what the device has completed.
    #[inline]
    pub(crate) fn follows_device(&self) -> bool {
        self.is_in_range() || self.settings.hang_timeout.is_some()
    }

    /// Puts a timed event on a stream that is not being captured.
    pub(crate) fn stamp(&self, stream: Stream) -> Option<Stamp> {
        let (driver, spare) = (self.driver_in_use()?, self.markers.pool.lock().spare(stream.device, true).pop());
        let host_ns = now_ns();
        Some(Stamp { event: driver.mark(stream, spare, true)?, host_ns })
    }

    /// Gives back a stamp that will not be read.
    pub(crate) fn discard(&self, stream: Stream, stamp: Option<Stamp>) {
        if let Some(stamp) = stamp {
            self.markers.pool.lock().spare(stream.device, true).push(stamp.event);
        }
    }

    /// Has the time written at which `stream` gets to a wait or another call, if the step is timed.
    #[inline]
    pub(crate) fn time_call(&self, stream: Stream, purpose: Purpose) {
        if self.times_device() {
            self.put_marker(stream, purpose);
        }
    }

    pub(crate) fn put_marker(&self, stream: Stream, purpose: Purpose) {
        if let Some(stamp) = self.stamp(stream) {
            self.state().markers.push(stream, Signal::Timed(stamp), purpose);
        }
    }

    /// Times a wait that comes straight after another on its stream.
    pub(crate) fn time_next_wait(&self, stream: Stream, key: OpKey) {
        if self.times_device() && self.driver_in_use().is_some() {
            self.state().markers.push(stream, Signal::AsBefore, Purpose::Wait(key));
        }
    }

    /// Follows `subject`, which is complete once `stream` has done all that it holds now.
    pub(crate) fn watch(&self, subject: Subject, start: Option<Stamp>, stream: Stream, needed: bool) {
        match self.put_end(stream, start) {
            Some(end) => self.state().take_off(subject, start, stream, end, needed),
            None => self.discard(stream, start),
        }
    }

    /// The same for a launch of a twin.
    pub(crate) fn watch_twin(&self, subject: Subject, start: Stamp, stream: Stream, twin: Arc<Twin>) {
        let Some(end) = self.put_end(stream, Some(start)) else { return self.discard(stream, Some(start)) };
        let state = &mut *self.state();
        state.take_off(subject, Some(start), stream, end, true);
        if let Some((_, marker)) = state.markers.new.last_mut() {
            marker.twin = Some(twin);
        }
        self.markers.is_awaited.store(true, Relaxed);
    }

    fn put_end(&self, stream: Stream, start: Option<Stamp>) -> Option<Signal> {
        let driver = self.driver_in_use().filter(|_| self.follows_device())?;
        if start.is_some() {
            return self.stamp(stream).map(Signal::Timed);
        }
        let spare = self.markers.pool.lock().spare(stream.device, false).pop();
        driver.mark(stream, spare, false).map(Signal::Untimed)
    }

    #[inline]
    pub(crate) fn driver_in_use(&self) -> Option<&dyn Driver> {
        self.settings.driver.as_deref().filter(|_| self.markers.in_use.load(Relaxed))
    }
}
