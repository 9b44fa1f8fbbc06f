//! A soak's bandwidth over time, in a fixed amount of memory.

use serde::Serialize;

use crate::quantile::median;

/// With more windows than this, neighbours are merged.
const MAX_WINDOWS: usize = 64;
/// With fewer, a quarter is too short to tell a drift from one slow round.
const DRIFT_WINDOWS: usize = 12;

/// Rates are in GB/s: the ops' sizes over the time that they took once their last rank was ready.
#[derive(Debug, Serialize)]
pub struct Bandwidth {
    pub gb_per_s: Option<f64>,
    /// The median window of the first quarter of the soak, and of the last.
    pub first_gb_per_s: Option<f64>,
    pub last_gb_per_s: Option<f64>,
    /// From the one to the other: -0.1 is a tenth slower.
    pub drift: Option<f64>,
    pub windows: Vec<Window>,
}

/// Consecutive rounds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Window {
    pub rounds: u64,
    /// From the start of the soak.
    pub end_s: f64,
    pub gb_per_s: Option<f64>,
}

#[derive(Default)]
pub struct Meter {
    /// It sets up connections, so it counts only where there is no other.
    first: Option<Sums>,
    windows: Vec<Sums>,
    /// A full window has two to this power of rounds.
    merges: u32,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    rounds: u64,
    end_s: f64,
    bytes: f64,
    ns: f64,
}

impl Sums {
    fn and(self, later: &Self) -> Self {
        let (rounds, bytes, ns) = (self.rounds + later.rounds, self.bytes + later.bytes, self.ns + later.ns);
        Self { rounds, end_s: later.end_s, bytes, ns }
    }

    fn rate(&self) -> Option<f64> {
        (self.ns > 0.0).then(|| self.bytes / self.ns)
    }
}

impl Meter {
    pub fn add(&mut self, end_s: f64, bytes: u64, ns: u64) {
        let round = Sums { rounds: 1, end_s, bytes: bytes as f64, ns: ns as f64 };
        if self.first.is_none() {
            self.first = Some(round);
        } else if let Some(open) = self.windows.last_mut().filter(|last| last.rounds < 1 << self.merges) {
            *open = open.and(&round);
        } else {
            if self.windows.len() == MAX_WINDOWS {
                self.windows = self.windows.chunks(2).map(|pair| pair[0].and(&pair[1])).collect();
                self.merges += 1;
            }
            self.windows.push(round);
        }
    }

    pub fn rounds(&self) -> u64 {
        self.first.iter().chain(&self.windows).map(|sums| sums.rounds).sum()
    }

    pub fn bandwidth(&self) -> Bandwidth {
        let windows = if self.windows.is_empty() { self.first.as_slice() } else { &self.windows };
        let quarter = if windows.len() < DRIFT_WINDOWS { 0 } else { windows.len() / 4 };
        let [first, last] = [&windows[..quarter], &windows[windows.len() - quarter..]]
            .map(|windows| median(&mut Vec::from_iter(windows.iter().filter_map(Sums::rate))));
        let window = |sums: &Sums| Window { rounds: sums.rounds, end_s: sums.end_s, gb_per_s: sums.rate() };
        Bandwidth {
            gb_per_s: windows.iter().fold(Sums::default(), Sums::and).rate(),
            first_gb_per_s: first,
            last_gb_per_s: last,
            drift: first.zip(last).map(|(first, last)| last / first - 1.0),
            windows: windows.iter().map(window).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn metered(rounds: u64, ns: impl Fn(u64) -> u64) -> Meter {
        let mut meter = Meter::default();
        (0..rounds).for_each(|round| meter.add(round as f64, 1000, ns(round)));
        meter
    }

    #[test]
    fn a_slowdown_shows_as_drift_in_few_windows() {
        let meter = metered(100_000, |round| if round < 50_000 { 100 } else { 125 });
        let Bandwidth { first_gb_per_s, last_gb_per_s, drift, windows, .. } = meter.bandwidth();
        assert_eq!((meter.rounds(), first_gb_per_s, last_gb_per_s), (100_000, Some(10.0), Some(8.0)));
        assert!((drift.unwrap() + 0.2).abs() < 1e-9);
        assert!((MAX_WINDOWS / 2..=MAX_WINDOWS).contains(&windows.len()));
        assert_eq!(windows.iter().map(|window| window.rounds).sum::<u64>(), 99_999);
    }

    #[test]
    fn neither_the_first_round_nor_one_stall_is_drift() {
        let bandwidth = metered(1000, |round| if round == 0 || round == 990 { 1_000_000 } else { 100 }).bandwidth();
        assert_eq!((bandwidth.drift, bandwidth.windows[0].gb_per_s), (Some(0.0), Some(10.0)));
    }

    #[test]
    fn a_short_soak_has_a_rate_and_no_drift() {
        let bandwidth = metered(1, |_| 100).bandwidth();
        assert_eq!((bandwidth.gb_per_s, bandwidth.drift), (Some(10.0), None));
    }
}
