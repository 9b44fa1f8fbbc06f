//! `commtrace export`.

use commtrace_formats::pytorch;
use commtrace_schemas::jsonl;

use crate::Exit;
use crate::input::{TraceArgs, read_job};
use crate::output::OutputArgs;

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
    let (destination, trace) = (args.output.destination()?, args.input.open()?);
    match args.format {
        Format::Jsonl => destination.write(|out| jsonl::write(&trace, out))?,
        Format::Pytorch => destination.write(|out| pytorch::write(&read_job(&trace), out))?,
    }
    Ok(Exit::Fine)
}
