//! `commtrace record`: runs a command with recording switched on, and merges its shards.

pub mod nccl_direct;
mod process_tree;
mod supervise;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use commtrace_analysis::findings::{CheckOptions, Diagnosis};
use commtrace_plan::StepRange;
use commtrace_schemas::folder::{self, World};
use commtrace_schemas::shard::spool::Spooling;
use commtrace_schemas::shard::{DEFAULT_MAX_SIZE, max_size};
use commtrace_schemas::{Origin, Run, Trace};
use supervise::{Outcome, Shards};

use super::check::{after_check, diagnose};
use crate::output::next::Next;
use crate::output::trace::write_trace;
use crate::output::{Destination, tell, warn};
use crate::{Exit, input};

const EXAMPLES: &str = "Examples:
  commtrace record -o trace.msgpack -- torchrun --nproc-per-node 8 train.py
  commtrace record --steps 100..110 -- torchrun --nproc-per-node 8 train.py
  commtrace record --hang-timeout 120 --label nccl=2.28 -- python serve.py
  commtrace record --nccl-direct -- mpirun -np 8 ./all_reduce_perf

The exit code is the command's, or 3 if it was ended for hanging. The trace is written either way.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Where to write the trace; - is standard output
    #[arg(short, long, value_name = "FILE", default_value = "trace.msgpack")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// End the job and diagnose it once an op or a group's creation has been stuck for this long
    #[arg(long, value_name = "SECONDS", env = "COMMTRACE_HANG_TIMEOUT", value_parser = input::seconds)]
    hang_timeout: Option<Duration>,
    /// A group, by name or description, on which the job may wait for as long as it likes
    #[arg(long, value_name = "NAME", env = "COMMTRACE_IDLE_GROUPS", value_delimiter = ',')]
    idle_group: Vec<String>,
    /// Store a label in the trace [env: COMMTRACE_LABELS]
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// How to catch torch's calls
    #[arg(long, env = "COMMTRACE_HOOK", value_parser = ["auto", "native", "portable"], default_value = "auto")]
    hook: String,
    /// Also record calls that go to NCCL directly, from ctypes or C++; it needs NCCL 2.28 or later
    #[arg(long, env = "COMMTRACE_NCCL_DIRECT", value_parser = clap::builder::BoolishValueParser::new())]
    nccl_direct: bool,
    /// Whether to time ops and waits on the GPU; off keeps the host's times only
    #[arg(long, env = "COMMTRACE_TIMING", value_parser = ["on", "off"], default_value = "on")]
    timing: String,
    /// The most that each rank's shard may take; beyond that, its oldest ops are dropped
    #[arg(long, value_name = "SIZE", env = "COMMTRACE_MAX_SIZE", value_parser = max_size, default_value = DEFAULT_MAX_SIZE)]
    max_size: u64,
    /// Record only these steps, as A..B, A.., ..B or one number; they count from 0, and B is left out
    #[arg(long, value_name = "A..B", env = "COMMTRACE_STEPS", value_parser = input::steps)]
    steps: Option<StepRange>,
    /// Whether ranks write to a local spool that is copied to the shards' folder: auto, on, off, or the spool's folder
    #[arg(long, value_name = "WHEN", env = "COMMTRACE_SPOOL", default_value = "auto")]
    spool: Spooling,
    /// Keep the shards in this folder, rather than in one beside the trace that is removed afterwards
    #[arg(long, value_name = "FOLDER", env = "COMMTRACE_DIR")]
    dir: Option<PathBuf>,
    /// The job, with its launcher
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    if args.nccl_direct {
        nccl_direct::refuse_other_plugin()?;
    }
    let destination = Destination::new(&args.output, args.force)?.for_binary()?;
    let shards = Shards::in_folder(shard_folder(&args, &destination)?)?;
    let mut command = command(&args, &shards.folder);
    command.env(commtrace_schemas::shard::OWNER_VARIABLE, &shards.owner);
    if destination.is_stdout() {
        command.stdout(std::io::stderr());
    }
    let tidy = || args.dir.is_none() && std::fs::remove_dir_all(&shards.folder).is_ok();
    let mut job = supervise::Job::start(command).inspect_err(|_| _ = tidy())?;
    let outcome = job.wait(&shards, args.hang_timeout);
    rescue_spools(&args, &shards.folder);
    // The worlds are fixed before a hung job is ended, so that the trace shows the hang and not its teardown.
    let worlds = folder::worlds(&shards.folder);
    if outcome == Outcome::Hung {
        job.end();
        rescue_spools(&args, &shards.folder);
        tell(format_args!("\nthe job was stuck for {:?}, and has been ended", args.hang_timeout.unwrap_or_default()));
    }
    let exit = match outcome {
        Outcome::Hung => Exit::JobAtFault,
        Outcome::Exited(status) => Exit::Status(status),
    };
    let stored = worlds.map_err(Into::into).and_then(|worlds| store_worlds(worlds, &shards, &destination, args.force));
    let stored = match stored {
        Ok(stored) => stored,
        Err(error) => {
            let folder = shards.folder.display();
            tell(format_args!(
                "error: {error:#}\nThe shards are kept in {folder}; `commtrace merge` can join them later."
            ));
            return Ok(if exit == Exit::Status(0) { Exit::Failed } else { exit });
        }
    };
    if shards.any_alive() {
        warn(format_args!("ranks have outlived the command, and go on recording into {}", shards.folder.display()));
    } else {
        tidy();
    }
    if let Some(file) = destination.file() {
        stored.suggest(file);
    }
    Ok(exit)
}

