//! Ranks that disagree on an op: on whether there is one, on its kind, or on its arguments.

mod mismatch;
mod sequence;
mod skipped;

use std::cell::LazyCell;
use std::cmp::Ordering;

use commtrace_model::align::{Edit, Skip, align};
use commtrace_model::{Difference, MatchedOp, Participant, Witness};
use commtrace_schemas::{OpKind, Rank};
use rustc_hash::FxHashSet;
use sequence::AgreeingRanks;
pub(super) use sequence::Sequence;
use skipped::Split;

use super::case::{Case, spot};
use super::{Explained, Finding, Kind};

/// The most different disagreements that are reported for one group.
const MAX_PER_SEQUENCE: usize = 8;

/// How the side that is right was chosen.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Basis {
    Majority,
    /// The group is split evenly, and the ranks outside it decide.
    Vote,
    Tie,
}

pub(super) fn find(case: Case<'_>, explained: &mut Explained) -> Vec<Finding> {
    let is_open = |sequence: &&commtrace_model::Sequence| !explained.contains(&case.plan.comm(sequence.comm).pg_id);
    let mut sequences = Vec::from_iter(case.plan.matched_ops.sequences.iter().filter(is_open));
    sequences.sort_by_key(|sequence| (sequence.comm, sequence.message));
    sequences.into_iter().flat_map(|matched_ops| scan(&Sequence { case, matched_ops }, explained)).collect()
}

/// Each different disagreement, among the ranks that no earlier one has put out of step.
fn scan(sequence: &Sequence<'_>, explained: &mut Explained) -> Vec<Finding> {
    let (case, mut findings, mut seen) = (sequence.case, Vec::new(), FxHashSet::default());
    let mut astray = FxHashSet::default();
    let first_deserted = LazyCell::new(|| sequence.first_deserted());
    for (at, matched) in case.plan.matched_ops.of(sequence.matched_ops).enumerate() {
        if matched.difference.is_none() && !matched.skipped && (matched.is_full() || at < *first_deserted) {
            continue;
        }
        let participants = || matched.participants();
        // What a rank does after a failed call is its error handling.
        if participants().any(|participant| {
            case.evidence.failure(participant.rank).is_some_and(|failure| failure < participant.call)
        }) {
            break;
        }
        let all_agreeing = sequence.all_agreeing(at, &astray);
        if all_agreeing.len() < 2 && !astray.is_empty() {
            continue;
        }
        let dissent: Vec<_> = all_agreeing.iter().skip(1).map(|agreeing| agreeing.positions.clone()).collect();
        let site = participants().next().and_then(|participant| case.site(spot(participant)));
        let key = (site, matched.difference, dissent);
        if seen.contains(&key) {
            continue;
        }
        let Some(finding) = examine(sequence, at, all_agreeing) else { continue };
        let out_of_step = matches!(finding.kind, Kind::MissingOp | Kind::ExtraOp | Kind::OpMismatch);
        if out_of_step || !participants().all(|participant| case.evidence.completed(participant.rank, participant.call))
        {
            explained.insert(case.group_of(matched));
        }
        astray.extend(finding.culprits.iter().copied().filter(|_| out_of_step));
        findings.push(finding);
        seen.insert(key);
        if 2 * astray.len() >= matched.size() || findings.len() == MAX_PER_SEQUENCE {
            break;
        }
    }
    findings
}

