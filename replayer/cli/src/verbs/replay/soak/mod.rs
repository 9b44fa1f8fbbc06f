//! `replay --soak`: its options, and what it adds to a run.

mod again;
mod evidence;
mod gauge;

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use anyhow::ensure;
use commtrace_analysis::replay::{Report, waits};
use commtrace_analysis::soak::{self as summary, Meter, Wrong};
use commtrace_engine::soak::{Fault, Soak, Soaked};
use commtrace_engine::{Backend, Ending, WrongData};
use commtrace_plan::{Job, Options, Plan};
use commtrace_report::soak::span;
use commtrace_report::units::count;
pub use evidence::{Evidence, keep};
pub use gauge::Gauge;
use humantime::parse_duration;

use crate::output::{tell, warn};

/// The options that mean nothing outside a soak.
pub const ONLY_IN_A_SOAK: [&str; 3] = ["vary-splits", "jitter", "test-fault"];
const NOT_IN_A_SOAK: [&str; 3] = ["repeat", "warmup", "versus"];
const DEFAULT_JITTER: Duration = Duration::from_millis(1);
const MAX_JITTER: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
#[command(next_help_heading = "Soak")]
#[group(skip)]
pub struct Args {
    /// Repeat the trace for a time, such as 10m or 2h, or for a count of rounds, with --verify on and other data and
    /// timing in each round; stop at the first hang or wrong value
    #[arg(long, value_name = "LENGTH", value_parser = length, conflicts_with_all = NOT_IN_A_SOAK)]
    soak: Option<Length>,
    /// Run only this round of the soak that had --seed: once, or again and again with --soak
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    #[arg(requires = "seed", conflicts_with_all = NOT_IN_A_SOAK)]
    only_round: Option<u64>,
    /// Give each all_to_all other splits in each round, empty ones included
    #[arg(long)]
    vary_splits: bool,
    /// The longest delay that a rank gets before an op, or 0 for none [default: 1ms]
    #[arg(long, value_name = "DURATION", value_parser = jitter)]
    jitter: Option<Duration>,
    /// For tests: damage one launch of one round on purpose
    #[arg(long, hide = true)]
    test_fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Length {
    Time(Duration),
    Rounds(u32),
}

impl Args {
    pub fn is_asked(&self) -> bool {
        self.soak.is_some() || self.only_round.is_some()
    }

    /// The most that there can be.
    pub fn rounds(&self) -> u32 {
        match self.soak {
            Some(Length::Time(_)) => u32::MAX,
            Some(Length::Rounds(rounds)) => rounds,
            None => 1,
        }
    }

    /// `None` unless one is asked for. It says its seed now, so that a log has it however the soak ends.
    pub fn settle(&self, seed: Option<u64>) -> Option<Soak> {
        if !self.is_asked() {
            return None;
        }
        let seed = seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
        let duration = if let Some(Length::Time(time)) = self.soak { Some(time) } else { None };
        let length = duration.map_or_else(|| count(self.rounds() as usize, "round"), |time| span(time.as_secs_f64()));
        tell(format_args!("note: soaking for {length} with --seed {seed}"));
        if self.test_fault.is_some() {
            warn("--test-fault damages this run on purpose, so what it finds is no fault of the library");
        }
        let &Self { only_round, vary_splits, test_fault: fault, .. } = self;
        Some(Soak { seed, duration, only_round, jitter: self.jitter.unwrap_or(DEFAULT_JITTER), vary_splits, fault })
    }
}

/// Fails now where the soak would run for hours, and then fail for what is known already.
pub fn refuse_if_doomed(
    args: &super::Args,
    job: &Job,
    plan: &Plan,
    options: &Options,
    backend: &Backend,
) -> anyhow::Result<()> {
    let has_lone_waits = job.run.imported_from.is_none() && waits(job, options.steps, false) > 0;
    ensure!(
        args.allow_skips || (plan.skips.is_empty() && !has_lone_waits),
        "part of the trace cannot be replayed, so this soak would fail at its end; pass --allow-skips if that is acceptable"
    );
    let is_shared = matches!(backend, Backend::Nccl(nccl) if nccl.shares_gpus(job.ranks.len()));
    ensure!(!(args.strict && is_shared), "ranks share a GPU, so with --strict this soak would fail at its end");
    Ok(())
}

/// The options that a soak has without being given them.
pub fn bearing_on_time(soak: &Soak) -> [(String, String); 2] {
    [("verify".to_owned(), true.to_string()), ("jitter".to_owned(), format!("{}us", soak.jitter.as_micros()))]
}

/// What to say of a soak whose last round has this concluded report.
pub fn summarize(
    soak: &Soak,
    soaked: &Soaked,
    ending: &Ending,
    meter: &Meter,
    report: &Report,
    nodes: usize,
) -> summary::Soak {
    let wrong = |&WrongData { rank, key, kind, ref name, element, offset, sender }| Wrong {
        rank,
        key,
        op: kind,
        name: name.clone(),
        element,
        offset,
        sender,
    };
    let fault = (!matches!(ending, Ending::Completed | Ending::Cancelled)).then(|| {
        let (round, wrong) = (soak.number(soaked.rounds - 1), soaked.wrong.iter().map(wrong).collect());
        summary::Fault::new(report, round, soak.seed_of(round), wrong, again::command(soak.seed, round))
    });
    summary::Soak {
        seed: soak.seed,
        rounds: meter.rounds(),
        elapsed_s: soaked.elapsed.as_secs_f64(),
        jitter_s: soak.jitter.as_secs_f64(),
        vary_splits: soak.vary_splits,
        launched: nodes,
        interrupted: *ending == Ending::Cancelled,
        bandwidth: meter.bandwidth(),
        fault,
    }
}

fn length(text: &str) -> Result<Length, &'static str> {
    let rounds = text.trim().parse().ok().filter(|&rounds| rounds > 0).map(Length::Rounds);
    let time = || parse_duration(text.trim()).ok().filter(|time| !time.is_zero()).map(Length::Time);
    rounds
        .or_else(time)
        .ok_or("needed a time with its unit, such as 30s, 2h or 1h30m, or a count of rounds from 1 to 4294967295")
}

fn jitter(text: &str) -> Result<Duration, &'static str> {
    let jitter = parse_duration(text.trim()).ok().filter(|&jitter| jitter <= MAX_JITTER);
    jitter.ok_or("needed 0, or up to an hour with its unit, such as 200us or 5ms")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_is_a_time_only_if_it_has_a_unit() {
        for (text, seconds) in [("30s", 30), ("10m", 600), (" 1h 30min", 5400), ("1.5d", 129_600), ("2 hours", 7200)] {
            assert_eq!(length(text), Ok(Length::Time(Duration::from_secs(seconds))), "{text}");
        }
        assert_eq!(length("100"), Ok(Length::Rounds(100)));
        for text in ["", "0", "0s", "h", "-1h", "-5", "1.5", "1h30", "10,000", "4294967296", "1e400s"] {
            assert!(length(text).is_err(), "{text}");
        }
    }
}
