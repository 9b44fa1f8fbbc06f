//! The arguments that several verbs share, and reading the trace that they name.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use commtrace_analysis::steps::numbered_steps;
use commtrace_analysis::summary::caveats;
use commtrace_plan::{Job, StepRange};
use commtrace_schemas::Trace;

use crate::output::warn;

#[derive(clap::Args)]
pub struct TraceArgs {
    /// A trace file, a folder of shards, or JSON Lines
    pub trace: PathBuf,
    /// Which world of a folder that holds several, by number or id
    #[arg(long, value_name = "NUMBER")]
    pub world: Option<String>,
}

impl TraceArgs {
    /// Opens the trace, and warns of what is wrong with it as a whole.
    pub fn open(&self) -> anyhow::Result<Trace> {
        let trace = Trace::open(&self.trace, self.world.as_deref())?;
        trace.warnings.iter().for_each(warn);
        Ok(trace)
    }
}

/// Reads every rank of a trace, and warns of what is wrong with their records.
pub fn read_job(trace: &Trace) -> Job {
    let job = Job::of(trace);
    caveats(&job).iter().for_each(warn);
    job
}

/// Parses a positive number of seconds.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "needed a number of seconds above 0, such as 60".to_owned())
}

/// Parses `A..B`, `A..`, `..B` or one step's number.
pub fn steps(text: &str) -> Result<StepRange, String> {
    let number = |text: &str| Some(text.trim()).filter(|it| !it.is_empty()).map(str::parse::<usize>).transpose();
    let range = match text.split_once("..") {
        Some((start, end)) => number(start).ok().zip(number(end).ok()).map(|(start, end)| (start.unwrap_or(0), end)),
        None => number(text).ok().flatten().map(|only| (only, Some(only.saturating_add(1)))),
    };
    match range {
        Some((start, Some(end))) if end <= start => Err(format!("it holds no step: {end} itself is left out")),
        Some((start, end)) => Ok(StepRange { start, end }),
        None => Err("needed A..B, A.., ..B or one number; steps count from 0, and B is left out".to_owned()),
    }
}

/// Refuses steps that the job does not have, and returns how many of them it has.
pub fn count_steps(job: &Job, steps: StepRange) -> anyhow::Result<usize> {
    let count = numbered_steps(job);
    match steps.end.unwrap_or(steps.start.saturating_add(1)) {
        _ if steps == StepRange::default() => Ok(count),
        _ if count == 0 => bail!("--steps needs steps, and the trace has none; call commtrace.step() in the job"),
        end if end > count => bail!("--steps needs step {}, and the trace has steps 0 to {}", end - 1, count - 1),
        _ => Ok(steps.end.unwrap_or(count) - steps.start),
    }
}
