//! What the trials so far say of each host and link.
//!
//! Noise only ever adds time. So one fast trial clears a pair and both its hosts, while it takes several slow ones, in
//! more than one launch, to name anybody.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Evidence, Pair, Reading, Search, Trial};
use crate::quantile::{median, quantile};

/// What it takes to be named for slowness. With fewer, times that double at random get a host named now and then.
const SLOW_TRIALS: usize = 6;
const SLOW_LAUNCHES: usize = 3;
/// Each hang costs the hang timeout, and is no matter of noise.
const BROKEN_LAUNCHES: usize = 2;
/// A slow trial must also take this many times the 90th percentile of the fast pairs' trials. Where times scatter, as
/// between the time slices of a shared GPU, that is more than the factor asks.
const ABOVE_NOISE: f64 = 1.2;
/// More slow links between good hosts than this, if they are also a third of all, are a tier of the network.
const FEW_LINKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Fast,
    /// Slower than is typical, in a launch or on a cluster whose fast pairs were at times as slow.
    Unclear,
    Slow,
    Hung,
    Failed,
}

impl Mark {
    pub(super) fn is_broken(self) -> bool {
        matches!(self, Self::Hung | Self::Failed)
    }

    fn is_against(self) -> bool {
        self.is_broken() || self == Self::Slow
    }
}

/// The links between good hosts that are slower than the rest, and too many to be faults.
#[derive(Clone, Copy)]
pub(super) struct Tier {
    pub links: usize,
    pub seconds: f64,
}

/// Trials are given by their places in the evidence.
pub(super) struct Standing<'a> {
    pub trials: &'a [Trial],
    pub by_pair: BTreeMap<Pair, Vec<usize>>,
    pub by_host: Vec<Vec<usize>>,
    /// The median seconds of the fastest pairs' trials.
    pub typical: Option<f64>,
    pub tier: Option<Tier>,
    /// By trial.
    pub marks: Vec<Mark>,
    /// By host: whether it has had a fast trial.
    pub is_good: Vec<bool>,
    /// The hosts that cannot take part, and why.
    pub absent: BTreeMap<usize, &'a str>,
    /// The absent ones too.
    pub named: BTreeSet<usize>,
}

impl<'a> Standing<'a> {
    pub fn new(&Search { hosts, factor, .. }: &Search, evidence: &'a Evidence) -> Self {
        let (mut by_pair, mut by_host) = (BTreeMap::<_, Vec<_>>::new(), vec![Vec::new(); hosts]);
        for (index, trial) in evidence.trials.iter().enumerate() {
            by_pair.entry(trial.pair).or_default().push(index);
            trial.pair.iter().for_each(|&host| by_host[host].push(index));
        }
        let mut this = Self {
            trials: &evidence.trials,
            by_pair,
            by_host,
            typical: None,
            tier: None,
            marks: Vec::new(),
            is_good: Vec::new(),
            absent: evidence.absent(),
            named: BTreeSet::new(),
        };
        this.mark(factor);
        this.tier = this.find_tier();
        if this.tier.is_some() {
            this.mark(factor);
        }
        this.named = (0..hosts).filter(|&host| this.absent.contains_key(&host) || this.is_to_blame(host)).collect();
        this
    }

    /// Whether neither host has been named.
    pub fn is_in(&self, pair: Pair) -> bool {
        pair.iter().all(|host| !self.named.contains(host))
    }

    pub fn has(&self, trials: &[usize], is: impl Fn(Mark) -> bool) -> bool {
        trials.iter().any(|&trial| is(self.marks[trial]))
    }

    pub fn is_fast(&self, trials: &[usize]) -> bool {
        self.has(trials, |mark| mark == Mark::Fast)
    }

    pub fn seconds(&self, trials: &[usize]) -> impl Iterator<Item = f64> {
        trials
            .iter()
            .filter_map(|&it| if let Reading::Timed(time) = self.trials[it].reading { Some(time) } else { None })
    }

    pub fn partner(&self, host: usize, trial: usize) -> usize {
        let [low, high] = self.trials[trial].pair;
        if low == host { high } else { low }
    }

    /// A host's trials whose partners are good.
    pub fn with_good_partners(&self, host: usize) -> Vec<usize> {
        self.by_host[host].iter().copied().filter(|&trial| self.is_good[self.partner(host, trial)]).collect()
    }

    /// The hosts that have been tried, and are neither good nor named.
    pub fn suspect_hosts(&self) -> impl Iterator<Item = usize> {
        let is_open = |host: &usize| !self.is_good[*host] && !self.named.contains(host);
        (0..self.by_host.len()).filter(is_open).filter(|&host| !self.by_host[host].is_empty())
    }

