//! A run of records as bytes: what a shard's segment and a trace's chunk both hold.

use rustc_hash::FxHashMap;

pub(crate) use crate::decode::decode;
use crate::{Done, Lost, Op, Record, Wait};

/// The record type of a repeat.
pub(crate) const REPEAT: u64 = 0;
/// It bounds what a few bytes can be read into.
const MOST_REPEATED_SPLITS: usize = 64;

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

    fn advance(&mut self, t_ns: Option<u64>) -> Option<i64> {
        t_ns.map(|t_ns| t_ns.wrapping_sub(std::mem::replace(&mut self.last_ns, t_ns)) as i64)
    }
}

/// Encodes one run, and writes an op, a wait or a `done` that differs from an earlier one only in its time and its `seq`
/// as a repeat: `[0, dt, n, dseq]`. That is the n-th of the run's records that are no repeats, from 0, with a `seq` that
/// is `dseq` more than it was last time. A training loop is little else.
#[derive(Default)]
pub(crate) struct RepeatEncoder {
    plain: Encoder,
    /// By a record's type and the fields after its `seq`: its place, and its last `seq`.
    known: FxHashMap<Box<[u8]>, (u32, u64)>,
    literals: u32,
    untimed: Vec<u8>,
}

impl RepeatEncoder {
    /// Begins another run.
    pub fn reset(&mut self) {
        (self.plain, self.literals) = Default::default();
        self.known.clear();
    }

    /// Replaces `bytes` with the record's.
    #[inline]
    pub fn encode(&mut self, t_ns: Option<u64>, record: &Record, bytes: &mut Vec<u8>) {
        bytes.clear();
        if let Some(seq) = repeatable_seq(record) {
            self.untimed.clear();
            self.plain.encode(None, record, &mut self.untimed);
            let shape = without_seq(&mut self.untimed);
            match self.known.get_mut(shape) {
                Some((place, last)) => {
                    let dseq = seq.wrapping_sub(std::mem::replace(last, seq)) as i64;
                    let repeat = (REPEAT, self.plain.advance(t_ns), *place, dseq);
                    return rmp_serde::encode::write(bytes, &repeat).expect("writing to a Vec cannot fail");
                }
                None => drop(self.known.insert(shape.into(), (self.literals, seq))),
            }
        }
        self.literals += 1;
        self.plain.encode(t_ns, record, bytes);
    }
}

/// The `seq` of a record that is likely to come again.
fn repeatable_seq(record: &Record) -> Option<u64> {
    match record {
        Record::Op(op @ Op { graph: None, name: None, .. }) => {
            (op.in_splits.len() + op.out_splits.len() <= MOST_REPEATED_SPLITS).then_some(op.key.seq)
        }
        Record::Wait(Wait { key: Some(key), graph: None, .. })
        | Record::Done(Done { key: Some(key), done_ns: None, algorithm: None, protocol: None, .. }) => Some(key.seq),
        _ => None,
    }
}

/// Of the bytes of `[type, nil, [seq, …], …]`, makes those of the type and of all that follows `seq`.
fn without_seq(bytes: &mut [u8]) -> &[u8] {
    const ARRAY_16: u8 = 0xdc;
    const UINT_8: u8 = 0xcc;
    let at_type = if bytes[0] == ARRAY_16 { 3 } else { 1 };
    let at_seq = at_type + 3;
    let last_of_seq = at_seq + bytes[at_seq].checked_sub(UINT_8).map_or(0, |width| 1 << width);
    bytes[last_of_seq] = bytes[at_type];
    &bytes[last_of_seq..]
}

/// What a repeat of `earlier` stands for, if there can be one.
pub(crate) fn repeated(earlier: &Record, dseq: i64) -> Option<Record> {
    let seq = repeatable_seq(earlier)?.wrapping_add_signed(dseq);
    let mut record = earlier.clone();
    if let Record::Op(Op { key, .. })
    | Record::Wait(Wait { key: Some(key), .. })
    | Record::Done(Done { key: Some(key), .. }) = &mut record
    {
        key.seq = seq;
    }
    Some(record)
}

/// An entry on its own is a run of one, so that it can travel between processes.
impl serde::Serialize for Entry {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.record.write_array(self.t_ns.map(u64::cast_signed), serializer)
    }
}
