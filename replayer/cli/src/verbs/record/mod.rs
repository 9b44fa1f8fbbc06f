//! `commtrace record`: runs a command with recording switched on, and merges its shards.

pub mod judge;
mod meeting;
pub mod nccl_direct;
mod places;
mod process_tree;
mod quiet;
mod shards;
mod store;
mod supervise;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use commtrace_model::StepRange;
use commtrace_schemas::shard::spool::Spooling;
use commtrace_schemas::shard::{DEFAULT_MAX_SIZE, OWNER_VARIABLE, max_size, seal_if_gone};
use meeting::Meeting;
use places::Places;
use shards::{Shards, name_of};
use store::{Stored, await_partners, is_scattered, store};
use supervise::{Job, Outcome};

use super::check::after_check;
use crate::output::next::Next;
use crate::output::{Destination, tell, warn};
use crate::{Exit, input};

/// How long another process of this host may take over the last copy of a spool.
const SPOOL_PATIENCE: Duration = Duration::from_secs(10);
/// How long after the hang timeout a job that explains its own hang is left to do so.
const EXPLAINING_TIME: Duration = Duration::from_secs(10);

const EXAMPLES: &str = "Examples:
  commtrace record -o trace.msgpack -- torchrun --nproc-per-node 8 train.py
  commtrace record --steps 100..110 -- torchrun --nproc-per-node 8 train.py
  commtrace record --data -- torchrun --nproc-per-node 8 train.py
  commtrace record --hang-timeout 120 --label nccl=2.28 -- python serve.py
  srun commtrace record -o /shared/trace.msgpack -- python train.py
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
    /// End the job and diagnose it once an op or a group's creation has been stuck for this long, or no rank has
    /// used the CPU or done I/O
    #[arg(long, value_name = "SECONDS", env = "COMMTRACE_HANG_TIMEOUT", value_parser = input::seconds)]
    hang_timeout: Option<Duration>,
    /// What the ranks do when they find that the job hangs: print the diagnosis, also exit with 3, or not look for one
    /// [default: report, or off with --hang-timeout]
    #[arg(long, value_name = "ACTION", env = "COMMTRACE_ON_HANG", value_enum, ignore_case = true)]
    on_hang: Option<OnHang>,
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
    /// Also keep a hash, the count of NaNs and the largest magnitude of each op's input and output, and of sampled
    /// parameters, so that `check` and `compare --data` can tell where the numbers first went wrong
    #[arg(long, env = "COMMTRACE_DATA", value_parser = clap::builder::BoolishValueParser::new())]
    data: bool,
    /// Which steps get times from the GPU: auto takes a sample, on all, and off keeps the host's times only
    #[arg(long, env = "COMMTRACE_TIMING", value_parser = ["auto", "on", "off"], default_value = "auto")]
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnHang {
    Report,
    Abort,
    Off,
}

impl Args {
    /// With a hang timeout this command diagnoses a hang itself.
    fn on_hang(&self) -> OnHang {
        self.on_hang.unwrap_or(if self.hang_timeout.is_some() { OnHang::Off } else { OnHang::Report })
    }
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = Destination::new(&args.output, true)?.for_binary()?;
    // A node that joins late may find its own job's trace there already.
    if !args.force && !Meeting::is_under_way(&destination) {
        Destination::new(&args.output, false)?;
    }
    let places = Places::new(destination, args.force);
    let meeting = Meeting::join(&places.asked)?;
    let shards = Arc::new(Shards::new(meeting.clone(), args.dir.as_deref()).inspect_err(|_| _ = meeting.leave())?);
    let exit = record(&args, &shards, &places);
    shards.leave();
    exit
}

fn record(args: &Args, shards: &Arc<Shards>, places: &Places) -> anyhow::Result<Exit> {
    let mut command = command(args, &shards.folder);
    command.env(OWNER_VARIABLE, shards.id());
    if places.asked.is_stdout() {
        command.stdout(std::io::stderr());
    }
    let mut job = Job::start(command)?;
    let delay = if args.on_hang() == OnHang::Off { Duration::ZERO } else { EXPLAINING_TIME };
    let outcome = job.wait(shards, args.hang_timeout.map(|timeout| timeout.saturating_add(delay)));
    shards.notice_vanishing();
    complete_shards(args, shards);
    // The trace is taken before a hung job is ended, so that it shows the hang and not its teardown.
    let hang = (outcome == Outcome::Hung && !is_scattered(shards)).then(|| store(shards, places, true));
    if outcome == Outcome::Hung {
        job.end();
        complete_shards(args, shards);
        tell(format_args!("\nthe job was stuck for {:?}, and has been ended", args.hang_timeout.unwrap_or_default()));
    }
    let stored = hang.unwrap_or_else(|| {
        await_partners(shards, || job.is_told_to_stop());
        store(shards, places, false)
    });
    let was_aborted = args.on_hang() == OnHang::Abort
        && matches!(&stored, Ok(Stored::Unfinished(_, diagnosis, _)) if judge::has_printed_any(diagnosis));
    let exit = match outcome {
        Outcome::Exited(1..) if was_aborted => Exit::JobAtFault,
        Outcome::Hung => Exit::JobAtFault,
        Outcome::Exited(status) => Exit::Status(status),
    };
    match stored {
        Ok(stored) => conclude(stored, !places.asked.is_stream(), args.data),
        Err(error) => {
            let folder = shards.folder.display();
            tell(format_args!(
                "error: {error:#}\nThe shards are kept in {folder}; `commtrace merge` can join them later."
            ));
            return Ok(if exit == Exit::Status(0) { Exit::Failed } else { exit });
        }
    }
    Ok(exit)
}

/// Prints the diagnosis of a job that did not finish, and names the next command if the trace is a file.
fn conclude(stored: Stored, is_file: bool, has_data: bool) {
    if let Stored::Unfinished(_, diagnosis, text) = &stored {
        let pointer = "the job has printed the diagnosis of its hang above";
        tell(format_args!("\n{}", if judge::has_printed(diagnosis) { pointer } else { text }));
    }
    match stored {
        _ if !is_file => {}
        Stored::ByAnother => {}
        Stored::Nothing => Next::new("commtrace doctor").suggest("to see what is missing"),
        Stored::Finished(file) if has_data => Next::new("commtrace check").input(&file).suggest("to check its numbers"),
        Stored::Finished(file) => Next::new("commtrace show").input(&file).suggest("to see where the time goes"),
        Stored::Unfinished(file, diagnosis, _) => after_check(&diagnosis, |it| Next::new(it).input(&file), &file),
    }
}

/// Finishes the copies of this host's ranks that had no time to, and notes in the shards which ranks have gone.
fn complete_shards(args: &Args, shards: &Shards) {
    let (places, start) = (args.spool.places(&shards.folder), Instant::now());
    let failures = BTreeMap::from_iter(places.iter().flat_map(|spools| spools.rescue(args.max_size)));
    for (spool, error) in &failures {
        warn(format_args!("cannot copy {} to {}: {error}", spool.display(), shards.folder.display()));
    }
    for path in shards.own() {
        // Another command on this host may have come to a spool first.
        for spool in places.iter().map(|spools| spools.path(&name_of(&path))).filter(|it| !failures.contains_key(it)) {
            while seal_if_gone(&spool).unwrap_or(false) && start.elapsed() < SPOOL_PATIENCE {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        let _ = seal_if_gone(&path);
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("needed KEY=VALUE")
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
    command.envs(args.on_hang().to_possible_value().map(|it| ("COMMTRACE_ON_HANG", it.get_name().to_owned())));
    command.envs(args.data.then_some(("COMMTRACE_DATA", "1")));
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
