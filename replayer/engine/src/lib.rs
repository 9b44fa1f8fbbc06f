//! Runs a plan, and records the run as a trace.
//!
//! [`replay`] makes the choices that come before a run, and judges it afterwards.
//!
//! Each rank gets a script. The executor walks it, writes each call to the rank's shard before making it, and hands
//! the instructions to a backend. A backend reports each completion to the same shard. So a run has no result format
//! of its own: all that is said about it afterwards is read from its trace.

pub mod cluster;
mod cpu;
mod data;
mod executor;
pub mod find_slow;
mod journal;
mod lanes;
mod nccl;
mod pause;
mod protocol;
pub mod replay;
mod scratch;
mod script;
mod sim;
pub mod soak;
mod stretches;
mod timeline;
pub mod torch;
mod wiring;
mod workers;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use commtrace_analysis::replay::Simulated;
use commtrace_analysis::soak::Meter;
use commtrace_model::{Job, Options, Plan, Transfer};
use commtrace_schemas::folder::World;
use commtrace_schemas::{OpKey, OpKind, Rank, Trace};
pub use nccl::{Gpus, NcclBackend, NoGpu, Sharing, WORKER_FLAG, run_worker};
pub use scratch::Scratch;
use serde::{Deserialize, Serialize};
pub use sim::{SimBackend, add_trace};
use soak::{Coordinator, Soak, Soaked};
pub use torch::TorchBackend;
pub use workers::Tools;

pub enum Backend<'a> {
    Cpu,
    Sim(SimBackend),
    Nccl(NcclBackend<'a>),
    Torch(TorchBackend<'a>),
}

/// What each rank is told of how to run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RunConfig {
    /// How many times the programs run. A soak may stop before.
    pub rounds: u32,
    /// The seed of the data, if every output is to be checked.
    pub verify: Option<u64>,
    /// Whether a GPU times each op of a run of equal ones, rather than several together.
    pub time_every_op: bool,
    /// How long nothing may complete before the run counts as hung.
    pub hang_timeout: Duration,
    pub soak: Option<Soak>,
}

impl Default for RunConfig {
    fn default() -> Self {
        Self { rounds: 1, verify: None, time_every_op: false, hang_timeout: Duration::from_secs(60), soak: None }
    }
}

impl RunConfig {
    /// The longest that a soak delays a launch.
    fn jitter(&self) -> Duration {
        self.soak.map_or(Duration::ZERO, |soak| soak.jitter)
    }
}

/// The caller's side of a run in progress.
pub struct Watcher<'a> {
    /// Called now and then with the number of ops that have completed.
    pub on_progress: &'a dyn Fn(u64),
    /// Called with what the user should know, and does not end the run.
    pub on_warning: &'a dyn Fn(&str),
    /// Called after each clean round of a soak, while the ranks wait, with the time since the soak began.
    pub on_round: &'a dyn Fn(&Meter, Duration),
    /// Ends the run when it is set.
    pub cancelled: &'a AtomicBool,
}

/// One that hears nothing, and never ends the run.
impl Default for Watcher<'_> {
    fn default() -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Self { on_progress: &|_| {}, on_warning: &|_| {}, on_round: &|_, _| {}, cancelled: &NEVER }
    }
}

/// Why a run ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Completed,
    Hung,
    WrongData(WrongData),
    /// The library or the system gave an error.
    Failed(String),
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("on rank {rank}, element {element} of the output of {} {key} is wrong", name.as_deref().unwrap_or(kind.name()))]
pub struct WrongData {
    pub rank: Rank,
    pub key: OpKey,
    pub kind: OpKind,
    /// Of a custom op.
    pub name: Option<String>,
    /// The first wrong element of the op's output.
    pub element: u64,
    /// Where that begins, in bytes from the start of the output.
    pub offset: u64,
    /// The rank whose data belongs there, unless it is reduced from several.
    pub sender: Option<Rank>,
}

/// A run that has ended.
pub struct Replay {
    pub ending: Ending,
    /// Over all ranks and rounds.
    pub ops_completed: u64,
    /// Of a soak, only the last round.
    pub trace: Trace,
    pub soaked: Option<Soaked>,
    pub simulated: Option<Simulated>,
    /// Holds the shards that `trace` reads.
    _folder: Option<Scratch>,
}

