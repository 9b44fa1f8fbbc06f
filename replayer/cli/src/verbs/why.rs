//! `commtrace why`.

use anyhow::anyhow;
use commtrace_analysis::why::why;
use commtrace_model::StepRange;

use crate::input::{self, TraceArgs, read_job};
use crate::memory::leave;
use crate::output::progress::during;
use crate::{Exit, output};

const AFTER_HELP: &str = "It exits with 0 whatever it finds; `compare` is the gate.

Examples:
  commtrace why trace.msgpack
  commtrace why profiles/ --steps 10..20 --json";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    /// Explain these steps, and not all after the warm-up. They count from 0, and B is left out
    #[arg(long, value_name = "A..B", value_parser = input::steps)]
    steps: Option<StepRange>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let job = read_job(&args.input.open_stored()?);
    input::count_steps(&job, args.steps.unwrap_or_default())?;
    let why = during("simulating", None, || why(&job, args.steps));
    let why = why.map_err(|problem| anyhow!("{}: {problem}", args.input.trace.display()))?;
    output::report(args.json, &why, || commtrace_report::why::text(&why))?;
    match job.finished() {
        _ if args.json => {}
        true => args.input.then("commtrace dashboard").output(&args.input.trace, "html").suggest("to see these steps"),
        false => args.input.then("commtrace check").suggest("to see why it did not finish"),
    }
    leave((job, why));
    Ok(Exit::Fine)
}
