//! Takes any bytes through a reader, and what it gives through the verbs. None of these functions may panic.
//!
//! The property tests beside this folder call them, and so do the targets in `fuzz/`, whose library this is.

mod checksums;
mod program;
mod verbs;

use std::path::Path;

pub use checksums::squeeze_shard;
use commtrace_formats::import::{self, Error, Options};
use commtrace_schemas::Trace;

/// What stands between two ranks' files in the input of [`import`].
pub const NEXT_FILE: &[u8] = b"\n----\n";
/// The size of the seeds' worlds.
const RANKS: u32 = 4;

/// Each of these returns whether the bytes were a trace.
pub type Target = fn(&[u8]) -> bool;

/// A trace file. Its checksums are put right, or no change would get past them.
pub fn file(bytes: &[u8]) -> bool {
    Trace::from_memory(Path::new("input"), checksums::mend_file(bytes)).is_ok_and(|trace| verbs::run(&trace))
}

/// A shard, as [`squeeze_shard`] leaves it.
pub fn shard(bytes: &[u8]) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    checksums::spread_shard(bytes, file.as_file()).unwrap();
    Trace::open(file.path(), None).is_ok_and(|trace| verbs::run(&trace))
}

pub fn jsonl(bytes: &[u8]) -> bool {
    Trace::from_memory(Path::new("input"), bytes.to_vec()).is_ok_and(|trace| verbs::run(&trace))
}

/// The choices that make a trace whose records all decode, and are often absurd.
pub fn records(bytes: &[u8]) -> bool {
    let mut stored = Vec::new();
    program::trace(bytes).write(&mut stored).unwrap();
    Trace::from_memory(Path::new("input"), stored).is_ok_and(|trace| verbs::run(&trace))
}

/// Other tools' files, packed or not.
pub fn import(mut bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..RANKS {
        let end = bytes.windows(NEXT_FILE.len()).position(|it| it == NEXT_FILE).unwrap_or(bytes.len());
        std::fs::write(folder.path().join(format!("rank_{rank}")), &bytes[..end]).unwrap();
        let Some(rest) = bytes.get(end + NEXT_FILE.len()..) else { break };
        bytes = rest;
    }
    let open = |world_size| import::open(&[folder.path().to_owned()], &Options { world_size, ..Options::default() });
    // A world of a million ranks is allowed, and would take all the time.
    !matches!(open(Some(RANKS)), Err(Error::WorldSize { .. })) && open(None).is_ok_and(|trace| verbs::run(&trace))
}