/// Why a run could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What is asked for does not fit the trace or the machine.
    #[error("{0}")]
    Refused(String),
    #[error("it holds no ops, so there is nothing to replay")]
    Empty,
    #[error(transparent)]
    Nccl(#[from] commtrace_nccl_sys::LoadError),
    #[error("cannot write the run's records in {}: {cause}; free some space there or set TMPDIR", folder.display())]
    Records { folder: PathBuf, cause: std::io::Error },
    #[error(
        "the replay needs {} MiB of {place} for its buffers, and {} MiB are free; {advice}",
        needed.div_ceil(1 << 20),
        free >> 20
    )]
    Memory { needed: u64, free: u64, place: String, advice: &'static str },
    #[error("{0}")]
    Start(String),
    #[error(transparent)]
    Trace(#[from] commtrace_schemas::Error),
}

impl Backend<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Sim(_) => "sim",
            Self::Nccl(_) => "nccl",
            Self::Torch(_) => "torch",
        }
    }

    /// Whether it can launch CUDA graphs. NCCL calls the host from within one, and a process has one thread for all such
    /// calls, so there one rank's next launch would hold up the partner that its last one waits for.
    pub fn has_graphs(&self) -> bool {
        match self {
            Self::Cpu => false,
            Self::Nccl(nccl) => nccl.sharing == Sharing::Processes,
            Self::Sim(_) | Self::Torch(_) => true,
        }
    }

    /// For [`Options::refuses`].
    pub fn refuses(&self) -> fn(&Transfer) -> Option<String> {
        match self {
            Self::Nccl(nccl) => nccl.refuses(),
            Self::Cpu | Self::Torch(_) => data::refuses,
            Self::Sim(_) => |_| None,
        }
    }

    /// Runs `plan`, which was made from `job` under `options`. No thread or process of the run outlives the call.
    /// A soak must verify its data, and its job must be one that finished.
    pub fn replay(
        &self,
        job: &Job,
        plan: &Plan,
        options: &Options,
        config: RunConfig,
        watcher: &Watcher<'_>,
    ) -> Result<Replay, Error> {
        let mut coordinator = config.soak.map(|soak| Coordinator::new(plan, soak, config.rounds, watcher));
        let tuned =
            matches!(self, Self::Nccl(NcclBackend { tuned: true, .. }) | Self::Torch(TorchBackend { tuned: true, .. }));
        let mut scripts = script::Scripts::new(job, plan, options, self.name(), tuned);
        if let Some(soak) = config.soak {
            scripts.soak(soak, watcher.on_warning);
        }
        if let Self::Sim(sim) = self {
            let (Snapshot { ending, trace, ops_completed }, simulated) =
                sim.run(job, plan, &scripts, config, watcher)?;
            return Ok(Replay {
                ending,
                ops_completed,
                trace,
                soaked: None,
                simulated: Some(simulated),
                _folder: None,
            });
        }
        let folder = shard_folder()?;
        let path = folder.path();
        let Snapshot { mut ending, trace, ops_completed } = match self {
            Self::Cpu | Self::Sim(_) => cpu::run(plan, &scripts, config, path, watcher, &mut coordinator)?,
            Self::Nccl(nccl) => nccl.layout(plan, &scripts).run(&scripts, config, path, watcher, &mut coordinator)?,
            Self::Torch(torch) => torch.layout(job).run(&scripts, config, path, watcher, &mut coordinator)?,
        };
        let soaked = coordinator.map(|coordinator| coordinator.conclude(&mut ending));
        Ok(Replay { ending, ops_completed, trace, soaked, simulated: None, _folder: Some(folder) })
    }
}

fn shard_folder() -> Result<Scratch, Error> {
    let parent = std::env::temp_dir();
    Scratch::new(&parent, "commtrace-replay").map_err(Error::records(&parent))
}

/// The records as they stood when the run ended, before its ranks were taken down.
struct Snapshot {
    ending: Ending,
    trace: Trace,
    ops_completed: u64,
}

impl Snapshot {
    fn take(folder: &Path, ending: Ending) -> Result<Self, Error> {
        let world = read_shards(folder)?;
        // The figures of a run that completed would pass for those of all of it.
        let stopped = world.shards().find_map(|shard| shard.header.status.stopped_errno);
        if let (Some(errno), Ending::Completed) = (stopped, &ending) {
            return Err(Error::records(folder)(std::io::Error::from_raw_os_error(errno)));
        }
        let ops_completed = world.shards().map(|shard| shard.header.status.progress).sum();
        Ok(Self { ending, trace: world.into(), ops_completed })
    }
}

fn read_shards(folder: &Path) -> Result<World, Error> {
    let world = commtrace_schemas::folder::worlds(folder)?.pop();
    world.ok_or_else(|| Error::Start("the replay's own records were removed".to_owned()))
}

impl Error {
    fn records(folder: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Records { folder: folder.to_owned(), cause }
    }
}
