//! `commtrace merge`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use commtrace_analysis::summary::caveats;
use commtrace_analysis::tails::{FIRST_TAIL, excerpt, tail_if_long};
use commtrace_plan::Job;
use commtrace_report::ranks;
use commtrace_report::units::count;
use commtrace_schemas::{Trace, Written};

use crate::Exit;
use crate::input::{RedactArgs, TraceArgs};
use crate::output::next::Next;
use crate::output::progress::during;
use crate::output::{Destination, OutputArgs, tell, warn};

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
    let mut trace = TraceArgs::new(args.folder, args.world).open_stored()?;
    if let Some(last) = args.last {
        match during("finding the last ops", None, || excerpt(&trace, last, FIRST_TAIL)) {
            Ok(excerpt) => {
                if excerpt.ops > last {
                    let (last, ops) = (count(last as usize, "op"), excerpt.ops);
                    tell(format_args!("note: {last} a rank would not give the same errors, so up to {ops} are kept"));
                }
                trace = excerpt.trace;
            }
            Err(tried) if tried > last => {
                warn("all is kept, since no tail gives the errors of the whole; try `minimize`")
            }
            Err(_) => {}
        }
    }
    save(&args.redact.apply(trace), &destination)
}

/// Writes a trace file as a command's last deed.
pub fn save(trace: &Trace, destination: &Destination) -> anyhow::Result<Exit> {
    let finished = write_trace(trace, destination)?;
    if let Some(file) = destination.file() {
        match finished {
            true => Next::new("commtrace show").input(file).suggest("to see where the time goes"),
            false => Next::new("commtrace check").input(file).suggest("to see why it did not finish"),
        }
    }
    Ok(Exit::Fine)
}

/// Writes a trace file, and says what is in it and what is wrong with it. Returns whether every rank ran to its end.
pub fn write_trace(trace: &Trace, destination: &Destination) -> anyhow::Result<bool> {
    let mut written = Written::default();
    destination.write_from(trace, |out| trace.write_counting(out).map(|found| written = found))?;
    // A long trace is not held in memory for the sake of its caveats.
    let recent = || Job::abridged(&tail_if_long(trace, FIRST_TAIL).unwrap_or_else(|| trace.aligned()));
    let (job, mut holes) = (during("looking it over", None, recent), BTreeMap::<_, Vec<_>>::new());
    caveats(&job).iter().for_each(warn);
    for (rank, reason) in written.holes {
        if !job.rank(rank).notes.iter().any(|note| note.ends_with(&reason)) {
            holes.entry(reason).or_default().push(rank);
        }
    }
    holes.iter().for_each(|(reason, holed)| warn(format_args!("rank(s) {}: records are lost: {reason}", ranks(holed))));
    let (ranks, ops) = (count(job.ranks.len(), "rank"), count(written.ops as usize, "op"));
    tell(format_args!("wrote {}: {ranks}, {ops}", destination.path.display()));
    Ok(job.finished())
}
