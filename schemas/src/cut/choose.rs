//! Picks each rank's point.
//!
//! Moving one rank on raises thresholds, which moves others on. The earliest points that suit a rule are found by doing
//! that until no rank moves. For some jobs that would be only at their end, so each rule has a budget.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::ledger::{self, RankCut};
use super::review::flaws;
use super::scan::{Item, Kind, Scan, Sequence};
use crate::{EndState, StepSource, Trace};

/// The most steps, and the most rounds of moves, that are spent on one rule.
const MOST_STEPS: u64 = 8;
const MOST_ROUNDS: usize = 512;

#[derive(Clone, Copy)]
struct Rule {
    /// Whether a rank that has step marks must be at one, and whether all must be at the same.
    at_mark: bool,
    same_step: bool,
    allows_holes: bool,
}

/// The best first.
const RULES: [Rule; 4] = [
    Rule { at_mark: true, same_step: true, allows_holes: false },
    Rule { at_mark: true, same_step: false, allows_holes: false },
    Rule { at_mark: true, same_step: false, allows_holes: true },
    Rule { at_mark: false, same_step: false, allows_holes: false },
];

/// A rank on its way to its point.
pub(super) struct Walker<'a> {
    pub scan: Scan<'a>,
    /// The point, as an index of the scan's items.
    pub at: usize,
    /// The steps at the point, as in the scan's totals.
    pub steps: (u64, [u64; StepSource::RATINGS]),
    /// By queue: how many ops lie before the point, and the threshold.
    passed: Vec<u64>,
    thresholds: Vec<u64>,
}

