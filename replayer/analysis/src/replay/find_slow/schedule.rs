//! Which links are screened, and in which rounds.

use rustc_hash::FxHashSet;

use super::{Pair, Round, pair};

/// Up to so many hosts, trying every link takes hardly more rounds than trying some.
const FEW_HOSTS: usize = 8;

/// Rounds that are being filled.
pub(super) struct Rounds {
    pub rounds: Vec<Round>,
    /// A round and a host.
    taken: FxHashSet<(usize, usize)>,
}

impl Rounds {
    pub fn new(count: usize) -> Self {
        Self { rounds: vec![Round::new(); count], taken: FxHashSet::default() }
    }

    pub fn is_free(&self, round: usize, host: usize) -> bool {
        !self.taken.contains(&(round, host))
    }

    /// Says whether both hosts were free in that round.
    pub fn put(&mut self, round: usize, pair: Pair) -> bool {
        let fits = pair.iter().all(|&host| self.is_free(round, host));
        if fits {
            self.taken.extend(pair.map(|host| (round, host)));
            self.rounds[round].push(pair);
        }
        fits
    }

    /// Puts a pair in the first round that has room, if any has.
    pub fn put_first(&mut self, pair: Pair) {
        (0..self.rounds.len()).any(|round| self.put(round, pair));
    }

    pub fn finish(self) -> Vec<Round> {
        self.rounds.into_iter().filter(|round| !round.is_empty()).collect()
    }
}

/// All links, or else those that fit into log2(N) + 2 rounds: each host's with its neighbours, those in `used`, and
/// those between hosts that are a power of two apart, as in NCCL's trees.
pub(super) fn screening(hosts: usize, used: &[Pair], all_links: bool) -> Vec<Round> {
    if all_links || hosts <= FEW_HOSTS {
        return round_robin(hosts);
    }
    let bits = hosts.next_power_of_two().ilog2();
    let ring = (0..hosts).map(|host| pair(host, (host + 1) % hosts));
    let apart = (1..bits).flat_map(|bit| (0..hosts).map(move |host| [host, host ^ (1 << bit)]));
    let apart = apart.filter(|&[low, high]| low < high && high < hosts);
    let (mut rounds, mut seen) = (Rounds::new(bits as usize + 2), FxHashSet::default());
    ring.chain(used.iter().copied()).chain(apart).filter(|&it| seen.insert(it)).for_each(|it| rounds.put_first(it));
    rounds.finish()
}

/// A tournament's: the last seat stays, and the others turn. With an odd number of hosts that seat is empty.
fn round_robin(hosts: usize) -> Vec<Round> {
    let turning = hosts.next_multiple_of(2).saturating_sub(1);
    let round = |round: usize| {
        let others = (1..=turning / 2).map(|step| pair((round + step) % turning, (round + turning - step) % turning));
        [[round, turning]].into_iter().chain(others).filter(|&[_, high]| high < hosts).collect()
    };
    (0..turning).map(round).collect()
}
