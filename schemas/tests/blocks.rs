//! Format 2 keeps every record as it was, in few bytes, and no block can make its reader fail or swell.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use commtrace_schemas::rows::{self, RowReader};
use commtrace_schemas::shard::ShardWriter;
use commtrace_schemas::*;

fn golden() -> Trace {
    Trace::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/v2.jsonl"), None).unwrap()
}

fn bytes_of(trace: &Trace) -> Vec<u8> {
    let mut bytes = Vec::new();
    trace.write(&mut bytes).unwrap();
    bytes
}

fn world_of(ranks: Vec<Vec<Entry>>) -> Trace {
    let run = Run { world_size: ranks.len() as u32, ..Run::default() };
    Trace::from_records(run, Vec::new(), BTreeMap::from_iter((0..).map(Rank).zip(ranks)))
}

fn random(state: &mut u64) -> u64 {
    *state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
    (*state ^ *state >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The golden's records in any order, with numbers of every size.
fn shuffled(count: usize, mut state: u64) -> Vec<Entry> {
    let (records, mut values) = (golden().read_rank(Rank(0)), Vec::new());
    let mut number = move || match random(&mut state) >> 61 {
        0 => 0,
        1 => u64::MAX,
        2 => 1 << 63,
        _ => random(&mut state) >> (random(&mut state) >> 58),
    };
    let entry = |_| {
        let mut record = records[(number() % 1009) as usize % records.len()].record.clone();
        if rows::split(&mut record, &mut values) {
            values.fill_with(&mut number);
            record = rows::join(&record, &values);
        }
        Entry { t_ns: (number() % 3 > 0).then(&mut number), record }
    };
    (0..count).map(entry).collect()
}

/// Puts rows together again, and keeps the stacks that it is given.
#[derive(Default)]
struct Joiner {
    templates: Vec<Record>,
    most_templates: usize,
    entries: Vec<Entry>,
    stacks: Vec<Arc<[Frame]>>,
}

impl RowReader for Joiner {
    type Template = usize;

    fn template(&mut self, record: &Record) -> usize {
        self.templates.push(record.clone());
        self.most_templates = self.most_templates.max(self.templates.len());
        self.templates.len() - 1
    }

    fn row(&mut self, template: usize, t_ns: Option<u64>, values: &[u64]) {
        self.entries.push(Entry { t_ns, record: rows::join(&self.templates[template], values) });
    }

    fn stack(&mut self, id: StackId, frames: &Arc<[Frame]>) {
        self.timed_stack(None, id, frames);
    }

    fn timed_stack(&mut self, t_ns: Option<u64>, id: StackId, frames: &Arc<[Frame]>) {
        self.stacks.push(Arc::clone(frames));
        self.entries.push(Entry { t_ns, record: Stack { id, frames: frames.to_vec() }.into() });
    }

    fn record(&mut self, entry: Entry) {
        assert!(!rows::split(&mut entry.record.clone(), &mut Vec::new()), "{entry:?} is a row");
        self.entries.push(entry);
    }

    fn forget_templates(&mut self) {
        self.templates.clear();
    }
}

fn joined(trace: &Trace, rank: u32) -> Joiner {
    let mut joiner = Joiner::default();
    trace.read_rows(Rank(rank), &mut joiner);
    joiner
}

#[test]
fn any_numbers_come_back_from_every_form_as_records_and_as_rows() {
    let ended = |count: usize| {
        let mut entries = shuffled(count, count as u64);
        entries.retain(|entry| entry.record.event() != "end");
        entries.push(Entry::untimed(End::new(EndState::Finished)));
        entries
    };
    let ranks = Vec::from([1, 50, 30_000].map(ended));
    let (memory, mut text) = (world_of(ranks.clone()), Vec::new());
    let bytes = bytes_of(&memory);
    jsonl::write(&memory, &mut text).unwrap();
    let (file, text) = (Trace::from_bytes(bytes.clone()), Trace::from_memory(Path::new("text"), text));
    let made = ranks.clone();
    let made = Trace::from_fn(memory.run.clone(), Vec::new(), move |rank| made[rank.index()].clone());
    for trace in [memory, file.unwrap(), text.unwrap(), made] {
        for (rank, expected) in (0..).zip(&ranks) {
            assert!(trace.read_rank(Rank(rank)) == *expected && joined(&trace, rank).entries == *expected);
        }
        assert!(bytes_of(&trace) == bytes);
    }
}

fn stack(id: u32, file: &str) -> Entry {
    Entry::untimed(Stack { id: StackId(id), frames: vec![Frame::from_site(file); 3] })
}

fn op(seq: u64, count: u64) -> Entry {
    let key = OpKey { seq, ..OpKey::default() };
    Entry::at(seq, Op { key, kind: OpKind::AllReduce, in_count: Some(count), in_addr: Some(64), ..Op::default() })
}

#[test]
fn every_source_gives_equal_stacks_as_one_and_repeats_as_rows() {
    let secret = "https://me:hunter2@host/a.py:1";
    let records = |rank| [stack(rank, "a.py:1"), stack(7, secret)].into_iter().chain((1..99).map(|seq| op(seq, 8)));
    let (memory, folder) = (world_of(vec![records(0).collect(), records(1).collect()]), tempfile::tempdir().unwrap());
    for rank in memory.ranks() {
        let mut writer = ShardWriter::create(folder.path(), &memory.run, rank).unwrap();
        records(rank.0).for_each(|entry| writer.append(entry.t_ns, &entry.record).unwrap());
    }
    let file = Trace::from_bytes(bytes_of(&memory)).unwrap();
    assert_eq!(file.read_rank(Rank(1))[1], stack(7, secret));
    for trace in [Trace::open(folder.path(), None).unwrap(), file, memory].map(|trace| trace.cleaned()) {
        let [one, other] = [0, 1].map(|rank| joined(&trace, rank));
        assert!(Arc::ptr_eq(&one.stacks[0], &other.stacks[0]) && Arc::ptr_eq(&one.stacks[1], &other.stacks[1]));
        assert!(!one.stacks[1][0].file.contains("hunter2") && one.most_templates <= 2);
        assert_eq!(one.entries, trace.read_rank(Rank(0)));
    }
}

#[test]
fn a_job_whose_sizes_never_repeat_is_copied_with_few_templates_in_memory() {
    let source = world_of(vec![(1..200_000).map(|seq| op(seq, seq)).collect()]);
    for trace in [&Trace::from_bytes(bytes_of(&source)).unwrap(), &source] {
        let found = joined(trace, 0);
        assert!(found.most_templates < 80_000 && found.entries == source.read_rank(Rank(0)));
    }
}

#[test]
fn what_is_too_large_for_a_row_is_stored_whole() {
    let named = Op { name: Some("x".repeat(300)), ..Op::default() };
    let source = world_of(vec![vec![stack(0, &"y".repeat(30_000)), Entry::at(5, named), op(1, 1)]]);
    let file = Trace::from_bytes(bytes_of(&source)).unwrap();
    assert!(file.read_rank(Rank(0)) == source.read_rank(Rank(0)));
    assert!(joined(&file, 0).entries == source.read_rank(Rank(0)));
}

#[test]
fn the_bytes_do_not_depend_on_the_number_of_threads() {
    let source = world_of((0..70).map(|rank| shuffled(if rank == 3 { 50_000 } else { 40 }, rank)).collect());
    let with =
        |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| bytes_of(&source));
    assert!(with(1) == with(3));
}

#[test]
fn a_stack_is_lost_only_with_both_its_copies() {
    let source = world_of(vec![vec![stack(0, "a.py:1"), op(1, 8)]; 3]);
    let bytes = bytes_of(&source);
    let copies = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"\x96\xa5stack")));
    assert_eq!(copies.len(), 2);
    for (damaged, has_index) in [(&copies[..1], true), (&copies[1..], true), (&copies[..1], false), (&copies, true)] {
        let mut bytes = bytes[..bytes.len() - usize::from(!has_index)].to_vec();
        damaged.iter().for_each(|at| bytes[at + 40] ^= 1);
        let (found, whole) = (Trace::from_bytes(bytes).unwrap().read_rank(Rank(2)), source.read_rank(Rank(2)));
        assert_eq!(found[1..], whole[1..]);
        assert!(if damaged.len() == 2 { found[0].record.event() == "lost" } else { found[0] == whole[0] });
    }
}

