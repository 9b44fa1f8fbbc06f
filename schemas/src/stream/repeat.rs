//! Repeats, which keep a shard small and its writer quick. A training loop is little else.
//!
//! An op, a wait or a `done` that differs from an earlier one of its run only in its time and its `seq` is written as
//! `[0, dt, n, dseq]`: the n-th of the run's records that are no repeats, from 0, with a `seq` that is `dseq` more than
//! it was last time.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Encoder;
use crate::{Done, EventRecord, Op, Record, Return, StreamWait, ThreadId, Wait};

/// The record type of a repeat.
pub(crate) const REPEAT: u64 = 0;
const RETURN: u64 = 22;
const EVENT_RECORD: u64 = 28;
const STREAM_WAIT: u64 = 29;
/// It bounds what a few bytes can be read into.
const MOST_SPLITS: usize = 64;

/// Encodes one run, with repeats.
#[derive(Default)]
pub(crate) struct RepeatEncoder {
    plain: Encoder,
    /// By its fingerprint: a record, and its index in `originals`.
    known: FxHashMap<u64, (Box<Record>, usize)>,
    originals: Vec<Original>,
    literals: i64,
    /// How many runs came before this one.
    run: u64,
}

/// A record that can be repeated.
struct Original {
    place: i64,
    last_seq: u64,
}

/// Names an [`Original`] for as long as its run lasts.
#[derive(Clone, Copy)]
pub(crate) struct OriginalId {
    run: u64,
    index: usize,
}

impl RepeatEncoder {
    /// Begins another run.
    pub fn reset(&mut self) {
        (self.plain, self.literals) = Default::default();
        self.known.clear();
        self.originals.clear();
        self.run += 1;
    }

    /// Replaces `bytes` with the record's.
    #[inline]
    pub fn encode(&mut self, t_ns: Option<u64>, record: &Record, bytes: &mut Vec<u8>) {
        bytes.clear();
        if let Some((seq, fingerprint)) = identify(record) {
            if let Some(numbers) = self.find(seq, fingerprint, record).and_then(|id| self.repeat(t_ns, id, seq)) {
                return bytes.extend_from_slice(numbers.bytes());
            }
            self.remember(seq, fingerprint, record);
        }
        let numbers = match *record {
            Record::Return(Return { thread, failed: false }) => self.come_back(t_ns, thread),
            Record::EventRecord(EventRecord { event, stream, thread, graph: None }) => {
                self.of_event(EVENT_RECORD, t_ns, [event.0, stream.0, thread.0])
            }
            Record::StreamWait(StreamWait { event, stream, thread, graph: None }) => {
                self.of_event(STREAM_WAIT, t_ns, [event.0, stream.0, thread.0])
            }
            _ => return self.write_in_full(t_ns, record, bytes),
        };
        bytes.extend_from_slice(numbers.bytes());
    }

    /// What a record that has just been encoded can be repeated as.
    pub fn original_of(&mut self, record: &Record) -> Option<OriginalId> {
        identify(record).and_then(|(seq, fingerprint)| self.find(seq, fingerprint, record))
    }

    #[inline]
    fn find(&mut self, seq: u64, fingerprint: u64, record: &Record) -> Option<OriginalId> {
        let (earlier, index) = self.known.get_mut(&fingerprint)?;
        *seq_of(earlier)? = seq;
        are_equal(earlier, record).then_some(OriginalId { run: self.run, index: *index })
    }

    /// Encodes a repeat, unless its original is of an earlier run.
    #[inline]
    pub fn repeat(&mut self, t_ns: Option<u64>, id: OriginalId, seq: u64) -> Option<Numbers> {
        let Original { place, last_seq } = self.originals.get_mut(id.index).filter(|_| id.run == self.run)?;
        let dseq = seq.wrapping_sub(std::mem::replace(last_seq, seq)).cast_signed();
        Some(Numbers::new(REPEAT, self.plain.advance(t_ns), &[*place, dseq]))
    }

    /// Encodes a `return` from calls that have not failed.
    #[inline]
    pub fn come_back(&mut self, t_ns: Option<u64>, thread: ThreadId) -> Numbers {
        self.literals += 1;
        Numbers::new(RETURN, self.plain.advance(t_ns), &[thread.0.into()][..usize::from(thread.0 != 0)])
    }

    /// Encodes a record of an event, a stream and a thread. FSDP2 makes several for each op.
    #[inline]
    fn of_event(&mut self, code: u64, t_ns: Option<u64>, fields: [u32; 3]) -> Numbers {
        self.literals += 1;
        let last = fields.iter().rposition(|&field| field != 0).unwrap_or(0);
        Numbers::new(code, self.plain.advance(t_ns), &fields.map(i64::from)[..=last])
    }

    // These two stand apart so that the code for a repeat, which the job runs between other work, is short.
    #[inline(never)]
    fn remember(&mut self, seq: u64, fingerprint: u64, record: &Record) {
        self.known.insert(fingerprint, (Box::new(record.clone()), self.originals.len()));
        self.originals.push(Original { place: self.literals, last_seq: seq });
    }

