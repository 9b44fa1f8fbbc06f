//! `commtrace export`.

use commtrace_engine::replay::{Trimmed, trim};
use commtrace_formats::{execution_trace, perfetto, pytorch};
use commtrace_model::{History, StepRange};
use commtrace_report::units::count;
use commtrace_schemas::{EndState, Trace, jsonl};
use rayon::prelude::*;

use crate::Exit;
use crate::input::{RedactArgs, TraceArgs, read_job};
use crate::memory::leave;
use crate::output::folder::Folder;
use crate::output::next::Next;
use crate::output::progress::during;
use crate::output::trace::save;
use crate::output::{OutputArgs, tell, warn};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  commtrace export trace.msgpack --format jsonl -o - | grep all_reduce
  commtrace export trace.msgpack --format perfetto -o trace.pftrace
  commtrace export trace.msgpack --format execution-trace -o folder
  commtrace export trace.msgpack --format msgpack --redact -o to-share.msgpack")]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    /// What to write
    #[arg(long, value_enum)]
    format: Format,
    #[command(flatten)]
    redact: RedactArgs,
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
    /// A trace file again, which is of use with --redact
    Msgpack,
}

impl Args {
    fn open_to_copy(&self) -> anyhow::Result<Trace> {
        self.input.open_to_copy().map(|trace| self.redact.apply(trace))
    }

    fn open(&self) -> anyhow::Result<Trace> {
        self.input.open_stored().map(|stored| self.redact.apply(stored))
    }
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let written = &args.output.output;
    match args.format {
        Format::Msgpack => {
            let destination = args.output.destination()?.for_binary()?;
            return save(&args.open_to_copy()?, &destination);
        }
        Format::Jsonl => {
            let (destination, trace) = (args.output.destination()?, args.open_to_copy()?);
            destination.write_from(&trace, |out| jsonl::write(&trace, out))?;
            Next::new("commtrace show").input(written).suggest("since every verb takes this file as a trace");
        }
        Format::ExecutionTrace => {
            write_execution_traces(&args)?;
            Next::new("commtrace show").input(written).suggest("to see what the files hold");
        }
        Format::Perfetto => {
            write_timeline(&args)?;
            let viewer = Next::new("xdg-open https://ui.perfetto.dev").about(written);
            viewer.suggest(format_args!("to open {} there", written.display()));
        }
        Format::Pytorch => {
            let ranks = write_script(&args)?;
            Next::new(&format!("torchrun --nproc-per-node {ranks}")).input(written).suggest("to make the same calls");
        }
    }
    Ok(Exit::Fine)
}

fn write_timeline(args: &Args) -> anyhow::Result<()> {
    let (destination, trace, mut is_timed) = (args.output.destination()?.for_binary()?, args.open()?, true);
    let job = read_job(&trace);
    destination.write_from(&trace, |out| perfetto::write(&job, out).map(|timed| is_timed = timed))?;
    if !is_timed {
        warn("the trace has no times, so its ops stand in their order, a microsecond each");
    }
    leave(job);
    Ok(())
}

/// Returns how many ranks the script needs.
fn write_script(args: &Args) -> anyhow::Result<usize> {
    let (destination, mut job) = (args.output.destination()?, read_job(&args.open()?));
    if let Some(Trimmed { reason, ops }) = during("checking", None, || trim(&mut job, StepRange::default(), None)) {
        warn(format_args!("{reason}; {ops} op(s) after its last whole point are left out"));
    }
    destination.write(|out| pytorch::write(&job, out))?;
    let ranks = job.ranks.len();
    leave(job);
    Ok(ranks)
}

fn write_execution_traces(args: &Args) -> anyhow::Result<()> {
    let folder = Folder::new(&args.output.output, args.output.force, execution_trace::is_file_name)?;
    let job = read_job(&args.open()?);
    // A rank of which nothing is known must not pass for one that did nothing.
    let known = Vec::from_iter(job.ranks.iter().filter(|it| !it.calls.is_empty() || it.end.state != EndState::Unknown));
    let export = execution_trace::Export::new(&job);
    let write = |history: &&History| {
        let (name, mut left_out) = (execution_trace::file_name(history.rank), 0);
        folder.write(&name, |out| export.write_rank(history, out).map(|ops| left_out = ops)).map(|()| left_out)
    };
    let left_out = during("writing", None, || known.par_iter().map(write).sum::<anyhow::Result<usize>>())?;
    folder.finish()?;
    if left_out > 0 {
        warn(format_args!("left out {}, of a kind or on a group that the format cannot name", count(left_out, "op")));
    }
    tell(format_args!("wrote {}: {}", args.output.output.display(), count(known.len(), "file")));
    Ok(())
}
