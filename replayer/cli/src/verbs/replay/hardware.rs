//! The options of `replay` that say what it runs on.

mod custom_ops;
mod torch;

use std::path::PathBuf;

use anyhow::bail;
use commtrace_analysis::conditions::{Placement, SharedAs};
use commtrace_engine::cluster::Cluster;
use commtrace_engine::{Backend, NcclBackend, NoGpu, Sharing, Tools, TorchBackend};
use commtrace_plan::{Job, Plan};

use crate::output::{tell, warn};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// What runs the ops
    #[arg(long, value_enum, default_value = "auto")]
    backend: BackendChoice,
    /// The libnccl.so.2 to load, or its folder [default: pip's, and else the system's]
    #[arg(long, value_name = "PATH", env = "COMMTRACE_NCCL")]
    nccl: Option<PathBuf>,
    /// Leave out the job's NCCL tuning variables and its groups' NCCL options, which apply by default
    #[arg(long)]
    default_settings: bool,
    /// How ranks run where there are fewer GPUs than ranks
    #[arg(long, value_enum, value_name = "HOW", default_value = "auto")]
    share_gpu: SharingChoice,
    #[command(flatten)]
    torch: Box<torch::Args>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum BackendChoice {
    /// nccl if there is a GPU, and else cpu; torch with --torch-backend, --device or --custom-op
    Auto,
    /// Real NCCL; ranks share GPUs if there are too few
    Nccl,
    /// A thread for each rank, with real data and no GPU
    Cpu,
    /// torch.distributed, for gloo and vendors' libraries; a Python process for each rank
    Torch,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum SharingChoice {
    /// Whichever is faithful to the trace
    Auto,
    /// All at once, which is fast; communicators are created beforehand
    Threads,
    /// In time slices, as a job's ranks would; this reproduces every kind of hang
    Processes,
}

/// What bears on the choice between threads and processes, besides the job.
pub struct Case {
    pub may_hang: bool,
    pub changes_init: bool,
    pub is_resized: bool,
    /// Whether there are graphs to be launched as such.
    pub has_graphs: bool,
    pub asks_for_graphs: bool,
}

impl Args {
    /// The files that this process was told to use.
    pub fn tools(&self) -> Tools {
        let custom_ops = self.torch.custom_op.iter().cloned().collect();
        Tools { nccl: self.nccl.clone(), python: self.torch.python.clone(), custom_ops }
    }

    /// Fails if `--custom-op` names an op that the plan lacks.
    pub fn check_custom_ops(&self, job: &Job, plan: &Plan) -> anyhow::Result<()> {
        self.torch.custom_op.iter().try_for_each(|(name, _)| custom_ops::check(name, job, plan))
    }

    /// Its ranks share GPUs as processes, until [`Self::choose_sharing`].
    pub fn backend<'a>(&self, cluster: &'a Cluster) -> anyhow::Result<Backend<'a>> {
        let is_for_torch = self.torch.ask_for_torch();
        if self.backend == BackendChoice::Torch || (self.backend == BackendChoice::Auto && is_for_torch) {
            return self.torch(cluster).map(Backend::Torch);
        } else if !self.torch.custom_op.is_empty() {
            bail!("--custom-op names a Python function, which only the torch backend can call; pass --backend torch");
        } else if is_for_torch {
            warn("--torch-backend and --device have no effect without --backend torch");
        }
        let alone = if cluster.nodes() > 1 { ", in process 0 alone" } else { "" };
        if self.backend == BackendChoice::Cpu {
            if cluster.nodes() > 1 {
                tell(format_args!("note: this replay runs on the CPU{alone}"));
            }
            return Ok(Backend::Cpu);
        }
        let found = cluster.gpus();
        let Some((node, why)) = found.iter().enumerate().find_map(|(node, gpus)| Some((node, gpus.as_ref().err()?)))
        else {
            let (gpus, tools) = (found.into_iter().flatten().collect(), self.tools());
            let (tuned, sharing) = (!self.default_settings, Sharing::Processes);
            return Ok(Backend::Nccl(NcclBackend { cluster, gpus, tools, tuned, sharing }));
        };
        let has_none = found.iter().all(|gpus| matches!(gpus, Err(NoGpu::NoDriver | NoGpu::NoDevice)));
        if has_none && self.backend == BackendChoice::Auto && self.nccl.is_none() {
            tell(format_args!("note: {why}, so this replay runs on the CPU{alone}"));
            return Ok(Backend::Cpu);
        }
        let who =
            if cluster.nodes() > 1 { format!("process {node} on {} ", cluster.host(node)) } else { String::new() };
        bail!(
            "the nccl backend needs a GPU, and {who}{why}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, give a container \
             its GPUs, or use --backend cpu or torch"
        )
    }

    fn torch<'a>(&self, cluster: &'a Cluster) -> anyhow::Result<TorchBackend<'a>> {
        if self.share_gpu == SharingChoice::Threads {
            bail!("on torch each rank is a process; leave out --share-gpu threads, or use --backend nccl");
        }
        if self.nccl.is_some() {
            warn(
                "--nccl has no effect on the torch backend, since torch loads its own library; --python chooses torch",
            );
        }
        let (library, device) = (self.torch.torch_backend.clone(), self.torch.device.clone());
        Ok(TorchBackend { cluster, tools: self.tools(), library, device, tuned: !self.default_settings })
    }

    /// Where ranks share a GPU, settles how, and says so.
    pub fn choose_sharing(&self, backend: &mut Backend<'_>, job: &Job, case: Case) -> anyhow::Result<()> {
        let Backend::Nccl(nccl) = backend else { return Ok(()) };
        if !nccl.shares_gpus(job.ranks.len()) {
            return Ok(());
        }
        let needs_graphs = case.has_graphs && case.asks_for_graphs;
        let for_processes = if case.may_hang {
            Some("the trace may hang, and threads create their communicators beforehand")
        } else if case.changes_init {
            Some("--init is about when communicators are created, and threads create theirs beforehand")
        } else if needs_graphs {
            Some("threads cannot launch CUDA graphs")
        } else if !case.is_resized && Placement::of(job).shared_as == Some(SharedAs::Processes) {
            Some("the job's own ranks did")
        } else {
            None
        };
        nccl.sharing = match (self.share_gpu, for_processes) {
            (SharingChoice::Processes, _) => Sharing::Processes,
            (SharingChoice::Auto, Some(why)) => {
                tell(format_args!("note: ranks share a GPU as processes, since {why}; --share-gpu threads is faster"));
                Sharing::Processes
            }
            (SharingChoice::Auto, None) => {
                tell("note: ranks share a GPU as threads, so that they run at once as on GPUs of their own");
                Sharing::Threads
            }
            (SharingChoice::Threads, _) if needs_graphs => {
                bail!("threads cannot launch CUDA graphs; leave out --graphs on, or pass --share-gpu processes")
            }
            (SharingChoice::Threads, _) => {
                if case.may_hang {
                    warn(
                        "threads create their communicators beforehand, so a hang in a creation or a first use is lost",
                    );
                }
                Sharing::Threads
            }
        };
        if nccl.sharing == Sharing::Threads && case.has_graphs {
            tell("note: threads run a CUDA graph's ops one by one; --graphs on launches them as graphs, in processes");
        }
        Ok(())
    }
}
