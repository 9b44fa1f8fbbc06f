//! The search of `replay --find-slow`, as pure functions of what has been measured.
//!
//! A *trial* times a sample of the job's ops on two hosts. A *round* is a set of trials with no host in common, which run
//! side by side, and a *launch* runs several rounds in one set of processes. [`Search::next`] gives the next launch for
//! the [`Evidence`] so far, and [`Report::new`] says what it all comes to.
//!
//! The search screens, and then confirms. Screening follows a fixed schedule of about log N rounds. A host that was fast
//! in some trial is *good*. Any other is a suspect, and runs again with good partners. A pair of good hosts that was
//! never fast is a suspect link, and runs again too. Pairs that were fast run beside the suspects as controls, so that a
//! busy spell of the whole cluster counts against nobody.

mod confirm;
mod report;
mod schedule;
mod standing;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use report::{Culprit, Fault, Report, SampleOp, Scope, Setup, TrialRow, Verdict};
pub use standing::Mark;
use standing::Standing;

/// Two hosts by their numbers, the lower first.
pub type Pair = [usize; 2];
/// Pairs with no host in common.
pub type Round = Vec<Pair>;

/// Each round of a launch costs its ranks communicators, which stay until the launch ends.
const ROUNDS_PER_LAUNCH: usize = 8;
/// How many launches a search may have beyond one for each round of its schedule.
const SPARE_LAUNCHES: usize = 16;
/// If no trial completes in this many launches, the fault is everybody's. Three hosts need three to get past one.
const FRUITLESS_LAUNCHES: usize = 3;

pub fn pair(a: usize, b: usize) -> Pair {
    [a.min(b), a.max(b)]
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    /// The seconds that the sample took.
    Timed(f64),
    Hung,
    Failed(String),
}

#[derive(Clone, Debug)]
pub struct Trial {
    pub launch: usize,
    /// Over all launches, from 1.
    pub round: usize,
    pub pair: Pair,
    pub reading: Reading,
}

/// A host that could not take part in a launch.
#[derive(Clone, Debug)]
pub struct Absence {
    pub host: usize,
    pub reason: String,
    /// Whether it cannot be tried again.
    pub is_final: bool,
}

#[derive(Default)]
pub struct Evidence {
    pub trials: Vec<Trial>,
    pub absences: Vec<Absence>,
    pub launches: usize,
    pub rounds: usize,
}

impl Evidence {
    /// Adds a launch. Its rounds leave out the pairs that never got their turn, as after a hang.
    pub fn add(&mut self, rounds: Vec<Vec<(Pair, Reading)>>, absences: Vec<Absence>) {
        for readings in rounds.into_iter().filter(|readings| !readings.is_empty()) {
            self.rounds += 1;
            let (launch, round) = (self.launches, self.rounds);
            self.trials.extend(readings.into_iter().map(|(pair, reading)| Trial { launch, round, pair, reading }));
        }
        self.absences.extend(absences);
        self.launches += 1;
    }

    /// The hosts that cannot take part, and why. One that fails to start gets a second chance.
    pub fn absent(&self) -> BTreeMap<usize, &str> {
        let mut missed = BTreeSet::new();
        let absent = self.absences.iter().filter(|absence| absence.is_final || !missed.insert(absence.host));
        absent.map(|absence| (absence.host, absence.reason.as_str())).collect()
    }
}

pub struct Search {
    hosts: usize,
    /// How many times the typical time a trial must take to be slow.
    factor: f64,
    schedule: Vec<Round>,
}

impl Search {
    /// `used` has the links that the job used, which come first where there are too many to try all.
    pub fn new(hosts: usize, factor: f64, used: &[Pair], all_links: bool) -> Self {
        Self { hosts, factor, schedule: schedule::screening(hosts, used, all_links) }
    }

    /// The rounds of the next launch, or none if the search is over.
    pub fn next(&self, evidence: &Evidence) -> Vec<Round> {
        let standing = Standing::new(self, evidence);
        let fruitful = evidence.trials.chunk_by(|a, b| a.launch == b.launch).count();
        let is_hopeless = standing.typical.is_none() && fruitful >= FRUITLESS_LAUNCHES;
        if is_hopeless || evidence.launches >= self.schedule.len() + SPARE_LAUNCHES {
            return Vec::new();
        }
        // A host that hangs holds up all who wait for it, so it is settled before the screening goes on.
        let stages: [&dyn Fn() -> Vec<Round>; 3] =
            [&|| confirm::of_hangs(&standing), &|| self.unscreened(&standing), &|| confirm::of_slowness(&standing)];
        stages.into_iter().map(|stage| stage()).find(|rounds| !rounds.is_empty()).unwrap_or_default()
    }

    fn unscreened(&self, standing: &Standing<'_>) -> Vec<Round> {
        let is_due = |pair: &Pair| !standing.by_pair.contains_key(pair) && standing.is_in(*pair);
        let rounds = self.schedule.iter().map(|round| Round::from_iter(round.iter().copied().filter(is_due)));
        rounds.filter(|round| !round.is_empty()).take(ROUNDS_PER_LAUNCH).collect()
    }
}
