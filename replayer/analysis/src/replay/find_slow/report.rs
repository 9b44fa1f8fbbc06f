//! What came of a search. Its fields are the JSON of `replay --find-slow`.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{Dtype, OpKind};
use serde::Serialize;

use super::standing::{Mark, Standing};
use super::{Evidence, Pair, Reading, Search};
use crate::quantile::median;

/// The most links that are listed as not tried. `trials` always has those that were.
const LISTED: usize = 100;

/// What the trials ran, and where.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Setup {
    pub backend: String,
    /// By their numbers.
    pub hosts: Vec<String>,
    pub ranks_per_host: usize,
    pub shared_gpus: bool,
    pub sample: Vec<SampleOp>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SampleOp {
    pub kind: OpKind,
    pub dtype: Dtype,
    pub bytes: u64,
    pub count: usize,
    pub scope: Scope,
}

/// Which of a pair's ranks run an op together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    All,
    /// Each rank with the one at its place on the other host.
    Rail,
    /// Each host's among themselves.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Named,
    Alike,
    /// Nobody is named, and not all are cleared.
    Unsettled,
    /// One pair has no other to be compared with.
    TooFew,
    /// No trial completed.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Slow,
    Hung,
    Failed,
    /// It could not start, or stopped answering.
    Absent,
}

