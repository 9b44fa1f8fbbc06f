//! Worker processes on one node or many, started and watched by the process that has the plan. The `nccl` and `torch`
//! backends differ only in the program that a worker is.

mod agent;
mod attempt;
pub(crate) mod environment;
pub(crate) mod orders;
mod processes;
mod supervisor;
mod watchdog;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

pub(crate) use agent::serve;
pub(crate) use attempt::Attempt;
use commtrace_schemas::Rank;
pub(crate) use supervisor::WorkerLayout;

/// The files that the user chose on this node. Without one, a node looks for its own.
#[derive(Clone, Debug, Default)]
pub struct Tools {
    pub nccl: Option<PathBuf>,
    pub python: Option<PathBuf>,
    /// By the name of a custom op, the `MODULE:FUNCTION` that runs it. Code is never named by a trace or another node.
    pub custom_ops: BTreeMap<String, String>,
}

/// The ranks of one process.
pub(crate) struct Assignment {
    pub node: usize,
    pub gpu: usize,
    pub ranks: Vec<Rank>,
    /// Whether another process is known to have the same GPU.
    pub is_time_sliced: bool,
}

/// The nodes take the ranks in order, in runs as equal as can be.
pub(crate) fn ranks_of(node: usize, nodes: usize, ranks: usize) -> Range<usize> {
    (node * ranks).div_ceil(nodes)..((node + 1) * ranks).div_ceil(nodes)
}