fn examine(sequence: &Sequence<'_>, at: usize, mut all_agreeing: Vec<AgreeingRanks>) -> Option<Finding> {
    if all_agreeing.len() < 2 {
        return mismatch::of_shares(sequence, at).map(|it| skipped::slip(sequence, at, &it).unwrap_or(it));
    }
    if is_idle_listener(sequence, at) {
        return None;
    }
    let streams = [0, 1].map(|agreeing| sequence.stream(sequence.spokesman(&all_agreeing[agreeing].positions)));
    let difference = all_agreeing[0].shape.zip(all_agreeing[1].shape).and_then(|(a, b)| a.difference(&b));
    let edit = align(&streams[0], &streams[1], at).or_else(|| {
        let skip = |stream: usize| Skip { at: at..at + 1, count: streams[stream].symbols.len() - at };
        match (all_agreeing[0].shape, all_agreeing[1].shape) {
            (_, None) => Some(Edit::Missing(skip(0))),
            (None, _) => Some(Edit::Extra(skip(1))),
            _ => None,
        }
    });
    let (mut holder, skip) = match edit {
        Some(Edit::Missing(skip)) => (0, Some(skip)),
        Some(Edit::Extra(skip)) => (1, Some(skip)),
        None => (0, None),
    };

    let mut basis =
        if all_agreeing[0].positions.len() > all_agreeing[1].positions.len() { Basis::Majority } else { Basis::Tie };
    let of_program = skip.is_some() || difference == Some(Difference::Kind);
    if basis == Basis::Tie && of_program && all_agreeing.len() == 2 && !sequence.is_of_messages() {
        let [a, b] = [0, 1].map(|agreeing| sequence.rank(all_agreeing[agreeing].positions[0]));
        let verdict = sequence.case.vote().ask(a, b);
        if verdict == Ordering::Less {
            all_agreeing.swap(0, 1);
            holder = 1 - holder;
        }
        basis = if verdict == Ordering::Equal { Basis::Tie } else { Basis::Vote };
    }
    let finding = match skip {
        Some(skip) => {
            let (holders, lackers) = (&all_agreeing[holder].positions, &all_agreeing[1 - holder].positions);
            skipped::finding(sequence, &Split { holders, lackers, holders_are_right: holder == 0, basis }, &skip)
        }
        None => {
            let finding = mismatch::of_agreeing(sequence, at, &all_agreeing, difference?, basis);
            skipped::slip(sequence, at, &finding).unwrap_or(finding)
        }
    };
    Some(super::threads::race(sequence.case, sequence.matched(at), finding.proved_if(basis != Basis::Tie)))
}

/// An op that its rank left behind in the background, or a receive that it posted in case a message should come and never
/// waited for.
fn is_idle_listener(sequence: &Sequence<'_>, at: usize) -> bool {
    let (case, matched) = (sequence.case, sequence.matched(at));
    let is_aside = |it: Participant| case.job.rank(it.rank).is_in_background(case.call(spot(it)));
    let has_left = |it: Participant| {
        case.evidence.has_left(it.rank, case.group_of(matched)) || case.evidence.is_aside(it.rank, it.call)
    };
    if matched.difference.is_none() && matched.participants().all(|it| is_aside(it) && has_left(it)) {
        return true;
    }
    let (2, None, Some(participant)) = (matched.size(), matched.participant(0), matched.participant(1)) else {
        return false;
    };
    case.shape(participant).kind == OpKind::Recv
        && case.evidence.completed(participant.rank, participant.call)
        && !case.call(spot(participant)).is_waited_for()
}

/// The finding for ranks of which some have issued more of a sequence than the others, who went elsewhere instead.
pub(super) fn shortfall(
    sequence: &Sequence<'_>,
    ranks: [&[Rank]; 2],
    holders_are_right: bool,
    basis: Basis,
) -> Option<Finding> {
    let [holders, lackers] = &ranks.map(|ranks| sequence.positions(ranks));
    let lacker = lackers.first().filter(|_| !holders.is_empty())?;
    let (long, mut short) = (sequence.stream(sequence.spokesman(holders)), sequence.stream(*lacker));
    let at = short.symbols.len();
    let count = long.symbols.len().checked_sub(at).filter(|&count| count > 0)?;
    short.ended = true;
    let skip =
        if let Some(Edit::Missing(skip)) = align(&long, &short, at) { skip } else { Skip { at: at..at + 1, count } };
    Some(skipped::finding(sequence, &Split { holders, lackers, holders_are_right, basis }, &skip))
}

/// The finding for ranks that are known to have gone past a collective, although their hosts have run so far ahead
/// since that they have issued as many as the others.
pub(super) fn passed_by(case: Case<'_>, matched: MatchedOp<'_>, ranks: [&[Rank]; 2], basis: Basis) -> Option<Finding> {
    let (sequence, at) = (Sequence::of(case, matched.comm, None)?, matched.ordinal);
    let [holders, lackers] = &ranks.map(|ranks| sequence.positions(ranks));
    let (split, skip) = (Split { holders, lackers, holders_are_right: true, basis }, Skip { at: at..at + 1, count: 1 });
    (!holders.is_empty() && !lackers.is_empty()).then(|| skipped::finding(&sequence, &split, &skip))
}
