//! The arguments that several verbs share, and reading the trace that they name.

use std::path::PathBuf;
use std::time::Duration;

use commtrace_analysis::summary::caveats;
use commtrace_plan::Job;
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
