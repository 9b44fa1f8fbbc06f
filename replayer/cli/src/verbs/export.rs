//! `commtrace export`.

use std::io::{self, IsTerminal};

use anyhow::bail;
use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_formats::{perfetto, pytorch};
use commtrace_plan::Job;
use commtrace_schemas::jsonl;

use crate::Exit;
use crate::input::{TraceArgs, read_job, read_with};
use crate::output::progress::during;
use crate::output::{OutputArgs, warn};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  commtrace export trace.msgpack --format jsonl -o - | grep all_reduce
  commtrace export trace.msgpack --format perfetto -o trace.pftrace")]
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
    /// A script that needs only torch and makes the same calls; `minimize` first to keep it short
    Pytorch,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = args.output.destination()?;
    match args.format {
        Format::Jsonl => {
            let trace = args.input.open_stored()?;
            destination.write_from(&trace, |out| jsonl::write(&trace, out))?;
        }
        Format::Perfetto => {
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
            let mut job = read_job(&args.input.open()?);
            if during("checking", None, || check(&job, &CheckOptions::default())).is_interrupted() {
                let dropped = job.cut_to_last_whole_point();
                warn(format_args!("the job was cut short; {dropped} op(s) after its last whole point are left out"));
            }
            destination.write(|out| pytorch::write(&job, out))?;
        }
    }
    Ok(Exit::Fine)
}