/// What rank 0 reads as, if its one block unpacks to `body` and has so many bytes of padding.
fn read_block(body: &[u8], padding: usize) -> Vec<Entry> {
    let mut record = b"\xdd\0\0\0\x01\x96\x13\xc0".to_vec();
    rmp::encode::write_uint(&mut record, body.len() as u64).unwrap();
    rmp::encode::write_bin(&mut record, &zstd::bulk::compress(body, 1).unwrap()).unwrap();
    record.push(0x90);
    rmp::encode::write_bin(&mut record, &vec![0; padding]).unwrap();
    let head = [&b"\x96\xa5chunk\xd2\0\0\0\0\xce\0\0\0\0\xce"[..], &(record.len() as u32).to_be_bytes()].concat();
    let crc = crc32fast::hash(&[&head[..], &record].concat()).to_be_bytes();
    let file = [b"\x92\xa9commtrace\x02", &head[..], b"\xce", &crc, &record].concat();
    Trace::from_bytes(file).unwrap().read_rank(Rank(0))
}

fn reason(entries: &[Entry]) -> Option<&str> {
    entries.iter().find_map(|entry| if let Record::Lost(lost) = &entry.record { Some(&*lost.reason) } else { None })
}

#[test]
fn a_block_that_unpacks_to_too_much_is_lost_by_name() {
    // So many rows of an untimed `return`.
    let body = |rows: usize| {
        let mut body = b"\x95\x00\xc4\x00\x91\x92\x02".to_vec();
        rmp::encode::write_bin(&mut body, &vec![2; rows]).unwrap();
        [&body[..], b"\x91\x92\x16\xc0\x90"].concat()
    };
    assert_eq!(read_block(&body(100_000), 400).len(), 100_001);
    assert!(reason(&read_block(&body(100_000), 0)).unwrap().contains("256 times its size"));
    assert!(reason(&read_block(&body(5 << 20), 1 << 20)).unwrap().contains("too many numbers"));
    assert!(reason(&read_block(&body(37 << 20), 1 << 20)).unwrap().contains("36 MiB"));
}

