//! `replay --soak`: its options, and what is said and saved of it.

mod again;
mod evidence;
mod gauge;

use std::time::Duration;

pub use again::command;
use commtrace_engine::soak::{Fault, Soak};
use commtrace_report::soak::span;
use commtrace_report::units::count;
pub use evidence::{Evidence, keep};
pub use gauge::Gauge;
use humantime::parse_duration;

use crate::output::{tell, warn};

const NOT_IN_A_SOAK: [&str; 3] = ["repeat", "warmup", "versus"];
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

    /// The most that there can be, if a length is given.
    pub fn rounds(&self) -> Option<u32> {
        self.soak.map(|length| if let Length::Rounds(rounds) = length { rounds } else { u32::MAX })
    }

    pub fn request(&self, seed: Option<u64>) -> Option<Soak> {
        let (&Self { only_round, vary_splits, test_fault: fault, .. }, default) = (self, Soak::default());
        let duration = if let Some(Length::Time(time)) = self.soak { Some(time) } else { None };
        let (seed, jitter) = (seed.unwrap_or(default.seed), self.jitter.unwrap_or(default.jitter));
        self.is_asked().then_some(Soak { seed, duration, only_round, jitter, vary_splits, fault })
    }
}

/// Says the seed before the soak begins, so that a log has it however the soak ends.
pub fn announce(soak: &Soak, rounds: u32) {
    let length = soak.duration.map_or_else(|| count(rounds as usize, "round"), |time| span(time.as_secs_f64()));
    tell(format_args!("note: soaking for {length} with --seed {}", soak.seed));
    if soak.fault.is_some() {
        warn("--test-fault damages this run on purpose, so what it finds is no fault of the library");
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
