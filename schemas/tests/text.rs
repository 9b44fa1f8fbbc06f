//! JSON Lines as people and their editors write them.

use commtrace_schemas::{Rank, Trace, jsonl};

const GROUP: &str = r#"{"event": "group", "pg_id": 0, "ranks": [0, 1]}"#;
const OP: &str = r#"{"event": "op", "rank": 0, "key": [1, false, 0], "kind": "barrier", "site": "a b.py:7"}"#;

fn open(bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Trace::open(file.path(), None).map_err(|error| error.to_string())
}

fn exported(bytes: impl AsRef<[u8]>) -> String {
    let mut text = Vec::new();
    jsonl::write(&open(bytes).unwrap(), &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

#[test]
fn a_short_file_is_completed() {
    let text = exported(format!("{GROUP}\n{OP}\n"));
    assert!(text.starts_with(r#"{"event":"run","world_size":2"#));
    assert!(text.contains(r#""site":"a b.py:7""#));
    assert_eq!(text.matches(r#""state":"finished""#).count(), 2);
    assert_eq!(exported(&text), text);
}

#[test]
fn encodings_line_endings_blank_lines_and_whole_floats_change_nothing() {
    let plain = exported(format!("{GROUP}\n{OP}\n"));
    let windows = format!("\u{feff}\r\n{GROUP}\r\n \r\n\t{OP}");
    assert_eq!(exported(&windows), plain);
    assert_eq!(exported(windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), plain);
    assert_eq!(exported(format!("{GROUP}\n{}", OP.replace("[1,", "[1.0,"))), plain);
    assert_eq!(exported(format!("{OP}\r{GROUP}\r")), plain);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (line, words) in [
        (OP.replace("barrier", "allreduce"), "\"kind\": unknown variant `allreduce`, expected one of"),
        (OP.replace(r#""rank": 0, "#, ""), "needs a \"rank\""),
        (OP.replace(r#""key": [1, false, 0], "#, ""), "missing field `key`"),
        (OP.replace("false", "0"), "\"key[1]\": invalid type"),
        (OP.replace("\"op\"", "\"collective\""), "unknown variant `collective`"),
        (OP.replace(r#""rank": 0"#, r#""rank": 4000000000"#), "out of range"),
        (OP[..40].to_owned(), "one whole JSON object"),
        (GROUP.replace("[0, 1]", "[1, 0]"), "defined differently"),
        (GROUP.replace("[0, 1]", "[1, 1]"), "twice"),
    ] {
        let error = open(format!("{GROUP}\n\n{line}\n")).err().unwrap();
        assert!(error.contains("line 3: ") && error.contains(words), "{error}");
    }
}

#[test]
fn a_misspelt_field_is_a_warning() {
    let trace = open(format!("{GROUP}\n{}", OP.replace("\"site\"", "\"asnyc\""))).unwrap();
    assert_eq!(trace.warnings, [r#"line 2: the unknown field "asnyc" of "op" was ignored"#]);
    assert_eq!(trace.read_rank(Rank(0)).len(), 2);
}

#[test]
fn a_long_text_is_read_in_pieces_as_if_it_were_one() {
    let op = |at: usize| OP.replace("[1,", &format!("[{at},")).replace(":7", &format!(":{}", at / 7000 % 5));
    let text = format!("{GROUP}\n{}\n", Vec::from_iter((0..60_000).map(op)).join("\n"));
    let lines = exported(&text);
    let ops = lines.lines().filter(|line| line.contains(r#""event":"op""#));
    let is_right = |&(at, line): &(usize, &str)| {
        line.contains(&format!("[{at},")) && line.ends_with(&format!(r#""site":"a b.py:{}"}}"#, at / 7000 % 5))
    };
    assert_eq!((ops.enumerate().filter(is_right).count(), lines.matches(r#""event":"stack""#).count()), (60_000, 5));

    let unknown = open(format!("{text}{}", OP.replace("site", "sight"))).unwrap();
    assert!(unknown.warnings[0].starts_with("line 60002: "), "{:?}", unknown.warnings);
    let error = open(format!("{text}\n{}\n{{\n", GROUP.replace("[0, 1]", "[1, 0]"))).err().unwrap();
    assert!(error.contains("line 60003: group 0 was defined differently"), "{error}");
}
