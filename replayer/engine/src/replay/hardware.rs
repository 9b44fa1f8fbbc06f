//! What a replay runs on.

use std::collections::BTreeSet;

use commtrace_analysis::conditions::{Placement, SharedAs};
use commtrace_model::{Job, Plan, custom};
use commtrace_schemas::text::plain;

use super::Log;
use crate::cluster::Cluster;
use crate::{Backend, Error, NcclBackend, NoGpu, Sharing, SimBackend, Tools, TorchBackend};

/// Each field is the flag of its name, but for `tools`, which has `--nccl`, `--python` and `--custom-op`, and `sim`.
#[derive(Clone, Default)]
pub struct Hardware {
    pub backend: BackendChoice,
    pub default_settings: bool,
    pub share_gpu: SharingChoice,
    pub torch_backend: Option<String>,
    pub device: Option<String>,
    pub tools: Tools,
    pub sim: SimBackend,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum BackendChoice {
    /// nccl if there is a GPU, and else cpu; torch with --torch-backend, --device or --custom-op; sim
    /// with --bandwidth-scale or --network
    #[default]
    Auto,
    /// Real NCCL; ranks share GPUs if there are too few
    Nccl,
    /// A thread for each rank, with real data and no GPU
    Cpu,
    /// torch.distributed, for gloo and vendors' libraries; a Python process for each rank
    Torch,
    /// A simulation in virtual time, which needs no GPU and moves no data
    Sim,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum SharingChoice {
    /// Whichever is faithful to the trace
    #[default]
    Auto,
    /// All at once, which is fast; communicators are created beforehand
    Threads,
    /// In time slices, as a job's ranks would; this reproduces every kind of hang
    Processes,
}

/// What bears on the choice between threads and processes, besides the job itself.
pub(super) struct Needs {
    pub may_hang: bool,
    pub changes_init: bool,
    pub is_resized: bool,
    /// Whether there are graphs to be launched as such.
    pub has_graphs: bool,
    pub asks_for_graphs: bool,
}

impl Hardware {
    /// Its ranks share GPUs as processes, until [`Self::choose_sharing`].
    pub(super) fn backend<'a>(&self, cluster: &'a Cluster, log: &dyn Log) -> Result<Backend<'a>, Error> {
        let is_for_torch = self.torch_backend.is_some() || self.device.is_some() || !self.tools.custom_ops.is_empty();
        if self.backend == BackendChoice::Torch || (self.backend == BackendChoice::Auto && is_for_torch) {
            return self.torch(cluster, log).map(Backend::Torch);
        } else if !self.tools.custom_ops.is_empty() {
            refuse!("--custom-op names a Python function, which only the torch backend can call; pass --backend torch");
        } else if is_for_torch {
            log.warn("--torch-backend and --device have no effect without --backend torch");
        }
        let alone = if cluster.nodes() > 1 { ", in process 0 alone" } else { "" };
        if self.backend == BackendChoice::Sim {
            return Ok(Backend::Sim(self.sim.clone()));
        } else if self.backend == BackendChoice::Cpu {
            if cluster.nodes() > 1 {
                log.note(&format!("this replay runs on the CPU{alone}"));
            }
            return Ok(Backend::Cpu);
        }
        let found = cluster.gpus();
        let Some((node, why)) = found.iter().enumerate().find_map(|(node, gpus)| Some((node, gpus.as_ref().err()?)))
        else {
            let (gpus, tools) = (found.into_iter().flatten().collect(), self.tools.clone());
            let (tuned, sharing) = (!self.default_settings, Sharing::Processes);
            return Ok(Backend::Nccl(NcclBackend { cluster, gpus, tools, tuned, sharing }));
        };
        let has_none = found.iter().all(|gpus| matches!(gpus, Err(NoGpu::NoDriver | NoGpu::NoDevice)));
        if has_none && self.backend == BackendChoice::Auto && self.tools.nccl.is_none() {
            log.note(&format!("{why}, so this replay runs on the CPU{alone}"));
            return Ok(Backend::Cpu);
        }
        let who =
            if cluster.nodes() > 1 { format!("process {node} on {} ", cluster.host(node)) } else { String::new() };
        refuse!(
            "the nccl backend needs a GPU, and {who}{why}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, give a container \
             its GPUs, or use --backend cpu or torch"
        )
    }

