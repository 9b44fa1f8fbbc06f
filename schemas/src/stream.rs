//! A run of records as bytes: what a shard's segment and a trace's chunk both hold.

use std::fmt;
use std::io::Cursor;

use serde::de::{DeserializeSeed, Error as _, SeqAccess, Visitor};

use crate::{Lost, Note, Record};

/// No record nests deeper than this, in this release or a later one.
const MAX_DEPTH: usize = 32;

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
        let dt = t_ns.map(|t_ns| t_ns.wrapping_sub(std::mem::replace(&mut self.last_ns, t_ns)) as i64);
        record.write_array(dt, &mut rmp_serde::Serializer::new(bytes)).expect("writing to a Vec cannot fail");
    }
}

/// Appends the records of one run to `entries`, and says in a record of its own what it could not read.
pub(crate) fn decode(bytes: &[u8], entries: &mut Vec<Entry>) {
    let mut deserializer = rmp_serde::Deserializer::new(Cursor::new(bytes));
    deserializer.set_max_depth(MAX_DEPTH);
    let (start, mut last_ns, mut skipped) = (entries.len(), 0, false);
    while deserializer.position() < bytes.len() as u64 {
        match (NextEntry { last_ns: &mut last_ns }).deserialize(&mut deserializer) {
            Ok(Some(entry)) => entries.push(entry),
            Ok(None) => skipped = true,
            Err(error) => {
                entries.push(Entry::lost(format!("a record is malformed ({error})")));
                break;
            }
        }
    }
    if skipped {
        let text = "records of a type from a later commtrace were skipped".to_owned();
        entries.insert(start, Entry::untimed(Note { text }));
    }
}

struct NextEntry<'a> {
    last_ns: &'a mut u64,
}

impl<'de> DeserializeSeed<'de> for NextEntry<'_> {
    type Value = Option<Entry>;

    fn deserialize<D: serde::Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for NextEntry<'_> {
    type Value = Option<Entry>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a record")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let code = array.next_element()?.ok_or_else(|| A::Error::missing_field("type"))?;
        let t_ns = array.next_element::<Option<i64>>()?.flatten().map(|dt| {
            *self.last_ns = self.last_ns.wrapping_add_signed(dt);
            *self.last_ns
        });
        Ok(Record::read_array(code, &mut array)?.map(|record| Entry { t_ns, record }))
    }
}

/// An entry on its own is a run of one, so that it can travel between processes.
impl serde::Serialize for Entry {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.record.write_array(self.t_ns.map(u64::cast_signed), serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Entry {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        NextEntry { last_ns: &mut 0 }.deserialize(deserializer)?.ok_or_else(|| D::Error::custom("unknown record type"))
    }
}
