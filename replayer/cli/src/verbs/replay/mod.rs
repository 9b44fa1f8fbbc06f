//! `commtrace replay`.

mod find_slow;
mod given;
mod hardware;
mod nodes;
mod once;
mod simulation;
mod size;
mod soak;
mod timing;
mod versus;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use commtrace_engine::replay::Request;
use commtrace_schemas::Init;

use super::compare::GateArgs;
use crate::Exit;
use crate::input::{self, TraceArgs};
use crate::output::tell;

/// The options that mean nothing without a comparison.
const ONLY_WITH_VERSUS: [&str; 8] =
    ["pairs", "keep", "threshold", "bandwidth-threshold", "memory-threshold", "run-noise", "markdown", "junit"];
/// The feeds that one run is enough for.
const FIGURE_FEEDS: [&str; 3] = ["bencher", "github-benchmark", "prometheus"];

const EXAMPLES: &str = "Examples:
  replay trace.msgpack --ranks 8
  replay trace.msgpack --verify --repeat 10 -o run.msgpack
  replay trace.msgpack --soak 2h --seed 7 --vary-splits
  NCCL_ALGO=Tree replay trace.msgpack --steps 10..20 --warmup --compute-scale 0.5
  replay trace.msgpack --versus 'NCCL_MAX_NCHANNELS=1'
  replay trace.msgpack --backend sim --ranks 512 --network nccl-tests-logs/
  replay hung.msgpack --hang-timeout 10 --init eager
  srun --nodes 4 replay trace.msgpack --rendezvous node0:29600
  srun --nodes 64 replay trace.msgpack --find-slow --rendezvous node0:29600";

#[derive(clap::Args)]
// An arm of --versus adds its flags to the user's.
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    given: given::Given,
    #[command(flatten)]
    input: TraceArgs,
    #[command(flatten)]
    size: size::Args,
    #[command(flatten)]
    hardware: hardware::Args,
    /// On a GPU, whether the job's CUDA graphs are captured and launched as graphs, or their ops run one by one
    /// [default: on, but for ranks that are threads]
    #[arg(long, value_parser = ["on", "off"])]
    graphs: Option<String>,
    /// Run the trace this many times, on the same communicators
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    /// Fill every input from a seed, and check every output on every rank
    #[arg(long)]
    verify: bool,
    /// The seed of --verify's data, or of a soak's rounds [default: 0, and for a soak a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// On a GPU, time each op in a run of equal ones, rather than eight together; it costs microseconds an op
    #[arg(long)]
    time_every_op: bool,
    /// Give up, with exit code 3, when no rank has completed anything for this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = input::seconds)]
    hang_timeout: Duration,
    /// Run every group, a gloo one too, as an NCCL group that is created in this way [default: as recorded]
    #[arg(long, value_enum)]
    init: Option<InitChoice>,
    /// Wait for one group's ops before starting another group's
    #[arg(long)]
    serialize_groups: bool,
    /// Succeed even if some ops cannot be replayed, or some waits have no op
    #[arg(long)]
    allow_skips: bool,
    /// Fail on a fall-back to the CPU, on shared GPUs and on skipped ops; with --versus, also as `compare --strict` does
    #[arg(long, conflicts_with = "allow_skips")]
    strict: bool,
    /// Save the run, or a soak's last round, as a trace; - is standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    timing: timing::Args,
    #[command(flatten)]
    simulation: simulation::Args,
    #[command(flatten)]
    soak: soak::Args,
    #[command(flatten)]
    search: find_slow::Args,
    #[command(flatten)]
    nodes: nodes::Args,
    #[command(flatten)]
    versus: versus::Args,
    #[command(flatten)]
    gate: GateArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum InitChoice {
    /// At the group's first use
    Lazy,
    /// With the group, as when init_process_group gets a device_id
    Eager,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    if args.search.find_slow {
        return find_slow::run(&args);
    } else if let Some(flag) = args.given.any_in::<soak::Args>().filter(|_| !args.soak.is_asked()) {
        tell(format_args!("error: --{flag} is for a soak; add --soak"));
        return Ok(Exit::Status(2));
    } else if args.versus.is_asked() {
        return versus::run(&args);
    } else if let Some(flag) = args.given.any_of(&ONLY_WITH_VERSUS).filter(|_| args.versus.arm.is_none()) {
        tell(format_args!("error: --{flag} is for a comparison; add --versus, or use `commtrace compare`"));
        return Ok(Exit::Status(2));
    }
    let request = args.request();
    args.nodes.run(&request.hardware.tools, |cluster| once::run(&args, &request, cluster))
}

impl Args {
    fn request(&self) -> Request {
        Request {
            hardware: self.hardware.request(),
            timing: self.timing.request(),
            graphs: self.graphs.as_ref().map(|choice| choice == "on"),
            rounds: self.soak.rounds().unwrap_or(self.repeat),
            verify: self.verify.then_some(self.seed.unwrap_or(0)),
            soak: self.soak.request(self.seed),
            time_every_op: self.time_every_op,
            hang_timeout: self.hang_timeout,
            init: self.init.map(|init| if matches!(init, InitChoice::Lazy) { Init::Lazy } else { Init::Eager }),
            serialize_groups: self.serialize_groups,
            allow_skips: self.allow_skips,
            strict: self.strict,
            as_written: self.given.bearing_on_time(),
        }
    }
}

/// The options, for whoever looks at them by name.
fn command() -> clap::Command {
    <Args as clap::Args>::augment_args(clap::Command::new("replay"))
}

/// From now on, Ctrl-C and SIGTERM only set this flag.
fn catch_signals() -> Arc<AtomicBool> {
    let cancelled = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&cancelled)).expect("these signals can be caught");
    }
    cancelled
}
