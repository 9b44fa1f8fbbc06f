//! Reads a run of records.

use std::fmt;
use std::io::Cursor;

use serde::de::{DeserializeSeed, Error as _, SeqAccess, Visitor};

use crate::positional::skip_rest;
use crate::stream::{REPEAT, repeated};
use crate::{Entry, Note, Record};

/// No record nests deeper than this, in this release or a later one.
const MAX_DEPTH: usize = 32;

/// Appends the records of one run to `entries`, and says in a record of its own what it could not read.
pub(crate) fn decode(bytes: &[u8], entries: &mut Vec<Entry>) {
    let mut deserializer = rmp_serde::Deserializer::new(Cursor::new(bytes));
    deserializer.set_max_depth(MAX_DEPTH);
    let (start, mut last_ns, mut skipped) = (entries.len(), 0, false);
    // For each record that is no repeat, the entry that it last came as.
    let mut literals = Vec::new();
    while deserializer.position() < bytes.len() as u64 {
        match (NextEntry { last_ns: &mut last_ns }).deserialize(&mut deserializer) {
            Ok(Next::Entry(entry)) => {
                literals.push(entries.len());
                entries.push(entry);
            }
            Ok(Next::Repeat { t_ns, place, dseq }) => {
                let earlier = literals.get_mut(place).map(|at| std::mem::replace(at, entries.len()));
                let Some(record) = earlier.and_then(|at| repeated(&entries.get(at)?.record, dseq)) else {
                    entries.push(Entry::lost("a record is malformed (it repeats none that can be repeated)"));
                    break;
                };
                entries.push(Entry { t_ns, record });
            }
            Ok(Next::Unknown) => {
                literals.push(usize::MAX);
                skipped = true;
            }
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

#[allow(clippy::large_enum_variant, reason = "it is only ever returned, and a box would cost each record")]
enum Next {
    Entry(Entry),
    Repeat {
        t_ns: Option<u64>,
        place: usize,
        dseq: i64,
    },
    /// A record of a type from a later release.
    Unknown,
}

struct NextEntry<'a> {
    last_ns: &'a mut u64,
}

impl<'de> DeserializeSeed<'de> for NextEntry<'_> {
    type Value = Next;

    fn deserialize<D: serde::Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for NextEntry<'_> {
    type Value = Next;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a record")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let code = array.next_element()?.ok_or_else(|| A::Error::missing_field("type"))?;
        let t_ns = array.next_element::<Option<i64>>()?.flatten().map(|dt| {
            *self.last_ns = self.last_ns.wrapping_add_signed(dt);
            *self.last_ns
        });
        if code == REPEAT {
            let place = array.next_element()?.ok_or_else(|| A::Error::missing_field("n"))?;
            let dseq = array.next_element()?.unwrap_or(0);
            return skip_rest(&mut array).map(|()| Next::Repeat { t_ns, place, dseq });
        }
        Ok(Record::read_array(code, &mut array)?.map_or(Next::Unknown, |record| Next::Entry(Entry { t_ns, record })))
    }
}

impl<'de> serde::Deserialize<'de> for Entry {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match (NextEntry { last_ns: &mut 0 }).deserialize(deserializer)? {
            Next::Entry(entry) => Ok(entry),
            _ => Err(D::Error::custom("unknown record type")),
        }
    }
}
