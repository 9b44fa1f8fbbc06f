//! `commtrace merge`.

use std::path::PathBuf;

use commtrace_report::units::count;
use commtrace_schemas::Trace;

use crate::Exit;
use crate::input::{TraceArgs, read_job};
use crate::output::{Destination, OutputArgs, tell};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  commtrace merge shards/ -o trace.msgpack")]
pub struct Args {
    /// The folder that COMMTRACE_DIR named. The job may still be running
    folder: PathBuf,
    /// Which world of a folder that holds several, by number or id
    #[arg(long, value_name = "NUMBER")]
    world: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = args.output.destination()?;
    store(&TraceArgs { trace: args.folder, world: args.world }.open()?, &destination)?;
    Ok(Exit::Fine)
}

/// Writes a trace file, and says what is in it and what is wrong with it.
pub fn store(trace: &Trace, destination: &Destination) -> anyhow::Result<commtrace_plan::Job> {
    destination.write(|out| trace.write(out))?;
    let job = read_job(trace);
    let ops = job.ranks.iter().map(|history| history.issued_ops().count()).sum();
    tell(format_args!(
        "wrote {}: {}, {}",
        destination.path.display(),
        count(job.ranks.len(), "rank"),
        count(ops, "op")
    ));
    Ok(job)
}
