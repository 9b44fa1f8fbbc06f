//! A story as a finding.

use commtrace_model::habit::Change;
use commtrace_model::{CallId, Difference};
use commtrace_schemas::{Rank, Signature, Site};

use super::story::Story;
use super::texts::{Channel, MARK, Texts};
use crate::findings::case::{Case, Spot, spot};
use crate::findings::{Finding, Kind, words};

/// The calls that a story is about, on its first rank.
struct Calls {
    /// What the pattern has and the rank has not, from the round before, and the other way round.
    expected: Vec<Spot>,
    actual: Vec<Spot>,
    /// Its last op before the departure, and its first from there on.
    before: Option<Spot>,
    next: Option<Spot>,
    /// Where it departed.
    at: Spot,
}

impl Calls {
    fn of(texts: &Texts<'_>, story: &Story<'_>) -> Self {
        let lapse = story.lapses[0];
        let (reading, (text, rank, departure)) = (story.reading(lapse), (lapse.text, lapse.rank, lapse.departure));
        let (start, [mut expected, mut actual]) = (departure.at - departure.period, lapse.stretches(reading));
        if story.change == Change::Skipped {
            let mut done = actual.drain(..).map(|at| text.letters[at]).peekable();
            expected.retain(|&at| done.next_if_eq(&text.letters[at]).is_none());
        }
        let last = (departure.at + reading.actual + 1).min(text.letters.len() - 1);
        let (cuts, history) = (texts.cuts(rank, start, last), texts.case.job.rank(rank));
        let op = |at: usize| {
            let calls = history.calls.range(cuts[at - start].calls..usize::MAX);
            Some((rank, calls.take_while(|_| text.letters[at] != MARK).find(|call| call.issue().is_some())?.id))
        };
        let [expected, actual] = [expected, actual].map(|places| places.into_iter().filter_map(op).collect());
        let (before, next) = ((start..departure.at).rev().find_map(op), (departure.at..=last).find_map(op));
        Self { expected, actual, before, next, at: (rank, CallId::new(cuts[departure.period].calls)) }
    }

    /// `other` is what the rank did in the place of `ops`, or should have done.
    fn site(&self, case: Case<'_>, ops: &[Spot], other: Option<Spot>) -> Option<Site> {
        let own = || other.map_or_else(|| case.site(ops[0]), |other| case.parting_site(ops[0], other));
        case.covering_site(ops, self.before.into_iter().chain(other)).or_else(own)
    }
}

/// The calls of other ranks in the place that a rank's next op of this sort takes, from `at` on.
fn partners(case: Case<'_>, like: Spot, at: Spot) -> Vec<Spot> {
    let channel = |spot: Spot| Channel::of(case.job, spot.0, &*case.first_op(spot)?);
    let in_place = |(sequence, position): (usize, usize)| {
        let sequence = &case.plan.matched_ops.sequences[sequence];
        let ops = sequence.ops(position);
        let first = case.job.rank(at.0).shape(ops.first()?.1);
        let id = sequence.ids().get(ops.partition_point(|&(call, _)| call < at.1))?;
        (Channel::of(case.job, at.0, first) == channel(like)).then(|| case.plan.matched(*id))
    };
    let matched = case.plan.sequences_of(at.0).find_map(in_place);
    matched.into_iter().flat_map(|it| it.participants()).map(spot).filter(|other| other.0 != at.0).collect()
}

fn and_more(ops: &[Spot]) -> String {
    if ops.len() > 1 { format!(", and {} after it", crate::count(ops.len() - 1, "op")) } else { String::new() }
}