/// A host or a link, with the trials that speak against it.
#[derive(Debug, Serialize)]
pub struct Culprit {
    /// One for a host, and two for a link.
    pub hosts: Vec<String>,
    pub fault: Fault,
    pub trials: usize,
    /// A host's.
    pub partners: Vec<String>,
    pub median_ms: Option<f64>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct TrialRow {
    pub round: usize,
    pub hosts: [String; 2],
    pub result: Mark,
    pub ms: Option<f64>,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub slow_hosts: Vec<String>,
    pub slow_links: Vec<[String; 2]>,
    /// The slow hosts, and an end of each slow link.
    pub exclude: Vec<String>,
    pub named: Vec<Culprit>,
    /// Neither named nor cleared.
    pub unsettled: Vec<Culprit>,
    /// The links that hung or failed, and were fast at another time.
    pub intermittent: Vec<Culprit>,
    #[serde(flatten)]
    pub setup: Setup,
    pub factor: f64,
    pub typical_ms: Option<f64>,
    /// How many links form a slower tier of the network, and their typical time.
    pub tier_links: usize,
    pub tier_ms: Option<f64>,
    pub rounds: usize,
    /// These three leave out the links of slow hosts.
    pub links: usize,
    pub links_tried: usize,
    /// Null if there are more than 100.
    pub links_not_tried: Option<Vec<[String; 2]>>,
    pub trials: Vec<TrialRow>,
}

impl Report {
    pub fn new(search: &Search, evidence: &Evidence, setup: Setup) -> Self {
        let standing = Standing::new(search, evidence);
        let name = |host: usize| setup.hosts[host].clone();
        let of_link = |pair: Pair, trials: &[usize]| culprit(&standing, pair.map(name).into(), trials);
        let of_host = |host: usize| {
            let with_good = Some(standing.with_good_partners(host)).filter(|trials| !trials.is_empty());
            let trials = with_good.unwrap_or_else(|| standing.by_host[host].clone());
            let partners = BTreeSet::from_iter(trials.iter().map(|&trial| standing.partner(host, trial)));
            let found = culprit(&standing, vec![name(host)], &trials);
            match standing.absent.get(&host) {
                Some(&why) => Culprit { fault: Fault::Absent, error: Some(why.to_owned()), ..found },
                None => Culprit { partners: partners.into_iter().map(name).collect(), ..found },
            }
        };
        let (proved, open): (Vec<_>, Vec<_>) = standing.doubtful_links().partition(|it| standing.is_proved(it.1));
        let slow_links = Vec::from_iter(proved.iter().map(|&(pair, _)| pair));
        let named = standing.named.iter().map(|&host| of_host(host));
        let named = Vec::from_iter(named.chain(proved.iter().map(|&(pair, trials)| of_link(pair, trials))));
        let ends = BTreeSet::from_iter(slow_links.iter().flatten());
        let unsettled = standing.suspect_hosts().filter(|host| !ends.contains(host)).map(of_host);
        let unsettled = Vec::from_iter(unsettled.chain(open.iter().map(|&(pair, trials)| of_link(pair, trials))));
        let intermittent = standing.by_pair.iter().filter(|(_, it)| standing.is_fast(it));
        let intermittent = intermittent.filter(|(_, trials)| standing.has(trials, Mark::is_broken));

        let rest = Vec::from_iter((0..search.hosts).filter(|host| !standing.named.contains(host)));
        let links = rest.len() * rest.len().saturating_sub(1) / 2;
        let links_tried = standing.by_pair.keys().filter(|&&pair| standing.is_in(pair)).count();
        let all =
            (0..rest.len()).flat_map(|high| (0..high).map(move |low| [low, high])).map(|it| it.map(|at| rest[at]));
        let not_tried = all.filter(|pair| !standing.by_pair.contains_key(pair)).map(|pair| pair.map(name));
        let row = |(index, trial): (usize, &super::Trial)| TrialRow {
            round: trial.round,
            hosts: trial.pair.map(name),
            result: standing.marks[index],
            ms: standing.seconds(&[index]).next().map(ms),
            error: error_of(&standing, &[index]),
        };
        Self {
            verdict: match standing.typical {
                _ if !named.is_empty() => Verdict::Named,
                None => Verdict::Failed,
                _ if !unsettled.is_empty() || standing.by_host.iter().any(Vec::is_empty) => Verdict::Unsettled,
                _ if search.hosts == 2 => Verdict::TooFew,
                _ => Verdict::Alike,
            },
            slow_hosts: standing.named.iter().copied().map(name).collect(),
            slow_links: slow_links.iter().map(|pair| pair.map(name)).collect(),
            exclude: standing.named.union(&cover(slow_links)).copied().map(name).collect(),
            named,
            unsettled,
            intermittent: intermittent.map(|(&pair, trials)| of_link(pair, trials)).collect(),
            factor: search.factor,
            typical_ms: standing.typical.map(ms),
            tier_links: standing.tier.map_or(0, |tier| tier.links),
            tier_ms: standing.tier.map(|tier| ms(tier.seconds)),
            rounds: evidence.rounds,
            links,
            links_tried,
            links_not_tried: (links - links_tried <= LISTED).then(|| not_tried.collect()),
            trials: evidence.trials.iter().enumerate().map(row).collect(),
            setup,
        }
    }
}

fn ms(seconds: f64) -> f64 {
    seconds * 1e3
}

fn error_of(standing: &Standing<'_>, trials: &[usize]) -> Option<String> {
    trials.iter().find_map(|&trial| match &standing.trials[trial].reading {
        Reading::Failed(error) => Some(error.clone()),
        _ => None,
    })
}

fn culprit(standing: &Standing<'_>, hosts: Vec<String>, trials: &[usize]) -> Culprit {
    let (error, has_hung) = (error_of(standing, trials), standing.has(trials, |mark| mark == Mark::Hung));
    let fault = match &error {
        _ if has_hung => Fault::Hung,
        Some(_) => Fault::Failed,
        None => Fault::Slow,
    };
    let median_ms = median(&mut Vec::from_iter(standing.seconds(trials))).map(ms);
    Culprit { hosts, fault, trials: trials.len(), partners: Vec::new(), median_ms, error }
}

/// Few hosts without which none of the links is left: again and again, the one with the most.
fn cover(mut links: Vec<Pair>) -> BTreeSet<usize> {
    let next = || {
        let mut counts = BTreeMap::<_, usize>::new();
        links.iter().flatten().for_each(|&host| *counts.entry(host).or_default() += 1);
        let (host, _) = counts.into_iter().max_by_key(|&(_, count)| count)?;
        links.retain(|link| !link.contains(&host));
        Some(host)
    };
    std::iter::from_fn(next).collect()
}
