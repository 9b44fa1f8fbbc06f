//! Which of a job's calls a plan is made of. Most of a long job repeats itself, and need not be matched again.
//!
//! Take the n-th segment of one step from every rank, and add the next ones until each op among them has its partners
//! among them too. That is a *round*. Ops only wait for their partners and for earlier calls, so whether a round's ops
//! agree, and whether they can complete, depends on no other round. A round with the same blocks on all ranks as an
//! earlier one therefore says nothing new. A rank that skips an op leaves all that follows one round, which is kept.
//!
//! Sizes may change with every step, as a server's do. They bear only on whether ranks agree. So for a diagnosis, a round
//! of one segment in which the ranks' digests agree repeats any that differs from it in sizes alone.
//!
//! All these tests are sums of hashes, so the cost is that of the distinct blocks, and a few additions for each segment.

use std::collections::BTreeSet;
use std::ops::Range;

use commtrace_schemas::digest::{Digest, Place};
use commtrace_schemas::{EndState, OpKind, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::{Action, Call, CallId, History, Issue, Job, OpId, Segment, StepRange, Transfer, distinct_creations};

/// So many of each sort of round are new, since the first is unlike the rest where it connects ranks.
const NEW_ROUNDS: usize = 2;
/// Rounds stay on either side of a new one and before the end, for a finding to show and to learn habits from: as many
/// as it takes to have so many calls of one rank, but no more than so many.
const MARGIN_CALLS: usize = 64;
const MARGIN_ROUNDS: usize = 8;
/// With more calls of `new_group` than this over all ranks, those of bystanders go, as far as all ranks agree on them.
const MOST_CREATIONS: usize = 250_000;
const CREATION_MARGIN: usize = 4;
/// With no more blocks than this on any rank, looking past their sizes would cost more than it saves.
const FEW_BLOCKS: usize = 16;

/// By default it has every call.
#[derive(Clone, Debug, Default)]
pub struct Selection(Option<Vec<Vec<Selected>>>);

#[derive(Clone, Debug, PartialEq)]
pub struct Selected {
    pub calls: Range<usize>,
    /// How many rounds these calls stand for.
    pub repeats: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Diagnosis,
    Other,
}

/// What all ranks have at one place, or one rank in one block.
#[derive(Clone, Copy, Default)]
struct Slot {
    /// The sum over a round is 0.
    balance: u64,
    identity: u64,
    /// The same without sizes, and a sum that is 0 if the ranks agree on those.
    outline: u64,
    discord: u64,
    /// The most that a rank has.
    calls: usize,
    is_needed: bool,
}

impl Selection {
    /// All that bears on whether ranks agree, and on whether their ops can complete.
    pub fn distinct(job: &Job, steps: StepRange) -> Self {
        let selection = Self::of_rounds(job, steps, Purpose::Diagnosis, |_, _| false);
        let creations: usize = job.ranks.iter().map(|history| history.calls.creations.groups.len()).sum();
        if creations > MOST_CREATIONS { selection.without_bystanders(job) } else { selection }
    }

    /// Without the rounds that repeat earlier ones, unless any segment of them `is_needed`. A round in `steps` does
    /// not stand for one outside them.
    pub fn without_repeats(job: &Job, steps: StepRange, is_needed: impl Fn(&History, Segment<'_>) -> bool) -> Self {
        Self::of_rounds(job, steps, Purpose::Other, is_needed)
    }

    fn of_rounds(
        job: &Job,
        steps: StepRange,
        purpose: Purpose,
        is_needed: impl Fn(&History, Segment<'_>) -> bool,
    ) -> Self {
        let mut first_slots = vec![0; job.ranks.iter().map(|history| history.steps.len() + 2).max().unwrap_or(1)];
        for (step, index, _) in job.ranks.iter().flat_map(places) {
            first_slots[step + 1] = first_slots[step + 1].max(index + 1);
        }
        (1..first_slots.len()).for_each(|step| first_slots[step] += first_slots[step - 1]);
        let (mut slots, weights) = (vec![Slot::default(); first_slots[first_slots.len() - 1]], Weights::of(job));
        let is_varied =
            purpose == Purpose::Diagnosis && job.ranks.iter().any(|it| it.calls.blocks().nth(FEW_BLOCKS).is_some());
        let blocks: Vec<_> = job.ranks.par_iter().map(|history| weights.of_blocks(job, history, is_varied)).collect();
        for (history, blocks) in job.ranks.iter().zip(blocks) {
            let window = history.window(steps).0;
            for (step, index, segment) in places(history) {
                let (slot, block) = (&mut slots[first_slots[step] + index], &blocks[segment.block_id()]);
                let weight = if window.contains(&segment.range().start) { 1 } else { 3 };
                slot.balance = slot.balance.wrapping_add(block.balance);
                slot.identity = slot.identity.wrapping_add(block.identity.wrapping_mul(weight));
                slot.outline = slot.outline.wrapping_add(block.outline.wrapping_mul(weight));
                slot.discord = slot.discord.wrapping_add(block.discord);
                slot.calls = slot.calls.max(block.calls);
                slot.is_needed = slot.is_needed || block.is_needed || is_needed(history, segment);
            }
        }
        let repeats = repeats_by_slot(&slots, purpose == Purpose::Other || !job.finished());
        let select = |history: &History| {
            let mut selected = Vec::<Selected>::new();
            for (step, index, segment) in places(history) {
                let (calls, repeats) = (segment.range(), repeats[first_slots[step] + index]);
                match selected.last_mut() {
                    Some(last) if (last.calls.end, last.repeats) == (calls.start, repeats) => {
                        last.calls.end = calls.end
                    }
                    _ => selected.extend((repeats > 0).then_some(Selected { calls, repeats })),
                }
            }
            selected
        };
        Self(Some(job.ranks.par_iter().map(select).collect()))
    }

    pub fn has_every_call(&self) -> bool {
        self.0.is_none()
    }

    pub fn none(job: &Job) -> Self {
        Self(Some(vec![Vec::new(); job.ranks.len()]))
    }

    /// Leaves out the calls that create other ranks' groups, where nothing is odd about them.
    pub fn without_bystanders(mut self, job: &Job) -> Self {
        if let Some(ranks) = &mut self.0 {
            let partings = partings(job);
            ranks.par_iter_mut().zip(&job.ranks).for_each(|(selected, history)| {
                *selected = subtract(selected, &bystanding(job, history, &partings));
            });
        }
        self
    }

    pub fn contains(&self, history: &History, call: CallId) -> bool {
        let Some(selected) = self.0.as_ref().map(|ranks| &ranks[history.rank.index()]) else { return true };
        selected
            .get(selected.partition_point(|it| it.calls.end <= call.index()))
            .is_some_and(|it| it.calls.contains(&call.index()))
    }

    /// The selected calls that issue ops.
    pub fn issues<'a>(&'a self, history: &'a History) -> impl Iterator<Item = (Call<'a>, &'a Issue)> {
        self.of(history)
            .flat_map(|selected| history.calls.range(selected.calls))
            .filter_map(|call| Some((call, call.issue()?)))
    }

    /// In order.
    pub fn of(&self, history: &History) -> impl Iterator<Item = Selected> + Clone + use<'_> {
        let all = self.0.is_none().then(|| Selected { calls: 0..history.calls.len(), repeats: 1 });
        let rank = history.rank.index();
        self.0.iter().flat_map(move |ranks| ranks[rank].iter().cloned()).chain(all)
    }
}

/// A rank's segments, each after its step and its place in that.
fn places(history: &History) -> impl Iterator<Item = (usize, usize, Segment<'_>)> {
    let (mut step, mut index) = (0, 0);
    history.calls.segments().map(move |segment| {
        while history.steps.get(step).is_some_and(|mark| mark.calls <= segment.range().start) {
            (step, index) = (step + 1, 0);
        }
        index += 1;
        (step, index - 1, segment)
    })
}

/// For each slot, how many rounds its own stands for, or 0 if that is left out.
fn repeats_by_slot(slots: &[Slot], keeps_end: bool) -> Vec<u32> {
    let (mut rounds, mut round) = (Vec::new(), Slot::default());
    for (index, slot) in slots.iter().enumerate() {
        let agrees = (round.balance, slot.balance, slot.discord) == (0, 0, 0);
        let identity = mix([round.identity, if agrees { slot.outline } else { slot.identity }]);
        let (balance, calls) = (round.balance.wrapping_add(slot.balance), round.calls + slot.calls);
        round = Slot { balance, identity, calls, is_needed: round.is_needed || slot.is_needed, ..Slot::default() };
        if balance == 0 || index + 1 == slots.len() {
            rounds.push((index + 1, std::mem::take(&mut round)));
        }
    }
    let (mut is_kept, mut seen) = (vec![false; rounds.len()], FxHashMap::<u64, usize>::default());
    for (index, (_, round)) in rounds.iter().enumerate() {
        let earlier = *seen.entry(round.identity).and_modify(|count| *count += 1).or_default();
        is_kept[index] |= round.is_needed || earlier < NEW_ROUNDS;
        if earlier == 0 || (keeps_end && index + 1 == rounds.len()) {
            is_kept[index - margin(rounds[..index].iter().rev())..=index + margin(&rounds[index + 1..])].fill(true);
        }
    }
    let mut repeats = vec![0u32; rounds.len()];
    for (index, (_, round)) in rounds.iter().enumerate() {
        let last_kept = seen.entry(round.identity).or_default();
        *last_kept = if is_kept[index] { index } else { *last_kept };
        repeats[*last_kept] += 1;
    }
    let mut by_slot = Vec::with_capacity(slots.len());
    rounds.iter().zip(repeats).for_each(|(&(end, _), repeats)| by_slot.resize(end, repeats));
    by_slot
}

/// How many of these rounds, which are next to a new one, stay.
fn margin<'a>(rounds: impl IntoIterator<Item = &'a (usize, Slot)>) -> usize {
    let calls_before =
        rounds.into_iter().scan(0, |calls, (_, round)| Some(std::mem::replace(calls, *calls + round.calls)));
    calls_before.take(MARGIN_ROUNDS).take_while(|&calls| calls < MARGIN_CALLS).count()
}

