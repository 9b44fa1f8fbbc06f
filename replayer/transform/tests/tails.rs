//! Rings, ranges of steps and the tails of long shards and files, as they are stored.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::shard::{Bound, ShardWriter};
use commtrace_schemas::*;
use commtrace_transform::tail::{Part, aligned, aligned_trace, last};

const OPS_IN_A_STEP: u64 = 10;

fn run() -> Run {
    Run { world_size: 2, world: "w".to_owned(), ..Run::default() }
}

fn start(folder: &Path, rank: u32, bound: Bound) -> ShardWriter {
    let mut writer = ShardWriter::create_at(folder.join(format!("{rank}.shard")), &run(), Rank(rank), bound).unwrap();
    let group = Group { pg_id: PgId(rank), ranks: vec![Rank(0), Rank(1)], ..Group::default() };
    let creation = NewGroup { pg_id: group.pg_id, ..NewGroup::default() };
    for record in [group.into(), creation.into(), Return::default().into()] {
        writer.append(Some(1), &record).unwrap();
    }
    writer
}

/// An op and what follows it. Every thousandth comes from a new line, and rank 1's take more bytes.
fn records(rank: u32, seq: u64) -> Vec<Record> {
    let (key, id) = (OpKey { seq, is_p2p: false, pg_id: PgId(rank) }, StackId((seq / 1000) as u32));
    let stack =
        (seq == 1 || seq.is_multiple_of(1000)).then(|| Stack { id, frames: vec![Frame::from_site("job.py:1")] });
    let op = Op { key, kind: OpKind::AllReduce, stack: Some(id), in_addr: Some(seq << (40 * rank)), ..Op::default() };
    let call = [op.into(), Wait { key: Some(key), ..Wait::default() }.into(), Return::default().into()];
    let step = seq.is_multiple_of(OPS_IN_A_STEP).then(|| Step::default().into());
    stack.map(Record::from).into_iter().chain(call).chain(step).collect()
}

fn record_job(folder: &Path, ops: u64, bound: Bound) {
    for rank in 0..2 {
        let mut writer = start(folder, rank, bound);
        for (seq, record) in (1..=ops).flat_map(|seq| records(rank, seq).into_iter().map(move |it| (seq, it))) {
            writer.append(Some(seq << 20), &record).unwrap();
        }
        writer.status().set_stuck_since(Some(1));
        writer.append(None, &End::new(EndState::Stalled).into()).unwrap();
    }
}

fn merged(trace: &Trace) -> Trace {
    let mut bytes = Vec::new();
    trace.write(&mut bytes).unwrap();
    Trace::from_bytes(bytes).unwrap()
}

fn text(trace: &Trace) -> Vec<u8> {
    let mut text = Vec::new();
    jsonl::write(trace, &mut text).unwrap();
    text
}

/// Asserts that both ranks go from the same step mark to the op `last`, with all that they lean on. Returns the step.
fn assert_lined_up(part: Part, format_version: u32, last: u64) -> u64 {
    let (left_out, trace) = (part.left_out.unwrap(), part.job.into_trace());
    let (step, mut stacks) = (left_out.step.unwrap(), Vec::new());
    assert!(left_out.is_settled == (format_version > 1) && left_out.ops == 2 * step * OPS_IN_A_STEP, "{left_out:?}");
    for rank in trace.ranks() {
        let (entries, mut seq) = (trace.read_rank(rank), step * OPS_IN_A_STEP);
        assert!(
            matches!(&entries[0].record, Record::Counts(counts) if counts.steps == step - 1 && counts.ops() == seq)
        );
        let calls = entries.iter().map(|entry| entry.record.event()).filter(|&event| event != "stack");
        assert_eq!(Vec::from_iter(calls.take(5)), ["counts", "new_group", "return", "step", "op"]);
        for Entry { record, .. } in entries {
            match record {
                Record::Stack(stack) => stacks.push((rank, stack.id)),
                Record::Op(op) => {
                    seq += 1;
                    assert!(op.key == (seq, false, PgId(0)).into() && stacks.contains(&(rank, op.stack.unwrap())));
                }
                Record::Lost(_) | Record::Note(_) => panic!("{record:?}"),
                _ => {}
            }
        }
        assert_eq!(seq, last);
    }
    step
}

#[test]
fn rings_line_up_and_lose_nothing_more_to_a_merge_or_to_text() {
    let folder = tempfile::tempdir().unwrap();
    record_job(folder.path(), 20_000, Bound::of(512 << 10));
    let shards = Trace::open(folder.path(), None).unwrap();
    let first_op = |rank| {
        let seq = |entry: Entry| if let Record::Op(op) = entry.record { Some(op.key.seq) } else { None };
        shards.read_rank(rank).into_iter().find_map(seq).unwrap()
    };
    let (earlier, later) = (first_op(Rank(0)), first_op(Rank(1)));
    assert!(1 < earlier && earlier < later);
    let step = assert_lined_up(aligned(&shards), FORMAT_VERSION, 20_000);
    assert!((later - 1..later + OPS_IN_A_STEP).contains(&(step * OPS_IN_A_STEP)));

    let (file, lines) = (merged(&shards), folder.path().join("trace.jsonl"));
    std::fs::write(&lines, text(&shards)).unwrap();
    assert!(text(&file) == text(&shards));
    for trace in [file, Trace::open(&lines, None).unwrap(), merged(&aligned(&shards).job.into_trace())] {
        assert_eq!(assert_lined_up(aligned(&trace), FORMAT_VERSION, 20_000), step);
    }
}

