//! Follows an untimed op by the event that torch's NCCL backend puts after it, which spares the job a call of the driver.
//!
//! The recorder does not own such an event, and knows only its handle. But torch's watchdog keeps it until the op is
//! complete, and the hook hears whenever an event is recorded again or is about to be destroyed. So either the handle
//! still stands for the op and may be queried, or the op is complete. Each query is made under a lock, for which a
//! destruction waits. So does an op under capture, since a query of a captured event would end the capture.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustc_hash::FxHashMap;

use super::{Driver, Event};
use crate::{Recorder, lock};

/// One recording of an event of the library's.
#[derive(Clone, Copy, Debug)]
pub struct LibraryEvent {
    pub(super) event: Event,
    /// Orders all that happens to such events.
    number: u64,
}

impl LibraryEvent {
    /// For an event that is alive, and has just been recorded or is about to be destroyed.
    #[inline]
    pub fn new(handle: usize) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        Self { event: Event(handle), number: NUMBERS.fetch_add(1, Relaxed) }
    }

    pub fn handle(self) -> usize {
        self.event.0
    }
}

#[derive(Default)]
pub(crate) struct LibraryEvents {
    /// Whether any op may be followed in this way.
    pub in_use: AtomicBool,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// By handle, the number of the last thing that happened to it.
    latest: FxHashMap<usize, u64>,
    /// How many ops are being captured.
    captures: usize,
}

impl LibraryEvents {
    /// Takes in that whatever these handles stood for before is complete.
    pub(super) fn supersede(&self, events: impl IntoIterator<Item = LibraryEvent>) {
        let latest = &mut lock(&self.known).latest;
        for LibraryEvent { event, number } in events {
            latest.entry(event.0).and_modify(|latest| *latest = number.max(*latest)).or_insert(number);
        }
    }

    pub(super) fn reached(&self, driver: &dyn Driver, device: u32, end: LibraryEvent) -> Option<bool> {
        let known = lock(&self.known);
        match known.latest.get(&end.event.0) {
            Some(&latest) if latest > end.number => Some(true),
            _ if known.captures > 0 => Some(false),
            _ => driver.reached(device, end.event),
        }
    }
}

/// No event of the library's is queried while one of these lives.
pub struct CaptureGuard<'a>(&'a LibraryEvents);

impl Drop for CaptureGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.known).captures -= 1;
    }
}

impl Recorder {
    /// Whether ops that are written now are followed in this way, as far as their backend allows.
    #[inline]
    pub fn follows_by_library(&self) -> bool {
        self.markers.library.in_use.load(Relaxed) && self.is_in_range() && !self.times_device()
    }

    /// For an event that has been recorded and follows no op from now on, or that is about to be destroyed.
    pub fn release_event(&self, handle: usize) {
        if self.markers.library.in_use.load(Relaxed) {
            self.markers.library.supersede([LibraryEvent::new(handle)]);
        }
    }

    /// For the time that the library is in an op that is being captured.
    pub fn guard_capture(&self) -> CaptureGuard<'_> {
        lock(&self.markers.library.known).captures += 1;
        CaptureGuard(&self.markers.library)
    }
}
