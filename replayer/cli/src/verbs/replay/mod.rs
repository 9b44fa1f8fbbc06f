//! `commtrace replay`.

mod hardware;
mod nodes;
mod size;
mod timing;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::bail;
use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_analysis::replay::{Report, Setup, Status, skip_reasons};
use commtrace_engine::cluster::Cluster;
use commtrace_engine::{Ending, Settings, Watcher};
use commtrace_plan::{Job, Options, Plan, StepRange, simulate};
use commtrace_report::plain;
use commtrace_report::units::count;
use commtrace_schemas::{End, EndState, Init};
use indicatif::{ProgressBar, ProgressStyle};

use crate::Exit;
use crate::input::{self, TraceArgs, read_job};
use crate::output::{self, Destination, tell, warn};

const EXAMPLES: &str = "Examples:
  replay trace.msgpack --ranks 8
  replay trace.msgpack --verify --repeat 10 -o run.msgpack
  NCCL_ALGO=Tree replay trace.msgpack --steps 10..20 --warmup --compute-scale 0.5
  replay hung.msgpack --hang-timeout 10 --init eager
  srun --nodes 4 replay trace.msgpack --rendezvous node0:29600";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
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
    /// The seed of --verify's data
    #[arg(long, default_value_t = 0)]
    seed: u64,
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
    /// Save the run as a trace; - is standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    timing: timing::Args,
    #[command(flatten)]
    nodes: nodes::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum InitChoice {
    /// At the group's first use
    Lazy,
    /// With the group, as when init_process_group gets a device_id
    Eager,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    args.nodes.run(args.hardware.nccl.as_deref(), |cluster| lead(&args, cluster))
}

fn lead(args: &Args, cluster: &Cluster) -> anyhow::Result<Exit> {
    let destination = args.output.as_ref().map(|path| Destination::new(path, args.force)).transpose()?;
    let trace_to_stdout = destination.as_ref().is_some_and(Destination::is_stdout);
    if trace_to_stdout && args.json {
        bail!("--json and `-o -` both need standard output; give -o a file");
    }
    let (mut job, assumptions) = load(args)?;
    let mut backend = args.hardware.backend(cluster)?;
    let init = args.init.map(|init| if matches!(init, InitChoice::Lazy) { Init::Lazy } else { Init::Eager });
    let options = Options {
        init,
        serialize_groups: args.serialize_groups,
        refuses: Some(backend.refuses()),
        ..Options::default()
    };
    trim(&mut job, &options, args.timing.steps());
    let options = Options { steps: args.timing.steps(), ..options };
    let may_hang = !job.finished() || !simulate(&Plan::for_simulation(&job, &options)).completed;
    // A graph's kernels are fixed at capture, and those of --verify differ from launch to launch.
    let graphs = args.graphs.as_deref() != Some("off") && !args.verify && !args.serialize_groups;
    let case = hardware::Case {
        may_hang,
        changes_init: init.is_some(),
        is_resized: !assumptions.is_empty(),
        has_graphs: graphs && job.ranks.iter().any(|history| !history.graph_runs.is_empty()),
        asks_for_graphs: args.graphs.is_some(),
    };
    args.hardware.choose_sharing(&mut backend, &job, case)?;
    let options = Options { pace: args.timing.pace(&job)?, graphs: graphs && backend.has_graphs(), ..options };
    // A rank that stops short never gets to a second round.
    let rounds = if job.finished() { args.repeat } else { 1 };
    if rounds < args.repeat {
        warn("the job did not finish, so it is replayed once");
    }
    args.timing.check_steps(&job, rounds)?;
    let plan = Plan::new(&job, &options);
    let ops = announce(&job, &plan)?;
    if options.pace.is_some() {
        timing::announce(&job, &plan);
    }

    // Where a hang is to be expected, it matters which op was the last to complete.
    let time_every_op = args.time_every_op || may_hang;
    let settings =
        Settings { rounds, verify: args.verify.then_some(args.seed), time_every_op, hang_timeout: args.hang_timeout };
    let cancelled = catch_signals();
    let bar = ProgressBar::new(ops * u64::from(rounds)).with_message(backend.name());
    bar.set_style(ProgressStyle::with_template(
        "replaying on {msg} {wide_bar} {human_pos}/{human_len} ops, {elapsed}",
    )?);
    bar.tick();
    let watcher = Watcher {
        on_progress: &|done| bar.set_position(done),
        on_warning: &|text| bar.suspend(|| warn(text)),
        cancelled: &cancelled,
    };
    let replay = backend.replay(&job, &plan, &options, settings, &watcher);
    bar.finish_and_clear();
    let replay = replay?;

    let run = Job::of(&replay.trace);
    let mut report = Report::new(
        &Setup { job: &job, plan: &plan, options: &options, rounds, warm_up: args.timing.warmup },
        &run,
        replay.ops_completed,
    );
    report.assumptions = assumptions;
    let incomplete = !args.allow_skips && (report.ops_skipped > 0 || report.waits_unmatched > 0);
    let (status, exit, problem) = match replay.ending {
        Ending::Completed if incomplete => {
            let problem = "part of the trace was not replayed; pass --allow-skips if that is acceptable";
            (Status::Failed, Exit::Failed, Some(problem.to_owned()))
        }
        Ending::Completed => (Status::Completed, Exit::Fine, None),
        Ending::Hung => (Status::Hung, Exit::JobAtFault, None),
        Ending::WrongData(wrong) => (Status::WrongData, Exit::JobAtFault, Some(wrong.to_string())),
        Ending::Failed(error) => (Status::Failed, Exit::Failed, Some(error)),
        Ending::Cancelled => (Status::Failed, Exit::Status(130), Some("interrupted".to_owned())),
    };
    let diagnosis = (status == Status::Hung).then(|| check(&run, &CheckOptions::default()));
    report.conclude(status, problem, args.verify, diagnosis.as_ref());
    let findings = diagnosis.map(|diagnosis| format!("\n{}", commtrace_report::findings::text(&run, &diagnosis)));
    let text = commtrace_report::replay::text(&report) + &findings.unwrap_or_default();
    if trace_to_stdout {
        tell(text);
    } else {
        output::report(args.json, &report, || text)?;
    }
    if let Some(destination) = destination {
        destination.write(|out| replay.trace.write(out))?;
    }
    Ok(exit)
}

