//! The options of `replay` that say which steps run, and what time passes between their ops.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::bail;
use commtrace_analysis::replay::missing_gaps;
use commtrace_plan::{Instr, Job, Pace, Plan, StepRange};
use commtrace_report::units::{count, seconds};

use crate::input;
use crate::output::tell;

/// A replay that stands still for longer than this says why.
const LONG_GAP: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "Time")]
#[group(skip)]
pub struct Args {
    /// The time to leave between ops
    #[arg(long, value_enum, default_value = "recorded")]
    pace: PaceChoice,
    /// Multiply the time between ops, on all ranks or on some: 0.5, or 3,8-11=0.5. A later one wins
    #[arg(long, value_name = "[RANKS=]FACTOR", value_parser = scale)]
    compute_scale: Vec<Scale>,
    /// Cut any longer time between ops, such as a server's idling, down to this
    #[arg(long, value_name = "SECONDS", value_parser = input::seconds)]
    max_gap: Option<Duration>,
    /// Run only these steps. They count from 0, and B is left out
    #[arg(long, value_name = "A..B", value_parser = input::steps)]
    steps: Option<StepRange>,
    /// Run the first step, or the first N, without measuring them
    #[arg(long, value_name = "N", num_args = 0..=1, default_value_t = 0, default_missing_value = "1")]
    pub warmup: usize,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum PaceChoice {
    /// What the job spent on anything but communication, on the host and on each stream
    Recorded,
    /// None, so that each op goes as soon as it can
    None,
}

#[derive(Clone)]
struct Scale {
    /// Empty for all.
    ranks: Vec<RangeInclusive<usize>>,
    factor: f64,
}

fn scale(text: &str) -> Result<Scale, &'static str> {
    let (ranks, factor) = text.split_once('=').map_or((None, text), |(ranks, factor)| (Some(ranks), factor));
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranks = ranks.map_or(Some(Vec::new()), |ranks| ranks.split(',').map(range).collect());
    let factor = factor.trim().parse().ok().filter(|factor: &f64| (0.0..=1e6).contains(factor));
    let scale = ranks.zip(factor).map(|(ranks, factor)| Scale { ranks, factor });
    scale.ok_or("needed a factor from 0 to a million, alone or after ranks, such as 0.5 or 3,8-11=0.5")
}

impl Args {
    pub fn pace(&self, job: &Job) -> anyhow::Result<Option<Pace>> {
        if self.pace == PaceChoice::None {
            if !self.compute_scale.is_empty() || self.max_gap.is_some() {
                bail!("--compute-scale and --max-gap change the recorded pace, and --pace none has no gaps to change");
            }
            return Ok(None);
        }
        if job.run.thinned {
            tell("note: the trace was minimized, so it is replayed without gaps");
            return Ok(None);
        }
        let mut scales = vec![1.0; job.ranks.len()];
        for Scale { ranks, factor } in &self.compute_scale {
            if let Some(last) = ranks.iter().map(|range| *range.end()).find(|&last| last >= scales.len()) {
                bail!("--compute-scale names rank {last}, and the trace has {}", count(scales.len(), "rank"));
            }
            match ranks.is_empty() {
                true => scales.fill(*factor),
                false => ranks.iter().for_each(|range| scales[range.clone()].fill(*factor)),
            }
        }
        Ok(Some(Pace { scales, max_gap_ns: self.max_gap.map(|gap| gap.as_nanos().try_into().unwrap_or(u64::MAX)) }))
    }

    pub fn steps(&self) -> StepRange {
        self.steps.unwrap_or_default()
    }

    /// Refuses steps that the job does not have, and a warm-up that leaves none to measure.
    pub fn check_steps(&self, job: &Job, rounds: u32) -> anyhow::Result<()> {
        let run = input::count_steps(job, self.steps())?.saturating_mul(rounds as usize);
        if self.warmup > 0 && self.warmup >= run {
            bail!("--warmup {} leaves nothing to measure: the replay has {}", self.warmup, count(run, "step"));
        }
        Ok(())
    }
}

/// Says what a user should know of the gaps in a plan that has some.
pub fn announce(job: &Job, plan: &Plan) {
    if let Some(text) = missing_gaps(job) {
        tell(format_args!("note: {text}"));
    }
    let lines = plan.programs.iter().flat_map(|program| program.lanes.iter().flatten());
    let gaps = lines.filter_map(|line| match line.instr {
        Instr::Pause(ns) | Instr::Compute(_, _, ns) => Some(Duration::from_nanos(ns)),
        _ => None,
    });
    if let Some(longest) = gaps.max().filter(|&longest| longest > LONG_GAP) {
        tell(format_args!("note: the longest gap is {}; --max-gap cuts it down", seconds(longest.as_secs_f64())));
    }
}
