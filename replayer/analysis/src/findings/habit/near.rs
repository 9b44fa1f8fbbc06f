//! For a stuck job: which of the departures near the ranks' stops is its cause.

use commtrace_model::CallId;
use commtrace_model::habit::{Change, Reading};
use commtrace_schemas::Rank;
use rustc_hash::FxHashMap;

use super::story::{Lapse, Story};
use super::texts::MARK;
use super::{MOST_TESTS, Trial, by_way};
use crate::findings::waits::{Waits, waiting};
use crate::findings::{Confidence, Finding, Kind};

/// A job with fewer calls gets more tests, for as many calls in all. Its first steps depart from each other all the time.
const CALLS_TESTED: usize = 100_000;

/// Whether the rank may just have come to the end of an inner loop, as in a pipeline's first step.
fn may_have_left_loop(Lapse { text, departure, .. }: Lapse<'_>, reading: Reading) -> bool {
    let is_inner = 4 * (departure.rounds + 1) * departure.period < 3 * departure.at;
    let is_first = is_inner && !text.letters[..departure.at].contains(&MARK);
    (reading.resumed == 0 && reading.actual > 2 * departure.period) || (is_first && reading.resumed < departure.period)
}

impl Trial<'_> {
    /// For a job that is stuck, or whose ranks disagree, by the departures next to each rank's part in that.
    pub(super) fn near_the_trouble(&self, waits: &Waits<'_>) -> Option<Vec<Finding>> {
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
        let is_at_new_line = |rank: &Rank| {
            let letters = &self.texts.of_rank(*rank).letters;
            held.get(rank).is_some_and(|&at| letters.get(at).is_some_and(|letter| !letters[..at].contains(letter)))
        };
        let has_new_partner = |story: &Story<'_>| story.partners(self.texts).iter().all(is_at_new_line);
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
                // To undo an addition that the trace stops in mends any cycle.
                Change::Added if reading.resumed == 0 && (story.is_met(self.texts) || has_new_partner(story)) => false,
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
        let reading = story.reading(story.lapses[0]);
        if may_have_left_loop(story.lapses[0], reading)
            || astray.iter().any(|rank| finding.culprits.binary_search(rank).is_err())
        {
            finding.confidence = Confidence::Suspected;
        }

        // The vote has more to go by where the rank has come to a line that is new to it, and its trace stops.
        let is_open =
            story.change == Change::Added && story.lapses[0].reading(Change::Skipped).is_none() && reading.resumed == 0;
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
            // A text without departures is all new, and so short, or goes round and round.
            if text.departures.is_empty() && text.letters.len() > text.symbols.len() {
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
