//! The `torch` backend: a Python process for each rank, which makes its calls through torch.distributed.
//!
//! The executable starts and watches these workers as it does those of `nccl`, and links no Python. A worker loads this
//! crate again, inside `commtrace._engine`, and runs the same executor, journal and checks. Only the calls into torch
//! are Python: they are the methods of an object from `commtrace._replay`, behind a [`Bridge`].

mod bridge;
mod brief;
mod device;
mod host;
mod python;
mod rank;
mod worker;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

pub use bridge::Bridge;
use commtrace_model::{Job, custom};
use commtrace_schemas::{Rank, Record, Trace};
pub(crate) use python::Python;
pub use python::pythons;
pub use worker::run_worker;

use crate::cluster::Cluster;
use crate::cluster::seats::gpu_order;
use crate::protocol::TorchOrder;
use crate::workers::{Assignment, Tools, WorkerLayout};

pub struct TorchBackend<'a> {
    pub cluster: &'a Cluster,
    pub tools: Tools,
    /// torch.distributed's name for the backend. Without one, the device's default.
    pub library: Option<String>,
    /// torch's name for the type of device. Without one, the library's, or else the accelerator if there is one.
    pub device: Option<String>,
    /// Whether to apply the job's tuning variables and its groups' options.
    pub tuned: bool,
}

impl TorchBackend<'_> {
    pub(crate) fn layout(&self, job: &Job) -> WorkerLayout<'_> {
        let (cluster, mut hosts, mut assignments) = (self.cluster, HashMap::<_, Vec<_>>::new(), Vec::new());
        let seats = cluster.seats(job);
        seats.iter().enumerate().for_each(|(node, ranks)| hosts.entry(cluster.host(node)).or_default().extend(ranks));
        let gpus = BTreeMap::from_iter(hosts.into_values().flat_map(|ranks| gpu_order(job, ranks.into_iter())));
        for (node, ranks) in seats.into_iter().enumerate() {
            let alone = |rank| Assignment { node, gpu: gpus[&rank], ranks: vec![rank], is_time_sliced: false };
            assignments.extend(ranks.into_iter().map(alone));
        }
        let (listen, host) = cluster.address();
        let custom_ops = self.tools.custom_ops.keys().cloned().collect();
        let torch = TorchOrder { library: self.library.clone(), device: self.device.clone(), listen, host, custom_ops };
        WorkerLayout { cluster, tools: &self.tools, assignments, is_shared: false, torch: Some(torch) }
    }
}

/// The kind and key of a rank's oldest op that has not completed, from the shards in a folder.
pub(crate) fn op_in_flight(folder: &Path, rank: Rank) -> Option<String> {
    let trace = Trace::from(commtrace_schemas::folder::worlds(folder).ok()?.pop()?);
    let (mut open, mut issued) = (BTreeMap::new(), 0u64);
    trace.for_each_record(rank, |entry| match entry.record {
        Record::Op(op) => {
            issued += 1;
            open.insert((op.key, op.member), (issued, custom::name(&op).to_owned()));
        }
        Record::Done(done) => {
            open.retain(|&(key, member), _| Some(key) != done.key || (done.member.is_some() && member != done.member));
        }
        _ => {}
    });
    open.into_iter().min_by_key(|&(_, (issued, _))| issued).map(|((key, _), (_, name))| format!("{name} {key}"))
}
