//! Blame by a rank's own past. The culprit is who left its pattern while the others kept theirs.
//!
//! Ranks leave their patterns all the time, for an evaluation or at the end of a loop, but they do it together. A departure
//! is a fault if a partner went on without it (`unshared`), or if the job is stuck near it and gets past that point once it
//! is undone (`story`). Where neither holds, as in a first step, the vote's findings stand.

mod story;
mod telling;
mod texts;
mod unshared;

use commtrace_model::habit::Change;
use commtrace_model::{CallId, Witness};
use commtrace_schemas::Rank;
use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use story::{Lapse, Story, Trouble};
use texts::{Detail, MARK, Texts};
use unshared::Sign;

use super::case::Case;
use super::waits::{Waits, waiting};
use super::{Confidence, Finding, Kind, Severity, words};

/// The most stories that are tested for a stuck job. Each takes a run of the model.
const MOST_TESTS: usize = 8;
/// A job with fewer calls gets more tests, for as many calls in all. Its first steps depart from each other all the time.
const CALLS_TESTED: usize = 100_000;

/// `faults` are the disagreements and cycles as the vote has them. Returns those that stand, or better ones.
pub(super) fn judge(case: Case<'_>, waits: &Waits<'_>, faults: Vec<Finding>) -> Vec<Finding> {
    let (before, mut warnings, mut voted) = (Trouble::of(case, waits), Vec::new(), None);
    for detail in [Detail::Sizes, Detail::Lines] {
        let texts = Texts::of(case, detail);
        let trial = Trial { texts: &texts, faults: &faults, before };
        let (errors, silent): (Vec<_>, Vec<_>) = trial.out_of_step().into_iter().partition(Finding::is_error);
        warnings = if warnings.is_empty() { silent } else { warnings };
        let found = Some(errors).filter(|it| !it.is_empty()).or_else(|| trial.near_the_trouble(waits));
        voted = voted.or_else(|| trial.ask_twins(faults.first()?));
        if let Some(found) = found {
            return found;
        } else if texts.all.is_empty() || !texts.has_varying_sizes() {
            break;
        }
    }
    let rest = faults.into_iter().skip(usize::from(voted.is_some()));
    voted.into_iter().chain(rest).chain(warnings).collect()
}

struct Trial<'a> {
    texts: &'a Texts<'a>,
    faults: &'a [Finding],
    before: Trouble,
}

/// Those that went the same way, in the order of the first of each.
fn by_way<'a>(lapses: impl Iterator<Item = Lapse<'a>>) -> Vec<Vec<Lapse<'a>>> {
    let mut ways = IndexMap::<_, Vec<_>>::new();
    lapses.for_each(|lapse| ways.entry(lapse.way()).or_default().push(lapse));
    let mut ways = Vec::from_iter(ways.into_values());
    ways.iter_mut().for_each(|lapses| lapses.sort_by_key(|lapse| (lapse.rank, lapse.departure.at)));
    ways
}

