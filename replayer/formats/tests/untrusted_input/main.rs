//! No input makes a reader, an importer or a verb panic. These are seeded and quick; `fuzz/` searches for longer.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` give more cases, and others.

mod harness;

use std::fs;
use std::path::{Path, PathBuf};

use harness::Target;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestError, TestRunner};

const NUMBERS: [&str; 12] = [
    "0",
    "1",
    "2",
    "3",
    "5",
    "-1",
    "1e300",
    "4294967295",
    "4611686018427387904",
    "9223372036854775807",
    "18446744073709551615",
    "null",
];

#[derive(Clone, Debug)]
enum Edit {
    Set(u8),
    Flip(u8),
    Cut,
    /// Copies a line, or what stands between two newlines, to another place.
    Copy(Index),
    /// Replaces the next run of digits.
    Number(&'static str),
}

impl Edit {
    fn apply(&self, bytes: &mut Vec<u8>, place: Index) {
        let at = place.index(bytes.len());
        let next = |from: usize, wanted: fn(&u8) -> bool| {
            bytes[from..].iter().position(wanted).map_or(bytes.len(), |it| from + it)
        };
        let line_end = |from| next(from, |&byte| byte == b'\n');
        match *self {
            Self::Set(byte) => bytes[at] = byte,
            Self::Flip(bit) => bytes[at] ^= 1 << bit,
            Self::Cut => bytes.truncate(at + 1),
            Self::Copy(to) => {
                let (start, to) = (line_end(at), line_end(to.index(bytes.len())));
                let line = bytes[start..line_end((start + 1).min(bytes.len()))].to_vec();
                bytes.splice(to..to, line);
            }
            Self::Number(text) => {
                let start = next(at, u8::is_ascii_digit);
                let end = next(start, |byte| !byte.is_ascii_digit());
                bytes.splice(start..end, text.bytes());
            }
        }
    }
}

/// An edit that mostly leaves bytes in their syntax.
fn edit(is_text: bool) -> impl Strategy<Value = Edit> {
    let [in_text, in_binary] = if is_text { [20, 1] } else { [1, 20] };
    prop_oneof![
        in_binary => select(&[0, 1, 2, 0x7f, 0x90, 0xc0, 0xc3, 0xcf, 0xff][..]).prop_map(Edit::Set),
        in_binary => (0..8u8).prop_map(Edit::Flip),
        1 => Just(Edit::Cut),
        in_text => any::<Index>().prop_map(Edit::Copy),
        in_text => select(&NUMBERS[..]).prop_map(Edit::Number),
    ]
}

fn runner() -> TestRunner {
    let config = ProptestConfig::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    TestRunner::new(ProptestConfig { rng_seed, failure_persistence: None, ..config })
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn files_in(folder: &str) -> Vec<Vec<u8>> {
    let mut paths = Vec::from_iter(in_repository(folder).read_dir().unwrap().map(|file| file.unwrap().path()));
    paths.sort();
    paths.iter().map(|path| fs::read(path).unwrap()).collect()
}

fn golden(names: &[&str]) -> Vec<Vec<u8>> {
    names.iter().map(|name| fs::read(in_repository("schemas/golden").join(name)).unwrap()).collect()
}

fn survives_edits(target: Target, seeds: Vec<Vec<u8>>) {
    seeds.iter().for_each(|seed| assert!(target(seed), "a seed is no trace"));
    let with_edits = |seed: Vec<u8>| (vec((edit(seed[0] == b'{'), any::<Index>()), 1..5), Just(seed));
    let edited = select(seeds).prop_flat_map(with_edits).prop_map(|(edits, mut bytes)| {
        edits.iter().for_each(|(edit, place)| edit.apply(&mut bytes, *place));
        bytes
    });
    survives(target, edited);
}

fn survives(target: Target, inputs: impl Strategy<Value = Vec<u8>>) {
    let (mut runner, traces) = (runner(), std::cell::Cell::new(0));
    let outcome = runner.run(&inputs, |bytes| {
        traces.set(traces.get() + u32::from(target(&bytes)));
        Ok(())
    });
    if let Err(TestError::Fail(reason, bytes)) = &outcome {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("found-{:08x}", crc32fast::hash(bytes)));
        fs::write(&path, bytes).unwrap();
        panic!("{reason}; the input is in {}", path.display());
    }
    outcome.unwrap();
    assert!(traces.get() >= runner.config().cases / 10, "only {} inputs got as far as the verbs", traces.get());
}

#[test]
fn a_trace_file() {
    survives_edits(harness::file, golden(&["v1.msgpack", "v1-timed.msgpack", "v1-future.msgpack"]));
}

#[test]
fn a_shard() {
    let squeezed = harness::squeeze_shard(&golden(&["v1-shards/rank0.shard"])[0]);
    assert_eq!(files_in("fuzz/seeds/shard"), [squeezed]);
    survives_edits(harness::shard, files_in("fuzz/seeds/shard"));
}

#[test]
fn json_lines() {
    survives_edits(harness::jsonl, golden(&["v1.jsonl", "v1-timed.jsonl"]));
}

#[test]
fn absurd_records() {
    survives(harness::records, vec(any::<u8>(), 0..1500));
}

#[test]
fn flight_recorder_dumps() {
    survives_edits(harness::import, files_in("fuzz/seeds/flight_recorder"));
}

#[test]
fn execution_traces() {
    survives_edits(harness::import, files_in("fuzz/seeds/execution_trace"));
}

#[test]
fn profiler_traces() {
    survives_edits(harness::import, files_in("fuzz/seeds/kineto"));
}

#[test]
fn archives() {
    survives_edits(harness::import, files_in("fuzz/seeds/archive"));
}
