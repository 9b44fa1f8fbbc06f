//! Tells, for one rank, the NaNs and infinities that did harm from those that did none.
//!
//! A rank's ops fall into *rounds*, each ended by the steps of its optimizers and loss scaler. An *episode* is a run of
//! rounds with non-finite values. What it was is seen from how it ends: once a NaN is in the parameters, it stays.

use std::ops::Range;

use commtrace_model::{History, OpId, UpdateValues};
use commtrace_schemas::{Fingerprint, Op, OpKind, ReduceOp};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::origin::What;

/// A scaler halves its scale at each overflow. From its first, 2³² at most, it needs fewer than this to settle.
const OVERFLOWS_AT_START: usize = 40;
/// A settled scale that has fallen 256-fold is not what overflows.
const OVERFLOWS_LATER: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    /// The parameters took it in, or nothing shows that the job got over it.
    Harmful,
    /// The optimizer stepped, and the parameters stayed finite. Or the job raised an exception right after an overflow.
    Doubtful,
    /// The job left out the optimizer's step, as a loss scaler does.
    Skipped,
}

pub(super) struct Episode {
    pub outcome: Outcome,
    pub first: What,
    /// Places among the rank's values.
    pub ops: Range<usize>,
}

#[derive(Default)]
struct Round {
    ops: Range<usize>,
    is_ended: bool,
    by_scaler: bool,
    has_sample: bool,
    /// The first parameter that has more non-finite values than it began with.
    spoilt: Option<What>,
}

/// An infinity is the neutral value of a minimum or a maximum, and the usual first value of a running one that is
/// broadcast. A negative one is how a mask leaves out a place.
pub(super) fn is_never_meant(op: &Op, values: &Fingerprint) -> bool {
    let takes_infinity = op.kind == OpKind::Broadcast || matches!(op.reduce_op, Some(ReduceOp::Min | ReduceOp::Max));
    values.nan > 0 || (values.pos_inf > 0 && !takes_infinity)
}

/// The first side of an op whose values pass a test.
pub(super) fn side(history: &History, at: usize, test: impl Fn(&Fingerprint) -> bool) -> Option<What> {
    let values = &history.values.ops[at];
    let input = values.input.as_ref().filter(|it| test(it)).map(|_| What::Input(at));
    let output = values.output.as_ref().filter(|it| test(it) && !super::may_be_aborted(history, values.call));
    input.or(output.map(|_| What::Output(at)))
}

fn rounds(history: &History) -> Vec<Round> {
    let (ops, mut rounds, mut at_first) = (&history.values.ops, vec![Round::default()], FxHashMap::default());
    for (index, UpdateValues { calls, update, parameters }) in history.values.updates.iter().enumerate() {
        let (end, last) = (ops.partition_point(|it| it.call.index() < *calls), rounds.len() - 1);
        if rounds[last].is_ended && end > rounds[last].ops.end {
            rounds.push(Round { ops: rounds[last].ops.end..end, ..Round::default() });
        }
        let Some(round) = rounds.last_mut() else { continue };
        round.ops.end = end;
        round.is_ended |= update.by_scaler || update.number > 0;
        round.by_scaler |= update.by_scaler;
        round.has_sample |= update.number > 0 && !parameters.is_empty();
        for (tensor, parameter) in parameters.iter().enumerate() {
            let (nan, infinite) = (parameter.values.nan, parameter.values.infinite());
            // A shard's padding may begin with whatever was in its memory.
            let padding = if update.number == 0 && nan < parameter.count / 2 { nan } else { 0 };
            let began_with = *at_first.entry((update.optimizer, parameter.index)).or_insert((padding, infinite));
            if nan > began_with.0 || infinite > began_with.1 {
                round.spoilt.get_or_insert(What::Parameter { update: index, tensor });
            }
        }
    }
    match rounds.last_mut() {
        Some(last) if !last.is_ended => last.ops.end = ops.len(),
        last => {
            let start = last.map_or(0, |last| last.ops.end);
            rounds.extend((start < ops.len()).then(|| Round { ops: start..ops.len(), ..Round::default() }));
        }
    }
    rounds
}

/// In order, up to the first that is harmful.
pub(super) fn of(history: &History) -> Vec<Episode> {
    let (rounds, mut episodes) = (rounds(history), Vec::<Episode>::new());
    let op_at = |at: usize| history.op_of(&history.values.ops[at]);
    let bad = |at: usize| side(history, at, |it| !it.is_finite() && is_never_meant(history.shape(op_at(at)), it));
    // The ops whose NaNs have been seen to do no harm, such as those with padding that nothing initializes.
    let mut harmless = FxHashSet::<OpId>::default();
    let (mut start, mut clean_ops, mut has_scaler, mut has_skipped) = (0, None, false, false);
    while start < rounds.len() {
        let first_in = |round: &Round| {
            round.ops.clone().find_map(|at| bad(at).filter(|_| !harmless.contains(&op_at(at)))).or(round.spoilt)
        };
        has_scaler |= rounds[start].by_scaler;
        let Some(first) = first_in(&rounds[start]) else {
            (clean_ops, start) = (Some(rounds[start].ops.len()), start + 1);
            continue;
        };
        let is_got_over = |round: &Round| round.has_sample && round.spoilt.is_none() && !round.by_scaler;
        let goes_on = |&end: &usize| !is_got_over(&rounds[end - 1]) && first_in(&rounds[end]).is_some();
        let end = start + 1 + (start + 1..rounds.len()).take_while(goes_on).count();
        let (run, next) = (&rounds[start..end], rounds.get(end).filter(|next| next.is_ended));
        let ops = run[0].ops.start..run[run.len() - 1].ops.end;
        let is_over = next.is_some() || is_got_over(&run[run.len() - 1]);
        let most_overflows = if clean_ops.is_some() { OVERFLOWS_LATER } else { OVERFLOWS_AT_START };
        // A job that skips by itself has the ops of several passes in one round.
        let usual_ops = next.map(|next| next.ops.len()).or(clean_ops);
        let is_skipping =
            has_skipped && !run[0].is_ended && usual_ops.is_none_or(|it| ops.len() <= it * most_overflows);
        let outcome = match () {
            _ if run.iter().any(|round| round.spoilt.is_some()) => Outcome::Harmful,
            _ if is_over && (has_scaler || usual_ops.is_none_or(|usual| 2 * run[0].ops.len() > 3 * usual)) => {
                Outcome::Skipped
            }
            _ if is_over => Outcome::Doubtful,
            _ if !(is_skipping || (has_scaler && run.len() <= most_overflows)) => Outcome::Harmful,
            _ if history.end.exception.is_some() => Outcome::Doubtful,
            _ => Outcome::Skipped,
        };
        if outcome == Outcome::Doubtful {
            harmless.extend(ops.clone().filter(|&at| bad(at).is_some()).map(op_at));
        }
        has_skipped |= outcome == Outcome::Skipped;
        episodes.push(Episode { outcome, first, ops });
        start = if outcome == Outcome::Harmful { rounds.len() } else { end };
    }
    episodes
}
