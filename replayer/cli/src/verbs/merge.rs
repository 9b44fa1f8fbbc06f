//! `commtrace merge`.

use std::path::PathBuf;

use commtrace_analysis::tails::{FIRST_TAIL, excerpt};
use commtrace_report::units::count;

use crate::Exit;
use crate::input::{RedactArgs, TraceArgs};
use crate::output::progress::during;
use crate::output::trace::save;
use crate::output::{OutputArgs, tell, warn};

const AFTER_HELP: &str = "Examples:
  commtrace merge shards/ -o trace.msgpack
  commtrace merge shards/ --last 200 -o small.msgpack
  commtrace merge shards/ --last 200 --redact -o to-share.msgpack";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The folder that COMMTRACE_DIR named, or a trace file. The job may still be running
    folder: PathBuf,
    /// Which world of a folder that holds several, by number or id
    #[arg(long, value_name = "NUMBER")]
    world: Option<String>,
    /// Keep about the last N ops of each rank, or as many more as `check` needs to find the same errors
    #[arg(long, value_name = "N", value_parser = ops, allow_negative_numbers = true)]
    last: Option<u64>,
    #[command(flatten)]
    redact: RedactArgs,
    #[command(flatten)]
    output: OutputArgs,
}

fn ops(text: &str) -> Result<u64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|&ops| ops > 0)
        .ok_or("needed a number of ops above 0, in digits alone, such as 200")
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = args.output.destination()?.for_binary()?;
    let input = TraceArgs::new(args.folder, args.world);
    let mut trace = if args.last.is_some() { input.open_stored()? } else { input.open_to_copy()? };
    if let Some(last) = args.last {
        match during("finding the last ops", None, || excerpt(&trace, last, FIRST_TAIL)) {
            Ok(excerpt) => {
                if excerpt.ops > last {
                    let (last, ops) = (count(last as usize, "op"), excerpt.ops);
                    tell(format_args!("note: {last} a rank would not give the same errors, so up to {ops} are kept"));
                }
                trace = excerpt.job.into_trace();
            }
            Err(tried) if tried > last => {
                warn("all is kept, since no tail gives the errors of the whole; try `minimize`")
            }
            Err(_) => {}
        }
    }
    save(&args.redact.apply(trace), &destination)
}