impl Trial<'_> {
    /// What is left if the stories' repair mends the job.
    fn test(&self, stories: &[&Story<'_>]) -> Option<Trouble> {
        let after = Trouble::after(self.texts, stories);
        let is_better = after.differences < self.before.differences || self.before.is_stuck || self.faults.is_empty();
        (!after.is_stuck && after.differences <= self.before.differences && is_better).then_some(after)
    }

    /// For the departures that partners did not share.
    fn out_of_step(&self) -> Vec<Finding> {
        let mut found = unshared::find(self.texts);
        found.sort_by_key(|(lapse, _)| lapse.departure.at);
        let sign = |story: &Story<'_>| {
            found.iter().filter(|(lapse, _)| lapse.way() == story.lapses[0].way()).map(|&(_, sign)| sign).max()
        };
        let mut all = Vec::from_iter(by_way(found.iter().map(|&(lapse, _)| lapse)).iter().map(|it| Story::all(it)));
        all.retain(|stories| !stories.is_empty());
        all.truncate(MOST_TESTS);
        // A swap puts nothing after it out of step, so it is left to be tested if the job is stuck there.
        let (swaps, mut shifts): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it[0].change == Change::Swapped);
        let as_warning = |finding| Finding { severity: Severity::Warning, ..finding };
        let swapped = swaps.iter().filter(|_| self.faults.is_empty()).filter_map(|stories| {
            let mut finding = self.tell(&stories[0], true)?;
            finding.message += " The ops are alike, so each completed with the other's data.";
            Some(as_warning(Finding { kind: Kind::OpMismatch, ..finding }))
        });
        let mut findings = Vec::from_iter(swapped);
        let Some(first) = shifts.first().cloned() else { return findings };
        // A skip of all of a round but one op looks like that op once too often. The ranks' ends may tell.
        let left = first.iter().filter(|it| matches!(it.change, Change::Skipped | Change::Added)).find_map(|story| {
            let stories = Vec::from_iter([story].into_iter().chain(shifts[1..].iter().map(|it| &it[0])));
            Some((story.clone(), self.test(&stories)?))
        });
        if let Some((story, _)) = &left {
            shifts[0] = vec![story.clone()];
        }
        for story in shifts.iter().map(|stories| &stories[0]) {
            let is_plain = sign(story) == Some(Sign::Lines) || (left.is_some() && !self.faults.is_empty());
            let Some(mut finding) = self.tell(story, left.is_some() && is_plain).filter(|_| is_plain || left.is_some())
            else {
                continue;
            };
            if self.faults.is_empty() {
                finding.message += " The ops are alike, so they still complete, with wrong numbers.";
            }
            finding.details.push("from there on the ranks are out of step".to_owned());
            findings.push(if is_plain { finding } else { as_warning(finding) });
        }
        if findings.iter().any(Finding::is_error) {
            findings.extend(self.independent(left.map(|(_, after)| after)));
        }
        findings
    }

    /// The faults that a repair leaves: disagreements that the job ran past.
    fn independent(&self, after: Option<Trouble>) -> impl Iterator<Item = Finding> {
        let is_past = move |fault: &&Finding| {
            let is_about_arguments = !matches!(fault.kind, Kind::MissingOp | Kind::ExtraOp | Kind::OpMismatch);
            let has_completed = |&(rank, call): &(Rank, CallId)| {
                self.texts.case.job.rank(rank).calls.get(call).is_some()
                    && self.texts.case.evidence.completed(rank, call)
            };
            after.is_some_and(|it| it.differences > 0) && is_about_arguments && fault.anchors.iter().all(has_completed)
        };
        self.faults.iter().filter(is_past).cloned()
    }

    /// The story's finding. If most ranks are in it, the few that kept their pattern may be the ones at fault.
    fn tell(&self, story: &Story<'_>, is_tested: bool) -> Option<Finding> {
        let mut finding = telling::finding(self.texts, story)?;
        let (ranks, partners) = (finding.culprits.len(), story.partners(self.texts));
        let (others, them) = (story.bystanders(self.texts).len(), words::ranks(&partners));
        if story.change == Change::Added && ranks > others && !partners.is_empty() {
            // Ops are added by design, as for a first evaluation.
            let line = finding.site.as_ref().map_or_else(String::new, |site| format!(" at {site}"));
            let message = format!(
                "{} skipped the op{line} that {} issued.",
                words::capital(them),
                words::ranks(&finding.culprits)
            );
            let Finding { key, site, called_from, anchors, .. } = finding;
            return Some(Finding {
                key,
                site,
                called_from,
                anchors,
                ..Finding::new(Kind::MissingOp, partners, message).proved_if(is_tested)
            });
        }
        let is_outnumbered = ranks > others || (ranks == others && story.change == Change::Added);
        if is_outnumbered && !partners.is_empty() {
            finding.details.push(format!("or else that change was meant, and {them} did not make it"));
        }
        let is_established = story.lapses.iter().all(|lapse| lapse.departure.is_established());
        Some(finding.proved_if(is_tested && is_established && !is_outnumbered))
    }

    /// For a job that is stuck, or whose ranks disagree, by the departures next to each rank's part in that.
    fn near_the_trouble(&self, waits: &Waits<'_>) -> Option<Vec<Finding>> {
        self.faults.first().filter(|_| !self.texts.all.is_empty())?;
        let (lapses, held) = self.suspects(waits);
        let astray = Vec::from_iter(lapses.iter().filter(|it| held[&it.rank] == it.departure.at).map(|it| it.rank));
        let ranks = &self.texts.case.job.ranks;
        let (world, calls) = (ranks.len(), ranks.iter().map(|it| it.calls.len()).sum::<usize>());
        let mut tests = 0..MOST_TESTS.max(CALLS_TESTED / calls.max(1));
        let mut ways = by_way(lapses.into_iter());
        ways.truncate(MOST_TESTS * MOST_TESTS);
        ways.iter_mut().for_each(|lapses| self.add_twins(lapses));
        // Ranks that went the same way at different times may have had different reasons.
        let apart = ways.iter().filter(|it| it.iter().any(|lapse| lapse.departure.at != it[0].departure.at));
        let apart = Vec::from_iter(apart.flatten().take(MOST_TESTS).map(|&lapse| vec![lapse]));
        ways.retain(|lapses| lapses.len() < world);
        ways.sort_by_key(|it| (!it[0].departure.is_established(), !astray.contains(&it[0].rank), it.len(), it[0].rank));
        ways.extend(apart);
        let is_allowed = |story: &Story<'_>| {
            let (ranks, others) = (story.ranks(), story.bystanders(self.texts).len());
            let all_astray = ranks.len() + astray.iter().filter(|rank| ranks.binary_search(rank).is_err()).count();
            let (departure, reading) = (story.lapses[0].departure, story.reading(story.lapses[0]));
            let is_established = departure.is_established();
            let is_past = held.get(&ranks[0]).is_some_and(|&at| at > departure.at);
            match story.change {
                // A short loop has just ended. To undo all that came after would mend any job.
                _ if (is_past || story.change == Change::Skipped)
                    && reading.resumed < departure.period.max(2)
                    && reading.expected.max(reading.actual) > 2 * departure.period =>
                {
                    false
                }
                Change::Added if reading.resumed == 0 && story.is_met(self.texts) => false,
                Change::Replaced if story.lapses[0].text.letters[departure.at] == MARK => false,
                // One round is too little to go by for much.
                _ if !is_established && reading.expected.max(reading.actual) > (departure.period / 4).max(2) => false,
                Change::Skipped | Change::Swapped => is_established || ranks.len() <= others,
                Change::Replaced if self.is_resized(story) => ranks.len() <= others,
                _ => ranks.len() <= others && 2 * all_astray < world,
            }
        };
        let mut working = Vec::from_iter(ways.iter().filter_map(|lapses| {
            let stories = Story::all(lapses).into_iter().filter(is_allowed);
            let stories = stories.filter(|it| {
                it.change != Change::Replaced || it.reading(it.lapses[0]).resumed > 0 || self.is_resized(it)
            });
            let mut told = Vec::from_iter(stories.filter_map(|story| Some((self.tell(&story, true)?, story))));
            let (at, after) = told
                .iter()
                .enumerate()
                .find_map(|(at, (_, story))| Some((at, tests.next().and_then(|_| self.test(&[story]))?)))?;
            // Where the trace stops at the departure, a repair shows who it was, but not how much a skip left out.
            let Lapse { text, departure, .. } = lapses[0];
            let is_open_skip = departure.at + 1 == text.letters.len() && told[0].1.change == Change::Skipped;
            let (finding, story) = told.swap_remove(if is_open_skip { 0 } else { at });
            Some((finding, after, story))
        }));
        let is_established = |story: &Story<'_>| story.lapses[0].departure.is_established();
        // Of one rank's stories, the earlier is the cause of the later.
        let culprits = working.first()?.0.culprits.clone();
        let own = (0..working.len()).filter(|&at| working[at].0.culprits == culprits);
        let (mut finding, after, story) = working.remove(own.min_by_key(|&at| working[at].2.lapses[0].departure.at)?);
        let rivals = working.into_iter().filter(|(rival, _, it)| {
            rival.culprits != finding.culprits && is_established(it) >= is_established(&story)
        });
        let rivals = Vec::from_iter(rivals.map(|(rival, ..)| rival));
        if astray.iter().any(|rank| finding.culprits.binary_search(rank).is_err()) {
            finding.confidence = Confidence::Suspected;
        }

        // The vote has more to go by where the rank has come to a line that is new to it, and its trace stops.
        let is_open = story.change == Change::Added
            && story.lapses[0].reading(Change::Skipped).is_none()
            && story.reading(story.lapses[0]).resumed == 0;
        let is_alike = |it: &Finding| {
            it.culprits == finding.culprits
                && ((it.kind, it.line()) == (finding.kind, finding.line())
                    || (is_open && it.kind == Kind::MissingOp && it.is_proved()))
        };
        if let Some(voted) = self.faults.iter().find(|it| is_alike(it)) {
            finding = Finding { confidence: voted.confidence.max(finding.confidence), ..voted.clone() };
        } else if self.faults[0].is_proved() && self.faults[0].culprits == finding.culprits {
            finding.confidence = Confidence::Proved;
        } else if self.faults[0].is_proved() && !is_established(&story) {
            return None;
        } else {
            for rival in rivals {
                finding.message += &format!(" Or else: {}", rival.message);
                finding.culprits.extend(rival.culprits);
                finding.confidence = Confidence::Suspected;
            }
            finding.culprits.sort_unstable();
            finding.culprits.dedup();
            finding.details.extend(
                waits.describe_all(&Vec::from_iter(waits.knots.iter().flat_map(|it| it.all_blocked.iter().copied()))),
            );
        }
        Some([finding].into_iter().chain(self.independent(Some(after))).collect())
    }

    /// Adds the ranks that had come the same way as the first, and departed with it.
    fn add_twins<'a>(&'a self, lapses: &mut Vec<Lapse<'a>>) {
        let Lapse { text, departure, .. } = lapses[0];
        for text in self.texts.twins(text, departure.at + 1) {
            let Ok(at) = text.departures.binary_search_by_key(&departure.at, |it| it.at) else { continue };
            lapses.extend(text.ranks.iter().map(|&rank| Lapse { rank, text, departure: &text.departures[at] }));
        }
        lapses.sort_by_key(|lapse| (lapse.rank, lapse.departure.at));
        lapses.dedup_by_key(|lapse| lapse.rank);
    }

    /// For two ranks that disagree and have no past. The ranks that had come the same way as both may side with one.
    fn ask_twins(&self, fault: &Finding) -> Option<Finding> {
        let [a, b] = fault.culprits[..].try_into().ok().filter(|_| !self.texts.all.is_empty())?;
        let at = |rank| Some(self.texts.place_of_call(rank, fault.anchors.iter().find(|spot| spot.0 == rank)?.1));
        let at = at(a)
            .filter(|&place| at(b) == Some(place) && self.texts.of_rank(a).starts_like(self.texts.of_rank(b), place))?;
        let votes =
            |rank| self.texts.twins(self.texts.of_rank(rank), at + 1).map(|text| text.ranks.len()).sum::<usize>();
        let odd = [(a, b), (b, a)].into_iter().find(|&(odd, usual)| votes(odd) == 1 && votes(usual) > 1)?.0;
        let (told, _) = fault.message.split_once(" There is no majority")?;
        let message = format!("{told} The group has no majority; the job's other ranks decide it.");
        Some(Finding { culprits: vec![odd], message, ..fault.clone() })
    }

    /// Whether the rank issued an op from the usual line, with other arguments.
    fn is_resized(&self, story: &Story<'_>) -> bool {
        let [expected, actual] = story.lapses[0].way();
        expected == actual
    }

    /// The departures on both sides of where each rank is held, and those places.
    fn suspects<'a>(&'a self, waits: &Waits<'_>) -> (Vec<Lapse<'a>>, FxHashMap<Rank, usize>) {
        let case = self.texts.case;
        let mut held = FxHashMap::<Rank, CallId>::default();
        let spots = waits
            .all_blocked
            .iter()
            .flat_map(waiting)
            .chain(self.faults[0].anchors.iter().copied().filter(|_| !self.before.is_stuck));
        spots.for_each(|(rank, call)| {
            _ = held.entry(rank).and_modify(|first| *first = call.min(*first)).or_insert(call)
        });
        let (mut lapses, mut places) = (Vec::new(), FxHashMap::default());
        for rank in case.job.ranks.iter().map(|history| history.rank) {
            let text = self.texts.of_rank(rank);
            if text.departures.is_empty() {
                continue;
            }
            let at = held.get(&rank).map_or(text.letters.len(), |&call| self.texts.place_of_call(rank, call));
            let (earlier, later) = text.departures.split_at(text.departures.partition_point(|it| it.at <= at));
            let near =
                earlier.iter().rev().take(MOST_TESTS).filter(|it| at - it.at <= it.enough() + it.readings[0].actual);
            let next = later.first().filter(|it| it.at - at <= it.period);
            places.insert(rank, at);
            lapses.extend(near.rev().chain(next).map(|departure| Lapse { rank, text, departure }));
        }
        (lapses, places)
    }
}
