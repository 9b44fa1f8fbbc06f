//! What the supervisor and a worker say to each other, over a socket pair that is the worker's standard input.
//!
//! The supervisor sends an [`Order`], the worker answers [`Report::Ready`], the supervisor sends all [`Ids`], and the
//! worker runs and sends [`Report::Ended`]. The worker keeps its communicators open until the socket closes, which it
//! also does when the supervisor is killed.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use commtrace_plan::CommId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::script::Script;
use crate::{Ending, Settings};

/// NCCL's id for each communicator.
pub(super) type Ids = BTreeMap<CommId, Vec<u8>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub script: Script,
    pub settings: Settings,
    pub gpu: usize,
    pub library: PathBuf,
    /// Where its shard goes.
    pub folder: PathBuf,
    /// The communicators whose ids this worker makes.
    pub leads: Vec<CommId>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Ready(Ids),
    /// The rank has begun to create a communicator of this many ranks.
    Connecting(CommId, usize),
    Connected(CommId),
    Warning(String),
    Ended(Ending),
}

pub(super) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&rmp_serde::to_vec(message).map_err(io::Error::other)?)
}

/// `None` once the other side has gone.
pub(super) fn receive<T: DeserializeOwned>(from: impl Read) -> Option<T> {
    rmp_serde::from_read(from).ok()
}
