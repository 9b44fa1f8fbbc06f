//! Stored traces keep opening, whole. The files in `golden/` are never regenerated: a new version, or a new
//! record type, adds its own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use commtrace_schemas::{FORMAT_VERSION, Trace, jsonl};
use serde_json::Value;

fn golden(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name)
}

/// A golden's name begins with its version, as `v1-timed` does.
fn version_of(name: &str) -> u32 {
    name[1..].split(['-', '.']).next().unwrap().parse().unwrap()
}

fn lines_of(name: &str) -> Vec<String> {
    let (trace, mut text) = (Trace::open(&golden(name), None).unwrap(), Vec::new());
    // Text has no version of its own.
    let version = if name.ends_with(".jsonl") { FORMAT_VERSION } else { version_of(name) };
    assert_eq!((trace.format_version, &trace.warnings[..]), (version, &[][..]));
    jsonl::write(&trace, &mut text).unwrap();
    String::from_utf8(text).unwrap().lines().map(str::to_owned).collect()
}

/// Each is stored as text and as a trace file.
const TRACES: [&str; 8] =
    ["v1", "v1-timed", "v2", "v2-blame", "v2-between-calls", "v2-serving", "v2-hardware", "v2-data"];

fn expected(trace: &str) -> Vec<String> {
    std::fs::read_to_string(golden(&format!("{trace}.jsonl"))).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn every_version_of_the_format_has_a_golden_trace() {
    assert_eq!(BTreeSet::from(TRACES.map(version_of)), BTreeSet::from_iter(1..=FORMAT_VERSION));
}

#[test]
fn the_trace_file_and_the_text_hold_the_same_records() {
    for trace in TRACES {
        assert_eq!(lines_of(&format!("{trace}.msgpack")), expected(trace));
        assert_eq!(lines_of(&format!("{trace}.jsonl")), expected(trace));
    }
}

#[test]
fn fields_and_types_from_a_later_release_are_skipped_and_noted() {
    let (notes, rest): (Vec<_>, Vec<_>) =
        lines_of("v1-future.msgpack").into_iter().partition(|line| line.contains("later commtrace"));
    assert_eq!(rest, expected("v1"));
    assert_eq!(notes.len(), 2);
}

#[test]
fn stored_shards_open() {
    let lines = lines_of("v1-shards");
    let count = |text: &str| lines.iter().filter(|line| line.contains(text)).count();
    assert_eq!(
        (count(r#""kind":"all_reduce""#), count(r#""event":"wait""#), count(r#""state":"finished""#)),
        (2, 2, 1)
    );
}

#[test]
fn the_golden_traces_have_every_record_type() {
    let event = |line: &String| serde_json::from_str::<Value>(line).unwrap()["event"].to_string();
    let schema = jsonl::schema();
    let defined =
        schema["oneOf"].as_array().unwrap().iter().map(|line| line["properties"]["event"]["const"].to_string());
    assert_eq!(TRACES.map(expected).iter().flatten().map(event).collect::<BTreeSet<_>>(), defined.collect());
}
