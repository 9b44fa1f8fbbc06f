//! Times the launches of one stream with a ring of events, which another thread reads.
//!
//! Recording an event is most of what the replayer adds to an op's cost. So where stretches follow each other with
//! nothing between, the event that ends one starts the next.

mod drift;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use commtrace_model::{Instr, LaunchId, Program};
use commtrace_schemas::shard::now_ns;
pub(crate) use drift::Drift;
use parking_lot::Mutex;

use crate::journal::Journal;
use crate::stretches::Stretch;

type Result<T> = std::result::Result<T, String>;

/// The most stretches that can be in flight on a stream. The driver stops a host well before this many.
const MAX_IN_FLIGHT: usize = 4096;

/// How often a soak ties the device's clock to the host's again, where no [`Drift`] follows it.
const TIE_EVERY_NS: u64 = 2_000_000_000;

/// A ring of events on one stream.
pub(crate) trait Events {
    fn record(&self, place: usize) -> Result<()>;
    /// `None` while the later one has not happened.
    fn ns_between(&self, earlier: usize, later: usize) -> Result<Option<f64>>;
}

pub(crate) struct Timeline<E> {
    /// Events are numbered as they are recorded, and each takes the ring's next place.
    pub ring: E,
    len: usize,
    last_recorded: AtomicUsize,
    in_flight: Mutex<VecDeque<Timed>>,
    /// The last event that has been read, and its time on the host's clock but for the drift. Held while reading.
    last_read: Mutex<(usize, u64)>,
    tied_ns: AtomicU64,
    /// The device's, which all its streams share.
    drift: Option<Arc<Drift<E>>>,
    /// The time that the last launch was given, which no correction may put a later one before.
    reported_ns: AtomicU64,
}

#[derive(Clone, Copy)]
struct Timed {
    stretch: Stretch,
    round: u32,
    /// The event before it. The one after it is the next.
    start: usize,
}

impl<E: Events> Timeline<E> {
    /// One for each of a program's queues. `ring` gets the queue's index and how many events to make. It returns as
    /// soon as the first of them has happened, which ties the device's clock to the host's.
    pub fn of(
        program: &Program,
        drift: Option<Drift<E>>,
        ring: impl Fn(usize, usize) -> Result<E>,
    ) -> Result<Vec<Self>> {
        let drift = drift.map(Arc::new);
        let mut launches = vec![0; program.queues];
        program.launches.iter().for_each(|launch| launches[launch.queue.index()] += 1);
        for line in program.lanes.iter().flatten() {
            if let Instr::Graph(_, origin, _) = line.instr {
                launches[origin.index()] += 1;
            }
        }
        let timelines = launches.into_iter().enumerate().map(|(queue, launches): (_, usize)| {
            let capacity = launches.min(MAX_IN_FLIGHT);
            let (len, in_flight) = (2 * capacity + 1, Mutex::new(VecDeque::with_capacity(capacity)));
            let ring = ring(queue, len)?;
            let tied_ns = match &drift {
                Some(drift) => drift::tie(&ring, 0)?.saturating_add_signed(-drift.correction_ns()?),
                None => now_ns(),
            };
            Ok(Self {
                ring,
                len,
                last_recorded: AtomicUsize::new(0),
                in_flight,
                last_read: Mutex::new((0, tied_ns)),
                tied_ns: AtomicU64::new(tied_ns),
                drift: drift.clone(),
                reported_ns: AtomicU64::new(0),
            })
        });
        timelines.collect()
    }

    /// Comes before a stretch's first launch. `back_to_back` says that the host's last act was a launch here.
    ///
    /// One thread calls this and [`Self::end`].
    pub fn begin(&self, back_to_back: bool) -> Result<()> {
        while self.in_flight.lock().len() >= self.len / 2 {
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
        let correction_ns = self.drift.as_ref().map_or(Ok(0), |drift| drift.correction_ns())?;
        let oldest = || self.in_flight.lock().front().copied();
        while let Some(Timed { stretch, round, start }) = oldest() {
            // Each time is taken from the one before, since the driver gives only a float's worth of digits.
            let (before, before_ns) = *last_read;
            let end_since = |number: usize| self.ring.ns_between(number % self.len, (start + 1) % self.len);
            let Some(since) = end_since(before)? else { break };
            let duration = if start == before { since } else { end_since(start)?.unwrap_or(since) };
            *last_read = (start + 1, before_ns + since.round() as u64);
            let end_ns = last_read.1.saturating_add_signed(correction_ns).max(self.reported_ns.load(Relaxed));
            self.reported_ns.store(end_ns, Relaxed);
            let each_ns = (duration / stretch.len as f64).round() as u64;
            for (launch, later) in stretch.launches().zip((0..stretch.len as u64).rev()) {
                match stretch.are_alike {
                    true => journal.done(launch, round, end_ns - later * each_ns, Some(each_ns)),
                    false => journal.done(launch, round, end_ns, None),
                }
            }
            self.in_flight.lock().pop_front();
        }
        Ok(())
    }

    /// Ties the clocks again, if that is due. The stream must be idle, with all its launches reported.
    pub fn tie_clocks(&self) -> Result<()> {
        if self.len == 1 || self.drift.is_some() || now_ns() - self.tied_ns.load(Relaxed) < TIE_EVERY_NS {
            return Ok(());
        }
        let mut last_read = self.last_read.lock();
        let number = self.record()?;
        while self.ring.ns_between(last_read.0 % self.len, number % self.len)?.is_none() {
            std::thread::yield_now();
        }
        *last_read = (number, now_ns());
        self.tied_ns.store(last_read.1, Relaxed);
        Ok(())
    }

    /// The oldest launch that has not been reported, and its round.
    pub fn oldest(&self) -> Option<(LaunchId, u32)> {
        self.in_flight.lock().front().map(|timed| (timed.stretch.first, timed.round))
    }

    fn record(&self) -> Result<usize> {
        let number = self.last_recorded.fetch_add(1, Relaxed) + 1;
        self.ring.record(number % self.len).map(|()| number)
    }
}
