//! The options of `replay` that say what it runs on.

use std::path::PathBuf;

use anyhow::bail;
use commtrace_analysis::conditions::{Placement, SharedAs};
use commtrace_engine::cluster::Cluster;
use commtrace_engine::{Backend, NcclBackend, NoGpu, Sharing};
use commtrace_plan::Job;

use crate::output::{tell, warn};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[arg(long, value_enum, default_value = "auto")]
    backend: BackendChoice,
    /// The libnccl.so.2 to load, or its folder [default: pip's, and else the system's]
    #[arg(long, value_name = "PATH", env = "COMMTRACE_NCCL")]
    pub nccl: Option<PathBuf>,
    /// Leave out the job's NCCL tuning variables and its groups' NCCL options, which apply by default
    #[arg(long)]
    default_settings: bool,
    /// How ranks run where there are fewer GPUs than ranks
    #[arg(long, value_enum, value_name = "HOW", default_value = "auto")]
    share_gpu: SharingChoice,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum BackendChoice {
    /// nccl if there is a GPU, and else cpu
    Auto,
    /// Real NCCL; ranks share GPUs if there are too few
    Nccl,
    /// A thread for each rank, with real data and no GPU
    Cpu,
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
    /// Its ranks share GPUs as processes, until [`Self::choose_sharing`].
    pub fn backend<'a>(&self, cluster: &'a Cluster) -> anyhow::Result<Backend<'a>> {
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
            let (gpus, library) = (found.into_iter().flatten().collect(), self.nccl.clone());
            let (tuned, sharing) = (!self.default_settings, Sharing::Processes);
            return Ok(Backend::Nccl(NcclBackend { cluster, gpus, library, tuned, sharing }));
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
             its GPUs, or use --backend cpu"
        )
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
