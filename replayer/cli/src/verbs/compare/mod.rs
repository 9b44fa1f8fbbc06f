//! `commtrace compare`.

mod data;
mod feeds;
pub mod gate;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use commtrace_analysis::compare::{Profile, compare_time};
use commtrace_model::StepRange;
pub use gate::{Gate, GateArgs};

use crate::Exit;
use crate::input::{self, TraceArgs, read_job};
use crate::output::next::Next;
use crate::output::progress::during;

const EXAMPLES: &str = "Examples:
  commtrace compare before.msgpack after.msgpack
  commtrace compare --base old/*.msgpack --new tonight/*.msgpack --threshold 3 --strict
  commtrace compare base.msgpack new.msgpack --bandwidth-threshold 10 --junit report.xml
  commtrace compare good.msgpack bad.msgpack --data

Exit codes: 4 a regression, 3 a new run hung or failed or its values differ, 1 --strict failed.";

#[derive(clap::Args)]
#[command(
    after_help = EXAMPLES,
    override_usage = "commtrace compare [OPTIONS] <BASE> <NEW>\n       commtrace compare [OPTIONS] --base <TRACE>... --new <TRACE>..."
)]
pub struct Args {
    /// The trace to compare against: recorded, replayed or imported
    #[arg(value_name = "BASE", required_unless_present_any = ["base", "new"], conflicts_with_all = ["base", "new"])]
    first: Option<PathBuf>,
    /// The trace to judge
    #[arg(value_name = "NEW", required_unless_present_any = ["base", "new"])]
    second: Option<PathBuf>,
    /// Several runs to compare against, whose spread then shows the noise
    #[arg(long, value_name = "TRACE", num_args = 1.., requires = "new")]
    base: Vec<PathBuf>,
    /// Several runs to judge
    #[arg(long, value_name = "TRACE", num_args = 1.., requires = "base")]
    new: Vec<PathBuf>,
    /// Which world of each folder that holds several, by number or id
    #[arg(long, value_name = "NUMBER")]
    world: Option<String>,
    /// Measure these steps. They count from 0, and B is left out [default: all after the warm-up that is found]
    #[arg(long, value_name = "A..B", value_parser = input::steps)]
    steps: Option<StepRange>,
    /// Leave out the first N steps, and no others
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    warmup: Option<usize>,
    /// Also fail on "inconclusive", on runs that are not comparable, and on one that did not finish, fell back to the
    /// CPU, shared GPUs or skipped ops
    #[arg(long)]
    strict: bool,
    /// Compare values and not times: find the first op at which two runs that were recorded with --data differ
    #[arg(long, conflicts_with_all = ["base", "new", "strict", "threshold", "bandwidth_threshold", "memory_threshold", "run_noise"])]
    #[arg(conflicts_with_all = ["junit", "markdown", "bencher", "github_benchmark", "prometheus"])]
    data: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Replace a feed's file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    gate: GateArgs,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    if let (true, Some(base), Some(new)) = (args.data, &args.first, &args.second) {
        return data::run([base, new].map(|path| args.input(path)), args.chosen().unwrap_or_default(), args.json);
    }
    let gate = args.gate.open(args.json, args.force)?;
    let exit = args.judge(&gate)?;
    if !args.json && !gate.feeds.take_stdout() {
        args.suggest_page();
    }
    Ok(exit)
}

/// A run that counted twice would make the noise between runs look smaller than it is.
fn refuse_repeats(paths: &[&Path]) -> anyhow::Result<()> {
    let mut seen = BTreeSet::new();
    match paths.iter().find(|path| path.canonicalize().is_ok_and(|real| !seen.insert(real))) {
        Some(path) => bail!("{} is on one side twice; name each run once", path.display()),
        None => Ok(()),
    }
}

impl Args {
    fn judge(&self, gate: &Gate) -> anyhow::Result<Exit> {
        let sides = [(&self.first, &self.base), (&self.second, &self.new)];
        let sides = sides.map(|(one, many)| Vec::from_iter(one.iter().chain(many).map(PathBuf::as_path)));
        sides.iter().try_for_each(|paths| refuse_repeats(paths))?;
        let profiles =
            |paths: &[&Path]| paths.iter().map(|path| self.profile(path)).collect::<anyhow::Result<Vec<_>>>();
        let (mut base, mut new) = (profiles(&sides[0])?, profiles(&sides[1])?);
        let change = compare_time(&base, &new, &gate.options).change;
        if change.is_some_and(|change| change.is_real(gate.options.threshold)) {
            // They are read again, since only one job at a time is in memory.
            for (profile, path) in base.iter_mut().chain(&mut new).zip(sides.concat()).filter(|it| !it.0.is_explained())
            {
                let job = self.input(path).read_again()?;
                during("simulating", None, || profile.explain(&job));
            }
        }
        gate.judge(&base, &new, self.strict)
    }

    fn suggest_page(&self) {
        let mut runs = Vec::from_iter(self.first.iter().chain(&self.base).chain(&self.second).chain(&self.new));
        let mut seen = BTreeSet::new();
        runs.retain(|path| seen.insert(path.canonicalize().ok()));
        let page = runs.iter().fold(Next::new("commtrace dashboard"), |next, run| next.input(run));
        let last = runs.last().expect("both sides are required");
        page.option("--world", self.world.as_ref()).output(last, "html").suggest("to see the runs side by side");
    }

    fn chosen(&self) -> Option<StepRange> {
        self.steps.or(self.warmup.map(|start| StepRange { start, end: None }))
    }

    fn input(&self, path: &Path) -> TraceArgs {
        TraceArgs::new(path.to_owned(), self.world.clone().filter(|_| path.is_dir()))
    }

    fn profile(&self, path: &Path) -> anyhow::Result<Profile> {
        let (name, job) = (path.display().to_string(), read_job(&self.input(path).open_stored()?));
        if let Some(steps) = self.steps {
            input::count_steps(&job, steps).with_context(|| name.clone())?;
        }
        let mut profile = during("summing up", None, || Profile::of(&job, &name, self.chosen()));
        // A pipe can be read only once, and a job that is running changes.
        if !(path.is_file() || (path.is_dir() && job.finished())) {
            profile.explain(&job);
        }
        let steps = commtrace_analysis::steps::numbered_steps(&job);
        if let Some(warmup) = self.warmup.filter(|&warmup| warmup >= steps.max(1)) {
            bail!(
                "--warmup {warmup} leaves nothing to measure: {name} has {}",
                commtrace_analysis::count(steps, "step")
            );
        }
        Ok(profile)
    }
}
