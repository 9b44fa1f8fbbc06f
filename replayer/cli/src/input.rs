//! The arguments that several verbs share, and reading the trace that they name.

use std::path::PathBuf;
use std::time::Duration;

use commtrace_analysis::summary::caveats;
use commtrace_formats::import;
use commtrace_formats::redact::Redactor;
use commtrace_model::{Job, StepRange};
use commtrace_report::units::count;
use commtrace_schemas::{Error, MAX_RANKS, Trace, limits};
use commtrace_transform::tail::{self, LeftOut, Part};

use crate::output::next::Next;
use crate::output::progress::during;
use crate::output::{tell, warn};

const FOREIGN: &str = "Other tools' files";

#[derive(clap::Args)]
pub struct TraceArgs {
    /// A trace file, a folder of shards, JSON Lines, or anything that `import` takes
    pub trace: PathBuf,
    #[command(flatten)]
    source: SourceArgs,
}

/// What settles the questions that an input can leave open.
#[derive(Default, clap::Args)]
pub struct SourceArgs {
    /// Which world of a folder that holds several, by number, id or format
    #[arg(long, value_name = "NUMBER")]
    world: Option<String>,
    /// Read only the files whose paths have this text right before the rank's number
    #[arg(long, value_name = "TEXT", help_heading = FOREIGN)]
    prefix: Option<String>,
    /// How many ranks the job had, where the files do not say
    #[arg(long, value_name = "N", help_heading = FOREIGN, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    world_size: Option<u32>,
    /// How the job stood when its Flight Recorder was dumped [default: hung, if an op had long been unfinished]
    #[arg(long, value_enum, value_name = "STATE", help_heading = FOREIGN, ignore_case = true)]
    job: Option<JobState>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum JobState {
    Hung,
    Running,
}

impl SourceArgs {
    /// Opens a trace with all that it holds, and warns of what is wrong with it as a whole.
    pub fn open(&self, paths: &[PathBuf]) -> anyhow::Result<Trace> {
        let trace = self.open_silently(paths)?;
        trace.warnings.iter().for_each(warn);
        if trace.run.imported_from.is_none() && self.is_foreign() {
            warn("--prefix, --world-size and --job are for other tools' files, and change nothing here");
        }
        Ok(trace)
    }

    fn open_silently(&self, paths: &[PathBuf]) -> anyhow::Result<Trace> {
        let (world, prefix, has_hung) =
            (self.world.clone(), self.prefix.clone(), self.job.map(|it| it == JobState::Hung));
        let options = import::Options { world, prefix, world_size: self.world_size, has_hung };
        Ok(during("opening", None, || import::open(paths, &options))?)
    }

    fn is_foreign(&self) -> bool {
        self.prefix.is_some() || self.world_size.is_some() || self.job.is_some()
    }
}

impl TraceArgs {
    pub fn new(trace: PathBuf, world: Option<String>) -> Self {
        Self { trace, source: SourceArgs { world, ..SourceArgs::default() } }
    }

    /// Opens all of the trace, unless it stands for more than can be looked at.
    pub fn open_stored(&self) -> anyhow::Result<Trace> {
        let trace = self.open_to_copy()?;
        during("counting", None, || limits::take_census(&trace)).map_err(Error::too_large(&self.trace))?;
        Ok(trace)
    }

    /// Its records can be read one by one, however much they stand for.
    pub fn open_to_copy(&self) -> anyhow::Result<Trace> {
        self.source.open(std::slice::from_ref(&self.trace))
    }

    /// The job of [`read_job`], without saying once more what is wrong with it.
    pub fn read_again(&self) -> anyhow::Result<Job> {
        let trace = self.source.open_silently(std::slice::from_ref(&self.trace))?;
        Ok(during("reading", Some(&trace), || tail::aligned(&trace)).job)
    }

    /// Whether it takes options that only some verbs have.
    pub fn is_foreign(&self) -> bool {
        self.source.is_foreign()
    }

    /// Another command on the same trace.
    pub fn then(&self, command: &str) -> Next {
        let SourceArgs { world, prefix, world_size, job } = &self.source;
        let job = job.map(|state| if state == JobState::Hung { "hung" } else { "running" });
        let next = Next::new(command).input(&self.trace).option("--world", world.as_ref());
        next.option("--prefix", prefix.as_ref()).option("--world-size", *world_size).option("--job", job)
    }
}

#[derive(clap::Args)]
pub struct RedactArgs {
    /// Leave out paths, hosts, labels and all else that tells whose job it was; findings and replays stay the same
    #[arg(long)]
    pub redact: bool,
    #[arg(skip)]
    redactor: Redactor,
}

impl RedactArgs {
    pub fn apply(&self, trace: Trace) -> Trace {
        if self.redact { during("redacting", None, || self.redactor.redact(trace)) } else { trace }
    }
}

/// The trace from the first point that all its ranks have. A note says so if that is not its beginning.
pub fn align(stored: &Trace) -> Trace {
    let (trace, left_out) = during("lining the ranks up", None, || tail::aligned_trace(stored));
    note_late_start(left_out.as_ref());
    trace
}

fn note_late_start(left_out: Option<&LeftOut>) {
    left_out.into_iter().for_each(|left_out| tell(format_args!("note: {}", late_start(left_out))));
}

/// Says where a trace begins whose ranks no longer have their oldest records.
pub fn late_start(LeftOut { step, ops, .. }: &LeftOut) -> String {
    let place = step.map_or_else(String::new, |step| format!("step {step}, "));
    let ops = count(*ops as usize, "earlier op");
    format!("the trace is read from {place}the first point that all its ranks have, and so without the job's {ops}")
}

/// Reads every rank of a trace from the first point that all have, and warns of what is wrong with their records.
pub fn read_job(stored: &Trace) -> Job {
    let Part { job, left_out } = during("reading", Some(stored), || tail::aligned(stored));
    note_late_start(left_out.as_ref());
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

/// Refuses steps that the job does not have.
pub fn count_steps(job: &Job, steps: StepRange) -> anyhow::Result<usize> {
    commtrace_analysis::steps::count_steps(job, steps).map_err(anyhow::Error::msg)
}
