//! Reads a run of records: what a shard's segment and a trace's chunk both hold.

mod plain;

use std::fmt;

pub(crate) use plain::PlainReader;
use serde::Deserialize;
use serde::de::{Error as _, SeqAccess, Visitor};

use crate::block::{BLOCK, BlockReader};
use crate::limits::MAX_RECORD_BYTES;
use crate::positional::Fields;
use crate::sink::Sink;
use crate::stacks::Stacks;
use crate::unpack::{Elements, Input, Malformed, malformed};
use crate::{Entry, Group, Note, Record, Run};

const RUN: u64 = 1;
const GROUP: u64 = 2;
const STACK: u64 = 5;

/// Reads one run of format 2, which may have blocks. What it cannot read, it says in a `lost` record.
pub(crate) struct Decoder<'a> {
    walk: Walk<'a>,
    stacks: &'a Stacks,
    pub has_skipped: bool,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8], stacks: &'a Stacks) -> Self {
        Self { walk: Walk::new(bytes), stacks, has_skipped: false }
    }

    /// Takes at most `left` records, and counts those down.
    pub fn read<S: Sink>(mut self, blocks: &mut BlockReader<'_, S::Template>, left: &mut u64, sink: &mut S) {
        let mut read = || {
            while *left > 0 && !self.walk.is_over() {
                let (code, t_ns, mut fields) = self.walk.next()?;
                if code == BLOCK {
                    blocks.read(&mut fields, self.stacks, left, sink)?;
                } else {
                    *left -= 1;
                    if !give(code, t_ns, &mut fields, self.stacks, true, sink)? {
                        note_skipped(&mut self.has_skipped, sink);
                    }
                }
            }
            Ok(())
        };
        read().unwrap_or_else(|error| sink.entry(lost(&error)));
    }

    /// Gives the next of the records that a block holds whole.
    #[inline(never)]
    pub fn next_in_block(&mut self, sink: &mut impl Sink) -> Result<(), Malformed> {
        let (code, t_ns, mut fields) = self.walk.next()?;
        if !give(code, t_ns, &mut fields, self.stacks, true, sink)? {
            note_skipped(&mut self.has_skipped, sink);
        }
        Ok(())
    }
}

/// Gives one record whole, and says whether its type is known. `with_world` is for `run` and `group` records.
#[inline(never)]
fn give(
    code: u64,
    t_ns: Option<u64>,
    fields: &mut Elements<'_, '_>,
    stacks: &Stacks,
    with_world: bool,
    sink: &mut impl Sink,
) -> Result<bool, Malformed> {
    match code {
        RUN | GROUP if !with_world => drop(fields.skip()?),
        STACK => {
            let id = fields.next_element()?.ok_or_else(|| Malformed::missing_field("id"))?;
            let (_, frames) = fields.skip()?;
            sink.stack(t_ns, id, &stacks.of_bytes(frames, || Vec::deserialize(&mut Input::new(frames)))?);
        }
        _ => match Record::read_array(code, fields)? {
            Some(record) => sink.entry(Entry { t_ns, record }),
            None => return Ok(false),
        },
    }
    Ok(true)
}

/// Says once that records were skipped.
#[cold]
pub(crate) fn note_skipped(has_skipped: &mut bool, sink: &mut impl Sink) {
    if !std::mem::replace(has_skipped, true) {
        sink.entry(Entry::untimed(Note { text: "records of a type from a later commtrace were skipped".to_owned() }));
    }
}

fn lost(error: &Malformed) -> Entry {
    Entry::lost(format!("a record is malformed ({error})"))
}

/// The `run` with which a run of records begins.
pub(crate) fn first_run(bytes: &[u8]) -> Option<Run> {
    let mut walk = Walk::new(bytes);
    let (code, _, mut fields) = walk.next().ok()?;
    (code == RUN).then(|| Run::read_fields(&mut fields).ok())?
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
    let mut walk = Walk::new(bytes);
    while !walk.is_over()
        && let Ok((code, _, mut rest)) = walk.next()
        && let Ok((fields, bytes)) = rest.skip()
    {
        if code == GROUP {
            visit(RawGroup { fields, bytes });
        }
    }
}

/// Goes from record to record.
struct Walk<'a> {
    input: Input<'a>,
    last_ns: u64,
}

impl<'a> Walk<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self { input: Input::new(bytes), last_ns: 0 }
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.input.rest.is_empty()
    }

    /// The next record's type, time and fields. The caller must use the fields up.
    #[inline(always)]
    fn next(&mut self) -> Result<(u64, Option<u64>, Elements<'_, 'a>), Malformed> {
        if self.input.rest.len() > MAX_RECORD_BYTES {
            check_size(self.input.rest)?;
        }
        let mut array = self.input.array()?;
        let Some(code) = array.next_integer()? else { return malformed("missing field `type`") };
        let t_ns = array.next_integer()?.map(|dt| {
            self.last_ns = self.last_ns.wrapping_add(dt);
            self.last_ns
        });
        Ok((code, t_ns, array))
    }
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

#[inline(always)]
pub(crate) fn type_and_time<'de, A: SeqAccess<'de>>(
    array: &mut A,
    last_ns: &mut u64,
) -> Result<(u64, Option<u64>), A::Error> {
    let code = array.next_element()?.ok_or_else(|| A::Error::missing_field("type"))?;
    let t_ns = array.next_element::<Option<i64>>()?.flatten().map(|dt| {
        *last_ns = last_ns.wrapping_add_signed(dt);
        *last_ns
    });
    Ok((code, t_ns))
}
