//! `commtrace export`.

use commtrace_analysis::findings::{CheckOptions, check};
use commtrace_formats::pytorch;
use commtrace_schemas::jsonl;

use crate::Exit;
use crate::input::{TraceArgs, read_job};
use crate::output::progress::during;
use crate::output::{OutputArgs, warn};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  commtrace export trace.msgpack --format jsonl -o - | grep all_reduce")]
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
