//! The `nccl` backend: worker processes on one node or many, started and watched by the process that has the plan.

mod agent;
mod calls;
mod communicator;
mod compute;
mod crew;
mod cuda;
mod environment;
mod gpu;
mod gpus;
mod graphs;
mod placement;
mod rank;
mod stretches;
mod supervisor;
mod timeline;
mod verifier;
mod watchdog;
mod worker;

use std::path::PathBuf;

pub(crate) use agent::serve;
pub(crate) use calls::refuses;
pub use gpus::{Gpus, NoGpu};
pub use worker::{WORKER_FLAG, run_worker};

use crate::cluster::Cluster;

pub struct NcclBackend<'a> {
    pub cluster: &'a Cluster,
    /// For each of its nodes.
    pub gpus: Vec<Gpus>,
    /// The NCCL to load on this node, if the user chose one.
    pub library: Option<PathBuf>,
    /// Whether to apply the job's tuning variables and its groups' options.
    pub tuned: bool,
    pub sharing: Sharing,
}

/// How ranks that share a GPU run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    /// In time slices, each as a job's rank would.
    Processes,
    /// At once, with all communicators created beforehand.
    Threads,
}

impl NcclBackend<'_> {
    /// Whether a node would put several of so many ranks on one GPU, so that [`Sharing`] matters.
    pub fn shares_gpus(&self, ranks: usize) -> bool {
        placement::by_gpu(&self.gpus, ranks).values().any(|ranks| ranks.len() > 1)
    }
}