#[test]
fn later_record_types_fields_and_columns_are_skipped() {
    let mut body = b"\x96\x64\xc4\x00\xdc\x00\x13\x93\x01\xc4\x02\x02\x02\xa1x\x92\x05\xc4\x02\x02\x04".to_vec();
    body.extend(b"\x92\x00\xc4\x00".repeat(15));
    body.extend(b"\x92\x01\xc4\x01\x07".repeat(2));
    // A type 99, and a `step` with a further field.
    body.extend(b"\x92\x93\x63\x00\x00\x9a\x17\x00\x01\x00\x00\xc0\xc0\xc0\xc0\xa1y\x90\xa1z");
    let entries = read_block(&body, 0);
    assert!(matches!(&entries[0].record, Record::Note(note) if note.text.contains("later commtrace")));
    assert_eq!(entries[1..entries.len() - 1], [Entry::at(115, Step { source: StepSource::User, ..Step::default() })]);
}

#[test]
fn any_byte_of_a_block_may_be_wrong() {
    let unshared = golden().read_rank(Rank(0)).into_iter().filter(|entry| entry.record.event() != "stack");
    let source = world_of(vec![unshared.collect()]);
    let bytes = bytes_of(&source);
    let frame = bytes.windows(4).rposition(|magic| magic == b"\x28\xb5\x2f\xfd").unwrap();
    let len = zstd::zstd_safe::find_frame_compressed_size(&bytes[frame..]).unwrap();
    let (body, mut noticed) = (zstd::decode_all(&bytes[frame..][..len]).unwrap(), 0);
    let whole = read_block(&body, 0);
    assert_eq!(whole, source.read_rank(Rank(0)));
    for (at, flip) in (0..body.len()).flat_map(|at| [1, 0x10, 0x80, 0xff].map(|flip| (at, flip))) {
        let mut changed = body.clone();
        changed[at] ^= flip;
        let entries = read_block(&changed, 0);
        assert!(entries.len() <= whole.len() + 256 && entries.last().unwrap().record.event() == "end");
        noticed += usize::from(reason(&entries).is_some());
    }
    assert!(noticed > body.len());
}
