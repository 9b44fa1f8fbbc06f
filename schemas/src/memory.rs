//! A rank's records in memory. They are encoded, which takes a fifteenth of the bytes.

use crate::decode::PlainReader;
use crate::sink::Sink;
use crate::stacks::Stacks;
use crate::stream::Encoder;
use crate::{Entry, Record};

/// A run is closed at this size. A reader keeps a little for each of a run's records.
const RUN_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Encoded {
    runs: Vec<Vec<u8>>,
    /// Of the last run, if that is still open.
    encoder: Option<Encoder>,
    pub count: u64,
    /// Whether a `counts` record comes before all that is counted. `None` if there is neither.
    pub begins_late: Option<bool>,
    pub has_end: bool,
}

impl Encoded {
    pub fn push(&mut self, t_ns: Option<u64>, record: &Record) {
        if self.encoder.is_none() {
            self.runs.push(Vec::new());
        }
        let run = self.runs.last_mut().expect("an encoder has a run");
        self.encoder.get_or_insert_default().encode(t_ns, record, run);
        if run.len() >= RUN_BYTES {
            self.close();
        }
        self.count += 1;
        self.begins_late = self.begins_late.or((record.is_counted() || record.is_counts()).then(|| record.is_counts()));
        self.has_end |= matches!(record, Record::End(_));
    }

    /// Gives back the room for more.
    pub fn close(&mut self) {
        self.encoder = None;
        self.runs.last_mut().into_iter().for_each(Vec::shrink_to_fit);
    }

    pub fn append(&mut self, later: Self) {
        self.runs.extend(later.runs);
        (self.encoder, self.count) = (later.encoder, self.count + later.count);
        (self.begins_late, self.has_end) = (self.begins_late.or(later.begins_late), self.has_end || later.has_end);
    }

    pub fn read(&self, stacks: &Stacks, sink: &mut impl Sink) {
        let mut reader = PlainReader::new(stacks, true);
        self.runs.iter().for_each(|run| reader.read(run, &mut { u64::MAX }, sink));
    }
}

impl FromIterator<Entry> for Encoded {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut encoded = Self::default();
        entries.into_iter().for_each(|entry| encoded.push(entry.t_ns, &entry.record));
        encoded.close();
        encoded
    }
}
