//! A run of records as bytes: what a shard's segment and a trace's chunk both hold.

use crate::{Lost, Record};

mod repeat;

pub(crate) use repeat::{OriginalId, REPEAT, RepeatEncoder, are_equal, may_be_repeated};

/// A record and its time, in ns on the rank's clock.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub t_ns: Option<u64>,
    pub record: Record,
}

impl Entry {
    pub fn at(t_ns: u64, record: impl Into<Record>) -> Self {
        Self { t_ns: Some(t_ns), record: record.into() }
    }

    pub fn untimed(record: impl Into<Record>) -> Self {
        Self { t_ns: None, record: record.into() }
    }

    pub(crate) fn lost(reason: impl Into<String>) -> Self {
        Self::untimed(Lost { reason: reason.into() })
    }
}

/// Encodes one run. Each time is written as a difference from the one before, so that most take 3 or 5 bytes.
#[derive(Default)]
pub(crate) struct Encoder {
    last_ns: u64,
}

impl Encoder {
    pub fn encode(&mut self, t_ns: Option<u64>, record: &Record, bytes: &mut Vec<u8>) {
        let dt = self.advance(t_ns);
        record.write_array(dt, &mut rmp_serde::Serializer::new(bytes)).expect("writing to a Vec cannot fail");
    }

    #[inline]
    fn advance(&mut self, t_ns: Option<u64>) -> Option<i64> {
        t_ns.map(|t_ns| t_ns.wrapping_sub(std::mem::replace(&mut self.last_ns, t_ns)) as i64)
    }
}

/// An entry on its own is a run of one, so that it can travel between processes.
impl serde::Serialize for Entry {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.record.write_array(self.t_ns.map(u64::cast_signed), serializer)
    }
}
