//! The `nccl` backend: workers that call CUDA and NCCL themselves.

mod calls;
mod communicator;
mod compute;
mod cuda;
mod gpu;
mod gpus;
mod graphs;
mod placement;
mod rank;
mod ring;
mod verifier;
mod worker;

use std::collections::BTreeSet;

pub(crate) use calls::refuses;
use commtrace_model::{Job, Plan, Transfer};
pub use gpus::{Gpus, NoGpu};
pub use worker::{WORKER_FLAG, run_worker};

use crate::cluster::Cluster;
use crate::script::Scripts;
use crate::workers::{Tools, WorkerLayout};

const HOPPER: i32 = 9;

pub struct NcclBackend<'a> {
    pub cluster: &'a Cluster,
    /// For each of its nodes.
    pub gpus: Vec<Gpus>,
    pub tools: Tools,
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
    /// For [`commtrace_model::Options::refuses`].
    pub(crate) fn refuses(&self) -> fn(&Transfer) -> Option<String> {
        let has_fp8 = self.gpus.iter().flat_map(|gpus| &gpus.0).all(|card| card.generation >= HOPPER);
        if has_fp8 { refuses } else { calls::refuses_without_fp8 }
    }

    /// Whether a node would put several of the job's ranks on one GPU, so that [`Sharing`] matters.
    pub fn shares_gpus(&self, job: &Job) -> bool {
        placement::by_gpu(self, job).values().any(|ranks| ranks.len() > 1)
    }

    pub(crate) fn layout(&self, plan: &Plan, scripts: &Scripts<'_>) -> WorkerLayout<'_> {
        let assignments = placement::assignments(self, plan, scripts);
        let gpus: BTreeSet<_> =
            assignments.iter().map(|assignment| &self.gpus[assignment.node].0[assignment.gpu].uuid).collect();
        let is_shared = gpus.len() < plan.programs.len();
        WorkerLayout { cluster: self.cluster, tools: &self.tools, assignments, is_shared, torch: None }
    }
}
