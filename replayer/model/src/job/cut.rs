//! Cuts a job that did not finish back to the last point at which no op is half done.

use commtrace_schemas::{EndState, Rank};
use rustc_hash::FxHashSet;

use super::{History, Job};
use crate::sim::{Absence, Blocked};
use crate::{CallId, Options, Plan, Selection, simulate};

impl Job {
    /// Drops every op that cannot complete, and all that follows it on its rank. Returns how many ops that is.
    ///
    /// The plan of what is left runs to its end. How each rank ended is left as it was.
    pub fn cut_to_last_whole_point(&mut self) -> usize {
        self.cut(&Options::default())
    }

    /// Where `options` free the ranks that hung, their traces end there, and other ranks are left waiting for ops that
    /// they never got to issue. Drops those waiting ops, and returns how many they are. Any other hang is kept: `None`.
    pub fn cut_past_mended_hang(&mut self, options: &Options) -> Option<usize> {
        let waiting = |all_blocked: &[Blocked]| -> FxHashSet<Rank> {
            all_blocked.iter().flat_map(|blocked| &blocked.present).map(|&(rank, _)| rank).collect()
        };
        let [before, mut left] =
            [&Options::default(), options].map(|options| simulate(&Plan::for_simulation(self, options)).all_blocked);
        let mut freed = &waiting(&before) - &waiting(&left);
        freed.retain(|&rank| self.rank(rank).end.state != EndState::Finished);
        let mut explained = FxHashSet::default();
        loop {
            let past_the_trace = |absence: &Absence| match &absence.held_by[..] {
                [] => freed.contains(&absence.rank),
                reasons => reasons.iter().all(|reason| explained.contains(reason)),
            };
            let next = left.iter().position(|at| !at.absent.is_empty() && at.absent.iter().all(past_the_trace));
            match next {
                Some(index) => explained.insert(left.swap_remove(index).reason),
                None => return (left.is_empty() && !freed.is_empty()).then(|| self.cut(options)),
            };
        }
    }

    fn cut(&mut self, options: &Options) -> usize {
        let before = self.op_count();
        // Dropping a rank's first use of a communicator can leave another rank alone in creating it.
        loop {
            let kept = whole_calls(self, options);
            if self.ranks.iter().zip(&kept).all(|(history, &calls)| history.calls.len() == calls) {
                return before - self.op_count();
            }
            self.ranks.iter_mut().zip(kept).for_each(|(history, calls)| history.truncate(calls));
        }
    }
}

/// For each rank, how many of its calls can stay.
fn whole_calls(job: &Job, options: &Options) -> Vec<usize> {
    let plan = Plan::for_simulation_of(job, options, Selection::default());
    let mut kept: Vec<_> = job.ranks.iter().map(|history| history.calls.len()).collect();
    let all_blocked = simulate(&plan).all_blocked;
    let waiting = all_blocked.iter().flat_map(|blocked| &blocked.present);
    let mut cuts: Vec<(Rank, CallId)> = waiting.map(|&(rank, call)| (rank, call.unwrap_or_default())).collect();
    let mut dropped = vec![false; plan.matched_ops.len()];
    while let Some((rank, call)) = cuts.pop() {
        let (launches, end) = (&plan.program(rank).launches, kept[rank.index()]);
        kept[rank.index()] = end.min(call.index());
        let lost = launches[launches.partition_point(|launch| launch.call < call)..].iter();
        for part in lost.take_while(|launch| launch.call.index() < end).flat_map(|launch| &launch.parts) {
            if !std::mem::replace(&mut dropped[part.matched.index()], true) {
                cuts.extend(
                    plan.matched(part.matched).participants().map(|participant| (participant.rank, participant.call)),
                );
            }
        }
    }
    kept
}

impl History {
    fn truncate(&mut self, calls: usize) {
        let data = self.data_mut();
        data.calls.truncate(calls);
        data.values.truncate(calls);
        data.steps.retain(|step| step.calls <= calls);
    }
}
