//! Has a rank take part in explaining its world's hangs.

use std::path::PathBuf;

use commtrace_recorder::{HangOptions, JobStore, WorldId};
use commtrace_schemas::Rank;
use pyo3::prelude::*;

use super::record;

#[derive(FromPyObject)]
pub struct World {
    index: usize,
    id: String,
    rank: u32,
    size: u32,
}

/// A TCPStore's host and port, or a FileStore's path.
#[derive(FromPyObject)]
pub enum Address {
    Tcp(String, u16),
    File(PathBuf),
}

#[pyfunction]
pub fn explain_hangs(world: World, store: Option<Address>, is_default: bool, aborts: bool, executable: PathBuf) {
    let store = match store {
        Some(Address::Tcp(host, port)) => JobStore::Tcp { host, port },
        Some(Address::File(path)) => JobStore::File(path),
        None => JobStore::Other,
    };
    let World { index, id: world_id, rank, size: world_size } = world;
    let variables = std::env::vars_os().collect();
    let options = HangOptions { world_id, rank: Rank(rank), world_size, is_default, aborts, executable, variables };
    record(|session| session.recorder.explain_hangs(WorldId(index), store, options));
}
