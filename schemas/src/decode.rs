//! Reads a run of records: what a shard's segment and a trace's chunk both hold.

use std::fmt;

use serde::de::{Error as _, SeqAccess, Visitor};

use crate::limits::MAX_RECORD_BYTES;
use crate::positional::Fields;
use crate::stream::{REPEAT, repeated};
use crate::unpack::{Elements, Input, Malformed};
use crate::{Entry, Group, Note, Record};

const RUN: u64 = 1;
const GROUP: u64 = 2;

/// Gives the records of one run, and says in a record of its own what it could not read.
pub(crate) fn decode(bytes: &[u8], visit: &mut impl FnMut(Entry)) {
    decode_some(bytes, true, &mut { u64::MAX }, visit);
}

/// As [`decode`], but takes at most `left` records and counts those down, and may pass over the world's.
pub(crate) fn decode_some(bytes: &[u8], with_world: bool, left: &mut u64, visit: &mut impl FnMut(Entry)) {
    let (mut has_skipped, mut literals) = (false, Vec::new());
    let outcome = walk(bytes, left, |code, t_ns, fields| {
        if code == REPEAT {
            return repeat(&mut literals, fields).map(|record| visit(Entry { t_ns, record }));
        }
        literals.push(Literal { code, fields: fields.place(), record: None, dseq: 0 });
        if !with_world && matches!(code, RUN | GROUP) {
            fields.skip()?;
        } else if let Some(record) = Record::read_array(code, fields)? {
            visit(Entry { t_ns, record });
        } else if !std::mem::replace(&mut has_skipped, true) {
            visit(Entry::untimed(Note { text: "records of a type from a later commtrace were skipped".to_owned() }));
        }
        Ok(())
    });
    if let Err(error) = outcome {
        visit(Entry::lost(format!("a record is malformed ({error})")));
    }
}

/// A record that is no repeat. Most are never repeated, so it is decoded a second time rather than kept.
struct Literal<'a> {
    code: u64,
    fields: (usize, &'a [u8]),
    record: Option<Box<Record>>,
    /// How far its repeats have moved its `seq`.
    dseq: i64,
}

fn repeat(literals: &mut [Literal<'_>], fields: &mut Elements<'_, '_>) -> Result<Record, Malformed> {
    let place: usize = fields.next_element()?.ok_or_else(|| Malformed::missing_field("n"))?;
    let dseq = fields.next_element()?.unwrap_or(0);
    fields.skip()?;
    let of_none = || Malformed::custom("it repeats none that can be repeated");
    let literal = literals.get_mut(place).ok_or_else(of_none)?;
    if literal.record.is_none() {
        let (left, bytes) = literal.fields;
        literal.record =
            Record::read_array(literal.code, &mut Elements::of(&mut Input::new(bytes), left))?.map(Box::new);
    }
    literal.dseq = literal.dseq.wrapping_add(dseq);
    literal.record.as_ref().and_then(|record| repeated(record, literal.dseq)).ok_or_else(of_none)
}

/// A `group` record that has not been decoded. Thousands of ranks write the very same bytes for one.
#[derive(Clone, Copy)]
pub(crate) struct RawGroup<'a> {
    fields: usize,
    pub bytes: &'a [u8],
}

impl RawGroup<'_> {
    pub fn decode(self) -> Option<Group> {
        Group::read_fields(&mut Elements::of(&mut Input::new(self.bytes), self.fields)).ok()
    }
}

/// Gives the run's `group` records, as far as it can be read.
pub(crate) fn find_groups<'a>(bytes: &'a [u8], mut visit: impl FnMut(RawGroup<'a>)) {
    let _ = walk(bytes, &mut { u64::MAX }, |code, _, rest| {
        let (fields, bytes) = rest.skip()?;
        if code == GROUP {
            visit(RawGroup { fields, bytes });
        }
        Ok(())
    });
}

/// Gives each record's type, time and fields. `visit` must use the fields up.
#[inline]
fn walk<'a>(
    bytes: &'a [u8],
    left: &mut u64,
    mut visit: impl FnMut(u64, Option<u64>, &mut Elements<'_, 'a>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    let (mut input, mut last_ns) = (Input::new(bytes), 0u64);
    while !input.rest.is_empty() && *left > 0 {
        *left -= 1;
        if input.rest.len() > MAX_RECORD_BYTES {
            check_size(input.rest)?;
        }
        let mut array = input.array()?;
        let (code, t_ns) = type_and_time(&mut array, &mut last_ns)?;
        visit(code, t_ns, &mut array)?;
    }
    Ok(())
}

#[cold]
fn check_size(bytes: &[u8]) -> Result<(), Malformed> {
    let too_long = |_| Malformed::custom(format!("it does not end within {} MiB, the limit", MAX_RECORD_BYTES >> 20));
    Input::new(&bytes[..MAX_RECORD_BYTES]).skip(1).map(drop).map_err(too_long)
}

/// An entry on its own is a run of one.
impl<'de> serde::Deserialize<'de> for Entry {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(LoneEntry)
    }
}

struct LoneEntry;

impl<'de> Visitor<'de> for LoneEntry {
    type Value = Entry;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a record")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Entry, A::Error> {
        let (code, t_ns) = type_and_time(&mut array, &mut 0)?;
        let record = Record::read_array(code, &mut array)?.ok_or_else(|| A::Error::custom("unknown record type"))?;
        Ok(Entry { t_ns, record })
    }
}

#[inline]
fn type_and_time<'de, A: SeqAccess<'de>>(array: &mut A, last_ns: &mut u64) -> Result<(u64, Option<u64>), A::Error> {
    let code = array.next_element()?.ok_or_else(|| A::Error::missing_field("type"))?;
    let t_ns = array.next_element::<Option<i64>>()?.flatten().map(|dt| {
        *last_ns = last_ns.wrapping_add_signed(dt);
        *last_ns
    });
    Ok((code, t_ns))
}
