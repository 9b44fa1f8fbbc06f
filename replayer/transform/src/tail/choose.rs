//! Picks each rank's point.
//!
//! Moving one rank on raises thresholds, which moves others on. The earliest points that suit a rule are found by doing
//! that until no rank moves. For some jobs that would be only at their end, so each rule has a budget.

use commtrace_model::Job;
use commtrace_schemas::EndState;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::cursor::{Cursor, Sequence, Unit};
use super::ledger::{self, RankCut};
use super::review::flaws;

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

/// Leaves the cursors at the points.
pub(super) fn points(job: &Job, cursors: &mut [Cursor<'_>]) -> Vec<RankCut> {
    let rewind = |cursors: &mut [Cursor<'_>]| {
        let mut thresholds = Thresholds::default();
        for cursor in &mut *cursors {
            cursor.at.clone_from(&cursor.origin);
            cursor.thresholds.fill(0);
        }
        thresholds.raise(job, cursors);
        thresholds
    };
    let settle = |cursors: &[Cursor<'_>]| cursors.par_iter().map(|it| ledger::settle(job, it)).collect::<Vec<_>>();
    // These points lose no op that all ranks have.
    rewind(cursors);
    cursors.par_iter_mut().for_each(pass_what_is_dropped);
    rewind(cursors);
    let earliest = settle(cursors);
    let most_flaws = flaws(&earliest);
    for rule in RULES {
        if rewind(cursors).follow(job, cursors, rule) && leaves_enough(cursors) {
            let cuts = settle(cursors);
            // No fault is given up for a neater start.
            if flaws(&cuts) <= most_flaws {
                return cuts;
            }
        }
    }
    rewind(cursors);
    earliest
}

/// Moves the origin.
fn pass_what_is_dropped(cursor: &mut Cursor<'_>) {
    while cursor.is_next_dropped() {
        for unit in cursor.units() {
            cursor.pass(unit);
            if !cursor.totals(unit).is_empty() {
                break;
            }
        }
    }
    cursor.origin.clone_from(&cursor.at);
}

/// Whether the ranks have at least as much after their points as they passed on the way there.
fn leaves_enough(cursors: &[Cursor<'_>]) -> bool {
    let spare = |Cursor { history, origin, at, .. }: &Cursor<'_>| {
        let all = history.op_count() + if history.has_step_marks { history.steps.len() } else { 0 };
        all as i64 + origin.items as i64 - 2 * at.items as i64
    };
    cursors.par_iter().map(spare).sum::<i64>() >= 0
}

#[derive(Default)]
struct Thresholds(FxHashMap<Sequence, u64>);

impl Thresholds {
    /// Raises them to the ranks' points, and tells the ranks.
    fn raise(&mut self, job: &Job, cursors: &mut [Cursor<'_>]) {
        let mut raised = FxHashMap::default();
        for (&sequence, &passed) in cursors.iter().flat_map(|cursor| cursor.queues.iter().zip(&cursor.at.passed)) {
            let threshold = self.0.entry(sequence).or_default();
            if passed > *threshold {
                *threshold = passed;
                raised.insert(sequence, passed);
            }
        }
        for (sequence, threshold) in raised {
            let members = job.groups.get(&sequence.pg_id).map_or(&[][..], |group| &group.ranks);
            let ranks = sequence.channel.as_ref().map_or(members, |(ends, _)| ends);
            for (end, rank) in ranks.iter().enumerate() {
                let Some(cursor) = cursors.get_mut(rank.index()) else { continue };
                let queue = cursor.queue(sequence, sequence.channel.is_some() && end == 1);
                cursor.thresholds[queue] = threshold;
            }
        }
    }

    /// Moves the ranks until all suit the rule, and says whether that came about.
    fn follow(&mut self, job: &Job, cursors: &mut [Cursor<'_>], rule: Rule) -> bool {
        let progress = |cursors: &[Cursor<'_>]| cursors.iter().map(|cursor| cursor.at.items).sum::<u64>();
        for _ in 0..MOST_ROUNDS {
            let (before, latest) = (progress(cursors), cursors.iter().map(|it| it.step_at(&it.at)).max());
            let step = latest.filter(|_| rule.same_step).unwrap_or(0);
            if !cursors.par_iter_mut().all(|cursor| follow(cursor, rule, step)) {
                return false;
            } else if progress(cursors) == before {
                return true;
            }
            self.raise(job, cursors);
        }
        false
    }
}

/// Moves on until the point suits the rule and is in no step before `step`. False if that is too far.
fn follow(cursor: &mut Cursor<'_>, rule: Rule, step: u64) -> bool {
    let (first_step, wants_mark) = (cursor.step_at(&cursor.origin), rule.at_mark && cursor.has_steps());
    if !cursor.has_more_than_origin() {
        return true;
    }
    for unit in cursor.units() {
        let is_beginning = || cursor.at.items == cursor.origin.items && cursor.is_beginning(&cursor.origin);
        let suits = (!wants_mark
            || (cursor.step_at(&cursor.at) >= step && (matches!(unit, Unit::Mark) || is_beginning())))
            && (cursor.owed() == 0 || (rule.allows_holes && !cursor.is_next_dropped()));
        if suits {
            return true;
        } else if cursor.step_at(&cursor.at).saturating_sub(first_step) > MOST_STEPS {
            return false;
        }
        cursor.pass(unit);
    }
    // What a rank did last is what a diagnosis is about.
    cursor.owed() == 0 && cursor.history.end.state == EndState::Finished
}
