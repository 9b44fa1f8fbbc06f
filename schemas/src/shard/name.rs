//! A shard's file name: `[OWNER-]WORLD-rankR-pidP.shard`.

use std::env;
use std::path::Path;

use super::EXTENSION;
use crate::{Rank, Run};

/// In this variable `commtrace record` gives its job an id, to tell its shards from those of others in the folder.
pub const OWNER_VARIABLE: &str = "COMMTRACE_OWNER";

/// The name of this process's shard in a world.
pub fn file_name(run: &Run, rank: Rank) -> String {
    let word = |text: &str| String::from_iter(text.chars().filter(char::is_ascii_alphanumeric).take(32));
    let owner = env::var(OWNER_VARIABLE).map(|id| word(&id) + "-").ok().filter(|it| it != "-").unwrap_or_default();
    format!("{owner}{}-rank{rank}-pid{}.{EXTENSION}", word(&run.world), std::process::id())
}

/// The world and the rank in a shard's name.
pub fn seat_of(path: &Path) -> Option<(&str, &str)> {
    let (start, end) = path.file_name()?.to_str()?.rsplit_once("-rank")?;
    Some((start.rsplit('-').next()?, end.split('-').next()?))
}

pub fn owner_of(path: &Path) -> Option<&str> {
    let (start, _) = path.file_name()?.to_str()?.rsplit_once("-rank")?;
    start.split_once('-').map(|(owner, _)| owner)
}