/// Numbers for ops, such that those of one collective, or of one message, add up to 0.
struct Weights {
    /// For each group, one member and the sum of the others' numbers.
    groups: FxHashMap<PgId, (Rank, u64)>,
}

/// A rank of which nothing is known is missing from every round alike.
fn is_unrecorded(history: &History) -> bool {
    history.calls.is_empty() && history.end.state == EndState::Unknown
}

impl Weights {
    fn of(job: &Job) -> Self {
        let groups = job.groups.values().filter_map(|group| {
            let mut ranks = group.ranks.iter().filter(|&&rank| !is_unrecorded(job.rank(rank)));
            let (&first, number) = (ranks.next()?, |rank: &Rank| mix([group.pg_id.0.into(), rank.0.into()]));
            Some((group.pg_id, (first, ranks.map(number).fold(0, u64::wrapping_add))))
        });
        Self { groups: groups.collect() }
    }

    /// `is_varied` says whether to look past sizes.
    fn of_blocks(&self, job: &Job, history: &History, is_varied: bool) -> Vec<Slot> {
        let (rank, outlines) = (history.rank, is_varied.then(|| history.calls.outlines(&history.ops)));
        let (mut weights, mut ordinals) = (vec![[None; 2]; history.ops.len()], FxHashMap::<u64, u64>::default());
        let digest = |id: OpId| {
            let op = history.op(id);
            Transfer::of(job, rank, &op)
                .ok()
                .and_then(|_| Digest::of(&op, || Place::of(&job.groups[&op.key.pg_id], rank)))
        };
        let digests = Vec::from_iter(history.ops.ids().take_while(|_| is_varied).map(digest));
        let of_block = |(segment, _): (Segment<'_>, usize)| {
            let identity = mix([rank.0.into(), segment.block_id() as u64]);
            let outline = outlines.as_ref().map_or(identity, |all| mix([rank.0.into(), all[segment.block_id()]]));
            // A block does not say which groups it creates.
            let is_needed =
                segment.calls().take(1).any(|it| matches!(it.action(), Action::NewGroup | Action::DestroyGroup));
            let mut block = Slot { identity, outline, calls: segment.range().len(), is_needed, ..Slot::default() };
            ordinals.clear();
            for issue in segment.calls().filter_map(|call| call.issue()) {
                for &id in &issue.ops {
                    let (op, in_batch) = (history.shape(id), issue.ops.len() > 1);
                    let weight = *weights[id.index()][usize::from(in_batch)]
                        .get_or_insert_with(|| self.of_op(job, rank, op, in_batch).unwrap_or(0));
                    block.balance = block.balance.wrapping_add(weight);
                    let Some(digest) = digests.get(id.index()) else { continue };
                    // On one rank, the ops of one sequence have one weight.
                    let ordinal = *ordinals.entry(weight).and_modify(|count| *count += 1).or_default();
                    let discord = digest.map_or(mix([identity, ordinal]), |Digest { hash, balance }| {
                        let pairwise =
                            (u64::from(balance) << 32).wrapping_mul(mix([op.key.pg_id.0.into(), ordinal]) | 1);
                        let hash = op.dims.iter().fold(u64::from(hash), |hash, &dim| mix([hash, dim]));
                        weight.wrapping_mul(mix([hash, ordinal])).wrapping_add(pairwise)
                    });
                    block.discord = block.discord.wrapping_add(discord);
                }
            }
            block
        };
        history.calls.blocks().map(of_block).collect()
    }

