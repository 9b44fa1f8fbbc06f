//! What the processes of a run on `nccl` or `torch` say to each other.
//!
//! The supervisor, which has the plan, gives [`Command`]s to an agent on each node, and gets [`Event`]s back. An agent
//! starts workers, each with a socket pair as its standard input. A worker gets an [`Order`], answers
//! [`Report::Ready`], gets the [`Ids`], and runs its ranks, each of which sends [`Report::Ended`]. It keeps its
//! communicators open until the socket closes, which it also does when the agent is killed. In a soak each rank sends a
//! [`Report::RoundResult`] after each round, and its worker gets one boolean: whether there is another.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::net::IpAddr;

use commtrace_model::CommId;
use commtrace_schemas::{Entry, Rank};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::script::Script;
use crate::soak::RoundResult;
use crate::{Ending, RunConfig};

/// One of the ranks at which a communicator's members meet. A large communicator has several.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Root {
    pub comm: CommId,
    pub index: usize,
}

/// NCCL's id for each root.
pub(crate) type Ids = BTreeMap<Root, Vec<u8>>;
/// On `torch` the only id is this one, which is the port of the store.
pub(crate) const STORE: Root = Root { comm: CommId(u32::MAX), index: 0 };

/// None names a file or a library: a node chooses those itself.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Start(WorkerEnv, Box<Order>),
    Go(Ids),
    /// Whether a soak has another round.
    Next(bool),
    /// Ends the workers, each of which notes that it was interrupted.
    Interrupt,
    /// Asks for the ranks' records, as they stand.
    Collect,
    /// Ends the workers.
    Stop,
    /// Ends the workers without a word from them, and deletes their records, so that another run can follow.
    Reset,
    /// The last one: the status to exit with, and why if it is not 0.
    Dismiss(u8, Option<String>),
}

/// What a worker's environment is made from.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerEnv {
    /// The job's variables.
    pub tuning: BTreeMap<String, String>,
    /// Whether any two ranks of the run share a GPU.
    pub is_shared: bool,
    /// Whether all the run's ranks can reach each other over loopback.
    pub is_local: bool,
    /// On `torch`, the name by which the ranks reach rank 0.
    pub first_host: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    /// One for each rank, of which there is at least one.
    pub scripts: Vec<Script>,
    pub config: RunConfig,
    /// On `torch`, which alone knows the devices, how many ranks of the host come before.
    pub gpu: usize,
    /// Whether another process is known to have the same GPU.
    pub is_time_sliced: bool,
    /// The roots whose ids this worker makes.
    pub leads: Vec<Root>,
    pub torch: Option<TorchOrder>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TorchOrder {
    /// torch.distributed's name for the backend, and torch's for the type of device, where the user chose them.
    pub library: Option<String>,
    pub device: Option<String>,
    /// Where rank 0's store listens, and the name by which the others reach it.
    pub listen: IpAddr,
    pub host: String,
    /// The custom ops that the user's functions run. Each node has those from its own command line.
    pub custom_ops: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// From a worker's first rank, for all of them.
    Ready(Ids),
    /// The rank has begun to create or split a communicator of this many ranks.
    Connecting(CommId, usize),
    Connected(CommId),
    Warning(String),
    /// A warning that other ranks may have too, and that the user gets once.
    Note(String),
    RoundResult(RoundResult),
    Ended(Ending),
}

/// A number in one is the node's.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Report(Rank, Report),
    Pulse(usize, Pulse),
    /// A rank's next records, and how many more of its ops they complete.
    Records(Rank, Vec<Entry>, u64),
    Collected(usize),
    /// The answer to [`Command::Reset`].
    Cleared(usize),
    /// The node cannot go on, and can still be asked for its records.
    Failed(usize, String),
    /// Nothing more will come from the node.
    Gone(usize, String),
}

/// How a node's ranks are getting on.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pulse {
    pub ops_completed: u64,
    /// Changes whenever one of them moves.
    pub moves: u64,
}

pub(crate) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&rmp_serde::to_vec(message).map_err(io::Error::other)?)
}

/// `None` once the other side has gone.
pub(crate) fn receive<T: DeserializeOwned>(from: impl Read) -> Option<T> {
    rmp_serde::from_read(from).ok()
}
