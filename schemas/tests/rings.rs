//! Bounded shards, and copies of them: what is kept, and that it can be read at any moment.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use commtrace_schemas::shard::{Bound, ShardCopy, ShardWriter};
use commtrace_schemas::*;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

/// One rank that issues all-reduces, some of them large records, from ever new call sites.
struct Job {
    writer: ShardWriter,
    issued: u64,
    folder: TempDir,
}

fn op(seq: u64) -> Op {
    let in_splits = if seq.is_multiple_of(30_011) { vec![u64::MAX; 10_000] } else { Vec::new() };
    let (key, stack) = (OpKey { seq, ..OpKey::default() }, Some(StackId((seq / 1000) as u32)));
    // Ops that differ in the tag alone have one fingerprint.
    Op {
        key,
        kind: OpKind::AllReduce,
        in_count: Some(seq % 7),
        tag: (seq % 3 / 2) as i64,
        stack,
        in_splits,
        ..Op::default()
    }
}

fn stack(id: u32) -> Record {
    Stack { id: StackId(id), frames: vec![Frame { file: "f".repeat(300).into(), ..Frame::default() }] }.into()
}

impl Job {
    fn new(bound: Bound) -> Self {
        let (folder, run) = (TempDir::new().unwrap(), Run { world_size: 1, ..Run::default() });
        let mut writer = ShardWriter::create_at(folder.path().join("0.shard"), &run, Rank(0), bound).unwrap();
        writer.append(None, &Group { ranks: vec![Rank(0)], ..Group::default() }.into()).unwrap();
        writer.append(None, &stack(0)).unwrap();
        Self { writer, issued: 0, folder }
    }

    fn issue(&mut self, ops: u64) {
        for seq in self.issued + 1..=self.issued + ops {
            if seq.is_multiple_of(1000) {
                self.writer.append(None, &stack((seq / 1000) as u32)).unwrap();
                self.writer.store().prepare();
            }
            self.writer.append(Some(seq * seq), &op(seq).into()).unwrap();
        }
        self.issued += ops;
    }

    fn copy_in(&self, folder: &TempDir, max_bytes: u64) -> (ShardCopy, PathBuf) {
        let path = folder.path().join("0.shard");
        (ShardCopy::open(self.writer.path(), &path, max_bytes).unwrap(), path)
    }
}

/// The first and the last `seq` in a shard, once all between them are seen to be as they were written.
fn kept(shard: &Path) -> (u64, u64) {
    let trace = Trace::open(shard.parent().unwrap(), None).unwrap();
    assert_eq!(trace.groups.len(), 1);
    let (mut before, mut first, mut stacks) = (0, None, 0);
    for Entry { t_ns, record } in trace.read_rank(Rank(0)) {
        match record {
            Record::Counts(counts) if first.is_none() => before = counts.groups[0].collectives,
            Record::Counts(counts) => assert_eq!(counts.groups[0].collectives, before),
            Record::Stack(stack) => assert_eq!(stack.id.0, std::mem::replace(&mut stacks, stack.id.0 + 1)),
            Record::Op(found) => {
                before += 1;
                first.get_or_insert(before);
                assert!(found.stack < Some(StackId(stacks)));
                assert_eq!((t_ns, found), (Some(before * before), op(before)));
            }
            Record::Lost(lost) => panic!("{}", lost.reason),
            _ => {}
        }
    }
    (first.unwrap_or(0), before)
}

fn size(shard: &Path) -> u64 {
    shard.metadata().unwrap().len()
}

#[test]
fn a_bounded_shard_keeps_the_newest_ops_and_all_that_they_lean_on() {
    let mut job = Job::new(Bound::of(MIB));
    job.issue(20_000);
    assert_eq!(kept(job.writer.path()), (1, 20_000));
    job.issue(280_000);
    let (first, last) = kept(job.writer.path());
    assert!(size(job.writer.path()) <= MIB && first > 100_000 && last - first > 10_000, "from {first}");
    assert_eq!(last, 300_000);
}

#[test]
fn lasting_records_that_outgrow_the_bound_stop_the_recording() {
    let mut job = Job::new(Bound::of(MIB / 2));
    job.issue(10);
    let error = (1..10_000).find_map(|id| job.writer.append(None, &stack(id)).err()).unwrap();
    assert!(error.to_string().contains("--max-size") && size(job.writer.path()) <= MIB / 2);
    let end = Trace::open(job.folder.path(), None).unwrap().read_rank(Rank(0)).pop().unwrap();
    assert!(matches!(end.record, Record::End(End { state: EndState::Unknown, .. })));
}

#[test]
fn a_ring_and_its_copy_can_be_read_while_they_turn() {
    let (mut job, folder, is_over) = (Job::new(Bound::of(2 * MIB)), TempDir::new().unwrap(), AtomicBool::new(false));
    job.issue(1);
    let ((mut copy, copied), spool) = (job.copy_in(&folder, 2 * MIB), job.writer.path().to_owned());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..100 {
                job.issue(4_000);
                copy.update(false).unwrap();
            }
            is_over.store(true, Relaxed);
        });
        let mut newest = [0; 2];
        while !is_over.load(Relaxed) {
            for (shard, newest) in [&spool, &copied].into_iter().zip(&mut newest) {
                let last = kept(shard).1;
                assert!(last >= std::mem::replace(newest, last));
            }
        }
    });
    assert_eq!((kept(&copied).1, size(&copied)), (400_001, 2 * MIB));
}

#[test]
fn a_copy_outgrows_its_spool_can_be_taken_up_again_and_never_spans_a_gap() {
    let (mut job, folder) = (Job::new(Bound { file: 8 * MIB, records: MIB / 2 }), TempDir::new().unwrap());
    for _ in 0..20 {
        job.issue(5_000);
        job.copy_in(&folder, 8 * MIB).0.update(false).unwrap();
    }
    let (mut copy, copied) = job.copy_in(&folder, 8 * MIB);
    assert_eq!(kept(&copied), (1, 100_000));
    assert!(kept(job.writer.path()).0 > 50_000);

    job.issue(100_000);
    copy.update(true).unwrap();
    assert_eq!(kept(&copied), kept(job.writer.path()));

    job.writer.restart(0).unwrap();
    job.issue(5);
    copy.update(true).unwrap();
    assert_eq!([kept(&copied), kept(job.writer.path())], [(200_001, 200_005); 2]);
}

#[test]
fn a_copy_replaces_no_other_file() {
    let (job, folder) = (Job::new(Bound::NONE), TempDir::new().unwrap());
    let path = folder.path().join("0.shard");
    std::fs::write(&path, [7; 4096]).unwrap();
    assert!(ShardCopy::open(job.writer.path(), &path, MIB).is_err());
    assert_eq!(std::fs::read(&path).unwrap(), [7; 4096]);
}
