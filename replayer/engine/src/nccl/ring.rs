//! A stream, and the events that time it.

use super::cuda::{Event, Result, Stream};
use crate::timeline::Events;

pub(super) struct Ring {
    pub stream: Stream,
    events: Vec<Event>,
}

impl Ring {
    pub fn new(len: usize, stream: Stream) -> Result<Self> {
        let events = (0..len).map(|_| Event::new(true)).collect::<Result<Vec<_>>>()?;
        // The driver sets an event up at its first use. Event 0 goes last, and ties the device's clock to the host's.
        events.iter().rev().try_for_each(|event| event.record(stream))?;
        events[0].synchronize()?;
        events[0].record(stream).and_then(|()| events[0].synchronize())?;
        Ok(Self { stream, events })
    }
}

impl Events for Ring {
    fn record(&self, place: usize) -> Result<()> {
        self.events[place].record(self.stream)
    }

    fn ns_between(&self, earlier: usize, later: usize) -> Result<Option<f64>> {
        self.events[later].ns_since(self.events[earlier])
    }
}
