//! The thresholds of a comparison, and its exit code. `replay` has them too.

use commtrace_analysis::compare::{Options, Profile, Verdict, compare};

use super::feeds::{FeedArgs, Feeds};
use crate::Exit;
use crate::output::{self, tell, warn};

#[derive(clap::Args)]
#[command(next_help_heading = "Gates")]
#[group(skip)]
pub struct GateArgs {
    /// By how much a step may get slower
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent, allow_negative_numbers = true)]
    threshold: f64,
    /// Also a regression: a group's bus bandwidth falls by more than this
    #[arg(long, value_name = "PERCENT", value_parser = loss, allow_negative_numbers = true)]
    bandwidth_threshold: Option<f64>,
    /// Also a regression: the communicators' GPU memory grows by more than this
    #[arg(long, value_name = "PERCENT", value_parser = percent, allow_negative_numbers = true)]
    memory_threshold: Option<f64>,
    /// The standard deviation between equal runs [default: 1, or measured from four runs or more]
    #[arg(long, value_name = "PERCENT", value_parser = loss, allow_negative_numbers = true)]
    run_noise: Option<f64>,
    #[command(flatten)]
    feeds: FeedArgs,
}

/// Parses `5` or `5%` as 0.05.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().strip_suffix('%').unwrap_or(text).trim().parse().ok();
    let share = number.filter(|number: &f64| (0.0..=1e6).contains(number)).map(|number| number.abs() / 100.0);
    share.ok_or("needed a percentage from 0 to a million, such as 5 or 2.5%")
}

/// As [`percent`], for what cannot lose more than all.
pub fn loss(text: &str) -> Result<f64, &'static str> {
    percent(text).ok().filter(|&share| share < 1.0).ok_or("needed a percentage from 0 to below 100, such as 5 or 2.5%")
}

impl GateArgs {
    /// Fails now, before any long work, if a feed cannot be written then.
    pub fn open(&self, json: bool, force: bool) -> anyhow::Result<Gate> {
        let Self { threshold, bandwidth_threshold, memory_threshold, run_noise, .. } = *self;
        let options = Options { threshold, run_noise, bandwidth_threshold, memory_threshold, strict: false };
        Ok(Gate { options, feeds: self.feeds.open(json, force)?, json })
    }
}

pub struct Gate {
    pub options: Options,
    pub feeds: Feeds,
    json: bool,
}

impl Gate {
    /// Prints the comparison, and writes the feeds.
    pub fn judge(&self, base: &[Profile], new: &[Profile], strict: bool) -> anyhow::Result<Exit> {
        let comparison = compare(base, new, &Options { strict, ..self.options });
        let (failures, text) =
            (comparison.strict_failures.as_deref().unwrap_or_default(), commtrace_report::compare::text);
        comparison.warnings.iter().filter(|warning| self.json || !failures.contains(warning)).for_each(warn);
        if self.feeds.take_stdout() {
            tell(text(&comparison));
        } else {
            output::report(self.json, &comparison, || text(&comparison))?;
        }
        self.feeds.write(new, Some(&comparison))?;
        Ok(match comparison.verdict {
            _ if comparison.is_at_fault() => Exit::JobAtFault,
            Verdict::Regression => Exit::Regression,
            _ if comparison.passed => Exit::Fine,
            _ => Exit::Failed,
        })
    }
}
