//! Repeats, which keep a shard small and its writer quick. A training loop is little else.
//!
//! An op, a wait or a `done` that differs from an earlier one of its run only in its time and its `seq` is written as
//! `[0, dt, n, dseq]`: the n-th of the run's records that are no repeats, from 0, with a `seq` that is `dseq` more than
//! it was last time.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Encoder;
use crate::{Done, Op, Record, Return, Wait};

/// The record type of a repeat.
pub(crate) const REPEAT: u64 = 0;
const RETURN: u64 = 22;
/// It bounds what a few bytes can be read into.
const MOST_SPLITS: usize = 64;

/// Encodes one run, with repeats.
#[derive(Default)]
pub(crate) struct RepeatEncoder {
    plain: Encoder,
    /// By its fingerprint: a record as it last came, and its place.
    known: FxHashMap<u64, (Box<Record>, i64)>,
    literals: i64,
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
        if let Some((seq, fingerprint)) = identify(record) {
            if let Some((earlier, place)) = self.known.get_mut(&fingerprint)
                && let Some(last) = seq_of(earlier).map(|last| std::mem::replace(last, seq))
                && are_equal(earlier, record)
            {
                let dseq = seq.wrapping_sub(last).cast_signed();
                return write_numbers(REPEAT, self.plain.advance(t_ns), &[*place, dseq], bytes);
            }
            self.remember(fingerprint, record);
        }
        self.literals += 1;
        match record {
            Record::Return(Return { thread, failed: false }) => {
                let fields = &[thread.0.into()][..usize::from(thread.0 != 0)];
                write_numbers(RETURN, self.plain.advance(t_ns), fields, bytes);
            }
            _ => self.write_in_full(t_ns, record, bytes),
        }
    }

    // These two stand apart so that the code for a repeat, which the job runs between other work, is short.
    #[inline(never)]
    fn remember(&mut self, fingerprint: u64, record: &Record) {
        self.known.insert(fingerprint, (Box::new(record.clone()), self.literals));
    }

    #[inline(never)]
    fn write_in_full(&mut self, t_ns: Option<u64>, record: &Record, bytes: &mut Vec<u8>) {
        self.plain.encode(t_ns, record, bytes);
    }
}

/// Writes a record of a few integers as serde would, in a fraction of its time.
#[inline]
fn write_numbers(code: u64, dt: Option<i64>, fields: &[i64], bytes: &mut Vec<u8>) {
    const ARRAY: u8 = 0x90;
    const NIL: u8 = 0xc0;
    bytes.extend([ARRAY + 2 + fields.len() as u8, code as u8]);
    match dt {
        Some(dt) => write_number(dt, bytes),
        None => bytes.push(NIL),
    }
    fields.iter().for_each(|&field| write_number(field, bytes));
}

#[inline]
fn write_number(number: i64, bytes: &mut Vec<u8>) {
    let [.., a, b, c, d] = number.to_be_bytes();
    match number {
        0..0x80 => bytes.push(d),
        0x80..0x100 => bytes.extend([0xcc, d]),
        0x100..0x1_0000 => bytes.extend([0xcd, c, d]),
        0x1_0000..0x1_0000_0000 => bytes.extend([0xce, a, b, c, d]),
        _ => rmp_serde::encode::write(bytes, &number).expect("writing to a Vec cannot fail"),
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
