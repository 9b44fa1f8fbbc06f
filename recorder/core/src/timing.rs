//! Chooses the steps that get device times.
//!
//! Ranks do not talk to each other, yet an op's times are of most use if all its ranks take them. So the choice goes by
//! the step's number. A rank times one step in a power of two, as many as its budget allows, and the steps of a sparser
//! choice are among those of every denser one. A job without step marks has rounds of so many ops instead.

use std::hash::BuildHasher;
use std::str::FromStr;

use rustc_hash::{FxBuildHasher, FxHashMap};

/// What timing a call costs the host, with cold caches, and the share of a step that all of that may take.
const CALL_NS: u64 = 4_000;
const BUDGET: u64 = 400;
/// At least one round in 2 to this power is timed.
const SPARSEST: u32 = 6;
/// The budget goes by the quickest of so many last rounds. A slower one may hold a pause, which pays for nothing.
const RECENT: usize = 4;
/// So many of the first steps are timed, and then half as many each time that their number has doubled.
const FIRST_STEPS: u64 = 16;
/// The same without marks, in rounds of this many ops and launches.
const FIRST_ROUNDS: u64 = 4;
const ROUND: u64 = 512;
/// A kind of step is timed when it comes for the first times, and when it has been passed over for long.
const FIRST_OF_KIND: u32 = 2;
const MOST_PASSED_OVER: u32 = 2 << SPARSEST;
const MOST_KINDS: usize = 4096;

/// For which calls device times are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Timing {
    /// Those of a sample of steps.
    #[default]
    Auto,
    On,
    Off,
}

impl FromStr for Timing {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => Err(format!("needed auto, on or off, not {text:?}")),
        }
    }
}

