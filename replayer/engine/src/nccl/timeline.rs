//! Times the launches of one stream with a ring of events, which another thread reads.
//!
//! Recording an event is most of what the replayer adds to an op's cost. So where launches follow each other with
//! nothing between, the event that ends one starts the next.

use std::collections::VecDeque;
use std::time::Duration;

use commtrace_plan::LaunchId;
use commtrace_schemas::shard::now_ns;
use parking_lot::Mutex;

use super::cuda::{Event, Result, Stream};
use crate::journal::Journal;

/// The most launches that can be in flight on a stream. The driver stops a host well before this many.
const MAX_IN_FLIGHT: usize = 4096;

pub(super) struct Timeline {
    pub stream: Stream,
    /// Events are numbered as they are recorded, and each takes the ring's next place.
    ring: Vec<Event>,
    in_flight: Mutex<InFlight>,
    /// The last event that has been read, and its time on the host's clock. Held while reading.
    last_read: Mutex<(usize, u64)>,
}

struct InFlight {
    launches: VecDeque<Timed>,
    last_recorded: usize,
}

#[derive(Clone, Copy)]
struct Timed {
    launch: LaunchId,
    round: u32,
    /// The event before it. The one after it is the next.
    start: usize,
}

impl Timeline {
    pub fn new(launches: usize) -> Result<Self> {
        let (stream, capacity) = (Stream::new()?, launches.min(MAX_IN_FLIGHT));
        let ring = (0..2 * capacity + 1).map(|_| Event::new(true)).collect::<Result<Vec<_>>>()?;
        ring[0].record(stream)?;
        ring[0].synchronize()?;
        let in_flight = InFlight { launches: VecDeque::with_capacity(capacity), last_recorded: 0 };
        Ok(Self { stream, ring, in_flight: Mutex::new(in_flight), last_read: Mutex::new((0, now_ns())) })
    }

    /// Times what `enqueue` puts in the stream. `back_to_back` says that the last launch was the host's last act.
    /// One thread calls this.
    pub fn time(
        &self,
        launch: LaunchId,
        round: u32,
        back_to_back: bool,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut start = loop {
            let in_flight = self.in_flight.lock();
            if in_flight.launches.len() < self.ring.len() / 2 {
                break in_flight.last_recorded;
            }
            drop(in_flight);
            std::thread::sleep(Duration::from_micros(200));
        };
        if !back_to_back {
            start += 1;
            self.event(start).record(self.stream)?;
        }
        enqueue()?;
        self.event(start + 1).record(self.stream)?;
        let mut in_flight = self.in_flight.lock();
        in_flight.launches.push_back(Timed { launch, round, start });
        in_flight.last_recorded = start + 1;
        Ok(())
    }

    /// Reports the launches that have completed.
    pub fn report(&self, journal: &Journal<'_>) -> Result<()> {
        let mut last_read = self.last_read.lock();
        let oldest = || self.in_flight.lock().launches.front().copied();
        while let Some(Timed { launch, round, start }) = oldest() {
            // Each time is taken from the one before, since the driver gives only a float's worth of digits.
            let ((before, before_ns), end) = (*last_read, self.event(start + 1));
            let Some(since) = end.ns_since(self.event(before))? else { break };
            let duration = if start == before { since } else { end.ns_since(self.event(start))?.unwrap_or(since) };
            *last_read = (start + 1, before_ns + since.round() as u64);
            journal.done(launch, round, last_read.1, duration.round() as u64);
            self.in_flight.lock().launches.pop_front();
        }
        Ok(())
    }

    fn event(&self, number: usize) -> Event {
        self.ring[number % self.ring.len()]
    }
}
