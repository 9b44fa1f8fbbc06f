//! `commtrace check`.

use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_plan::Job;
use commtrace_report::plain;

use crate::input::TraceArgs;
use crate::{Exit, output};

const AFTER_HELP: &str = "Exits with 3 if it finds an error, and with 0 if it finds nothing or only warnings.

Examples:
  commtrace check trace.msgpack
  commtrace check shards/ --hosts";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    #[command(flatten)]
    platform: PlatformArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print just the hosts of the ranks that are to blame, one a line
    #[arg(long, conflicts_with = "json")]
    hosts: bool,
}

#[derive(clap::Args)]
pub struct PlatformArgs {
    /// Also warn of what this platform rejects; a trace from there gets that anyway
    #[arg(long, value_enum)]
    platform: Option<Platform>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Platform {
    Cuda,
    Rocm,
}

impl PlatformArgs {
    pub fn options(&self) -> CheckOptions {
        CheckOptions { rocm: self.platform == Some(Platform::Rocm) }
    }
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let job = Job::of(&args.input.open()?);
    let diagnosis = check(&job, &args.platform.options());
    if args.json || args.hosts {
        diagnosis.notes.iter().for_each(output::warn);
    }
    if args.hosts && diagnosis.has_error() && diagnosis.hosts().is_empty() {
        output::warn("there is an error, and the trace names no host for it; run `check` without --hosts");
    }
    output::report(args.json, &diagnosis, || match args.hosts {
        true => diagnosis.hosts().into_iter().map(|host| plain(host) + "\n").collect(),
        false => commtrace_report::findings::text(&job, &diagnosis),
    })?;
    Ok(if diagnosis.has_error() { Exit::JobAtFault } else { Exit::Fine })
}
