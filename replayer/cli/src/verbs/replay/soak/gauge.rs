//! Shows how far a soak has got: as a bar on a terminal, and else as lines for a log.

use std::io::{self, IsTerminal};
use std::time::Duration;

use commtrace_analysis::soak::Meter;
use commtrace_engine::soak::Soak;
use commtrace_report::soak::{rate, span};
use commtrace_report::units::count;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::tell;

/// The bar's length, and how often it changes.
const TICKS: u64 = 1000;
const REDRAW: Duration = Duration::from_millis(100);
/// A log's lines come ever more slowly, from the one pause to the other.
const PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];

pub struct Gauge {
    pub bar: ProgressBar,
    duration: Option<Duration>,
    rounds: u32,
    /// When to show something next, from the start of the soak.
    due: Duration,
}

impl Gauge {
    /// `rounds` is the most that the soak can have.
    pub fn new(backend: &str, soak: &Soak, rounds: u32) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template(&format!("soaking on {backend} {{wide_bar}} {{msg}}, {{elapsed}}"))?;
        let bar = ProgressBar::new(TICKS).with_style(style).with_message("starting");
        let due = if io::stderr().is_terminal() { Duration::ZERO } else { PAUSES[0] };
        Ok(Self { bar, duration: soak.duration, rounds, due })
    }

    pub fn show(&mut self, meter: &Meter, ended: Duration) {
        if ended < self.due {
            return;
        }
        let (rounds, bandwidth) = (meter.rounds(), meter.bandwidth());
        let by_time = self.duration.map_or(0.0, |duration| ended.div_duration_f64(duration));
        let done = by_time.max(rounds as f64 / f64::from(self.rounds)).min(1.0);
        let mut figures = vec![count(rounds as usize, "clean round")];
        figures.extend(bandwidth.gb_per_s.map(rate));
        figures.extend(bandwidth.drift.map(|drift| format!("drift {:+.1}%", drift * 100.0)));
        if io::stderr().is_terminal() {
            self.bar.set_position((done * TICKS as f64) as u64);
            self.bar.set_message(figures.join(", "));
            self.due = ended + REDRAW;
        } else {
            tell(format_args!(
                "soak: {:.0}% after {}: {}",
                done * 100.0,
                span(ended.as_secs_f64()),
                figures.join(", ")
            ));
            self.due = ended + ended.clamp(PAUSES[0], PAUSES[1]);
        }
    }
}
