//! Ranks that all issued an op in one place of their order, and not the same one.

use commtrace_model::align::{Edit, by_habit};
use commtrace_model::{Difference, Participant, Transfer, Witness, custom};
use commtrace_schemas::{Op, OpKind, Rank};

use super::sequence::AgreeingRanks;
use super::{Basis, Sequence};
use crate::findings::case::{Case, spot};
use crate::findings::{Finding, Kind, words};

/// The most sets of agreeing ranks or pairs that are spelled out.
const SHOWN: usize = 4;

/// For ranks that fall into sets of agreeing ranks. The first two have issued the op, and differ in `difference`.
pub(super) fn of_agreeing(
    sequence: &Sequence<'_>,
    at: usize,
    all_agreeing: &[AgreeingRanks],
    difference: Difference,
    basis: Basis,
) -> Finding {
    let case = sequence.case;
    let [usual, odd] = [0, 1].map(|agreeing| sequence.anchor(at, all_agreeing[agreeing].positions[0]));
    let kind = Kind::of(difference);
    let who = |agreeing: &AgreeingRanks| words::ranks(&sequence.ranks(&agreeing.positions));
    let (ours, theirs) = (case.told_from(odd, usual), case.told_from(usual, odd));
    let mut message = format!(
        "{} issued {ours} where {} issued {theirs}.",
        words::capital(who(&all_agreeing[1])),
        who(&all_agreeing[0])
    );
    message += match basis {
        Basis::Tie => " There is no majority, so all sides are named.",
        Basis::Vote => " The group has no majority; the job's other ranks decide it.",
        Basis::Majority => "",
    };
    let blamed = all_agreeing.iter().skip(usize::from(basis != Basis::Tie));
    let mut finding = Finding::new(kind, blamed.flat_map(|agreeing| sequence.ranks(&agreeing.positions)), message);
    // Of a message's two ends, the sender's line is the one that sets its size.
    let (shown, other) = if sequence.is_of_messages() { (usual, odd) } else { (odd, usual) };
    (finding.key, finding.site) = (case.key(shown), case.parting_site(shown, other));
    // Calls from different lines were most likely never meant to meet, whatever they differ in.
    let line = |spot| case.site(spot).map(|site| (site.line, site.operation));
    if !sequence.is_of_messages() && line(odd) != line(usual) {
        finding.advice = Kind::OpMismatch.advice();
    }

    for agreeing in all_agreeing.iter().skip(2).take(SHOWN) {
        let call = sequence
            .participant(at, agreeing.positions[0])
            .map_or("nothing".to_owned(), |s| case.what_and_where(spot(s)));
        finding.details.push(format!("{} issued {call}", who(agreeing)));
    }
    let [ours, theirs] = [odd, usual].map(|spot| case.first_op(spot).map(|op| (op.in_count, op.out_count)));
    if let (Some((Some(a), Some(b))), Some((Some(c), Some(d)))) = (ours, theirs)
        && kind == Kind::SizeMismatch
        && case.what(odd) == case.what(usual)
    {
        finding.details.push(format!("the elements in and out are {a} and {b}, against {c} and {d}"));
    }
    if let [Some(ours), Some(theirs)] = [odd, usual].map(|spot| case.first_op(spot))
        && kind == Kind::OpMismatch
        && custom::name(&ours) == custom::name(&theirs)
    {
        let [ours, theirs] = [ours, theirs]
            .map(|op| op.like.map_or("no custom op".to_owned(), |like| format!("a custom op like {like}")));
        finding.details.push(format!("the one is {ours}, and the other {theirs}"));
    }
    finding.details.extend(lap(sequence, at, all_agreeing).or_else(|| leap(sequence, at, all_agreeing)));
    conclude(sequence, at, finding)
}

/// Says so if one side's call is the next of a loop, and the other side's comes from a new line.
fn lap(sequence: &Sequence<'_>, at: usize, all_agreeing: &[AgreeingRanks]) -> Option<String> {
    let rounds = |agreeing: &AgreeingRanks| {
        let symbols = sequence.stream(agreeing.positions[0]).symbols;
        Some(
            (0..at)
                .filter(|&it| symbols[it].place == symbols[at].place)
                .map(|it| sequence.matched(it).repeats)
                .sum::<usize>(),
        )
        .filter(|_| symbols[at].place.is_some())
    };
    let (looping, gone, rounds) = match (rounds(&all_agreeing[0])?, rounds(&all_agreeing[1])?) {
        (rounds @ 2.., 0) => (&all_agreeing[0], &all_agreeing[1], rounds),
        (0, rounds @ 2..) => (&all_agreeing[1], &all_agreeing[0], rounds),
        _ => return None,
    };
    let [looping, gone] = [looping, gone].map(|agreeing| words::ranks(&sequence.ranks(&agreeing.positions)));
    Some(format!("{looping} went on with a loop that had made this call {rounds} times; {gone} came to a new line"))
}