    fn torch<'a>(&self, cluster: &'a Cluster, log: &dyn Log) -> Result<TorchBackend<'a>, Error> {
        if self.share_gpu == SharingChoice::Threads {
            refuse!("on torch each rank is a process; leave out --share-gpu threads, or use --backend nccl");
        }
        if self.tools.nccl.is_some() {
            log.warn(
                "--nccl has no effect on the torch backend, since torch loads its own library; --python chooses torch",
            );
        }
        let (library, device) = (self.torch_backend.clone(), self.device.clone());
        Ok(TorchBackend { cluster, tools: self.tools.clone(), library, device, tuned: !self.default_settings })
    }

    /// Where ranks share a GPU, settles how, and says so.
    pub(super) fn choose_sharing(
        &self,
        backend: &mut Backend<'_>,
        job: &Job,
        needs: Needs,
        log: &dyn Log,
    ) -> Result<(), Error> {
        let Backend::Nccl(nccl) = backend else { return Ok(()) };
        if !nccl.shares_gpus(job) {
            return Ok(());
        }
        let needs_graphs = needs.has_graphs && needs.asks_for_graphs;
        let for_processes = if needs.may_hang {
            Some("the trace may hang, and threads create their communicators beforehand")
        } else if needs.changes_init {
            Some("--init is about when communicators are created, and threads create theirs beforehand")
        } else if needs_graphs {
            Some("threads cannot launch CUDA graphs")
        } else if !needs.is_resized && Placement::of(job).shared_as == Some(SharedAs::Processes) {
            Some("the job's own ranks did")
        } else {
            None
        };
        nccl.sharing = match (self.share_gpu, for_processes) {
            (SharingChoice::Processes, _) => Sharing::Processes,
            (SharingChoice::Auto, Some(why)) => {
                log.note(&format!("ranks share a GPU as processes, since {why}; --share-gpu threads is faster"));
                Sharing::Processes
            }
            (SharingChoice::Auto, None) => {
                log.note("ranks share a GPU as threads, so that they run at once as on GPUs of their own");
                Sharing::Threads
            }
            (SharingChoice::Threads, _) if needs_graphs => {
                refuse!("threads cannot launch CUDA graphs; leave out --graphs on, or pass --share-gpu processes")
            }
            (SharingChoice::Threads, _) => {
                if needs.may_hang {
                    log.warn(
                        "threads create their communicators beforehand, so a hang in a creation or a first use is lost",
                    );
                }
                Sharing::Threads
            }
        };
        if nccl.sharing == Sharing::Threads && needs.has_graphs {
            log.note("threads run a CUDA graph's ops one by one; --graphs on launches them as graphs, in processes");
        }
        Ok(())
    }
}

/// Fails unless the plan runs custom ops of this name.
pub(super) fn check_custom_op(name: &str, job: &Job, plan: &Plan) -> Result<(), Error> {
    let known: BTreeSet<_> = plan.stand_ins(job).into_iter().map(|op| op.name).collect();
    if known.contains(name) {
        return Ok(());
    }
    let is_named = |op| custom::is_custom(op) && custom::name(op) == name;
    if let Some(skip) =
        plan.skips.iter().find(|skip| is_named(job.rank(skip.participant.rank).shape(skip.participant.op)))
    {
        refuse!("--custom-op names {name}, which cannot be replayed: {}", skip.reason);
    }
    let known = if known.is_empty() { "none".to_owned() } else { plain(&Vec::from_iter(known).join(", ")) };
    refuse!("--custom-op names {name}, and the replay has no custom op of that name; it has {known}")
}