/// It has none if the story is of step marks alone.
pub(super) fn finding(texts: &Texts<'_>, story: &Story<'_>) -> Option<Finding> {
    let (case, calls, culprits) = (texts.case, Calls::of(texts, story), story.ranks());
    let (who, they) = (words::capital(words::ranks(&culprits)), if culprits.len() == 1 { "it" } else { "they" });
    let reading = story.reading(story.lapses[0]);
    let op = *if story.change == Change::Added { &calls.actual } else { &calls.expected }.first()?;
    let mut others = partners(case, op, calls.at);
    others.retain(|other| culprits.binary_search(&other.0).is_err());
    let kept = |what: &str| {
        if others.is_empty() { String::new() } else { format!(" {} {what}.", words::capital(words::ranks_at(&others))) }
    };
    let mut finding = match story.change {
        Change::Skipped => {
            let (what, more) = (
                calls.next.map_or_else(|| case.what_and_where(op), |next| case.told_from(op, next)),
                and_more(&calls.expected),
            );
            let message = format!(
                "{who} skipped {what}{more}, which {they} had issued at this point before.{}",
                kept("kept to the pattern")
            );
            let mut finding = Finding::new(Kind::MissingOp, culprits.clone(), message);
            let next = calls.next.map(|next| case.told_from(next, op)).filter(|next| *next != what);
            finding.details.extend(next.map(|next| format!("{} went on to {next}", words::ranks(&culprits))));
            let key = others.first().and_then(|&other| case.key(other));
            Finding { key, site: calls.site(case, &calls.expected, calls.next), ..finding }
        }
        Change::Added => {
            let (what, more) = (case.what_and_where(op), and_more(&calls.actual));
            let message =
                format!("{who} issued {what}{more}, which {they} had not at this point before.{}", kept("did not"));
            let site =
                calls.site(case, &calls.actual, calls.expected.first().copied().filter(|_| calls.actual.len() > 1));
            Finding { key: case.key(op), site, ..Finding::new(Kind::ExtraOp, culprits.clone(), message) }
        }
        Change::Swapped | Change::Replaced => {
            let instead = *calls.actual.first()?;
            let (usual, odd, kind) =
                (case.told_from(op, instead), case.told_from(instead, op), kind_of(case, story.change, op, instead)?);
            let message = match story.change {
                Change::Swapped => format!(
                    "{who} issued {odd} before {usual}, and had done so the other way round before.{}",
                    kept("kept to that order")
                ),
                _ => format!("{who} issued {odd} where {they} had issued {usual} before.{}", kept("kept to that")),
            };
            let site = if story.change == Change::Swapped {
                case.parting_site(op, instead)
            } else {
                case.parting_site(instead, op)
            };
            let mut finding = Finding { key: case.key(instead), site, ..Finding::new(kind, culprits.clone(), message) };
            if story.change == Change::Swapped && kind != Kind::GroupOrder {
                finding.advice = "Make these calls in one order on every rank. A set, or a dict that is filled as data come, has none.";
            }
            finding
        }
    };
    let or_else = match (story.change, calls.expected.first()) {
        _ if reading.actual + reading.resumed > 1 || story.lapses[0].reading(Change::Skipped).is_none() => None,
        (Change::Skipped, _) => Some("issued that op too early, or once too often".to_owned()),
        (Change::Added, Some(&due)) => Some(format!("skipped {}", case.what_and_where(due))),
        _ => None,
    };
    finding.details.extend(or_else.map(|other| format!("the trace stops there, so {they} may rather have {other}")));
    let departure = |rank: &Rank| {
        let lapse = story.lapses.iter().find(|lapse| lapse.rank == *rank)?;
        Some((*rank, CallId::new(texts.cuts(*rank, lapse.departure.at, lapse.departure.at)[0].calls)))
    };
    finding.anchors = vec![op, *calls.actual.first().unwrap_or(&op)];
    finding.called_from = case.called_from(&finding);
    finding.anchors = culprits.iter().filter_map(departure).chain(others).collect();
    Some(finding)
}

fn kind_of(case: Case<'_>, change: Change, usual: Spot, odd: Spot) -> Option<Kind> {
    let (usual, odd) = (case.first_op(usual)?, case.first_op(odd)?);
    Some(match (change, Signature::of(&usual).difference(&Signature::of(&odd))) {
        (Change::Swapped, _) if usual.kind.is_p2p() || odd.kind.is_p2p() => Kind::P2pCycle,
        (Change::Swapped, _) if usual.key.pg_id != odd.key.pg_id => Kind::GroupOrder,
        (Change::Replaced, Some(difference)) if usual.key == odd.key => Kind::of(difference),
        // What differs is in a later member of a batch, or in an all-to-all's splits.
        (Change::Replaced, None) if usual.stack == odd.stack && usual.key == odd.key => Kind::of(Difference::Size),
        _ => Kind::OpMismatch,
    })
}
