//! Blame by a rank's own past. The culprit is who left its pattern while the others kept theirs.
//!
//! Ranks leave their patterns all the time, for an evaluation or at the end of a loop, but they do it together. A departure
//! is a fault if a partner went on without it (`unshared`), or if the job is stuck near it and gets past that point once it
//! is undone (`near`). Where neither holds, as in a first step, the vote's findings stand.

mod near;
mod story;
mod telling;
mod texts;
mod unshared;

use commtrace_model::habit::Change;
use commtrace_model::{CallId, Witness};
use commtrace_schemas::Rank;
use indexmap::IndexMap;
use story::{Lapse, Story, Trouble};
use texts::{Detail, Texts};
use unshared::Sign;

use super::case::{Case, Spot};
use super::waits::Waits;
use super::{Finding, Kind, Severity, words};

/// The most stories that are tested for a stuck job. Each takes a run of the model.
const MOST_TESTS: usize = 8;

/// `faults` are the disagreements and cycles as the vote has them. Returns those that stand, or better ones.
pub(super) fn judge(case: Case<'_>, waits: &Waits<'_>, faults: Vec<Finding>) -> Vec<Finding> {
    let (before, mut warnings, mut voted) = (Trouble::of(case, waits), Vec::new(), None);
    for detail in [Detail::Sizes, Detail::Lines] {
        let texts = Texts::of(case, detail);
        let trial = Trial { texts: &texts, faults: &faults, before };
        let (errors, silent): (Vec<_>, Vec<_>) = trial.out_of_step().into_iter().partition(Finding::is_error);
        warnings = if warnings.is_empty() { silent } else { warnings };
        let found = Some(errors).filter(|it| !it.is_empty()).or_else(|| trial.near_the_trouble(waits));
        if let Some(found) = found {
            return found;
        }
        voted = voted.or_else(|| trial.ask_twins(faults.first()?));
        if texts.all.is_empty() || !texts.has_varying_sizes() {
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
            // Other ranks may have gone wrong earlier, before they had a past.
            let is_earlier = |it: &&Finding| {
                let is_before =
                    |&(rank, call): &Spot| finding.anchors.first().is_some_and(|at| at.0 == rank && call < at.1);
                let is_other = it.culprits.iter().all(|rank| !finding.culprits.contains(rank));
                it.is_proved() && is_other && it.anchors.iter().any(is_before)
            };
            if left.is_none() && findings.is_empty() {
                findings.extend(self.faults.iter().filter(is_earlier).cloned());
            }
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
}