    /// The pairs that were never fast, and for which neither host can be blamed. Some are proved, and others not yet.
    pub fn doubtful_links(&self) -> impl Iterator<Item = (Pair, &[usize])> {
        let are_alone = self.by_host.len() - self.absent.len() == 2;
        let links = self.by_pair.iter().map(|(&pair, trials)| (pair, &trials[..]));
        links.filter(move |&(pair, trials)| {
            // With no other pair to go by, an error is more likely the set-up's.
            let is_own = self.are_good(pair) || (are_alone && self.has(trials, |mark| mark == Mark::Hung));
            is_own && self.is_in(pair) && !self.is_fast(trials)
        })
    }

    pub fn is_proved(&self, trials: &[usize]) -> bool {
        let launches = |is: fn(Mark) -> bool| {
            Vec::from_iter(trials.iter().filter(|&&it| is(self.marks[it])).map(|&it| self.trials[it].launch))
        };
        let (broken, against) = (launches(Mark::is_broken), launches(Mark::is_against));
        let distinct = |launches: &[usize]| launches.chunk_by(usize::eq).count();
        distinct(&broken) >= BROKEN_LAUNCHES || (against.len() >= SLOW_TRIALS && distinct(&against) >= SLOW_LAUNCHES)
    }

    fn are_good(&self, pair: Pair) -> bool {
        pair.iter().all(|&host| self.is_good[host])
    }

    /// With one partner only, it could be their link.
    fn is_to_blame(&self, host: usize) -> bool {
        let mut trials = self.with_good_partners(host);
        trials.retain(|&trial| self.marks[trial].is_against());
        let partners = BTreeSet::from_iter(trials.iter().map(|&trial| self.partner(host, trial)));
        !self.is_good[host] && partners.len() > 1 && self.is_proved(&trials)
    }

    fn best(&self, trials: &[usize]) -> Option<f64> {
        self.seconds(trials).min_by(f64::total_cmp)
    }

    /// The trials of the pairs that set the standard: those whose best time is near that of the best quarter of the
    /// hosts. If such a time was luck, the pair's later trials as a control show it.
    fn standard(&self, factor: f64) -> Vec<usize> {
        let mut bests = Vec::from_iter(self.by_host.iter().filter_map(|trials| self.best(trials)));
        bests.sort_by(f64::total_cmp);
        let limit = bests.get(bests.len().saturating_sub(1) / 4).map_or(0.0, |best| best * factor);
        let pairs = self.by_pair.values().filter(|trials| self.best(trials).is_some_and(|best| best <= limit));
        pairs.flatten().copied().collect()
    }

    fn mark(&mut self, factor: f64) {
        let standard = self.standard(factor);
        let mut times = Vec::from_iter(self.seconds(&standard));
        self.typical = median(&mut times);
        let typical = self.typical.unwrap_or(0.0);
        let scale = self.tier.map_or(1.0, |tier| tier.seconds / typical);
        let noise = quantile(&mut times, 0.9).unwrap_or(0.0) * ABOVE_NOISE;
        let mut controls = BTreeMap::<_, Vec<_>>::new();
        standard.iter().for_each(|&it| controls.entry(self.trials[it].launch).or_default().extend(self.seconds(&[it])));
        let limit = |(launch, mut times): (usize, Vec<f64>)| Some((launch, median(&mut times)? * factor));
        let limits = BTreeMap::from_iter(controls.into_iter().filter_map(limit));
        let mark = |trial: &Trial| match trial.reading {
            Reading::Hung => Mark::Hung,
            Reading::Failed(_) => Mark::Failed,
            Reading::Timed(time) if time <= typical * factor * scale => Mark::Fast,
            Reading::Timed(time) if limits.get(&trial.launch).is_some_and(|it| time > it.max(noise) * scale) => {
                Mark::Slow
            }
            Reading::Timed(_) => Mark::Unclear,
        };
        self.marks = self.trials.iter().map(mark).collect();
        self.is_good = self.by_host.iter().map(|trials| self.is_fast(trials)).collect();
    }

    fn find_tier(&self) -> Option<Tier> {
        let among_good = Vec::from_iter(self.by_pair.iter().filter(|(pair, _)| self.are_good(**pair)));
        let slow = among_good.iter().filter(|(_, trials)| !self.is_fast(trials));
        let mut times = Vec::from_iter(slow.filter_map(|(_, trials)| self.best(trials)));
        let links = times.len();
        let seconds = median(&mut times).filter(|_| links > FEW_LINKS && links * 3 > among_good.len())?;
        Some(Tier { links, seconds })
    }
}