/// Says so if the dissenters' op came soon after the others' op in an earlier round, as the next layer's does.
fn leap(sequence: &Sequence<'_>, at: usize, all_agreeing: &[AgreeingRanks]) -> Option<String> {
    let [usual, odd] = [0, 1].map(|agreeing| sequence.stream(all_agreeing[agreeing].positions[0]).symbols);
    let Edit::Missing(skip) = by_habit(&odd[..at], usual[at], odd[at])? else { return None };
    let who = words::ranks(&sequence.ranks(&all_agreeing[1].positions));
    Some(format!("in an earlier round this op came {} op(s) later, so {who} may have skipped as many", skip.count))
}

/// For ranks that agree on the op, and may still disagree on how much each pair of them exchanges.
pub(super) fn of_shares(sequence: &Sequence<'_>, at: usize) -> Option<Finding> {
    let (case, matched) = (sequence.case, sequence.matched(at));
    let has_splits =
        |participant: Participant| case.job.rank(participant.rank).ops.in_split(participant.op, 0).is_some();
    if matched.difference.is_none() && !(matched.skipped && matched.participants().any(has_splits)) {
        return None;
    }
    let participants: Vec<_> = matched.positions().collect();
    let views: Vec<_> = participants.iter().map(|(_, participant)| participant.transfer(case.job).ok()).collect();
    let (mut pairs, mut lines, mut quarrels) = (Vec::new(), Vec::new(), vec![0; participants.len()]);
    for (a, b) in (0..participants.len()).flat_map(|a| (a..participants.len()).map(move |b| (a, b))) {
        let quarrel = |a: usize, b: usize| {
            quarrel(case, (participants[a], views[a].as_ref()), (participants[b], views[b].as_ref()))
        };
        if let Some(line) = quarrel(a, b).or_else(|| quarrel(b, a)) {
            pairs.push([a, b]);
            lines.extend((lines.len() <= SHOWN).then_some(line));
            (quarrels[a], quarrels[b]) = (quarrels[a] + 1, quarrels[b] + 1);
        }
    }
    // A rank that is at odds with several others is to blame for all of that. Of a lone pair, either may be.
    let blamed = |&[a, b]: &[usize; 2]| [(a, b), (b, a)].into_iter().filter(|&(a, b)| quarrels[a] >= quarrels[b]);
    let culprits: Vec<usize> = pairs.iter().flat_map(blamed).map(|(culprit, _)| culprit).collect();
    let call = spot(participants[*culprits.first()?].1);
    let mut message = format!("In {}, {}.", case.what_and_where(call), lines.remove(0));
    let is_tie = pairs.iter().any(|&[a, b]| a != b && quarrels[a] == quarrels[b]);
    if is_tie {
        message += " There is no majority between two ranks, so both are named.";
    }
    let culprits: Vec<Rank> = culprits.iter().map(|&index| participants[index].1.rank).collect();
    let finding = Finding { details: lines, ..Finding::new(Kind::SizeMismatch, culprits, message).proved_if(!is_tie) };
    Some(conclude(sequence, at, case.about(call, finding)))
}

/// A rank's position and participant, and its op as a backend would run it, unless the op makes no sense.
type View<'a> = ((usize, Participant), Option<&'a Transfer>);

/// How a sender and a receiver differ on what goes from the one to the other.
fn quarrel(case: Case<'_>, ((from, sender), ours): View<'_>, ((to, receiver), theirs): View<'_>) -> Option<String> {
    let stated = |participant, splits: fn(&Op) -> &[u64], position: usize| {
        Some(case.op(participant))
            .filter(|op| op.kind == OpKind::AllToAll)
            .and_then(|op| splits(&op).get(position).copied())
    };
    let sent = ours.map(|view| view.sent_to(to)).or_else(|| stated(sender, |op| &op.in_splits, to))?;
    let expected =
        theirs.map(|view| view.received_from(from)).or_else(|| stated(receiver, |op| &op.out_splits, from))?;
    let (sender, receiver) = (sender.rank, receiver.rank);
    (sent != expected)
        .then(|| format!("rank {sender} sends {sent} elements to rank {receiver}, which expects {expected}"))
}

fn conclude(sequence: &Sequence<'_>, at: usize, mut finding: Finding) -> Finding {
    let matched = sequence.matched(at);
    if matched.is_full()
        && matched
            .participants()
            .all(|participant| sequence.case.evidence.completed(participant.rank, participant.call))
    {
        finding.message += " The op completed all the same, so the job went on with wrong numbers.";
    }
    finding.anchors = (0..matched.size()).map(|position| sequence.anchor(at, position)).collect();
    finding
}
