//! `commtrace dashboard`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use commtrace_analysis::compare::Options;
use commtrace_analysis::findings::CheckOptions;
use commtrace_model::StepRange;
use commtrace_report::dashboard::{self, Run, Settings};
use commtrace_report::units::{bytes, count};

use super::check::diagnose;
use super::compare::gate::{loss, percent};
use crate::Exit;
use crate::input::{self, RedactArgs, TraceArgs};
use crate::output::next::Next;
use crate::output::progress::during;
use crate::output::{OutputArgs, tell};

const AFTER_HELP: &str = "It exits with 0 whatever the page shows; `check` and `compare` are the gates.

Examples:
  commtrace dashboard trace.msgpack -o run.html
  commtrace dashboard nightly/*.msgpack --threshold 3 -o history.html --force";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The runs: trace files, folders of shards or JSON Lines, recorded, replayed or imported
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
    /// Which world of each folder that holds several, by number or id
    #[arg(long, value_name = "NUMBER")]
    world: Option<String>,
    /// Measure these steps, and begin each timeline with them. They count from 0, and B is left out
    #[arg(long, value_name = "A..B", value_parser = input::steps)]
    steps: Option<StepRange>,
    /// By how much a step may get slower before it is marked
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent, allow_negative_numbers = true)]
    threshold: f64,
    /// By how much a group's bus bandwidth may fall before it is marked
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = loss, allow_negative_numbers = true)]
    bandwidth_threshold: f64,
    /// The standard deviation between equal runs [default: 1]
    #[arg(long, value_name = "PERCENT", value_parser = loss, allow_negative_numbers = true)]
    run_noise: Option<f64>,
    #[command(flatten)]
    redact: RedactArgs,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let destination = args.output.destination()?;
    let mut seen = BTreeSet::new();
    if let Some(path) = args.traces.iter().find(|path| path.canonicalize().is_ok_and(|real| !seen.insert(real))) {
        bail!("{} is there twice; name each run once", path.display());
    }
    if destination.path.canonicalize().is_ok_and(|real| seen.contains(&real)) {
        bail!("{} is one of the traces; name another file for the page", destination.path.display());
    }
    let Args { threshold, bandwidth_threshold, run_noise, steps, .. } = args;
    let compare = Options { threshold, run_noise, ..Options::default() };
    let settings = Settings { compare, bandwidth_threshold, steps };
    let aliases = (1..=args.traces.len()).map(|number| format!("run{number}"));
    let names = if args.redact.redact { aliases.collect() } else { names(&args.traces) };
    let runs = args.traces.iter().zip(names).map(|(path, name)| args.read(path, &name, &settings));
    let runs = runs.collect::<anyhow::Result<Vec<_>>>()?;
    let page = during("comparing", None, || dashboard::page(runs, &settings));
    destination.write(|out| out.write_all(page.as_bytes()))?;
    if !destination.is_stdout() {
        let (runs, size) = (count(args.traces.len(), "run"), bytes(page.len() as u64));
        tell(format_args!("wrote {}: {runs} in {size}", destination.path.display()));
        Next::new("xdg-open").input(&destination.path).suggest("or copy it to any machine with a browser");
    }
    Ok(Exit::Fine)
}

impl Args {
    fn read(&self, path: &Path, name: &str, settings: &Settings) -> anyhow::Result<Run> {
        let (shown, world) = (path.display().to_string(), self.world.clone().filter(|_| path.is_dir()));
        let stored = self.redact.apply(TraceArgs::new(path.to_owned(), world).open_stored()?);
        let mut checked = diagnose(&stored, &CheckOptions { data: true, ..CheckOptions::default() }, true);
        // Those who are sent the page do not see this command's warnings.
        checked.diagnosis.notes.extend(stored.warnings.iter().cloned());
        if let Some(steps) = self.steps.filter(|_| self.traces.len() == 1 || !checked.diagnosis.has_error()) {
            input::count_steps(&checked.job, steps).with_context(|| shown.clone())?;
        }
        let path = if self.redact.redact { name } else { &shown };
        let sum_up = || Run::of(&checked.job, &checked.diagnosis, [path, name], self.traces.len(), settings);
        Ok(during("summing up", None, sum_up))
    }
}

/// The paths without the folders that all begin with.
fn names(paths: &[PathBuf]) -> Vec<String> {
    let is_shared = |folder: &&Path| paths.iter().all(|path| path.parent().is_some_and(|it| it.starts_with(folder)));
    let shared = paths[0].ancestors().find(is_shared).unwrap_or(Path::new(""));
    paths.iter().map(|path| path.strip_prefix(shared).unwrap_or(path).display().to_string()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_is_what_tells_a_path_from_the_others() {
        let names = |paths: &[&str]| super::names(&Vec::from_iter(paths.iter().map(Into::into)));
        assert_eq!(names(&["/ci/mon/trace", "/ci/tue/trace"]), ["mon/trace", "tue/trace"]);
        assert_eq!(names(&["/ci/mon/trace"]), ["trace"]);
        assert_eq!(names(&["shards/", "/ci/trace", "."]), ["shards", "/ci/trace", "."]);
    }
}
