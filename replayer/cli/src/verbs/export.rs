//! `commtrace export`.

use commtrace_schemas::jsonl;

use crate::Exit;
use crate::input::TraceArgs;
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
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let (destination, trace) = (args.output.destination()?, args.input.open()?);
    match args.format {
        Format::Jsonl => destination.write(|out| jsonl::write(&trace, out))?,
    }
    Ok(Exit::Fine)
}
