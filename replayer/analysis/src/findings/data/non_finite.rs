//! `non_finite`: the first op at which a NaN or an infinity entered, and from which ranks.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use commtrace_model::{MatchedOp, Participant};
use commtrace_schemas::{Fingerprint, Rank};
use rayon::prelude::*;

use super::episodes::{self, Episode, Outcome};
use super::forerunners::Forerunners;
use crate::count;
use crate::findings::case::{Case, spot};
use crate::findings::{FaultIn, Finding, Kind, Severity, words};
use crate::origin::{self, Place, What};

/// The steps whose magnitudes are shown, and the later sources that are.
const SHOWN_STEPS: usize = 5;
const SHOWN_SOURCES: usize = 3;

/// With a note on the overflows that were skipped.
pub(super) fn find(case: Case<'_>) -> (Option<Finding>, Option<String>) {
    let episodes = Vec::from_par_iter(case.job.ranks.par_iter().map(episodes::of));
    let found = |outcome| {
        let (first, later) = origin::split_first(case.job, case.plan, sources(case, &episodes, outcome));
        (!first.is_empty()).then_some((first, later))
    };
    let error = found(Outcome::Harmful).map(|(first, later)| finding(case, &first, &later));
    let warning = || {
        let (first, later) = found(Outcome::Doubtful)?;
        let mut finding = finding(case, &first, &later);
        finding.message += " Nothing shows that it reached the parameters.";
        Some(Finding { severity: Severity::Warning, ..finding })
    };
    let note = found(Outcome::Skipped).map(|(first, _)| {
        let skipped = |of_rank: &Vec<Episode>| of_rank.iter().filter(|it| it.outcome == Outcome::Skipped).count();
        format!(
            "the job skipped its optimizer's step after non-finite values {}, as a loss scaler does. The first were on \
             {} in step {}{}",
            count(episodes.iter().map(skipped).max().unwrap_or(0), "time"),
            words::ranks(&ranks_of(&first)),
            first[0].step(case.job),
            first[0].site(case.job).map_or_else(String::new, |site| format!(", at {site}")),
        )
    });
    (error.or_else(warning), note)
}

fn ranks_of(places: &[Place]) -> Vec<Rank> {
    places.iter().map(|place| place.rank).collect()
}

fn sources(case: Case<'_>, episodes: &[Vec<Episode>], outcome: Outcome) -> Vec<Place> {
    let forerunners = Vec::from_iter(case.job.ranks.iter().map(|history| LazyCell::new(|| Forerunners::of(history))));
    let place = |rank: Rank, what| {
        let first = Place { rank, what };
        forerunners[rank.index()].before(case.job, first).unwrap_or(first)
    };
    let firsts = case.job.ranks.iter().zip(episodes).filter_map(|(history, episodes)| {
        Some(place(history.rank, episodes.iter().find(|it| it.outcome == outcome)?.first))
    });
    origin::sources(case.job, case.plan, firsts.collect(), |participant| {
        let (rank, at) = (participant.rank, case.job.values_at(participant)?);
        case.job.rank(rank).values.ops[at].input.as_ref().filter(|input| !input.is_finite())?;
        let is_no_later = |first: &What| matches!(*first, What::Input(it) | What::Output(it) if it < at);
        let of_rank = &episodes[rank.index()];
        let episode = of_rank.get(of_rank.partition_point(|it| it.ops.end <= at));
        let first = episode.filter(|it| it.ops.contains(&at)).map(|it| it.first);
        Some(place(rank, first.filter(is_no_later).unwrap_or(What::Input(at))))
    })
}

/// `3 NaNs and 1 infinity`.
fn contents(values: &Fingerprint) -> String {
    let infinite = values.infinite();
    let infinities = if infinite == 1 { "1 infinity".to_owned() } else { format!("{infinite} infinities") };
    let parts = [(values.nan, count(values.nan as usize, "NaN")), (infinite, infinities)];
    Vec::from_iter(parts.into_iter().filter(|(count, _)| *count > 0).map(|(_, text)| text)).join(" and ")
}

fn values_at(case: Case<'_>, place: Place) -> Option<&Fingerprint> {
    let values = &case.job.rank(place.rank).values;
    match place.what {
        What::Input(at) => values.ops[at].input.as_ref(),
        What::Output(at) => values.ops[at].output.as_ref(),
        What::Parameter { update, tensor } => Some(&values.updates[update].parameters[tensor].values),
    }
}

/// `the input of all_reduce(…) on group 0 at train.py:41`.
fn name(case: Case<'_>, place: Place) -> String {
    let op = || case.what_and_where((place.rank, place.call(case.job)));
    match place.what {
        What::Input(_) => format!("the input of {}", op()),
        What::Output(_) => format!("the output of {}", op()),
        What::Parameter { .. } => place.parameter(case.job).unwrap_or_default(),
    }
}

