//! Gives the ops of untimed steps and graph launches the transfer times of timed ones.

use std::sync::Arc;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::GraphGaps;
use super::samples::{Places, Samples, is_clearly_longer};
use super::transfers::{Member, Recorded, Transfers};
use crate::{Clocks, History, Job, MatchedOp, MatchedOpId, Options, Plan, StepRange};

/// If a plan's own steps have no timed op like one, so many timed steps are tried, from among so many to either side.
const MOST_STEPS: usize = 4;
const FARTHEST: usize = 256;

/// A timed op, and the length of its step.
type Sample = (MatchedOpId, u64);

/// By matched op, whether some rank has no times for it, but may have for others like it.
fn borrowers(job: &Job, plan: &Plan) -> Vec<bool> {
    let mut borrows = vec![false; plan.matched_ops.len()];
    let of_rank = |history: &History| {
        let (graphs, mut call) = (GraphGaps::of(history), history.calls.cursor());
        let launches =
            plan.program(history.rank).launches.iter().filter(|launch| graphs.borrows(job, history, call(launch.call)));
        Vec::from_iter(launches.flat_map(|launch| &launch.parts).map(|part| part.matched))
    };
    let ids: Vec<_> = job.ranks.par_iter().filter(|it| it.may_be_sampled()).flat_map_iter(of_rank).collect();
    ids.into_iter().for_each(|id| borrows[id.index()] = true);
    borrows
}

impl Transfers {
    /// As the job had them. The plan is one of [`Plan::new`].
    pub fn recorded(job: &Job, plan: &Plan, clocks: &Clocks) -> Self {
        let mut borrows = borrowers(job, plan);
        let mut this = Self::measured(job, plan, clocks, &borrows);
        if !borrows.contains(&true) {
            return this;
        }
        let own = this.clone();
        let (mut latest, mut first) = (Samples::default(), own.first_samples(job, plan));
        // For an op that has only a clearly longer step's times so far, how long that step is.
        let mut misfits = FxHashMap::default();
        let mut lend = |borrows: &mut [bool], id: MatchedOpId, step_ns: u64, from: &Self, (like, like_ns): Sample| {
            let is_better = misfits.get(&id).is_none_or(|&known_ns| is_clearly_longer(known_ns, like_ns));
            if borrows[id.index()] && is_better && this.borrow(id, from, like, std::ptr::eq(from, &own).then_some(like))
            {
                borrows[id.index()] = is_clearly_longer(like_ns, step_ns);
                misfits.extend(borrows[id.index()].then_some((id, like_ns)));
            }
        };
        for (matched, keys, step_ns) in with_keys(job, plan) {
            if own.is_sample(matched) {
                latest.set(&keys, step_ns, (matched.id, step_ns));
            } else {
                let samples = [&latest, &first].into_iter().filter_map(|it| it.get(&keys, step_ns));
                samples.for_each(|sample| lend(&mut borrows, matched.id, step_ns, &own, sample));
            }
        }
        let lacking = borrows.iter().position(|&it| it).map(|id| plan.matched(MatchedOpId::new(id)));
        for step in lacking.into_iter().flat_map(|matched| timed_steps_near(job, matched)).take(MOST_STEPS) {
            let other = Plan::new(
                job,
                &Options { steps: StepRange { start: step, end: Some(step + 1) }, ..Options::default() },
            );
            let timed = Self::measured(job, &other, clocks, &borrowers(job, &other));
            first = timed.first_samples(job, &other);
            for (matched, keys, step_ns) in with_keys(job, plan) {
                if let Some(sample) = first.get(&keys, step_ns) {
                    lend(&mut borrows, matched.id, step_ns, &timed, sample);
                }
            }
            if !borrows.contains(&true) {
                break;
            }
        }
        this
    }

    fn is_sample(&self, matched: MatchedOp<'_>) -> bool {
        let op = self.op(matched.id);
        op.total_ns.is_some() && !op.is_in_graph
    }

    fn first_samples(&self, job: &Job, plan: &Plan) -> Samples<Sample> {
        let mut first = Samples::default();
        let samples = with_keys(job, plan).filter(|&(it, ..)| self.is_sample(it));
        samples.for_each(|(it, keys, step_ns)| first.fill(&keys, step_ns, (it.id, step_ns)));
        first
    }

    /// Gives an op the times that `like` has in `from`, if it has the same ranks. `lender` is that op, if it is of this plan.
    fn borrow(&mut self, id: MatchedOpId, from: &Self, like: MatchedOpId, lender: Option<MatchedOpId>) -> bool {
        let (ranks, theirs) = (|it: &Member| (it.rank, it.position), from.members(like));
        if !self.members(id).iter().map(ranks).eq(theirs.iter().map(ranks)) {
            return false;
        }
        let structure = Arc::make_mut(&mut self.structure);
        let (own, range) = (structure.ops[id.index()], structure.range(id));
        structure.ops[id.index()] =
            Recorded { bytes: own.bytes, root: own.root, is_borrowed: true, lender, ..*from.op(like) };
        (self.wire_ns[id.index()], structure.wire_ns[id.index()]) =
            (from.wire_ns[like.index()], from.wire_ns[like.index()]);
        for (member, their) in structure.members[range].iter_mut().zip(theirs) {
            let (rank, launch) = (member.rank.index(), member.launch.index());
            let count = &mut structure.need_counts[rank][launch];
            *count = *count + u32::from(their.needs_any()) - u32::from(member.needs_any());
            member.needs = their.needs;
            self.tail_ns[rank][launch] = from.tail_ns[rank][their.launch.index()];
        }
        true
    }
}

/// The matched ops that are run, each with the keys of its place on its first rank, and the length of its step there.
fn with_keys<'a>(job: &'a Job, plan: &'a Plan) -> impl Iterator<Item = (MatchedOp<'a>, [u64; 3], u64)> {
    plan.matched_ops.sequences.iter().flat_map(move |sequence| {
        let mut places = Places::default();
        plan.matched_ops.of(sequence).filter(|it| !it.skipped).filter_map(move |matched| {
            let (first, history) = matched.participants().next().map(|it| (it, job.rank(it.rank)))?;
            let place = places.of_call(history, history.call(first.call));
            Some((matched, place.keys_of_op(), place.step_ns))
        })
    })
}

/// The steps in which each of an op's ranks has timed some op, the nearest to it first.
fn timed_steps_near<'a>(job: &'a Job, matched: MatchedOp<'a>) -> impl Iterator<Item = usize> {
    let own = matched.participants().next().map_or(0, |it| job.rank(it.rank).step_of(it.call));
    let near = (1..=FARTHEST).flat_map(move |distance| [own.checked_sub(distance), Some(own + distance)]).flatten();
    near.filter(move |&step| {
        matched.participants().all(|it| {
            let history = job.rank(it.rank);
            let is_in_graph = history.call(it.call).is_in_graph();
            let calls = history.calls.range(history.window(StepRange { start: step, end: Some(step + 1) }).0);
            calls
                .filter(|call| call.is_in_graph() == is_in_graph)
                .any(|it| it.done().is_some_and(|it| it.duration_ns.is_some()))
        })
    })
}
