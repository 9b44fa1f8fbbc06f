//! A damaged trace gives what is whole, says that something is lost, and never gives a wrong record.

use std::collections::BTreeMap;
use std::path::Path;

use commtrace_schemas::limits::MAX_RECORD_BYTES;
use commtrace_schemas::{End, EndState, Entry, Error, Group, Note, Op, OpKey, OpKind, Rank, Record, Run, Trace};

fn trace_of(ops: u64) -> Trace {
    let op = |seq| Op {
        key: OpKey { seq, ..OpKey::default() },
        kind: OpKind::AllReduce,
        in_count: Some(seq),
        ..Op::default()
    };
    let records = |rank| {
        let ops = (1..=ops).map(|seq| Entry::at(1_000 * seq + rank, op(seq)));
        (Rank(rank as u32), ops.chain([Entry::untimed(End::new(EndState::Finished))]).collect())
    };
    let group = Group { ranks: vec![Rank(0), Rank(1)], ..Group::default() };
    Trace::from_records(Run { world_size: 2, ..Run::default() }, vec![group], BTreeMap::from([records(0), records(1)]))
}

fn bytes_of(trace: &Trace) -> Vec<u8> {
    let mut bytes = Vec::new();
    trace.write(&mut bytes).unwrap();
    bytes
}

fn open(folder: &Path, bytes: &[u8]) -> Result<Trace, Error> {
    let path = folder.join("trace");
    std::fs::write(&path, bytes).unwrap();
    Trace::open(&path, None)
}

/// Checks a damaged copy against the original, and returns how many ops it still has.
fn surviving_ops(original: &Trace, damaged: &Trace) -> usize {
    let mut ops = 0;
    for rank in damaged.ranks() {
        let (whole, found) = (original.read_rank(rank), damaged.read_rank(rank));
        let admits_loss =
            |entry: &Entry| matches!(entry.record, Record::Lost(_) | Record::End(End { state: EndState::Unknown, .. }));
        assert!(found == whole || found.iter().any(admits_loss), "rank {rank} lost records in silence");
        let mut rest = whole.iter();
        assert!(found.iter().filter(|entry| !admits_loss(entry)).all(|entry| rest.any(|other| other == entry)));
        ops += found.iter().filter(|entry| matches!(entry.record, Record::Op(_))).count();
    }
    assert!(damaged.groups == original.groups || !damaged.warnings.is_empty());
    ops
}

#[test]
fn a_cut_at_any_offset() {
    let (folder, original) = (tempfile::tempdir().unwrap(), trace_of(5));
    let (bytes, mut most) = (bytes_of(&original), 0);
    for len in 0..bytes.len() {
        if let Ok(damaged) = open(folder.path(), &bytes[..len]) {
            assert!(!damaged.warnings.is_empty());
            let ops = surviving_ops(&original, &damaged);
            assert!(ops >= most);
            most = ops;
        }
    }
    assert_eq!(most, 10);
}

#[test]
fn any_flipped_bit_costs_one_chunk_at_most() {
    let (folder, original) = (tempfile::tempdir().unwrap(), trace_of(5));
    let bytes = bytes_of(&original);
    for bit in 12 * 8..bytes.len() * 8 {
        let mut flipped = bytes.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(surviving_ops(&original, &open(folder.path(), &flipped).unwrap()) >= 5, "bit {bit}");
    }
}

#[test]
fn chunks_after_a_damaged_one_are_read_without_the_index() {
    let (folder, original) = (tempfile::tempdir().unwrap(), trace_of(20_000));
    let mut bytes = bytes_of(&original);
    let third = bytes.len() / 3;
    bytes[third] ^= 1;
    bytes.pop();
    let ops = surviving_ops(&original, &open(folder.path(), &bytes).unwrap());
    assert!((40_000 - 8192..40_000).contains(&ops), "{ops}");
}

#[test]
fn a_later_format_is_refused_by_name() {
    let (folder, mut bytes) = (tempfile::tempdir().unwrap(), bytes_of(&trace_of(1)));
    bytes[11] = 3;
    assert!(matches!(open(folder.path(), &bytes), Err(Error::NewerFormat { found: 3, .. })));
}

/// The head of a chunk of rank 0 that claims `length` bytes.
fn false_head(ordinal: u32, length: u32) -> Vec<u8> {
    let field = |marker: u8, value: u32| [&[marker][..], &value.to_be_bytes()].concat();
    let fields = [(0xd2, 0), (0xce, ordinal), (0xce, length), (0xce, 0), (0xdd, 0)];
    [b"\x96\xa5chunk".to_vec(), fields.map(|(marker, value)| field(marker, value)).concat()].concat()
}

/// Checking each would take a terabyte of reading.
#[test]
fn false_heads_that_each_claim_half_the_file_end_the_search() {
    let (folder, original) = (tempfile::tempdir().unwrap(), trace_of(5));
    let mut bytes = bytes_of(&original);
    bytes.extend(false_head(1, 8 << 20).repeat(1 << 19));
    assert_eq!(surviving_ops(&original, &open(folder.path(), &bytes).unwrap()), 10);
}

#[test]
fn a_record_past_the_limit_is_lost_by_name() {
    let note = |len| Entry::untimed(Note { text: "x".repeat(len) });
    let first_read = |len| {
        let ranks = BTreeMap::from([(Rank(0), vec![note(len)])]);
        let trace = Trace::from_records(Run { world_size: 1, ..Run::default() }, Vec::new(), ranks);
        Trace::from_bytes(bytes_of(&trace)).unwrap().read_rank(Rank(0)).remove(0)
    };
    assert!(first_read(MAX_RECORD_BYTES - 8) == note(MAX_RECORD_BYTES - 8));
    assert!(matches!(first_read(MAX_RECORD_BYTES).record, Record::Lost(lost) if lost.reason.contains("32 MiB")));
}