fn finding(case: Case<'_>, first: &[Place], later: &[Place]) -> Finding {
    let (job, place, mut culprits) = (case.job, first[0], ranks_of(first));
    let (held, step) = (values_at(case, place).map(contents).unwrap_or_default(), place.step(job));
    let mut message = format!("In step {step}, {} had {held} on rank {}.", name(case, place), place.rank);
    message +=
        &if first.len() > 1 { format!(" So it was on {}.", words::ranks(&culprits[1..])) } else { String::new() };
    let matched = place.matched(job, case.plan);
    let inputs = Vec::from_iter(matched.iter().flat_map(|it| it.participants()).map(|it| (it.rank, input(case, it))));
    let finite =
        Vec::from_iter(inputs.iter().filter_map(|&(rank, input)| Some((rank, input.filter(|it| it.is_finite())?))));
    let (mut is_proved, mut fault_in) = (true, FaultIn::Unknown);
    match place.what {
        What::Input(_)
            if matched.is_some_and(|it| it.message.is_none() && it.size() > 1 && first.len() >= it.size()) =>
        {
            message += " It arose on every rank at once, as when the model diverges.";
            fault_in = FaultIn::Code;
        }
        What::Input(_) => message += " No op had brought any there, so it arose in that rank's own compute or data.",
        What::Parameter { .. } => {
            message += " No op had carried any, so it came from that rank's own gradient or optimizer."
        }
        What::Output(_) if finite.len() == inputs.len() && finite.len() > 1 && first.len() > 1 => {
            let largest = finite.iter().map(|(_, it)| it.max_abs.0).fold(0.0, f64::max);
            culprits = finite.iter().filter(|(_, it)| it.max_abs.0 >= largest / 2.0).map(|&(rank, _)| rank).collect();
            message += &format!(
                " Every input was finite, so the op itself overflowed. The largest, up to {}, were on {}.",
                number(largest),
                words::ranks(&culprits)
            );
            fault_in = FaultIn::Code;
        }
        What::Output(_) => {
            message += " No rank is known to have put any in.";
            is_proved = false;
        }
    }
    let history = job.rank(place.rank);
    if history.is_resumed() && step <= history.steps_before() + 1 {
        message += " The trace begins just before, so it may be older.";
        (is_proved, fault_in) = (false, FaultIn::Unknown);
    }
    let shown = if culprits.contains(&place.rank) {
        Some(place)
    } else {
        first.iter().copied().find(|it| culprits.contains(&it.rank))
    };
    let mut details = shown.map(|place| growth(case, place, &culprits)).unwrap_or_default();
    details.extend(
        later
            .iter()
            .take(SHOWN_SOURCES)
            .map(|&it| format!("rank {} came by its own later, in step {}: {}", it.rank, it.step(job), name(case, it))),
    );
    let finding = Finding { details, fault_in, ..Finding::new(Kind::NonFinite, culprits, message) };
    super::about(case, place, finding.proved_if(is_proved))
}

fn input(case: Case<'_>, participant: Participant) -> Option<&Fingerprint> {
    case.job.values(participant)?.input.as_ref()
}

/// The largest among the finite values of its input, if it has any.
fn magnitude(case: Case<'_>, participant: Participant) -> Option<f64> {
    let (values, [count, _]) = (input(case, participant)?, case.job.rank(participant.rank).ops.counts(participant.op));
    let has_finite = values.max_abs.0 > 0.0 || count.is_none_or(|it| it > values.nan.saturating_add(values.infinite()));
    has_finite.then_some(values.max_abs.0)
}

fn number(value: f64) -> String {
    if value == 0.0 || (0.01..1e4).contains(&value) { format!("{value:.3}") } else { format!("{value:.2e}") }
}

/// For each of the last steps up to `place`, the largest magnitude that its rank put in at its line, and the others'.
fn growth(case: Case<'_>, place: Place, culprits: &[Rank]) -> Vec<String> {
    let (job, history) = (case.job, case.job.rank(place.rank));
    let (What::Input(last) | What::Output(last), Some(own)) = (place.what, place.participant(job)) else {
        return Vec::new();
    };
    let sort = |it: Participant| (case.call(spot(it)).stack(), case.shape(it).kind, case.shape(it).key.pg_id);
    let places = (0..=last).rev().map(|at| Place { what: What::Input(at), ..place });
    let mut by_step = BTreeMap::<usize, (Option<f64>, BTreeMap<Rank, f64>)>::new();
    for earlier in places.take_while(|it| it.step(job) + SHOWN_STEPS > place.step(job)) {
        let Some(ours) = earlier.participant(job).filter(|&it| sort(it) == sort(own) && input(case, it).is_some())
        else {
            continue;
        };
        let (largest, others) = by_step.entry(earlier.step(job)).or_default();
        *largest = largest.iter().copied().chain(magnitude(case, ours)).reduce(f64::max);
        let peers = earlier.matched(job, case.plan).into_iter().flat_map(MatchedOp::participants);
        for (rank, theirs) in
            peers.filter(|it| !culprits.contains(&it.rank)).filter_map(|it| Some((it.rank, magnitude(case, it)?)))
        {
            let largest = others.entry(rank).or_default();
            *largest = largest.max(theirs);
        }
    }
    let line = |(step, (ours, others)): (usize, (Option<f64>, BTreeMap<Rank, f64>))| {
        let [least, most] = [f64::min, f64::max].map(|pick| others.values().copied().reduce(pick).map(number));
        let range =
            least.zip(most).map(|(least, most)| if least == most { most } else { format!("{least} to {most}") });
        let others = range.map_or_else(String::new, |range| {
            format!(", {}{range} on the others", if ours.is_some() { "" } else { "and the largest was " })
        });
        let ours = ours.map_or_else(
            || "no value was finite".to_owned(),
            |it| format!("the largest finite magnitude was {}", number(it)),
        );
        format!("step {step}: {ours} on rank {}{others}", history.rank)
    };
    by_step.into_iter().map(line).collect()
}