/// Whether a round is the one that is chosen among the `2^shift` around it. Its place there is as good as random, so that
/// the choice does not fall in step with what a job does every tenth or sixteenth time.
pub(crate) fn is_chosen(number: u64, shift: u32) -> bool {
    let coin = |bit: u32| FxBuildHasher.hash_one((number >> bit >> 1, bit)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63;
    (0..shift).all(|bit| number >> bit & 1 == coin(bit))
}

/// The sparsest choice that is allowed for a round, if the `first` so many are all timed.
pub(crate) fn ramp(number: u64, first: u64) -> u32 {
    (number / first).checked_ilog2().map_or(0, |doublings| doublings + 1).min(SPARSEST)
}

/// Whether timing so many calls in so long a time is within the budget.
pub(crate) fn is_affordable(calls: u64, ns: u64) -> bool {
    calls * CALL_NS * BUDGET <= ns
}

/// Where the job has got to: the time, and how many calls it has entered and left.
#[derive(Clone, Copy, Default)]
pub(crate) struct Progress {
    pub t_ns: u64,
    pub ticks: u64,
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// When the round under way began.
    began: Progress,
    /// The densest choice that each of the last rounds could have afforded.
    recent_shifts: [u32; RECENT],
    /// The number of the step under way.
    step: Option<u64>,
    /// The ops and launches so far, and how many there were at the last mark.
    issues: u64,
    marked_issues: Option<u64>,
    /// From so many on, the job counts as one without marks.
    unmarked_from: u64,
    is_timed: bool,
    kinds: FxHashMap<u64, Kind>,
}

#[derive(Default)]
struct Kind {
    timed: u32,
    passed_over: u32,
}

impl Schedule {
    /// Whether to time the step with this number, after a mark. It may have begun at an earlier one.
    pub fn begin_step(&mut self, number: u64, since_start: u64, now: Progress) -> bool {
        let last_step = self.issues - self.marked_issues.replace(self.issues).unwrap_or(0);
        let unmarked_from = self.issues + 2 * last_step + FIRST_ROUNDS * ROUND;
        if self.step.replace(number) == Some(number) {
            self.unmarked_from = self.unmarked_from.max(unmarked_from);
            return self.is_timed;
        }
        self.unmarked_from = unmarked_from;
        self.begin(number, ramp(since_start, FIRST_STEPS), now)
    }

    /// Counts an op or a launch, and returns whether to time from here on, if that is decided anew. `kind` tells steps
    /// that begin with it from others, such as a server's prefills of different lengths.
    #[inline]
    pub fn see_issue(&mut self, kind: impl FnOnce() -> u64, now: Progress) -> Option<bool> {
        let before = self.issues;
        self.issues += 1;
        if self.marked_issues == Some(before) {
            return Some(self.begin_kind(kind()));
        }
        let round = before / ROUND;
        (before.is_multiple_of(ROUND) && before >= self.unmarked_from)
            .then(|| self.begin(round, ramp(round, FIRST_ROUNDS), now))
    }

    #[inline(never)]
    fn begin(&mut self, number: u64, sparsest: u32, now: Progress) -> bool {
        let began = std::mem::replace(&mut self.began, now);
        let fits =
            |shift: &u32| is_affordable(now.ticks - began.ticks, (now.t_ns - began.t_ns).saturating_mul(1 << shift));
        self.recent_shifts.rotate_left(1);
        self.recent_shifts[RECENT - 1] = (0..sparsest).find(fits).unwrap_or(sparsest);
        self.is_timed = is_chosen(number, self.recent_shifts.into_iter().fold(0, u32::max).min(sparsest));
        self.is_timed
    }

    #[inline(never)]
    fn begin_kind(&mut self, kind: u64) -> bool {
        if self.kinds.len() < MOST_KINDS || self.kinds.contains_key(&kind) {
            let kind = self.kinds.entry(kind).or_default();
            self.is_timed |= kind.timed < FIRST_OF_KIND || kind.passed_over >= MOST_PASSED_OVER;
            kind.timed = kind.timed.saturating_add(self.is_timed.into());
            kind.passed_over = if self.is_timed { 0 } else { kind.passed_over + 1 };
        }
        self.is_timed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The timed steps of a job with 64 ops a step.
    fn timed(step_ms: u64, kind: impl Fn(u64) -> u64) -> Vec<u64> {
        let mut schedule = Schedule::default();
        let is_timed = |&step: &u64| {
            let now = Progress { t_ns: step * step_ms * 1_000_000, ticks: step * 128 };
            let at_mark = schedule.begin_step(step, step, now);
            (0..64).fold(at_mark, |timed, _| schedule.see_issue(|| kind(step), now).unwrap_or(timed))
        };
        (0..4096).filter(is_timed).collect()
    }

    #[test]
    fn long_steps_are_all_timed_and_short_ones_less_and_less() {
        assert_eq!(timed(250, |_| 0).len(), 4096);
        let short = timed(2, |_| 0);
        let between = |from, to| short.iter().filter(|step| (from..to).contains(*step)).count();
        assert_eq!([between(0, 16), between(16, 32), between(128, 256), between(1024, 4096)], [16, 8, 8, 48]);
    }

    #[test]
    fn a_pause_does_not_pay_for_timing_the_steps_after_it() {
        let mut schedule = Schedule::default();
        let is_timed = |&step: &u64| {
            let t_ns = step * 2_000_000 + step / 3 * 1_000_000_000;
            schedule.begin_step(step, step, Progress { t_ns, ticks: step * 128 })
        };
        assert_eq!((0..4096).filter(is_timed).filter(|&step| step >= 1024).count(), 48);
    }

    #[test]
    fn a_second_mark_in_a_step_does_not_change_the_choice() {
        let mut schedule = Schedule::default();
        let is_timed = |&step: &u64| {
            let at = |mark| Progress { t_ns: step * 250_000_000 + mark * 10_000, ticks: step * 128 + mark };
            [0, 1].map(|mark| schedule.begin_step(step, step, at(mark))) == [true; 2]
        };
        assert_eq!((0..4096).filter(is_timed).count(), 4096);
    }

    #[test]
    fn ranks_with_different_budgets_have_the_sparsest_ones_steps_in_common() {
        let [sparse, dense] = [7, 60].map(|step_ms| timed(step_ms, |_| 0));
        assert!(dense.len() > 4 * sparse.len() && sparse.iter().all(|step| dense.contains(step)));
    }

    #[test]
    fn the_choice_does_not_follow_a_period_of_the_jobs() {
        let late = Vec::from_iter(timed(2, |_| 0).into_iter().filter(|&step| step >= 512));
        for period in [2, 4, 5] {
            assert!((0..period).all(|rest| late.iter().any(|step| step % period == rest)), "{period}");
        }
    }

    #[test]
    fn a_new_kind_of_step_is_timed_at_once() {
        let rare = [3001, 3333, 3500];
        let steps = timed(2, |step| rare.contains(&step).into());
        assert_eq!(rare.map(|step| steps.contains(&step)), [true, true, is_chosen(3500, SPARSEST)]);
    }

    #[test]
    fn ops_are_counted_where_marks_never_come_or_have_stopped() {
        for marks in [0, 1000] {
            let (mut schedule, mut is_timed, mut count) = (Schedule::default(), true, 0);
            for op in 0..1024 * ROUND {
                let now = Progress { t_ns: op * 50_000, ticks: op * 2 };
                is_timed = if op < marks { schedule.begin_step(op, op, now) } else { is_timed };
                is_timed = schedule.see_issue(|| 0, now).unwrap_or(is_timed);
                count += u64::from(is_timed && op >= 512 * ROUND);
            }
            assert_eq!(count, 8 * ROUND);
        }
    }
}
