//! Damage to a shard's header changes nothing, or makes its rank unknown with a warning. It costs no other rank.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use commtrace_schemas::shard::{Bound, ShardCopy, ShardWriter, file_name, now_ns};
use commtrace_schemas::{End, EndState, Entry, Error, Group, Op, OpKey, Rank, Record, Run, Trace};
use tempfile::TempDir;

const COPY: usize = 256;
const HEADER: usize = 3 * COPY;
const VERSION: usize = 2;
const HEARTBEAT_NS: usize = 16;
const STOPPED_ERRNO: usize = 21;
const GONE_NS: usize = 22;
const FIRST: usize = 25;

/// The folder of a job with two ranks, as it is found on another host. Rank 1's shard is the one to be damaged.
struct Specimen {
    folder: TempDir,
    path: PathBuf,
    file: File,
    _spools: TempDir,
}

#[derive(Debug, PartialEq)]
struct Reading {
    ranks: [Vec<Entry>; 2],
    warnings: Vec<String>,
}

impl Specimen {
    /// Rank 0 finishes, and rank 1 comes to the `ending`. The copies are behind their spools if they `lag`.
    fn new(lag: bool, ending: impl Fn(&mut ShardWriter)) -> Self {
        let [folder, spools] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let run = Run { world_size: 2, world: "w".to_owned(), ..Run::default() };
        let [_, path] = [Rank(0), Rank(1)].map(|rank| {
            let [spool, path] = [&spools, &folder].map(|it| it.path().join(file_name(&run, rank)));
            let mut writer = ShardWriter::create_at(spool.clone(), &run, rank, Bound::NONE).unwrap();
            writer.append(None, &Group { ranks: vec![Rank(0), Rank(1)], ..Group::default() }.into()).unwrap();
            writer.append(Some(1), &op(1)).unwrap();
            if rank == Rank(0) {
                finish(&mut writer)
            } else {
                ending(&mut writer)
            }
            if lag {
                ShardCopy::open(&spool, &path, u64::MAX).unwrap().update(false).unwrap();
            } else {
                fs::copy(&spool, &path).unwrap();
            }
            path
        });
        let file = File::options().read(true).write(true).open(&path).unwrap();
        let specimen = Self { folder, path, file, _spools: spools };
        specimen.set(HEARTBEAT_NS, 1);
        specimen
    }

    fn set(&self, word: usize, value: u64) {
        (0..3).for_each(|copy| self.put(copy * COPY + 8 * word, &value.to_le_bytes()));
    }

    fn put(&self, at: usize, bytes: &[u8]) {
        self.file.write_all_at(bytes, at as u64).unwrap();
    }

    fn read(&self) -> Reading {
        let trace = Trace::open(self.folder.path(), None).unwrap();
        let mut ranks = [0, 1].map(|rank| trace.read_rank(Rank(rank)));
        // A live rank's end has the time at which it was read.
        ranks[1].last_mut().filter(|last| state(last) == EndState::Stalled).into_iter().for_each(|it| it.t_ns = None);
        Reading { ranks, warnings: trace.warnings }
    }

    /// Reads the folder with each bit of some bytes flipped in turn.
    fn flip(&self, bytes: impl Iterator<Item = usize>, mut judge: impl FnMut(Reading, String)) {
        let whole = fs::read(&self.path).unwrap();
        for at in bytes {
            for bit in 0..8 {
                self.put(at, &[whole[at] ^ 1 << bit]);
                judge(self.read(), format!("bit {bit} of byte {at}"));
            }
            self.put(at, &whole[at..=at]);
        }
    }

    fn assert_no_bit_matters(&self, expected: EndState) {
        let whole = self.read();
        assert_eq!((state(whole.ranks[1].last().unwrap()), whole.warnings.len()), (expected, 0));
        self.flip(0..HEADER + 8, |found, what| assert_eq!(found, whole, "{what}"));
    }

    fn assert_only_rank_1_is_lost(&self, found: &Reading, whole: &Reading, what: &str) {
        assert_eq!(found.ranks[0], whole.ranks[0], "{what}");
        assert_eq!(Vec::from_iter(found.ranks[1].iter().map(state)), [EndState::Unknown], "{what}");
        let name = self.path.file_name().unwrap().to_str().unwrap();
        assert!(found.warnings[0].contains(name) && found.warnings[0].contains("is damaged"), "{what}");
    }
}

