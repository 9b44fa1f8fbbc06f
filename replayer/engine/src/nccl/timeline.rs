//! Times the launches of one stream with a ring of events, which another thread reads.
//!
//! Recording an event is most of what the replayer adds to an op's cost. So where stretches follow each other with
//! nothing between, the event that ends one starts the next.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use commtrace_schemas::shard::now_ns;
use parking_lot::Mutex;

use super::cuda::{Event, Result, Stream};
use super::stretches::Stretch;
use crate::journal::Journal;

/// The most stretches that can be in flight on a stream. The driver stops a host well before this many.
const MAX_IN_FLIGHT: usize = 4096;

pub(super) struct Timeline {
    pub stream: Stream,
    /// Events are numbered as they are recorded, and each takes the ring's next place.
    ring: Vec<Event>,
    last_recorded: AtomicUsize,
    in_flight: Mutex<VecDeque<Timed>>,
    /// The last event that has been read, and its time on the host's clock. Held while reading.
    last_read: Mutex<(usize, u64)>,
}

#[derive(Clone, Copy)]
struct Timed {
    stretch: Stretch,
    round: u32,
    /// The event before it. The one after it is the next.
    start: usize,
}

impl Timeline {
    pub fn new(launches: usize, priority: i32) -> Result<Self> {
        let (stream, capacity) = (Stream::new(priority)?, launches.min(MAX_IN_FLIGHT));
        let ring = (0..2 * capacity + 1).map(|_| Event::new(true)).collect::<Result<Vec<_>>>()?;
        // The driver sets an event up at its first use. Event 0 goes last, and ties the device's clock to the host's.
        ring.iter().rev().try_for_each(|event| event.record(stream))?;
        ring[0].synchronize()?;
        ring[0].record(stream).and_then(|()| ring[0].synchronize())?;
        let (in_flight, last_read) = (Mutex::new(VecDeque::with_capacity(capacity)), Mutex::new((0, now_ns())));
        Ok(Self { stream, ring, last_recorded: AtomicUsize::new(0), in_flight, last_read })
    }

    /// Comes before a stretch's first launch. `back_to_back` says that the host's last act was a launch here.
    ///
    /// One thread calls this and [`Self::end`].
    pub fn begin(&self, back_to_back: bool) -> Result<()> {
        while self.in_flight.lock().len() >= self.ring.len() / 2 {
            std::thread::sleep(Duration::from_micros(200));
        }
        if back_to_back { Ok(()) } else { self.record().map(drop) }
    }

    /// Comes after its last launch.
    pub fn end(&self, stretch: Stretch, round: u32) -> Result<()> {
        let start = self.record()? - 1;
        self.in_flight.lock().push_back(Timed { stretch, round, start });
        Ok(())
    }

    /// Reports the launches that have completed.
    pub fn report(&self, journal: &Journal<'_>) -> Result<()> {
        let mut last_read = self.last_read.lock();
        let oldest = || self.in_flight.lock().front().copied();
        while let Some(Timed { stretch, round, start }) = oldest() {
            // Each time is taken from the one before, since the driver gives only a float's worth of digits.
            let ((before, before_ns), end) = (*last_read, self.event(start + 1));
            let Some(since) = end.ns_since(self.event(before))? else { break };
            let duration = if start == before { since } else { end.ns_since(self.event(start))?.unwrap_or(since) };
            *last_read = (start + 1, before_ns + since.round() as u64);
            let each_ns = (duration / stretch.len as f64).round() as u64;
            for (launch, later) in stretch.launches().zip((0..stretch.len as u64).rev()) {
                match stretch.are_alike {
                    true => journal.done(launch, round, last_read.1 - later * each_ns, Some(each_ns)),
                    false => journal.done(launch, round, last_read.1, None),
                }
            }
            self.in_flight.lock().pop_front();
        }
        Ok(())
    }

    fn record(&self) -> Result<usize> {
        let number = self.last_recorded.fetch_add(1, Relaxed) + 1;
        self.event(number).record(self.stream).map(|()| number)
    }

    fn event(&self, number: usize) -> Event {
        self.ring[number % self.ring.len()]
    }
}