pub(super) fn points<'a>(trace: &Trace, scans: Vec<Scan<'a>>) -> (Vec<Walker<'a>>, Vec<RankCut>) {
    let walker = |scan| Walker { scan, at: 0, steps: Default::default(), passed: Vec::new(), thresholds: Vec::new() };
    let mut walkers: Vec<_> = scans.into_iter().map(walker).collect();
    let rewind = |walkers: &mut [Walker<'_>]| {
        let mut thresholds = Thresholds::default();
        walkers.iter_mut().for_each(Walker::rewind);
        thresholds.raise(trace, walkers);
        thresholds
    };
    let settle = |walkers: &mut [Walker<'_>]| walkers.par_iter_mut().map(ledger::settle).collect::<Vec<_>>();

    // These points lose no op that all ranks have.
    rewind(&mut walkers);
    walkers.par_iter_mut().for_each(Walker::forget_what_is_dropped);
    rewind(&mut walkers);
    let earliest = settle(&mut walkers);
    let most_flaws = flaws(&earliest);
    for rule in RULES {
        if rewind(&mut walkers).follow(trace, &mut walkers, rule) && leaves_enough(&mut walkers) {
            let cuts = settle(&mut walkers);
            // No fault is given up for a neater start.
            if flaws(&cuts) <= most_flaws {
                return (walkers, cuts);
            }
        }
    }
    rewind(&mut walkers);
    (walkers, earliest)
}

/// Whether the ranks have at least as much after their points as they passed on the way there.
fn leaves_enough(walkers: &mut [Walker<'_>]) -> bool {
    let spare = |Walker { scan, at, .. }: &mut Walker<'_>| {
        scan.item(2 * *at);
        scan.items.len() as i64 - 2 * *at as i64
    };
    walkers.par_iter_mut().map(spare).sum::<i64>() >= 0
}

#[derive(Default)]
struct Thresholds(FxHashMap<Sequence, u64>);

impl Thresholds {
    /// Raises them to the ranks' points, and tells the ranks.
    fn raise(&mut self, trace: &Trace, walkers: &mut [Walker<'_>]) {
        let mut raised = FxHashMap::default();
        for walker in &*walkers {
            for (queue, &passed) in walker.scan.queues.iter().zip(&walker.passed) {
                let threshold = self.0.entry(queue.sequence).or_default();
                if passed > *threshold {
                    *threshold = passed;
                    raised.insert(queue.sequence, passed);
                }
            }
        }
        for (sequence, threshold) in raised {
            let members = trace.group(sequence.pg_id).map_or(&[][..], |group| &group.ranks);
            let ranks = sequence.channel.as_ref().map_or(members, |(ends, _)| ends);
            for (end, rank) in ranks.iter().enumerate() {
                let Some(walker) = walkers.get_mut(rank.index()) else { continue };
                let queue = walker.scan.queue(sequence, sequence.channel.is_some() && end == 1);
                walker.thresholds.resize(walker.thresholds.len().max(queue + 1), 0);
                walker.thresholds[queue] = threshold;
            }
        }
    }

    /// Moves the ranks until all suit the rule, and says whether that came about.
    fn follow(&mut self, trace: &Trace, walkers: &mut [Walker<'_>], rule: Rule) -> bool {
        let progress = |walkers: &[Walker<'_>]| walkers.iter().map(|walker| walker.at).sum::<usize>();
        for _ in 0..MOST_ROUNDS {
            let (before, latest) = (progress(walkers), walkers.iter().map(Walker::step).max());
            let step = latest.filter(|_| rule.same_step).unwrap_or(0);
            if !walkers.par_iter_mut().all(|walker| walker.follow(rule, step)) {
                return false;
            } else if progress(walkers) == before {
                return true;
            }
            self.raise(trace, walkers);
        }
        false
    }
}

impl Walker<'_> {
    fn rewind(&mut self) {
        (self.at, self.steps) = (0, self.scan.origin.steps);
        self.thresholds.clear();
        self.passed = vec![0; self.scan.queues.len()];
        for (&(_, queue), &(count, ..)) in self.scan.lanes.iter().zip(&self.scan.origin.lanes) {
            self.passed[queue] = self.passed[queue].saturating_add(count);
        }
    }

    pub fn threshold(&self, queue: usize) -> u64 {
        self.thresholds.get(queue).copied().unwrap_or(0)
    }

    /// Whether an op lies below its threshold. `None` for an item that is in no sequence.
    pub fn is_dropped(&self, item: Item) -> Option<bool> {
        let Kind::Op { lane, ordinal, .. } = item.kind else { return None };
        Some(ordinal < self.threshold(self.scan.lanes[lane as usize].1))
    }

    /// How many ops after the point lie below their thresholds, or would if the rank had issued them.
    pub fn owed(&self) -> u64 {
        let passed = self.passed.iter().chain(std::iter::repeat(&0));
        self.thresholds
            .iter()
            .zip(passed)
            .map(|(most, &passed)| most.saturating_sub(passed))
            .fold(0, u64::saturating_add)
    }

    pub fn step(&self) -> u64 {
        self.scan.step_at(self.steps)
    }

    pub fn is_at_mark(&mut self) -> bool {
        let kind = self.scan.item(self.at).map(|item| item.kind);
        matches!(kind, Some(Kind::Mark { source, .. }) if Some(source) == self.scan.facts.step_source)
    }

    /// Where the next op, batch or launch ends, if all of it is dropped.
    fn end_of_next_if_dropped(&mut self, from: usize) -> Option<usize> {
        let (mut end, mut has_op) = (from, false);
        while let Some(item) = self.scan.item(end).filter(|item| !has_op || item.is_joined) {
            match self.is_dropped(item) {
                Some(false) => return None,
                dropped => has_op |= dropped.is_some(),
            }
            end += 1;
        }
        has_op.then_some(end)
    }

    fn forget_what_is_dropped(&mut self) {
        /// A rank may have days more than the others, which must not pile up.
        const MOST_ITEMS: usize = 1 << 14;
        let mut at = 0;
        while self.owed() > 0
            && let Some(end) = self.end_of_next_if_dropped(at)
        {
            at = end;
            if at >= MOST_ITEMS && at >= self.scan.items.len() / 2 {
                self.scan.forget(std::mem::take(&mut at));
            }
        }
        self.scan.forget(at);
    }

    /// Moves on until the point suits the rule and is in no step before `step`. False if that is too far.
    fn follow(&mut self, rule: Rule, step: u64) -> bool {
        if self.scan.item(0).is_none() {
            return true;
        }
        let (mut owed, first_step) = (self.owed(), self.scan.step_at(self.scan.origin.steps));
        while let Some(item) = self.scan.item(self.at) {
            let is_beginning = self.at == 0 && self.scan.origin.is_beginning();
            let wants_mark = rule.at_mark && self.scan.has_steps();
            let suits = !item.is_joined
                && (!wants_mark || (self.step() >= step && (is_beginning || self.is_at_mark())))
                && (owed == 0 || (rule.allows_holes && self.end_of_next_if_dropped(self.at).is_none()));
            if suits {
                return true;
            } else if self.step().saturating_sub(first_step) > MOST_STEPS {
                return false;
            }
            owed -= u64::from(owed > 0 && self.is_dropped(item) == Some(true));
            self.pass(item);
        }
        // What a rank did last is what a diagnosis is about.
        owed == 0 && self.scan.facts.end.state == EndState::Finished
    }

    fn pass(&mut self, item: Item) {
        self.at += 1;
        match item.kind {
            Kind::Op { lane, ordinal, .. } => {
                let queue = self.scan.lanes[lane as usize].1;
                self.passed.resize(self.passed.len().max(queue + 1), 0);
                self.passed[queue] = self.passed[queue].max(ordinal.saturating_add(1));
            }
            Kind::Mark { source, ends_step } => self.steps.1[usize::from(source)] += u64::from(ends_step),
            Kind::Loose | Kind::Launch => {}
        }
    }
}