#[test]
fn a_tail_costs_a_small_part_of_a_folder_and_of_a_file_that_was_written_without_counts() {
    let folder = tempfile::tempdir().unwrap();
    record_job(folder.path(), 50_000, Bound::NONE);
    let shards = Trace::open(folder.path(), None).unwrap();
    let plain = |rank| (rank, shards.read_rank(rank).into_iter().filter(|it| it.record.event() != "counts").collect());
    let source = Trace::from_records(run(), shards.groups.clone(), shards.ranks().map(plain).collect());
    let file = merged(&source);
    assert!(shards.ranks().all(|rank| file.read_rank(rank) == source.read_rank(rank)));
    for trace in [shards, file] {
        trace.bytes_read.store(0, Relaxed);
        assert!(aligned_trace(&trace).1.is_none() && trace.bytes_read.load(Relaxed) == 0);
        let tail = last(&trace, 995).unwrap();
        assert!(trace.bytes_read.load(Relaxed) < trace.stored_bytes() / 8 && trace.skippable_bytes() > 1 << 20);
        assert_eq!(assert_lined_up(tail, FORMAT_VERSION, 50_000), 4901);
        assert_eq!(assert_lined_up(last(&trace, 20_000).unwrap(), FORMAT_VERSION, 50_000), 3000);
        assert!(last(&trace, 50_000).is_none());
    }
}

#[test]
fn a_tail_pairs_captured_messages_whose_peers_came_after_the_first_launches() {
    let (key, graph) = (OpKey { seq: 1, is_p2p: true, pg_id: PgId(0) }, Some(GraphId(0)));
    let records = |rank: u32| {
        let op = Op { key, graph, kind: [OpKind::Send, OpKind::Recv][rank as usize], ..Op::default() };
        let mut records = vec![Record::from(GraphCapture::default()), op.into()];
        records.extend(std::iter::repeat_n(GraphLaunch::default().into(), 20_000));
        records.insert(3 + 5 * rank as usize, Source { key, peer: Rank(1 - rank), graph, ..Source::default() }.into());
        (Rank(rank), records.into_iter().map(Entry::untimed).collect())
    };
    let groups = vec![Group { ranks: vec![Rank(0), Rank(1)], ..Group::default() }];
    let whole = Trace::from_records(run(), groups, (0..2).map(records).collect());
    for trace in [merged(&whole), whole] {
        let tail = last(&trace, 100).unwrap().job.into_trace();
        let kept = |rank| {
            let entries = tail.read_rank(rank);
            let Record::Counts(counts) = &entries[0].record else { panic!("{:?}", entries[0]) };
            let count = |event| entries.iter().filter(|entry| entry.record.event() == event).count() as u64;
            (
                counts.ops(),
                count("graph_launch"),
                entries.iter().any(|entry| matches!(entry.record, Record::Op(Op { peer: Some(_), .. }))),
            )
        };
        assert_eq!([kept(Rank(0)), kept(Rank(1))], [(19_900, 100, true); 2]);
    }
}

#[test]
fn a_range_of_steps_begins_at_its_first_and_has_finished() {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..2 {
        let (mut writer, mut records) =
            (start(folder.path(), rank, Bound::NONE), (1..=50).flat_map(|seq| records(rank, seq)));
        for record in records.by_ref().take(1 + 30 * 3 + 2) {
            if record.is_lasting() { writer.append(None, &record).unwrap() } else { writer.skip(None, &record) }
        }
        writer.restart(2).unwrap();
        let end = End::unknown("recording was limited to steps 3..5");
        records.chain([end.into()]).for_each(|record| writer.append(None, &record).unwrap());
    }
    let part = aligned(&Trace::open(folder.path(), None).unwrap());
    assert!(part.job.finished());
    assert_eq!(assert_lined_up(part, FORMAT_VERSION, 50), 3);
}

#[test]
fn a_ring_that_turns_after_it_was_opened_is_read_as_it_stood() {
    let folder = tempfile::tempdir().unwrap();
    let mut writers = [0, 1].map(|rank| start(folder.path(), rank, Bound::of(512 << 10)));
    let mut go_on = |ops: std::ops::RangeInclusive<u64>| {
        for (rank, writer) in (0..).zip(&mut writers) {
            ops.clone().flat_map(|seq| records(rank, seq)).for_each(|record| writer.append(None, &record).unwrap());
        }
    };
    go_on(1..=20_000);
    let trace = Trace::open(folder.path(), None).unwrap();
    go_on(20_001..=40_000);
    assert_lined_up(aligned(&trace), FORMAT_VERSION, 20_000);
}

#[test]
fn a_damaged_block_of_a_ring_never_costs_ops_in_silence() {
    let folder = tempfile::tempdir().unwrap();
    record_job(folder.path(), 15_000, Bound::of(512 << 10));
    let read = || Trace::open(folder.path(), None).map(|trace| (trace.read_rank(Rank(1)), trace.warnings)).unwrap();
    let (path, whole) = (folder.path().join("1.shard"), read().0);
    let (bytes, mut noticed) = (std::fs::read(&path).unwrap(), 0);
    let is_loss = |it: &Entry| matches!(it.record, Record::Lost(_) | Record::End(End { state: EndState::Unknown, .. }));
    for at in (1..bytes.len() >> 16).flat_map(|block| [block << 16, (block << 16) + 80]) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1;
        std::fs::write(&path, damaged).unwrap();
        let (entries, warnings) = read();
        let admits = !warnings.is_empty() || entries.iter().any(is_loss);
        assert!(admits || entries == whole, "byte {at}");
        noticed += usize::from(admits);
    }
    assert!(noticed >= 8);
}

#[test]
fn the_golden_rings_open() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../schemas/golden/v1-ring");
    assert_lined_up(aligned(&Trace::open(&golden, None).unwrap()), 1, 9_000);
}
