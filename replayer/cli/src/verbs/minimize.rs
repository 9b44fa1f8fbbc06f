//! `commtrace minimize`.

use anyhow::Context;
use commtrace_analysis::minimize::minimize;
use commtrace_report::units::count;

use super::check::PlatformArgs;
use crate::input::TraceArgs;
use crate::output::OutputArgs;
use crate::output::progress::during;
use crate::{Exit, output};

const AFTER_HELP: &str = "Example:
  commtrace minimize trace.msgpack -o small.msgpack
  commtrace export small.msgpack --format pytorch -o repro.py";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    platform: PlatformArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let (destination, trace) = (args.output.destination()?, args.input.open()?);
    anyhow::ensure!(!(args.json && destination.is_stdout()), "--json and -o - both need standard output; name a file");
    let small = during("minimizing", None, || minimize(&trace, &args.platform.options()))
        .context("`check` finds no fault in this trace, so there is nothing to keep while cutting it down")?;
    destination.write(|out| small.trace.write(out))?;
    let (after, before, kind) = (small.ops_after, count(small.ops_before, "op"), small.finding.kind);
    let summary = format!("kept {after} of {before}, which still give {kind}");
    if destination.is_stdout() {
        output::tell(summary);
    } else {
        let result = serde_json::json!({"ops_before": small.ops_before, "ops_after": after, "finding": small.finding});
        output::report(args.json, &result, || summary + "\n")?;
    }
    Ok(Exit::Fine)
}
