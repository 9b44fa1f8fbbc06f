//! `missing_op` and `extra_op`: ops that some ranks issued and others did not.

use commtrace_model::Participant;
use commtrace_model::align::{MAX_SKIP, Skip};
use commtrace_schemas::{Signature, Site, StepSource};

use super::{Basis, Sequence};
use crate::findings::case::{Spot, spot};
use crate::findings::{Finding, Kind, words};

/// Two sides, by their positions in a sequence. Neither is empty.
pub(super) struct Split<'a> {
    /// The ranks that issued the ops.
    pub holders: &'a [usize],
    pub lackers: &'a [usize],
    /// In a tie this says nothing.
    pub holders_are_right: bool,
    pub basis: Basis,
}

pub(super) fn finding(sequence: &Sequence<'_>, split: &Split<'_>, skip: &Skip) -> Finding {
    let (case, holder, lacker) = (sequence.case, sequence.spokesman(split.holders), split.lackers[0]);
    let at = likeliest_place(sequence, holder, lacker, skip);
    let participant = sequence.participant(at, holder).expect("a skip is of ops that the holder has");
    let (op, instead) = (spot(participant), sequence.participant(at, lacker).map(spot));
    let is_missing =
        if split.basis == Basis::Tie { !is_one_off(sequence, at, holder) } else { split.holders_are_right };

    let (holders, lackers) = (sequence.ranks(split.holders), sequence.ranks(split.lackers));
    let (with, without) = (words::ranks(&holders), words::ranks(&lackers));
    let what = instead.map_or_else(|| case.what_and_where(op), |instead| case.told_from(op, instead));
    let more = if skip.count > 1 { format!(", and the {} op(s) after it", skip.count - 1) } else { String::new() };
    let usual_line = usual_call(sequence, at, lacker, participant).and_then(|call| case.site(call));
    let mut message = if sequence.is_of_messages() {
        let counterpart = if lacker == 0 { "send" } else { "recv" };
        let usual = usual_line.as_ref().map_or_else(String::new, |site| format!(" Its earlier ones are at {site}."));
        format!("{} has no {counterpart} for {with}'s {what}{more}.{usual}", words::capital(&without))
    } else if is_missing {
        format!("{} skipped {what}{more}, which {with} issued.", words::capital(&without))
    } else {
        format!("{} issued {what}{more}, which {without} did not.", words::capital(&with))
    };
    message += match split.basis {
        Basis::Tie => " There is no majority, so either side may be the one that is wrong.",
        Basis::Vote => " The group has no majority; the job's other ranks decide it.",
        Basis::Majority => "",
    };

    let (kind, culprits) = if is_missing { (Kind::MissingOp, lackers) } else { (Kind::ExtraOp, holders) };
    let mut finding = case.about(op, Finding::new(kind, culprits, message));
    finding.site = usual_line.or_else(|| case.parting_site(op, instead?)).or(finding.site);
    if kind == Kind::ExtraOp && !sequence.is_of_messages() {
        finding.site = branch(sequence, at, holder, lacker).or(finding.site);
    }
    finding.anchors = split.holders.iter().chain(split.lackers).map(|&side| sequence.anchor(at, side)).collect();
    if let Some(instead) = instead.filter(|_| !sequence.is_of_messages()) {
        let next = Some(case.told_from(instead, op)).filter(|next| *next != what);
        let next = next.unwrap_or_else(|| "a later call from the same line".to_owned());
        finding.details.push(format!("{without} went on to {next}, and from there the ranks are out of step"));
    }
    finding
}

