//! A shard that is cut or has a flipped bit gives what is whole, says that something is lost, and gives no wrong record.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use commtrace_schemas::shard::ShardWriter;
use commtrace_schemas::{End, EndState, Entry, Group, Note, Op, OpKey, Rank, Record, Run, Stack, Stall, Trace};
use tempfile::TempDir;

const BLOCK: usize = 64 << 10;
const OPS_A_SEGMENT: usize = 3;

/// Rank 1 of two, with some record segments and a lasting one.
struct Specimen {
    _folder: TempDir,
    path: PathBuf,
    file: File,
    bytes: Vec<u8>,
    groups: Vec<Group>,
    whole: Vec<Entry>,
}

impl Specimen {
    fn new(segments: usize) -> Self {
        let (folder, run) = (tempfile::tempdir().unwrap(), Run { world_size: 2, ..Run::default() });
        let mut writer = ShardWriter::create(folder.path(), &run, Rank(1)).unwrap();
        writer.append(None, &Group { ranks: vec![Rank(0), Rank(1)], ..Group::default() }.into()).unwrap();
        writer.append(None, &Stack::default().into()).unwrap();
        let last = (segments * OPS_A_SEGMENT) as u64;
        for seq in 1..=last {
            writer.append(Some(seq), &Op { key: OpKey { seq, ..OpKey::default() }, ..Op::default() }.into()).unwrap();
            if seq < last && seq.is_multiple_of(OPS_A_SEGMENT as u64) {
                writer.append(None, &filler()).unwrap();
            }
        }
        writer.append(None, &Note { text: "late".to_owned() }.into()).unwrap();
        writer.append(None, &End::new(EndState::Finished).into()).unwrap();
        let (name, bytes) = (writer.path().to_owned(), fs::read(writer.path()).unwrap());
        drop(writer);
        // A copy has no live writer. The old file stays, so that the copy cannot get its inode.
        fs::rename(&name, folder.path().join("old")).unwrap();
        fs::write(&name, &bytes).unwrap();
        let (file, trace) = (File::options().write(true).open(&name).unwrap(), Trace::open(&name, None).unwrap());
        let whole = records(&trace);
        assert_eq!((bytes.len(), ops(&whole)), ((segments + 2) * BLOCK, segments * OPS_A_SEGMENT));
        Self { _folder: folder, path: name, file, bytes, groups: trace.groups, whole }
    }

    /// The bytes in use, less the insides of the fillers, which are all alike to a checksum.
    fn places(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let of_block = |(index, block): (usize, &[u8])| -> [Range<usize>; 2] {
            let used = block.iter().rposition(|&byte| byte != 0).unwrap().max(255) + 9;
            let head = block.windows(8).position(|it| it == b"xxxxxxxx").unwrap_or(used);
            [0..head, (used - 16).max(head)..used].map(|it| index * BLOCK + it.start..index * BLOCK + it.end)
        };
        Vec::from_iter(self.bytes.chunks(BLOCK).enumerate().flat_map(of_block)).into_iter().flatten()
    }

    /// Checks the file as it is now, and returns how many ops it still has. An error has none.
    fn surviving_ops(&self, what: &str) -> usize {
        let Ok(trace) = Trace::open(&self.path, None) else { return 0 };
        let found = records(&trace);
        assert_eq!(trace.read_rank(Rank(0)).len(), 1, "{what} gave the records to another rank");
        let admits_loss =
            |entry: &Entry| matches!(entry.record, Record::Lost(_) | Record::End(End { state: EndState::Unknown, .. }));
        // It then reads as a ring that has dropped its oldest records, and every verb says where it begins.
        let begins_late = trace.may_begin_late();
        assert!(found == self.whole || begins_late || found.iter().any(admits_loss), "{what} lost records in silence");
        let mut rest = self.whole.iter();
        let mut kept = found.iter().filter(|entry| !admits_loss(entry));
        assert!(kept.all(|entry| rest.any(|other| other == entry)), "{what} gave a wrong record");
        assert_eq!(trace.groups, self.groups, "{what}");
        ops(&found)
    }

    fn ops_with_flip(&self, at: usize, bit: u8) -> usize {
        self.file.write_all_at(&[self.bytes[at] ^ 1 << bit], at as u64).unwrap();
        let ops = self.surviving_ops(&format!("bit {bit} of byte {at}"));
        self.file.write_all_at(&self.bytes[at..=at], at as u64).unwrap();
        ops
    }
}

/// It leaves a segment too full for more.
fn filler() -> Record {
    let thread = commtrace_schemas::ThreadStack { name: Some("x".repeat(BLOCK - 2000)), ..Default::default() };
    Stall { since_ns: 0, threads: vec![thread].into(), early: false }.into()
}

fn records(trace: &Trace) -> Vec<Entry> {
    trace.read_rank(Rank(1))
}

fn ops(entries: &[Entry]) -> usize {
    entries.iter().filter(|entry| matches!(entry.record, Record::Op(_))).count()
}

fn cut_at(shard: &Specimen, lengths: impl Iterator<Item = usize>) {
    let mut counts = Vec::from_iter(lengths.map(|len| {
        shard.file.set_len(len as u64).unwrap();
        shard.surviving_ops(&format!("a cut at {len}"))
    }));
    counts.dedup();
    assert_eq!(counts, [3, 2, 1, 0].map(|segments| segments * OPS_A_SEGMENT));
}

#[test]
fn a_cut_loses_only_the_segments_from_there_on() {
    let shard = Specimen::new(3);
    let mut lengths = Vec::from_iter(shard.places().chain((0..shard.bytes.len()).step_by(1021)));
    lengths.sort_unstable();
    cut_at(&shard, lengths.into_iter().rev());
}

#[test]
#[ignore = "takes minutes; the test above has every offset at which the bytes differ in kind"]
fn a_cut_at_every_offset() {
    let shard = Specimen::new(3);
    cut_at(&shard, (0..shard.bytes.len()).rev());
}

#[test]
fn a_flipped_bit_after_the_header_costs_one_segment() {
    let shard = Specimen::new(3);
    for (at, bit) in shard.places().filter(|&at| at >= BLOCK).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
        let ops = shard.ops_with_flip(at, bit);
        assert!(ops >= 2 * OPS_A_SEGMENT, "bit {bit} of byte {at} left {ops} ops");
    }
}

#[test]
fn a_flipped_ordinal_or_link_never_moves_a_segment() {
    let (ordinal, link) = (2 * 8, 5 * 8 + 2);
    for segments in [2, 6, 18] {
        let shard = Specimen::new(segments);
        let places = (1..segments + 2).flat_map(|block| [ordinal, link].map(|field| block * BLOCK + field));
        for (at, bit) in places.flat_map(|at| (0..5).map(move |bit| (at, bit))) {
            let ops = shard.ops_with_flip(at, bit);
            assert!(
                ops >= (segments - 1) * OPS_A_SEGMENT,
                "bit {bit} of byte {at} left {ops} ops of {segments} segments"
            );
        }
    }
}
