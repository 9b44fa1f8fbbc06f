//! Which steps run, and what time passes between their ops.

use std::ops::RangeInclusive;
use std::time::Duration;

use commtrace_analysis::count;
use commtrace_analysis::steps::count_steps;
use commtrace_model::{Job, Pace, StepRange};

use super::Log;
use crate::Error;

/// Each field is the flag of its name.
#[derive(Clone, Default)]
pub struct Timing {
    pub pace: PaceChoice,
    /// A later one wins.
    pub compute_scale: Vec<ComputeScale>,
    pub max_gap: Option<Duration>,
    pub steps: StepRange,
    pub warmup: usize,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum PaceChoice {
    /// What the job spent on anything but communication, on the host and on each stream
    #[default]
    Recorded,
    /// None, so that each op goes as soon as it can
    None,
}

#[derive(Clone)]
pub struct ComputeScale {
    /// Empty for all.
    pub ranks: Vec<RangeInclusive<usize>>,
    pub factor: f64,
}

impl Timing {
    pub(super) fn pace(&self, job: &Job, log: &dyn Log) -> Result<Option<Pace>, Error> {
        if self.pace == PaceChoice::None {
            if !self.compute_scale.is_empty() || self.max_gap.is_some() {
                refuse!(
                    "--compute-scale and --max-gap change the recorded pace, and --pace none has no gaps to change"
                );
            }
            return Ok(None);
        }
        if job.run.thinned {
            log.note("the trace was minimized, so it is replayed without gaps");
            return Ok(None);
        }
        let mut scales = vec![1.0; job.ranks.len()];
        for ComputeScale { ranks, factor } in &self.compute_scale {
            if let Some(last) = ranks.iter().map(|range| *range.end()).find(|&last| last >= scales.len()) {
                refuse!("--compute-scale names rank {last}, and the trace has {}", count(scales.len(), "rank"));
            }
            match ranks.is_empty() {
                true => scales.fill(*factor),
                false => ranks.iter().for_each(|range| scales[range.clone()].fill(*factor)),
            }
        }
        let max_gap_ns = self.max_gap.map(|gap| gap.as_nanos().try_into().unwrap_or(u64::MAX));
        Ok(Some(Pace { scales, max_gap_ns, without_timing_cost: true }))
    }

    /// Refuses steps that the job does not have, and a warm-up that leaves none to measure.
    pub(super) fn check_steps(&self, job: &Job, rounds: u32) -> Result<(), Error> {
        let run = count_steps(job, self.steps).map_err(Error::Refused)?.saturating_mul(rounds as usize);
        if self.warmup > 0 && self.warmup >= run {
            refuse!("--warmup {} leaves nothing to measure: the replay has {}", self.warmup, count(run, "step"));
        }
        Ok(())
    }
}
