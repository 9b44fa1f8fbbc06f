//! Delays that change, from round to round, which rank comes to an op first and by how much.

use commtrace_model::LaunchId;

use super::{Draw, Soak};
use crate::data::mix;
use crate::script::Script;

/// How many of a rank's launches are delayed in a round, on average, so that a long trace still runs at speed.
const DELAYS: u64 = 8;
/// The shortest delay is the longest one, halved this many times.
const HALVINGS: f64 = 10.0;

/// In ns. A host that runs far ahead of its device shifts nothing by pausing, so half of them are on the op's stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Delay {
    Host(u64),
    Queue(u64),
}

/// One rank's delays in one round.
#[derive(Clone, Copy)]
pub(crate) struct Jitter {
    seed: u64,
    /// One in so many launches is delayed.
    odds: u64,
    longest_ns: f64,
}

impl Jitter {
    pub fn new(soak: &Soak, round: u32, script: &Script) -> Self {
        let seed = mix([soak.seed_of(soak.number(round)), Draw::Jitter as u64, script.program.rank.0.into()]);
        Self { seed, odds: (script.launches.len() as u64 / DELAYS).max(4), longest_ns: soak.jitter.as_nanos() as f64 }
    }

    /// Lengths are spread evenly over the orders of magnitude, since a race's window may be of any.
    pub fn before(&self, launch: LaunchId) -> Option<Delay> {
        let draw = |what| mix([self.seed, launch.0.into(), what]);
        if !draw(0).is_multiple_of(self.odds) {
            return None;
        }
        let ns = (self.longest_ns / (HALVINGS * draw(1) as f64 / u64::MAX as f64).exp2()) as u64;
        (ns > 0).then(|| if draw(2).is_multiple_of(2) { Delay::Host(ns) } else { Delay::Queue(ns) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_reach_from_a_thousandth_of_the_longest_to_the_longest() {
        let jitter = Jitter { seed: 7, odds: 4, longest_ns: 1_024_000.0 };
        let delays = (0..8000).filter_map(|launch| jitter.before(LaunchId::new(launch)));
        let mut lengths = Vec::from_iter(delays.map(|(Delay::Host(ns) | Delay::Queue(ns))| ns));
        lengths.sort_unstable();
        assert!((1800..2200).contains(&lengths.len()), "{}", lengths.len());
        let [shortest, median, longest] = [0, lengths.len() / 2, lengths.len() - 1].map(|at| lengths[at]);
        assert!((1000..1100).contains(&shortest), "{shortest}");
        assert!((24_000..42_000).contains(&median), "{median}");
        assert!((950_000..=1_024_000).contains(&longest), "{longest}");
    }
}
