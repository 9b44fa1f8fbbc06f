//! Each rank watches another process of its host, so that one that is killed has a witness.
//!
//! This reads the folder, so it is for shards that are written there directly. Among spools, the copier is the witness.

use std::path::{Path, PathBuf};

use commtrace_schemas::folder;
use commtrace_schemas::shard::{Header, seal_if_gone};

use crate::Recorder;

/// A shard's name starts with its world and rank, so the search goes by closeness of rank and can stop early.
const MOST_CANDIDATES: usize = 64;

#[derive(Default)]
pub(crate) struct Neighbour {
    watched: Option<PathBuf>,
    visits: u64,
}

impl Neighbour {
    pub fn visit(&mut self, recorder: &Recorder) {
        self.visits += 1;
        let gone = self.watched.take_if(|path| seal_if_gone(path).unwrap_or(true)).is_some();
        // Ranks start at about the same time, and a large job's folder is costly to list.
        if gone || self.visits.is_power_of_two() {
            self.watched = recorder.own_shard().and_then(|own| next_on_this_host(&own));
        }
    }
}

impl Recorder {
    /// Seals the shard of the neighbour if it has died. A rank that ends does this, since that is often why it ends.
    pub(crate) fn witness_neighbour(&self) {
        self.own_shard().and_then(|own| next_on_this_host(&own));
    }

    fn own_shard(&self) -> Option<PathBuf> {
        self.state().log.shards().find(|shard| shard.copier.is_none()).map(|shard| shard.writer.path().to_owned())
    }
}

/// The world and rank in a shard's name.
fn name_parts(path: &Path) -> Option<(&str, i64)> {
    let (world, rest) = path.file_name()?.to_str()?.split_once("-rank")?;
    Some((world, rest.split_once('-')?.0.parse().ok()?))
}

/// Finds the next live rank of this host, going round, and seals the shards of dead ones on the way.
fn next_on_this_host(own: &Path) -> Option<PathBuf> {
    let (world, rank) = name_parts(own)?;
    let with_offset = |path: PathBuf| {
        let (_, other) = name_parts(&path).filter(|&(of, other)| of == world && other != rank)?;
        Some((other - rank, path))
    };
    let mut others: Vec<_> = folder::shard_paths(own.parent()?).ok()?.into_iter().filter_map(with_offset).collect();
    others.sort_by_key(|(offset, _)| offset.abs());
    others.truncate(MOST_CANDIDATES);
    others.sort_by_key(|&(offset, _)| (offset < 0, offset));
    let is_alive = |path: &PathBuf| {
        seal_if_gone(path).is_ok_and(|gone| !gone) && Header::read(path).is_ok_and(|header| header.live_pid().is_some())
    };
    others.into_iter().map(|(_, path)| path).find(is_alive)
}
