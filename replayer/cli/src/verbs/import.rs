//! `commtrace import`.

use std::path::PathBuf;

use super::merge::write_trace;
use crate::Exit;
use crate::input::TraceArgs;
use crate::output::OutputArgs;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  commtrace import trace.jsonl -o trace.msgpack")]
pub struct Args {
    /// A JSON Lines file, written by `export` or by hand
    source: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = args.output.destination()?;
    write_trace(&TraceArgs::new(args.source, None).open_stored()?, &destination)?;
    Ok(Exit::Fine)
}