/// What the trace of a run holds.
enum Stored {
    Nothing,
    Finished,
    Unfinished(Diagnosis),
}

impl Stored {
    fn suggest(&self, file: &Path) {
        let then = |command: &str| Next::new(command).input(file);
        match self {
            Self::Nothing => Next::new("commtrace doctor").suggest("to see what is missing"),
            Self::Finished => then("commtrace show").suggest("to see where the time goes"),
            Self::Unfinished(diagnosis) => after_check(diagnosis, then, file),
        }
    }
}

/// Finishes the copies of this host's ranks that had no time to.
fn rescue_spools(args: &Args, folder: &Path) {
    let failures = args.spool.places(folder).into_iter().flat_map(|spools| spools.rescue(args.max_size));
    for (spool, error) in failures.collect::<BTreeMap<_, _>>() {
        warn(format_args!("cannot copy {} to {}: {error}", spool.display(), folder.display()));
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("needed KEY=VALUE")
}

/// Beside the trace rather than in /tmp: that is where there is room for it, and where other nodes may see it.
fn shard_folder(args: &Args, destination: &Destination) -> anyhow::Result<PathBuf> {
    let folder = if let Some(folder) = &args.dir {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        folder.clone()
    } else {
        let parent = if destination.is_stream() { std::env::temp_dir() } else { destination.folder().to_owned() };
        let made = tempfile::Builder::new().prefix("commtrace-shards-").tempdir_in(&parent);
        made.with_context(|| format!("cannot create a folder for the shards in {}", parent.display()))?.keep()
    };
    Ok(std::path::absolute(folder)?)
}

fn command(args: &Args, folder: &Path) -> Command {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env("COMMTRACE_DIR", folder).env("COMMTRACE_HOOK", &args.hook);
    command.env("COMMTRACE_TIMING", &args.timing).env("COMMTRACE_MAX_SIZE", args.max_size.to_string());
    command.env("COMMTRACE_SPOOL", args.spool.to_string());
    if let Some(StepRange { start, end }) = args.steps {
        command.env("COMMTRACE_STEPS", format!("{start}..{}", end.map(|end| end.to_string()).unwrap_or_default()));
    }
    command.envs(args.hang_timeout.map(|timeout| ("COMMTRACE_HANG_TIMEOUT", timeout.as_secs_f64().to_string())));
    if args.nccl_direct {
        nccl_direct::add_to(&mut command);
    }
    if !args.idle_group.is_empty() {
        command.env("COMMTRACE_IDLE_GROUPS", args.idle_group.join(","));
    }
    if !args.label.is_empty() {
        let labels = args.label.iter().map(|(key, value)| (key.clone(), value.clone().into()));
        command.env("COMMTRACE_LABELS", serde_json::Value::Object(labels.collect()).to_string());
    }
    command
}

/// Writes each world of this run. The one that is stuck, or else the last, takes the name that was asked for.
fn store_worlds(
    mut worlds: Vec<World>,
    shards: &Shards,
    destination: &Destination,
    force: bool,
) -> anyhow::Result<Stored> {
    worlds.retain(|world| world.shards().any(|shard| shards.is_own(&shard.path)));
    let stuck_ns = |world: &World| world.shards().filter_map(|shard| supervise::stuck_ns(&shard.header)).max();
    let Some(main) = (0..worlds.len()).max_by_key(|&index| stuck_ns(&worlds[index])) else {
        warn(
            "nothing was recorded. Either the command made no process group, or its Python has no commtrace: \
             `pip install` it, not with -e, into the environment that runs the job. A job that calls NCCL itself \
             needs --nccl-direct, and NCCL 2.28 or later",
        );
        let run = Run { origin: Origin::Recorded, ..Run::default() };
        return write_trace(&Trace::from_records(run, Vec::new(), BTreeMap::new()), destination)
            .map(|_| Stored::Nothing);
    };
    if worlds.len() > 1 {
        tell(format_args!("the job had {} worlds, and each gets a trace of its own", worlds.len()));
    }
    let traces: Vec<Trace> = worlds.into_iter().map(Trace::from).collect();
    traces.iter().flat_map(|trace| &trace.warnings).collect::<BTreeSet<_>>().into_iter().for_each(warn);
    for (index, trace) in traces.iter().enumerate().filter(|&(index, _)| index != main) {
        let name = if destination.is_stream() { Path::new("trace.msgpack") } else { &destination.path };
        write_trace(trace, &Destination::new(&name.with_extension(format!("world{}.msgpack", index + 1)), force)?)?;
    }
    if write_trace(&traces[main], destination)? {
        return Ok(Stored::Finished);
    }
    let checked = diagnose(&traces[main], &CheckOptions::default(), false);
    tell(format_args!("\n{}", commtrace_report::findings::text(&checked.job, &checked.diagnosis)));
    Ok(Stored::Unfinished(checked.diagnosis))
}
