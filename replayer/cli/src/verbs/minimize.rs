//! `commtrace minimize`.

use anyhow::Context;
use commtrace_analysis::minimize::minimize;
use commtrace_report::units::count;

use super::check::PlatformArgs;
use crate::input::{RedactArgs, TraceArgs, read_job};
use crate::output::OutputArgs;
use crate::output::next::Next;
use crate::output::progress::during;
use crate::{Exit, output};

const AFTER_HELP: &str = "Examples:
  commtrace minimize trace.msgpack -o small.msgpack
  commtrace minimize shards/ --redact -o to-share.msgpack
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
    #[command(flatten)]
    redact: RedactArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = args.output.destination()?.for_binary()?;
    anyhow::ensure!(!(args.json && destination.is_stdout()), "--json and -o - both need standard output; name a file");
    let job = read_job(&args.redact.apply(args.input.open_stored()?));
    let fault =
        if job.has_values() { "no fault in this trace but any in its values" } else { "no fault in this trace" };
    let small = during("minimizing", None, || minimize(&job, &args.platform.options()))
        .with_context(|| format!("`check` finds {fault}, so there is nothing to keep while cutting it down"))?;
    let (after, before, kind) = (small.job.op_count(), count(small.ops_before, "op"), small.finding.kind);
    destination.write(|out| small.job.into_trace().write(out))?;
    let summary = format!("kept {after} of {before}, which still give {kind}");
    if destination.is_stdout() {
        output::tell(summary);
    } else {
        let result = serde_json::json!({"ops_before": small.ops_before, "ops_after": after, "finding": small.finding});
        output::report(args.json, &result, || summary + "\n")?;
    }
    if let Some(file) = destination.file().filter(|_| !args.json) {
        let export = Next::new("commtrace export").input(file).option("--format", Some("pytorch"));
        export.output(file, "py").suggest("for a script that needs only torch");
    }
    Ok(Exit::Fine)
}
