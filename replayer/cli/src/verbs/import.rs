//! `commtrace import`.

use std::path::PathBuf;

use crate::Exit;
use crate::input::SourceArgs;
use crate::output::OutputArgs;
use crate::output::trace::save;

const AFTER_HELP: &str =
    "The format is told from the content. `check`, `show` and `replay` take the same sources directly.

Examples:
  commtrace import dumps/ -o trace.msgpack
  commtrace import node0.tar.gz node1.tar.gz -o trace.msgpack
  commtrace import trace.jsonl -o trace.msgpack";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Files, folders and tar archives, plain or as .gz or .zst
    #[arg(required = true, value_name = "SOURCE")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = args.output.destination()?.for_binary()?;
    save(&args.source.open(&args.paths)?, &destination)
}