/// What a mismatch comes from, if its culprits' lines show that they are one op behind the others, or one ahead.
pub(super) fn slip(sequence: &Sequence<'_>, at: usize, mismatch: &Finding) -> Option<Finding> {
    let (odd, size) = (sequence.positions(&mismatch.culprits), sequence.matched(at).size());
    let usual = Vec::from_iter((0..size).filter(|it| !odd.contains(it) && sequence.participant(at, *it).is_some()));
    (!sequence.is_of_messages() && !odd.is_empty() && odd.len() < usual.len()).then_some(())?;
    let frames = |at, side: &[usize]| {
        Some(sequence.case.frames(spot(sequence.participant(at, side[0])?))).filter(|it| !it.is_empty())
    };
    let is_same = |ours, theirs| frames(ours, &odd).is_some() && frames(ours, &odd) == frames(theirs, &usual);
    let first_shifted = |is_shifted: &dyn Fn(usize) -> bool| {
        (0..at).rev().take(MAX_SKIP).take_while(|&it| is_shifted(it)).filter(|&it| !is_same(it, it)).last()
    };
    // The others are at a line that is new, and the culprits are back at one that is no loop's.
    let (ours, theirs) = (frames(at, &odd)?, frames(at, &usual)?);
    let times = |line: &Vec<_>| {
        (0..at)
            .filter(|&it| frames(it, &odd).as_ref() == Some(line))
            .map(|it| sequence.matched(it).repeats)
            .sum::<usize>()
    };
    let is_back = || (times(&ours) == 1 && times(&theirs) == 0).then_some(at);
    let (first, is_missing) = match first_shifted(&|it| is_same(it + 1, it)) {
        Some(first) => (first, false),
        None => (first_shifted(&|it| is_same(it, it + 1)).or_else(is_back)?, true),
    };
    let (holders, lackers) = if is_missing { (&usual, &odd) } else { (&odd, &usual) };
    let split = Split { holders, lackers, holders_are_right: is_missing, basis: Basis::Majority };
    Some(finding(sequence, &split, &Skip { at: first..first + 1, count: 1 }).proved_if(mismatch.is_proved()))
}

/// Among ops that look alike, the one before which the lacking rank did more, or was in a later step, than the holder.
fn likeliest_place(sequence: &Sequence<'_>, holder: usize, lacker: usize, skip: &Skip) -> usize {
    let context = |at: usize, position| {
        let participant = sequence.participant(at, position)?;
        let history = sequence.case.job.rank(participant.rank);
        let steps = if history.step_source == StepSource::Pattern { &[][..] } else { &history.steps };
        let since =
            at.checked_sub(1).and_then(|before| sequence.participant(before, position)).map_or(0, |s| s.call.index());
        let issues = history.calls.range(since..participant.call.index()).filter(|call| call.issue().is_some()).count();
        Some((steps.partition_point(|step| step.calls <= participant.call.index()), issues))
    };
    let differs = |at| context(at, holder) != context(at, lacker);
    // Ranks whose surroundings differ from the start run different programs, and that tells nothing.
    let comparable = !differs(0) || !differs(skip.at.end.saturating_sub(2));
    skip.at.clone().find(|&at| comparable && differs(at)).unwrap_or(skip.at.end - 1)
}

/// The line of a branch with several ops, of which the first met ops of the other side's from other lines.
fn branch(sequence: &Sequence<'_>, at: usize, holder: usize, lacker: usize) -> Option<Site> {
    let (case, op) = (sequence.case, |at, position| sequence.participant(at, position).map(spot));
    let is_crossed =
        |&at: &usize| op(at, holder).zip(op(at, lacker)).is_some_and(|(a, b)| case.frames(a) != case.frames(b));
    let first = (0..at).rev().take(MAX_SKIP).take_while(is_crossed).last()?;
    let ops = Vec::from_iter((first..=at).filter_map(|at| op(at, holder)));
    case.covering_site(
        &ops,
        first.checked_sub(1).and_then(|before| op(before, holder)).into_iter().chain(op(first, lacker)),
    )
}

/// Whether the op is from a new line, in the middle of a loop whose other lines have all come before.
fn is_one_off(sequence: &Sequence<'_>, at: usize, holder: usize) -> bool {
    let symbols = sequence.stream(holder).symbols;
    let seen_before = |at: usize| symbols[..at].iter().any(|symbol| symbol.place == symbols[at].place);
    at > 0 && seen_before(at - 1) && !seen_before(at)
}

/// The call with which a rank last did its part in a message like `participant`'s.
fn usual_call(sequence: &Sequence<'_>, at: usize, position: usize, participant: Participant) -> Option<Spot> {
    let (case, earlier) = (sequence.case, if sequence.is_of_messages() { 0..at } else { 0..0 });
    let mut participants = earlier.rev().filter_map(|at| sequence.participant(at, position));
    participants.find(|&other| Signature::of(&case.op(other)) == Signature::of(&case.op(participant))).map(spot)
}
