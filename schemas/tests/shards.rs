//! Shards: what survives, how a rank is said to have ended, and how a folder becomes worlds.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use commtrace_schemas::shard::{ShardWriter, seal_if_gone};
use commtrace_schemas::{End, EndState, Error, Group, Op, OpKey, PgId, Rank, Record, Run, Trace, folder};

fn writer(folder: &Path, world: &str, rank: u32) -> ShardWriter {
    let run = Run { world_size: 2, world: world.to_owned(), started_ns: Some(world.len() as u64), ..Run::default() };
    ShardWriter::create(folder, &run, Rank(rank)).unwrap()
}

fn group(pg_id: u32, name: &str) -> Record {
    Group { pg_id: PgId(pg_id), ranks: vec![Rank(0), Rank(1)], name: Some(name.to_owned()), ..Group::default() }.into()
}

fn op(seq: u64, pg_id: u32) -> Record {
    Op { key: OpKey { seq, is_p2p: false, pg_id: PgId(pg_id) }, ..Op::default() }.into()
}

fn read(folder: &Path, rank: u32) -> (Vec<OpKey>, End) {
    let mut entries = Trace::open(folder, None).unwrap().read_rank(Rank(rank));
    let Record::End(end) = entries.pop().unwrap().record else { panic!("no end record") };
    (
        entries
            .iter()
            .filter_map(|entry| if let Record::Op(op) = &entry.record { Some(op.key) } else { None })
            .collect(),
        end,
    )
}

#[test]
#[ignore = "the process that another test kills"]
fn append_until_killed() {
    let Some(folder) = std::env::var_os("SHARD_FOLDER") else { return };
    let mut writer = writer(folder.as_ref(), "w", 0);
    writer.append(None, &group(0, "0")).unwrap();
    for seq in 1..10_000_000 {
        writer.append(Some(seq), &op(seq, 0)).unwrap();
        if seq % 1000 == 0 {
            println!("{seq}");
        }
    }
}

#[test]
fn every_appended_record_survives_sigkill() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["append_until_killed", "--ignored", "--nocapture"]).env("SHARD_FOLDER", folder.path());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut appended =
        BufReader::new(child.stdout.take().unwrap()).lines().filter_map(|line| line.unwrap().parse().ok());
    let early: usize = appended.find(|&seq| seq >= 50_000).unwrap(); // several segments in
    child.kill().unwrap();
    child.wait().unwrap();

    let (keys, end) = read(folder.path(), 0);
    assert!(keys.len() >= appended.last().unwrap_or(early));
    assert!(keys.iter().zip(1..).all(|(key, seq)| key.seq == seq));
    assert_eq!(end.state, EndState::Died);

    // A copy might be an old one, so it shows a death only once the writer's host has confirmed that.
    let shard = folder::shard_paths(folder.path()).unwrap().remove(0);
    let copied_state = || {
        std::fs::copy(&shard, elsewhere.path().join("copy.shard")).unwrap();
        read(elsewhere.path(), 0).1.state
    };
    assert_ne!(copied_state(), EndState::Died);
    assert!(seal_if_gone(&shard).unwrap());
    assert_eq!(copied_state(), EndState::Died);
}

#[test]
fn a_live_rank_is_running_or_stalled_and_a_missing_or_stopped_one_is_unknown() {
    let folder = tempfile::tempdir().unwrap();
    let writer = writer(folder.path(), "w", 0);
    let state = |rank| read(folder.path(), rank).1.state;
    assert_eq!((state(0), state(1)), (EndState::Running, EndState::Unknown));
    writer.status().set_stuck_since(Some(1));
    assert_eq!(state(0), EndState::Stalled);
    writer.status().set_stopped(28);
    assert_eq!(state(0), EndState::Unknown);
}

#[test]
fn a_record_may_be_larger_than_a_segment() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(folder.path(), "w", 0);
    let large = Record::Op(Op { in_splits: vec![u64::MAX; 100_000], ..Op::default() });
    for record in [&group(0, "0"), &large, &op(2, 0)] {
        writer.append(None, record).unwrap();
    }
    let mut entries = Trace::open(folder.path(), None).unwrap().read_rank(Rank(0));
    entries.retain(|entry| !matches!(entry.record, Record::Counts(_)));
    assert_eq!([&entries[0].record, &entries[1].record], [&large, &op(2, 0)]);
}

#[test]
fn groups_get_one_numbering_although_names_repeat_and_local_ids_differ() {
    let folder = tempfile::tempdir().unwrap();
    let names = [["0", "mine", "0"].as_slice(), ["0", "0"].as_slice()];
    let _writers = [0, 1].map(|rank| {
        let mut writer = writer(folder.path(), "w", rank);
        for (local, name) in (0..).zip(names[rank as usize]) {
            writer.append(None, &group(local, name)).unwrap();
            writer.append(None, &op(1, local)).unwrap();
        }
        writer
    });
    let [first, second] = [0, 1].map(|rank| read(folder.path(), rank).0);
    assert_eq!([first[0], first[2]], second[..]);
    assert!(first[0] != first[2] && !second.contains(&first[1]));
}

#[test]
fn worlds_are_never_mixed() {
    let folder = tempfile::tempdir().unwrap();
    let _writers = [writer(folder.path(), "older", 0), writer(folder.path(), "a-newer-one", 1)];
    std::fs::write(folder.path().join("stray.shard"), "not a shard").unwrap();
    assert!(matches!(Trace::open(folder.path(), None), Err(Error::SeveralWorlds { count: 2, .. })));
    assert!(matches!(Trace::open(folder.path(), Some("3")), Err(Error::NoSuchWorld { .. })));
    assert_eq!(Trace::open(folder.path(), Some("1")).unwrap().run.world, "older");
    let newer = Trace::open(folder.path(), Some("a-new")).unwrap();
    assert!(newer.warnings[0].contains("stray.shard"));
}