/// The job to replay, and what was assumed in giving it its size.
fn load(args: &Args) -> anyhow::Result<(Job, Vec<String>)> {
    let (trace, assumptions) = args.size.apply(args.input.open()?)?;
    assumptions.iter().for_each(|assumption| tell(format_args!("assumed: {}", plain(assumption))));
    let job = read_job(&trace);
    if job.ranks.iter().all(|history| history.calls.is_empty()) {
        bail!("{} is empty: it holds no ops, so there is nothing to replay", args.input.trace.display());
    }
    Ok((job, assumptions))
}

/// Drops the ragged end of a job that did not finish, unless that end is a hang to reproduce.
fn trim(job: &mut Job, options: &Options, steps: StepRange) {
    let finish = |job: &mut Job| job.ranks.iter_mut().for_each(|history| history.end = End::new(EndState::Finished));
    if job.finished() && !job.ranks.iter().any(|history| history.end.is_end_of_range()) {
        return;
    } else if steps.end.is_some_and(|end| job.ranks.iter().all(|it| it.numbered_steps() >= end)) {
        return finish(job);
    }
    let (why, dropped) = if check(job, &CheckOptions::default()).is_interrupted() {
        ("the job was cut short", job.cut_to_last_whole_point())
    } else if let Some(dropped) = job.cut_past_mended_hang(options) {
        ("with these options the job gets past the point at which its trace ends", dropped)
    } else {
        return;
    };
    warn(format_args!("{why}, so it is replayed up to its last whole point, without {}", count(dropped, "op")));
    finish(job);
}

/// From now on, Ctrl-C and SIGTERM only set this flag.
fn catch_signals() -> Arc<AtomicBool> {
    let cancelled = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&cancelled)).expect("these signals can be caught");
    }
    cancelled
}

/// Warns of what will not run as recorded, and returns how many ops a round has.
fn announce(job: &Job, plan: &Plan) -> anyhow::Result<u64> {
    skip_reasons(job, plan).iter().for_each(warn);
    let launches = plan.programs.iter().flat_map(|program| &program.launches);
    let ops: usize = launches.map(|launch| launch.parts.len()).sum();
    if ops == 0 && job.finished() {
        bail!("the trace holds no ops that can be replayed");
    }
    let disputed = plan.meetings.iter().filter(|meeting| meeting.difference.is_some()).count();
    if disputed > 0 {
        warn(format_args!("the ranks disagree on {}, which each will run as it did in the job", count(disputed, "op")));
    }
    Ok(ops as u64)
}
