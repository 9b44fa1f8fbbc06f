//! `commtrace show`.

use commtrace_analysis::summary::summarize;
use commtrace_model::StepRange;
use commtrace_report::time;

use crate::input::{self, TraceArgs, read_job};
use crate::memory::leave;
use crate::output::progress::during;
use crate::{Exit, output};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  commtrace show trace.msgpack\n  commtrace show trace.msgpack --steps 10..12 --by-step --by-op\n  commtrace show shards/ --world 2 --json"
)]
pub struct Args {
    #[command(flatten)]
    input: TraceArgs,
    /// Take times from these steps only. They count from 0, and B is left out
    #[arg(long, value_name = "A..B", value_parser = input::steps)]
    steps: Option<StepRange>,
    /// List compute, hidden and exposed communication for every step of every rank
    #[arg(long)]
    by_step: bool,
    /// List waiting and transfer for every op of every rank
    #[arg(long)]
    by_op: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let trace = args.input.open_stored()?;
    let (job, steps) = (read_job(&trace), args.steps.unwrap_or_default());
    input::count_steps(&job, steps)?;
    let summary = during("summing up", None, || summarize(&job, trace.format_version, steps, args.by_op));
    if summary.ranks.iter().all(|rank| rank.ops.is_empty()) {
        output::warn("the trace holds no ops");
    }
    if (args.by_step || args.by_op) && summary.op_table.iter().all(|row| row.waiting_us.is_none()) {
        output::warn("the trace has no times for its ops: they were not recorded, or all ops are in graphs");
    }
    let text = || {
        let steps = args.by_step.then(|| time::by_step(&summary));
        let lists = steps.into_iter().chain(summary.op_times.as_deref().map(time::by_op));
        lists.fold(commtrace_report::summary::text(&summary), |text, list| text + "\n" + &list)
    };
    output::report(args.json, &summary, text)?;
    match job.finished() {
        _ if args.json => {}
        true => args.input.then("replay").suggest("to run its ops again"),
        false => args.input.then("commtrace check").suggest("to see why it did not finish"),
    }
    leave((job, summary));
    Ok(Exit::Fine)
}