    fn of_op(&self, job: &Job, rank: Rank, op: &commtrace_schemas::Op, in_batch: bool) -> Option<u64> {
        let pg_id = op.key.pg_id;
        let Some([from, to]) = crate::matching::role(job, rank, op)?.message else {
            let &(first, others) = self.groups.get(&pg_id)?;
            return Some(if rank == first { others.wrapping_neg() } else { mix([pg_id.0.into(), rank.0.into()]) });
        };
        let (group, is_batched) = (&job.groups[&pg_id], in_batch || op.member.is_some());
        let tag = if group.runs_on_host() { op.tag.cast_unsigned() } else { 0 };
        let on_pair = !is_batched && (group.has_pairs() || group.runs_on_host());
        let number =
            mix([mix([u64::from(pg_id.0) << 1 | u64::from(on_pair), tag]), u64::from(from.0) << 32 | u64::from(to.0)]);
        (!is_unrecorded(job.rank(op.peer?))).then_some(if op.kind == OpKind::Send {
            number
        } else {
            number.wrapping_neg()
        })
    }
}

/// A hash of which sums do not cancel by accident.
pub(crate) fn mix(words: [u64; 2]) -> u64 {
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        product as u64 ^ (product >> 64) as u64
    };
    fold(fold(words[0] ^ 0x243f_6a88_85a3_08d3, 0x9e37_79b9_7f4a_7c15) ^ words[1], 0xd6e8_feb8_6659_fd93)
}