    #[inline(never)]
    fn write_in_full(&mut self, t_ns: Option<u64>, record: &Record, bytes: &mut Vec<u8>) {
        self.literals += 1;
        self.plain.encode(t_ns, record, bytes);
    }
}

/// A record of a time and at most three integers, encoded as serde would in a fraction of its time.
pub(crate) struct Numbers {
    bytes: [u8; 40],
    len: usize,
}

impl Numbers {
    #[inline]
    fn new(code: u64, dt: Option<i64>, fields: &[i64]) -> Self {
        const ARRAY: u8 = 0x90;
        const NIL: u8 = 0xc0;
        let mut this = Self { bytes: [NIL; _], len: 2 + usize::from(dt.is_none()) };
        (this.bytes[0], this.bytes[1]) = (ARRAY + 2 + fields.len() as u8, code as u8);
        dt.into_iter().for_each(|dt| this.push(dt));
        fields.iter().for_each(|&field| this.push(field));
        this
    }

    #[inline(never)]
    fn push(&mut self, number: i64) {
        let (tag, digits) = match number {
            0..0x80 => (number as u8, 0),
            0x80..0x100 => (0xcc, 1),
            0x100..0x1_0000 => (0xcd, 2),
            0x1_0000..0x1_0000_0000 => (0xce, 4),
            _ => return self.push_rare(number),
        };
        let room = &mut self.bytes[self.len..][..5];
        room[0] = tag;
        room[1..].copy_from_slice(&(((number as u64) << (32 - 8 * digits)) as u32).to_be_bytes());
        self.len += 1 + digits;
    }

    #[cold]
    fn push_rare(&mut self, number: i64) {
        let mut room = &mut self.bytes[self.len..];
        rmp_serde::encode::write(&mut room, &number).expect("there is room for three numbers");
        self.len = 40 - room.len();
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// For a record that can be repeated: its `seq`, and a hash of the other fields in which such records often differ.
#[inline]
fn identify(record: &Record) -> Option<(u64, u64)> {
    let (key, rest) = match record {
        Record::Op(op @ Op { graph: None, name: None, .. })
            if op.in_splits.len() + op.out_splits.len() <= MOST_SPLITS =>
        {
            let buffers = (op.in_count, op.out_count, op.in_addr, op.out_addr);
            (op.key, FxBuildHasher.hash_one((op.kind, op.stack, buffers, op.stream, op.peer, op.root, op.member)))
        }
        Record::Wait(wait @ Wait { key: Some(key), graph: None, .. }) => {
            (*key, FxBuildHasher.hash_one((wait.stack, wait.stream, wait.member)))
        }
        Record::Done(Done { key: Some(key), done_ns: None, algorithm: None, protocol: None, .. }) => (*key, 1),
        _ => return None,
    };
    Some((key.seq, FxBuildHasher.hash_one((rest, key.is_p2p, key.pg_id))))
}

/// The same as `==`, for which two empty lists of splits cost 100 ns: `memcmp` is slow on a dangling pointer.
#[inline]
pub(crate) fn are_equal(one: &Record, other: &Record) -> bool {
    let (Record::Op(one), Record::Op(other)) = (one, other) else { return one == other };
    macro_rules! compare {
        ($($field:ident)*) => {{
            let Op { in_splits, out_splits, dims, $($field),* } = one;
            let splits = in_splits.iter().eq(&other.in_splits) && out_splits.iter().eq(&other.out_splits);
            splits && dims.iter().eq(&other.dims) $(&& *$field == other.$field)*
        }};
    }
    compare!(
        key kind dtype in_count out_count is_async stack in_addr in_place stream thread out_addr reduce_op peer member
        root tag graph same_call scattered name like
    )
}

#[inline]
fn seq_of(record: &mut Record) -> Option<&mut u64> {
    match record {
        Record::Op(Op { key, .. })
        | Record::Wait(Wait { key: Some(key), .. })
        | Record::Done(Done { key: Some(key), .. }) => Some(&mut key.seq),
        _ => None,
    }
}

/// Whether there can be a repeat of it. The first of its values as a row is then its `seq`.
pub(crate) fn may_be_repeated(record: &Record) -> bool {
    identify(record).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{EventId, StreamId};

    #[test]
    fn records_of_a_few_numbers_have_the_bytes_that_serde_gives() {
        let (mut quick, mut plain) = (RepeatEncoder::default(), Encoder::default());
        let values = [0, 1, 127, 128, 256, 65_536, u32::MAX];
        for (t_ns, at) in [None, Some(u64::MAX / 3), Some(5)].into_iter().cycle().zip(0..values.len().pow(3)) {
            let [event, stream, thread] = [1, 7, 49].map(|unit| values[at / unit % values.len()]);
            let (event, stream, thread, graph) = (EventId(event), StreamId(stream), ThreadId(thread), None);
            let records: [Record; 3] = [
                EventRecord { event, stream, thread, graph }.into(),
                StreamWait { event, stream, thread, graph }.into(),
                Return { thread, failed: false }.into(),
            ];
            for record in records {
                let (mut found, mut expected) = (Vec::new(), Vec::new());
                quick.encode(t_ns, &record, &mut found);
                plain.encode(t_ns, &record, &mut expected);
                assert_eq!(found, expected, "{record:?}");
            }
        }
    }
}
