//! `commtrace show`.

use commtrace_analysis::summary::summarize;

use crate::input::{TraceArgs, read_job};
use crate::{Exit, output};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  commtrace show trace.msgpack\n  commtrace show shards/ --world 2 --json")]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let trace = args.input.open()?;
    let summary = summarize(&read_job(&trace), trace.format_version);
    if summary.ranks.iter().all(|rank| rank.ops.is_empty()) {
        output::warn("the trace holds no ops");
    }
    output::report(args.json, &summary, || commtrace_report::summary::text(&summary))?;
    Ok(Exit::Fine)
}
