//! The options of `replay` that say which steps run, and what time passes between their ops.

use std::time::Duration;

use commtrace_engine::replay::{ComputeScale, PaceChoice, Timing};
use commtrace_model::StepRange;

use crate::input;

#[derive(clap::Args)]
#[command(next_help_heading = "Time")]
#[group(skip)]
pub struct Args {
    /// The time to leave between ops
    #[arg(long, value_enum, default_value = "recorded")]
    pace: PaceChoice,
    /// Multiply the time between ops, on all ranks or on some: 0.5, or 3,8-11=0.5. A later one wins
    #[arg(long, value_name = "[RANKS=]FACTOR", value_parser = scale)]
    compute_scale: Vec<ComputeScale>,
    /// Cut any longer time between ops, such as a server's idling, down to this
    #[arg(long, value_name = "SECONDS", value_parser = input::seconds)]
    max_gap: Option<Duration>,
    /// Run only these steps. They count from 0, and B is left out
    #[arg(long, value_name = "A..B", value_parser = input::steps)]
    steps: Option<StepRange>,
    /// Run the first step, or the first N, without measuring them
    #[arg(long, value_name = "N", num_args = 0..=1, default_value_t = 0, default_missing_value = "1")]
    warmup: usize,
}

fn scale(text: &str) -> Result<ComputeScale, &'static str> {
    let (ranks, factor) = text.split_once('=').map_or((None, text), |(ranks, factor)| (Some(ranks), factor));
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
    };
    let ranks = ranks.map_or(Some(Vec::new()), |ranks| ranks.split(',').map(range).collect());
    let factor = factor.trim().parse().ok().filter(|factor: &f64| (0.0..=1e6).contains(factor));
    let scale = ranks.zip(factor).map(|(ranks, factor)| ComputeScale { ranks, factor });
    scale.ok_or("needed a factor from 0 to a million, alone or after ranks, such as 0.5 or 3,8-11=0.5")
}

impl Args {
    pub fn request(&self) -> Timing {
        let &Self { pace, max_gap, steps, warmup, .. } = self;
        Timing { pace, compute_scale: self.compute_scale.clone(), max_gap, steps: steps.unwrap_or_default(), warmup }
    }
}
