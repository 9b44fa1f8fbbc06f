//! `replay --versus`: two arms in turn, and their comparison.

mod arm;
mod child;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail};
use arm::Arm;
use child::Runner;
use commtrace_analysis::compare::Profile;
use commtrace_engine::Scratch;
use commtrace_engine::replay::versus::{ARMS, Turn, take_turns};
use commtrace_model::Job;
use commtrace_report::units::step_time;
use commtrace_schemas::Trace;

use super::catch_signals;
use crate::Exit;
use crate::output::next::Next;
use crate::output::{Destination, tell};

#[derive(clap::Args)]
#[command(next_help_heading = "Two arms")]
#[group(skip)]
pub struct Args {
    /// Take turns with a second arm that has these settings or flags, and compare the two
    #[arg(long, value_name = "'NAME=VALUE --FLAG'", allow_hyphen_values = true, value_parser = Arm::parse)]
    #[arg(conflicts_with = "output")]
    versus: Option<Arm>,
    /// How many times each arm runs
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pairs: u32,
    /// Save each run there, as base-1.msgpack, new-1.msgpack and so on
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
    /// Be one run of an arm, and save it as this file
    #[arg(long, hide = true)]
    pub arm: Option<PathBuf>,
}

impl Args {
    /// Whether this process is to start the arms.
    pub fn is_asked(&self) -> bool {
        self.versus.is_some() && self.arm.is_none()
    }
}

pub fn run(args: &super::Args) -> anyhow::Result<Exit> {
    let Args { versus, pairs, keep, .. } = &args.versus;
    let arms = [Arm::default(), versus.clone().unwrap_or_default()];
    // Under a launcher every process starts every run, and process 0 alone gets the traces.
    let gate = args.nodes.leads()?.then(|| args.gate.open(args.json, args.force)).transpose()?;
    if gate.is_some() && args.input.trace.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        bail!("--versus reads the trace for each run, and {} can be read once; save it", args.input.trace.display());
    }
    let scratch = Scratch::new(&std::env::temp_dir(), "commtrace-versus");
    let scratch = scratch.context("cannot make a folder for the runs; set TMPDIR")?;
    let keep = keep.as_deref().filter(|_| gate.is_some());
    keep.map(|folder| reserve(folder, *pairs, args.force)).transpose()?;

    let pins_sharing = arms[1].sways_sharing && args.given.any_of(&["share-gpu"]).is_none();
    let cancelled = catch_signals();
    let mut runner = Runner::new(if pins_sharing { &["--share-gpu", "processes"] } else { &[] }, &cancelled);
    let (mut runs, mut failure) = ([Vec::new(), Vec::new()], None);
    let ending = take_turns(*pairs, |arm, pair| {
        let (name, path) = (format!("{} {pair}", ARMS[arm]), file(keep.unwrap_or(scratch.path()), arm, pair));
        let turn = match runner.run(&arms[arm], &path)? {
            _ if cancelled.load(Relaxed) => return Ok(Turn::Cancelled),
            0 => Turn::Completed,
            status if status == Exit::JobAtFault.code() => Turn::AtFault,
            status => {
                tell(format_args!("error: run {name} ended with exit code {status}, so nothing is compared"));
                failure = Some(Exit::Status(status));
                return Ok(Turn::Cancelled);
            }
        };
        if gate.is_some() {
            let job = Job::of(&Trace::open(&path, None)?);
            let mut profile = Profile::of(&job, &name, None);
            profile.explain(&job);
            tell(format_args!("{name} of {pairs}: {}", outcome(&profile)));
            runs[arm].push(profile);
            if keep.is_none() {
                fs::remove_file(&path)?;
            }
        }
        anyhow::Ok(turn)
    })?;
    if let Some(exit) = failure {
        return Ok(exit);
    }
    let gate = gate.filter(|_| runs.iter().all(|side| !side.is_empty()));
    let verdict = gate.as_ref().map(|gate| gate.judge(&runs[0], &runs[1], args.strict)).transpose()?;
    if gate.is_some_and(|gate| !args.json && !gate.feeds.take_stdout()) {
        suggest(args, keep);
    }
    Ok(match ending {
        Turn::Completed => verdict.unwrap_or(Exit::Fine),
        Turn::AtFault => Exit::JobAtFault,
        Turn::Cancelled => Exit::Status(130),
    })
}

fn suggest(args: &super::Args, keep: Option<&Path>) {
    let Some(folder) = keep else {
        return args.input.then("commtrace show").suggest("to see which of the job's ops cost the most");
    };
    let page = Next::new("commtrace dashboard").input(&file(folder, 0, 1)).input(&file(folder, 1, 1));
    page.output(folder, "html").suggest("to see the first pair side by side");
}

fn file(folder: &Path, side: usize, pair: u32) -> PathBuf {
    folder.join(format!("{}-{pair}.msgpack", ARMS[side]))
}

/// Fails now, before any long work, if a run cannot be saved then.
fn reserve(folder: &Path, pairs: u32, force: bool) -> anyhow::Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let mut files = (1..=pairs).flat_map(|pair| [0, 1].map(|side| file(folder, side, pair)));
    files.try_for_each(|path| Destination::new(&path, force).map(drop))
}

fn outcome(run: &Profile) -> String {
    match step_time(run.step_time) {
        _ if run.health.fault.is_some() => "hung or gave wrong data".to_owned(),
        Some(time) => format!("steps of {time}"),
        None => "completed".to_owned(),
    }
}