fn op(seq: u64) -> Record {
    Op { key: OpKey { seq, ..OpKey::default() }, ..Op::default() }.into()
}

fn finish(writer: &mut ShardWriter) {
    writer.append(None, &End::new(EndState::Finished).into()).unwrap();
}

fn state(entry: &Entry) -> EndState {
    let Record::End(end) = &entry.record else { panic!("{entry:?} is no end") };
    end.state
}

fn drop_first_segment(writer: &mut ShardWriter) {
    writer.restart(1).unwrap();
    writer.append(Some(2), &op(2)).unwrap();
}

#[test]
fn no_bit_matters_in_a_rank_that_finished() {
    Specimen::new(false, finish).assert_no_bit_matters(EndState::Finished);
}

#[test]
fn no_bit_matters_in_a_ring_whose_rank_died_of_a_signal() {
    let shard = Specimen::new(false, |writer| {
        drop_first_segment(writer);
        writer.status().set_signal(15);
    });
    shard.assert_no_bit_matters(EndState::Died);
}

#[test]
fn no_bit_matters_in_the_copy_of_a_live_rank_that_is_stuck() {
    Specimen::new(true, |writer| writer.status().set_stuck_since(Some(1))).assert_no_bit_matters(EndState::Stalled);
}

#[test]
fn no_bit_matters_in_a_rank_whose_recording_stopped() {
    Specimen::new(false, |writer| writer.status().set_stopped(4)).assert_no_bit_matters(EndState::Unknown);
}

#[test]
fn a_store_that_is_cut_short_reads_as_the_old_value_or_the_new() {
    let shard = Specimen::new(false, |_| {});
    let states = [0, 1, 2].map(|copy| {
        shard.put(copy * COPY + 8 * GONE_NS, &now_ns().to_le_bytes());
        let found = shard.read();
        assert_eq!(found.warnings, [""; 0]);
        state(found.ranks[1].last().unwrap())
    });
    assert_eq!(states, [EndState::Unknown, EndState::Died, EndState::Died]);
}

#[test]
fn a_whole_copy_may_be_lost_and_two_cost_only_that_rank() {
    for (copy, byte) in (0..3).flat_map(|copy| [(copy, 0), (copy, 0xa5)]) {
        let shard = Specimen::new(false, finish);
        let whole = shard.read();
        shard.put(copy * COPY, &[byte; COPY]);
        assert_eq!(shard.read(), whole);
    }
    let shard = Specimen::new(false, finish);
    let whole = shard.read();
    shard.put(16, &Vec::from_iter((0..2 * COPY - 16).map(|at| (at / 3) as u8)));
    shard.assert_only_rank_1_is_lost(&shard.read(), &whole, "two copies");
}

#[test]
fn a_header_without_copies_never_costs_another_rank_or_its_own_ops_in_silence() {
    for is_ring in [false, true] {
        let shard = Specimen::new(false, |writer| {
            is_ring.then(|| drop_first_segment(writer));
            finish(writer);
        });
        shard.put(COPY, &[0; 2 * COPY]);
        let (whole, mut lost) = (shard.read(), 0);
        let words = (0..HEARTBEAT_NS).chain([STOPPED_ERRNO]).chain(GONE_NS..=FIRST);
        shard.flip(words.flat_map(|word| 8 * word..8 * word + 8), |found, what| {
            let is_hole = |entry: &Entry| matches!(entry.record, Record::Lost(_));
            if !found.warnings.is_empty() {
                shard.assert_only_rank_1_is_lost(&found, &whole, &what);
                lost += 1;
            } else if found != whole && !found.ranks[1].iter().any(is_hole) {
                assert_eq!(state(found.ranks[1].last().unwrap()), EndState::Unknown, "{what}");
            }
            assert_eq!(found.ranks[0], whole.ranks[0], "{what}");
        });
        assert!(lost > 128);
    }
}

#[test]
fn a_folder_of_nothing_but_a_newer_format_is_refused() {
    let shard = Specimen::new(false, finish);
    shard.set(VERSION, 3);
    assert!(matches!(Trace::open(&shard.path, None), Err(Error::NewerFormat { found: 3, .. })));
}