/// The places at which any two ranks' lists of groups part.
fn partings(job: &Job) -> Vec<usize> {
    let lists = distinct_creations(&job.ranks).collect::<BTreeSet<_>>();
    let shared = lists.iter().zip(lists.iter().skip(1)).map(|(a, b)| a.iter().zip(*b).take_while(|(a, b)| a == b));
    BTreeSet::from_iter(shared.map(Iterator::count)).into_iter().collect()
}

/// A rank's calls of `new_group` that are far from its own groups', from other calls and from partings, in order.
fn bystanding(job: &Job, history: &History, partings: &[usize]) -> Vec<Range<usize>> {
    let creations = &history.calls.creations;
    let ends = creations.rows().iter().flat_map(|row| [row.places.start, row.places.end - 1]);
    let own = job.groups_of(history.rank).filter_map(|pg_id| creations.groups.place(pg_id));
    let mut kept =
        Vec::from_iter(ends.chain(own).chain(partings.iter().copied().filter(|&it| it < creations.groups.len())));
    kept.sort_unstable();
    let gaps = kept.windows(2).filter(|pair| pair[1] - pair[0] > 2 * CREATION_MARGIN + 1);
    let call = |place| creations.call(place).map_or(0, |call| call.index());
    gaps.map(|pair| call(pair[0] + CREATION_MARGIN + 1)..call(pair[1] - CREATION_MARGIN)).collect()
}

fn subtract(selected: &[Selected], holes: &[Range<usize>]) -> Vec<Selected> {
    let (mut rest, mut holes) = (Vec::new(), holes.iter().peekable());
    for Selected { mut calls, repeats } in selected.iter().cloned() {
        while let Some(hole) = holes.next_if(|hole| hole.end <= calls.end) {
            rest.push(Selected { calls: calls.start..hole.start, repeats });
            calls.start = hole.end;
        }
        rest.push(Selected { calls, repeats });
    }
    rest.retain(|selected| !selected.calls.is_empty());
    rest
}
