//! Whether what a cut leaves out can have mattered.

use std::collections::BTreeMap;

use commtrace_model::Job;
use commtrace_model::align::{MAX_SKIP, Shift};
use commtrace_schemas::{OpKey, PgId, Rank, StackId};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cursor::{Cursor, Sequence};
use super::ledger::{self, RankCut};

/// The most calls of a rank whose sites are compared with other ranks'.
const MOST_COMPARED: usize = 1 << 14;

/// What lies before the point at which a trace is read.
#[derive(Clone, Debug, Default)]
pub struct LeftOut {
    /// Over all ranks.
    pub ops: u64,
    /// The step with which all ranks that have steps begin, if there is one.
    pub step: Option<u64>,

    /// Whether every op that is left out was issued by all its ranks, alike, and did not stay pending.
    pub is_settled: bool,
    /// Whether the trace says which ops completed. If not, those that are left out may be stuck on a device.
    pub shows_completion: bool,
    /// `None` if some ranks may be out of step. Else the sequences for which even that cannot be told.
    in_step_but_for: Option<FxHashSet<(PgId, bool)>>,
    /// Whether some ranks' call sites fit better once they are shifted, as after a skip before the cut.
    pub shows_skip: bool,
    new_stacks: FxHashSet<(Rank, StackId)>,
}

impl LeftOut {
    /// Whether no call before the cut came from these lines.
    pub fn is_new_stack(&self, rank: Rank, stack: StackId) -> bool {
        self.new_stacks.contains(&(rank, stack))
    }

    /// Whether no op was skipped before the cut, as far as that can bear on an op after it.
    ///
    /// Among ops of one shape a skip leaves the digests equal. It shows in the ranks' steps, or in their call sites.
    pub fn is_in_step(&self, key: Option<OpKey>) -> bool {
        let is_clear = |unclear: &FxHashSet<_>| key.is_none_or(|key| !unclear.contains(&(key.pg_id, key.is_p2p)));
        self.in_step_but_for.as_ref().is_some_and(is_clear)
    }
}

/// How many faults would be lost with what is dropped.
pub(super) fn flaws(cuts: &[RankCut]) -> usize {
    let own = cuts.iter().map(|cut| cut.shortfalls.len() + usize::from(cut.is_unsettled));
    own.sum::<usize>() + disputed(cuts).len() + unbalanced(cuts).len()
}

/// The sequences on whose dropped ops the ranks' hashes differ.
fn disputed(cuts: &[RankCut]) -> FxHashSet<Sequence> {
    let mut first = FxHashMap::default();
    let known =
        cuts.iter().flat_map(|cut| &cut.digests).filter_map(|&(sequence, digest)| Some((sequence, digest?.hash)));
    known.filter(|&(sequence, digest)| *first.entry(sequence).or_insert(digest) != digest).map(|it| it.0).collect()
}

/// The sequences whose known balances do not sum to 0, each with how many ranks have one.
fn unbalanced(cuts: &[RankCut]) -> FxHashMap<Sequence, usize> {
    let mut sums = FxHashMap::<_, (u32, usize)>::default();
    for &(sequence, digest) in cuts.iter().flat_map(|cut| &cut.digests) {
        if let (Some(digest), None) = (digest, sequence.channel) {
            let (sum, ranks) = sums.entry(sequence).or_default();
            (*sum, *ranks) = (sum.wrapping_add(digest.balance), *ranks + 1);
        }
    }
    sums.into_iter().filter(|(_, (sum, _))| *sum != 0).map(|(sequence, (_, ranks))| (sequence, ranks)).collect()
}

