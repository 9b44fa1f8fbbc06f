//! When a rank calls a round. That only decides when the question is put: what is a hang, the analysis says.

use std::sync::atomic::Ordering::Relaxed;

use crate::range::Phase;
use crate::{Recorder, WorldId};

pub(super) const SECOND_NS: u64 = 1_000_000_000;
/// By now a rank has saved its stacks and its links' state, and the analysis takes it to be stuck.
const SETTLED_NS: u64 = 3 * SECOND_NS;
/// A tail shows a rank as of its last heartbeat, so a round is called a little after the time that it must show.
const MARGIN_NS: u64 = SECOND_NS / 4;
/// A job whose waits are long and end well gets its first round later, but no later than this.
const LATEST_FIRST_NS: u64 = 8 * SECOND_NS;
/// The pause between two rounds on one standstill soon grows to this, and later is a quarter of its age.
const REPEAT_NS: u64 = 5 * SECOND_NS;
/// So many rounds may follow each other, and then one in each period, which grows with the world.
const BURST: u64 = 10;
const LEAST_PERIOD_NS: u64 = 10 * SECOND_NS;
const PERIOD_A_RANK_NS: u64 = SECOND_NS / 20;

#[derive(Clone, Copy)]
pub(super) struct Standstill {
    pub since_ns: u64,
    /// Whether the rank waits for other ranks, and is not just quiet.
    pub is_stuck: bool,
    /// The hang timeout.
    pub limit_ns: Option<u64>,
}

impl Standstill {
    /// The one that the rank is in. A wait for work is none, and outside the recorded steps nothing could be said of one.
    pub fn of(recorder: &Recorder, world: WorldId, counts_quiet: bool) -> Option<Self> {
        let state = recorder.state();
        if state.log.shard(world)?.phase != Phase::Inside || state.threads.idle.since_ns().is_some() {
            return None;
        }
        let stuck_ns = state.stuck_since(world);
        let quiet_ns = Some(recorder.sentinels.quiet_since_ns.load(Relaxed)).filter(|&ns| counts_quiet && ns > 0);
        let since_ns = stuck_ns.or(quiet_ns)?;
        let timeout_ns = match stuck_ns {
            Some(_) => state.awaited(world).filter_map(|(group, _)| group.record.timeout_ns).min(),
            None => state.groups.iter().find(|group| group.world == world).and_then(|group| group.record.timeout_ns),
        };
        let given_ns = recorder.settings.hang_timeout.map(|it| u64::try_from(it.as_nanos()).unwrap_or(u64::MAX));
        Some(Self { since_ns, is_stuck: stuck_ns.is_some(), limit_ns: given_ns.or(timeout_ns.map(|ns| ns / 5 * 4)) })
    }

    pub fn lasts(self, recorder: &Recorder, world: WorldId) -> bool {
        Self::of(recorder, world, !self.is_stuck).is_some_and(|now| now.since_ns == self.since_ns)
    }

    /// When it will have lasted for the hang timeout.
    fn overdue_ns(self) -> u64 {
        self.limit_ns.map_or(u64::MAX, |limit_ns| self.since_ns.saturating_add(limit_ns.max(SETTLED_NS)))
    }

    pub fn is_overdue(self, now: u64) -> bool {
        now >= self.overdue_ns()
    }
}

pub(super) struct Schedule {
    period_ns: u64,
    /// It moves on by a period with each round, and none is called while it is far ahead.
    credit_clock_ns: u64,
    /// When this rank last posted its tail.
    answered_ns: u64,
    /// The start and the age of the wait that the rank was last seen in, and the longest that has ended.
    wait: Option<(u64, u64)>,
    longest_wait_ns: u64,
}

impl Schedule {
    pub fn new(world_size: u32) -> Self {
        let period_ns = LEAST_PERIOD_NS.max(u64::from(world_size) * PERIOD_A_RANK_NS);
        Self { period_ns, credit_clock_ns: 0, answered_ns: 0, wait: None, longest_wait_ns: 0 }
    }

    /// Takes in a round, whoever called it.
    pub fn answered(&mut self, now: u64) {
        let most_ns = now + BURST * self.period_ns;
        (self.answered_ns, self.credit_clock_ns) = (now, most_ns.min(self.credit_clock_ns.max(now) + self.period_ns));
    }

    pub fn is_due(&mut self, standstill: Option<Standstill>, now: u64) -> bool {
        let wait = standstill.filter(|it| it.is_stuck).map(|it| (it.since_ns, now.saturating_sub(it.since_ns)));
        let ended = std::mem::replace(&mut self.wait, wait).filter(|last| Some(last.0) != wait.map(|it| it.0));
        self.longest_wait_ns = self.longest_wait_ns.max(ended.map_or(0, |(_, age_ns)| age_ns));
        let Some(standstill @ Standstill { since_ns, is_stuck, .. }) = standstill else { return false };

        let has_shown = |t_ns: u64| self.answered_ns >= t_ns.saturating_add(MARGIN_NS / 2);
        let has_come = |t_ns: u64| now >= t_ns.saturating_add(MARGIN_NS);
        let overdue_ns = standstill.overdue_ns();
        if has_come(overdue_ns) && !has_shown(overdue_ns) {
            return now >= self.answered_ns + self.period_ns / BURST;
        }
        let due_ns = match has_shown(if is_stuck { since_ns + SETTLED_NS } else { overdue_ns }) {
            true => {
                let age_ns = self.answered_ns - since_ns;
                self.answered_ns + REPEAT_NS.clamp(age_ns / 4, age_ns / 3 * 2)
            }
            false if is_stuck => since_ns + (self.longest_wait_ns / 4 * 5).clamp(SETTLED_NS, LATEST_FIRST_NS),
            false => return false,
        };
        has_come(due_ns) && self.credit_clock_ns <= now + (BURST - 1) * self.period_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For waits of these lengths, one after another: each round's wait, and how many seconds into that it came.
    fn rounds(world_size: u32, limit_s: u64, lengths_s: &[u64]) -> Vec<(usize, u64)> {
        let (mut schedule, mut since_ns, mut all) = (Schedule::new(world_size), SECOND_NS, Vec::new());
        for (wait, length_ns) in lengths_s.iter().map(|seconds| seconds * SECOND_NS).enumerate() {
            let standstill = Standstill { since_ns, is_stuck: true, limit_ns: Some(limit_s * SECOND_NS) };
            for now in (since_ns..since_ns + length_ns).step_by(MARGIN_NS as usize) {
                if schedule.is_due(Some(standstill), now) {
                    schedule.answered(now);
                    all.push((wait, (now - since_ns) / SECOND_NS));
                }
            }
            since_ns += length_ns;
        }
        all
    }

    #[test]
    fn a_long_wait_gets_ever_fewer_rounds_and_one_at_the_timeout() {
        let all = rounds(8, 480, &[3600]);
        assert_eq!(all[..2], [(0, 3), (0, 5)]);
        assert!(all.contains(&(0, 480)) && all.len() < 34, "{all:?}");
    }

    #[test]
    fn waits_that_every_step_has_get_one_round_in_all() {
        assert_eq!(rounds(8, 480, &[&[5; 100][..], &[9]].concat()), [(0, 3), (100, 6)]);
    }

    #[test]
    fn a_large_world_gets_few_rounds_and_still_one_at_the_timeout() {
        let all = rounds(10_000, 480, &[&[20; 100][..], &[600]].concat());
        assert!(all.contains(&(100, 480)) && all.len() < 18, "{all:?}");
    }
}
