//! `commtrace export`.

use std::io::{self, IsTerminal};

use anyhow::bail;
use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_formats::{execution_trace, perfetto, pytorch};
use commtrace_plan::Job;
use commtrace_report::units::count;
use commtrace_schemas::{EndState, jsonl};

use crate::Exit;
use crate::input::{TraceArgs, read_job, read_with};
use crate::output::folder::Folder;
use crate::output::progress::during;
use crate::output::{OutputArgs, tell, warn};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  commtrace export trace.msgpack --format jsonl -o - | grep all_reduce
  commtrace export trace.msgpack --format perfetto -o trace.pftrace
  commtrace export trace.msgpack --format execution-trace -o folder")]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    #[arg(long, value_enum)]
    format: Format,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One JSON object a record, with nothing lost; `import` reads it back
    Jsonl,
    /// The whole timeline, with a process for each rank, to open in Perfetto
    Perfetto,
    /// A folder with a file for each rank, for PARAM's comm_replay and Chakra
    ExecutionTrace,
    /// A script that needs only torch and makes the same calls; `minimize` first to keep it short
    Pytorch,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    match args.format {
        Format::Jsonl => {
            let (destination, trace) = (args.output.destination()?, args.input.open_stored()?);
            destination.write_from(&trace, |out| jsonl::write(&trace, out))?;
        }
        Format::ExecutionTrace => write_execution_traces(&args)?,
        Format::Perfetto => {
            let destination = args.output.destination()?;
            if destination.is_stdout() && io::stdout().is_terminal() {
                bail!("Perfetto's format is binary, and standard output is a terminal; name a file with -o");
            }
            let (trace, mut is_timed) = (args.input.open()?, true);
            let job = read_with(&trace, Job::abridged);
            destination.write_from(&trace, |out| perfetto::write(&job, out).map(|timed| is_timed = timed))?;
            if !is_timed {
                warn("the trace has no times, so its ops stand in their order, a microsecond each");
            }
        }
        Format::Pytorch => {
            let (destination, mut job) = (args.output.destination()?, read_job(&args.input.open()?));
            if during("checking", None, || check(&job, &CheckOptions::default())).is_interrupted() {
                let dropped = job.cut_to_last_whole_point();
                warn(format_args!("the job was cut short; {dropped} op(s) after its last whole point are left out"));
            }
            destination.write(|out| pytorch::write(&job, out))?;
        }
    }
    Ok(Exit::Fine)
}

fn write_execution_traces(args: &Args) -> anyhow::Result<()> {
    let folder = Folder::new(&args.output.output, args.output.force, execution_trace::is_file_name)?;
    let (job, mut left_out) = (read_job(&args.input.open()?), 0);
    // A rank of which nothing is known must not pass for one that did nothing.
    let known = Vec::from_iter(job.ranks.iter().filter(|it| !it.calls.is_empty() || it.end.state != EndState::Unknown));
    during("writing", None, || {
        known.iter().try_for_each(|history| {
            let name = execution_trace::file_name(history.rank);
            folder.write(&name, |out| execution_trace::write_rank(&job, history, out).map(|ops| left_out += ops))
        })
    })?;
    folder.finish()?;
    if left_out > 0 {
        warn(format_args!("left out {}, of a kind or on a group that the format cannot name", count(left_out, "op")));
    }
    tell(format_args!("wrote {}: {}", args.output.output.display(), count(known.len(), "file")));
    Ok(())
}