/// Also gives the ranks their notes.
pub(super) fn review(job: &Job, cursors: &[Cursor<'_>], cuts: &mut [RankCut]) -> LeftOut {
    let mut disputed = disputed(cuts);
    // A sum that lacks a member tells nothing.
    let size = |pg_id| job.groups.get(&pg_id).map(|group| group.ranks.len());
    let whole = unbalanced(cuts).into_iter().filter(|&(sequence, ranks)| size(sequence.pg_id) == Some(ranks));
    disputed.extend(whole.map(|(sequence, _)| sequence));
    for cut in &mut *cuts {
        // The digests of messages also differ where just their tags do.
        let of_collectives =
            cut.digests.iter().map(|it| it.0).filter(|it| it.channel.is_none() && disputed.contains(it));
        cut.kept.more_notes.extend(of_collectives.min().map(|Sequence { pg_id, .. }| {
            format!(
                "the ranks of group {pg_id} disagree on a collective from before the first point that all still have"
            )
        }));
        cut.kept.more_notes.extend(cut.shortfalls.iter().min().map(|&(Sequence { pg_id, channel }, lacking)| {
            let ops =
                channel.map_or("collective(s)".to_owned(), |([a, b], _)| format!("message(s) from rank {a} to {b}"));
            format!("it lacks {lacking} {ops} on group {pg_id}, which its partners issued before their oldest records")
        }));
    }
    cursors.par_iter().zip(&mut *cuts).for_each(|(cursor, cut)| ledger::finish(cursor, &mut cut.kept));
    let mut steps = cursors.iter().zip(&*cuts).filter(|(cursor, _)| cursor.has_steps()).map(|(_, cut)| cut.step);
    let step = steps.next().flatten().filter(|&first| steps.all(|step| step == Some(first)));
    LeftOut {
        ops: cuts.iter().map(|cut| cut.kept.before.ops()).fold(0, u64::saturating_add),
        step,

        is_settled: flaws(cuts) == 0 && cuts.iter().flat_map(|cut| &cut.digests).all(|(_, digest)| digest.is_some()),
        shows_completion: cursors.iter().all(|cursor| shows_completion(job, cursor)),
        new_stacks: cursors.iter().flat_map(new_stacks).collect(),
        in_step_but_for: in_step_but_for(cursors, cuts),
        shows_skip: unclear_by_sites(cursors, |sequence| sequence.channel.is_none()).is_none(),
    }
}

fn shows_completion(job: &Job, cursor: &Cursor<'_>) -> bool {
    let on_host = || cursor.counters.iter().all(|(counter, _)| job.runs_on_host(counter.pg_id));
    cursor.counters.is_empty() || ledger::tracks_completion(cursor) || (on_host() && cursor.history.has_returns())
}

/// Those that were defined after the first op that is kept.
fn new_stacks(cursor: &Cursor<'_>) -> impl Iterator<Item = (Rank, StackId)> {
    let first = cursor.units().find_map(|unit| unit.calls()).map_or(usize::MAX, |calls| calls.start);
    let later = cursor.history.stack_definitions.iter().filter(move |(_, calls)| calls.index() > first);
    later.map(|&(stack, _)| (cursor.history.rank, stack))
}

fn in_step_but_for(cursors: &[Cursor<'_>], cuts: &[RankCut]) -> Option<FxHashSet<(PgId, bool)>> {
    if cuts.iter().any(|cut| cut.has_holes) {
        return None;
    }
    // Where ranks have issued equally many ops by the same mark, none has skipped any.
    let (mut steps, mut unmarked) = (FxHashMap::default(), FxHashSet::default());
    for (cursor, cut) in cursors.iter().zip(cuts).filter(|(cursor, _)| cursor.has_more_than_origin()) {
        for &(sequence, _) in &cut.digests {
            if !cursor.has_steps() {
                unmarked.insert(sequence);
            } else if cut.step.is_none() || *steps.entry(sequence).or_insert(cut.step) != cut.step {
                return None;
            }
        }
    }
    let cursors = if unmarked.is_empty() { &[] } else { cursors };
    unclear_by_sites(cursors, |sequence| unmarked.contains(sequence))
}

/// Of the sequences that are asked about, those in which a skip would not show. `None` if one shows.
fn unclear_by_sites(cursors: &[Cursor<'_>], is_asked: impl Fn(&Sequence) -> bool) -> Option<FxHashSet<(PgId, bool)>> {
    let (mut streams, mut among_others) = (BTreeMap::<_, FxHashSet<_>>::new(), FxHashSet::default());
    for cursor in cursors {
        let (history, start) = (cursor.history, cursor.at.calls);
        let (mut own, mut places, mut call) =
            (vec![Vec::new(); cursor.queues.len()], FxHashMap::default(), history.calls.cursor());
        for (id, _, counter, digest) in
            cursor.ops_in(start..start + MOST_COMPARED.min((history.calls.len() - start).div_ceil(2)))
        {
            let ((counter, queue), stack) = (cursor.counters[counter], call(id).stack());
            let place = *places.entry(stack).or_insert_with(|| history.hash_lines(stack) as u32);
            // The two ends of a message come from different lines.
            own[queue].push(digest.map_or(0, |it| it.hash) ^ if counter.channel.is_none() { place } else { 0 });
        }
        let has_others = own.iter().filter(|stream| !stream.is_empty()).count() > 1;
        for (&sequence, stream) in cursor.queues.iter().zip(own).filter(|(sequence, _)| is_asked(sequence)) {
            among_others.extend((has_others || stream.len() < 2).then_some(sequence));
            streams.entry(sequence).or_default().insert(stream);
        }
    }
    let mut unclear = FxHashSet::default();
    for (sequence, streams) in streams {
        let reference = streams.iter().max_by_key(|&stream| (stream.len(), stream))?;
        for stream in &streams {
            if !shows_no_shift(reference, stream)? && among_others.contains(&sequence) {
                unclear.insert((sequence.pg_id, sequence.channel.is_some()));
            }
        }
    }
    Some(unclear)
}

/// `None` if two streams fit better once one is shifted, and false if a shift by one would not show.
fn shows_no_shift(a: &[u32], b: &[u32]) -> Option<bool> {
    let len = a.len().min(b.len());
    let most = MAX_SKIP.min(len / 2);
    let fit = |shift: Shift| shift.pairs(a, b).take(len - most).filter(|(a, b)| a == b).count();
    let unshifted = fit(Shift(0));
    (unshifted == len - most || Shift::up_to(most).all(|shift| fit(shift) <= unshifted))
        .then(|| most > 0 && fit(Shift(1)).max(fit(Shift(-1))) < unshifted)
}
