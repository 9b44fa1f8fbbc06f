//! A story: some ranks left their pattern in one way. It is tested by undoing that, and running the job again.

use std::ops::Range;

use commtrace_model::habit::{Change, Departure, Reading};
use commtrace_model::{Blocked, Cut, Difference, MatchedOp, Participant, Selection, Splice, StepRange, simulate_past};
use commtrace_schemas::{OpKind, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::texts::{Channel, Detail, Text, Texts};
use crate::findings::case::{Case, spot};
use crate::findings::waits::Waits;
use crate::findings::{threads, with_case};

/// One rank's departure.
#[derive(Clone, Copy)]
pub(super) struct Lapse<'a> {
    pub rank: Rank,
    pub text: &'a Text,
    pub departure: &'a Departure,
}

impl Lapse<'_> {
    /// Equal for ranks that went to the same line in the place of the same other.
    pub fn way(self) -> [u64; 2] {
        [self.departure.expected(0), self.departure.at].map(|at| self.text.symbol(at).line)
    }

    pub fn reading(self, change: Change) -> Option<Reading> {
        self.departure.readings.iter().copied().find(|reading| reading.change == change)
    }

    /// The places of what the pattern has, and of what the rank did instead. Of an addition that the trace stops in, the
    /// first symbol that was due counts as missing.
    pub fn stretches(self, reading: Reading) -> [Vec<usize>; 2] {
        let expected = reading.expected.max(usize::from(reading.resumed == 0));
        let at = self.departure.at;
        [(0..expected).map(|offset| self.departure.expected(offset)).collect(), (at..at + reading.actual).collect()]
    }

    /// Those that it has more or fewer ops on than it should, or else all that it touches.
    pub fn channels(self, reading: Reading) -> Vec<Channel> {
        let [expected, actual] = self.stretches(reading);
        let own = match reading.change {
            Change::Skipped => expected,
            Change::Added => actual,
            _ => [expected, actual].concat(),
        };
        let mut channels = Vec::from_iter(own.into_iter().flat_map(|at| &self.text.symbol(at).channels).map(|it| it.0));
        channels.sort_unstable();
        channels.dedup();
        channels
    }

    fn splice(self, texts: &Texts<'_>, reading: Reading) -> Splice {
        let (&Departure { at, period, .. }, expected) = (self.departure, self.stretches(reading)[0].len());
        let cuts = texts.cuts(self.rank, at - period, at + reading.actual);
        let inserted = (0..expected).step_by(period).map(|done| cuts[0]..cuts[period.min(expected - done)]).collect();
        let lane = texts.case.job.rank(self.rank).work_lane();
        Splice { rank: self.rank, lane, removed: cuts[period]..cuts[period + reading.actual], inserted }
    }
}

#[derive(Clone)]
pub(super) struct Story<'a> {
    /// In the order of their ranks, and of each rank's calls. Each has a reading with this change.
    pub lapses: Vec<Lapse<'a>>,
    pub change: Change,
}

impl<'a> Story<'a> {
    /// Each that these lapses can be read as, the likeliest first.
    pub fn all(lapses: &[Lapse<'a>]) -> Vec<Self> {
        let changes = lapses[0].departure.readings.iter().map(|reading| reading.change);
        let shared = changes.filter(|&change| lapses.iter().all(|lapse| lapse.reading(change).is_some()));
        shared.map(|change| Self { lapses: lapses.to_vec(), change }).collect()
    }

    pub fn reading(&self, lapse: Lapse<'_>) -> Reading {
        lapse.reading(self.change).expect("a story's lapses have its change")
    }

    pub fn ranks(&self) -> Vec<Rank> {
        let mut ranks = Vec::from_iter(self.lapses.iter().map(|lapse| lapse.rank));
        ranks.dedup();
        ranks
    }

    /// Whether a rank outside it has met the op at which its first departed, in a way that shows that op to be meant.
    pub fn is_met(&self, texts: &Texts<'_>) -> bool {
        let (case, Lapse { rank, departure, .. }, own) = (texts.case, self.lapses[0], self.ranks());
        let calls = case.job.rank(rank).calls.range(texts.cuts(rank, departure.at, departure.at)[0].calls..usize::MAX);
        let Some(first) = calls.filter(|call| call.issue().is_some()).map(|call| (rank, call.id)).next() else {
            return false;
        };
        let is_message = case.first_op(first).is_some_and(|op| op.kind.is_p2p());
        case.matched_ops(first).any(|matched| {
            let mut others = matched.participants().filter(|it| own.binary_search(&it.rank).is_err()).map(spot);
            others.any(
                |other| {
                    if is_message { matched.difference.is_none() } else { case.frames(other) == case.frames(first) }
                },
            )
        })
    }

    /// The ranks that its first has a part with, or that had come exactly the same way, and that are not in it.
    pub fn bystanders(&self, texts: &Texts<'_>) -> FxHashSet<Rank> {
        let Lapse { text, departure, .. } = self.lapses[0];
        let went_on = |other: &&Text| {
            let expected = text.symbol(departure.expected(0)).hash;
            other.letters.len() > departure.at && other.symbol(departure.at).hash == expected
        };
        let twins = texts.twins(text, departure.at).filter(went_on).flat_map(|other| &other.ranks).copied();
        let mut others = FxHashSet::from_iter(self.partners(texts).into_iter().chain(twins));
        self.lapses.iter().for_each(|lapse| _ = others.remove(&lapse.rank));
        others
    }

    /// The ranks that are not in it, of those that its ranks have a part with.
    pub fn partners(&self, texts: &Texts<'_>) -> Vec<Rank> {
        let (job, mut seen, own) = (texts.case.job, FxHashSet::default(), self.ranks());
        let channels = self
            .lapses
            .iter()
            .flat_map(|&it| it.channels(self.reading(it)).into_iter().map(move |channel| (it.rank, channel)));
        let channels = channels.filter(|&(rank, it)| it.is_of_messages() || seen.insert(it.group(job, rank)));
        let mut partners = Vec::from_iter(channels.flat_map(|(rank, it)| it.partners(job, rank)).map(|(rank, _)| rank));
        partners.retain(|rank| own.binary_search(rank).is_err());
        partners.sort_unstable();
        partners.dedup();
        partners
    }
}

/// What is wrong with a job, as far as a repair can mend it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Trouble {
    /// Whether ranks disagree on an op that they wait in, wait for each other, or wait for one that has left.
    pub is_stuck: bool,
    /// How many ops the ranks disagree on.
    pub differences: usize,
}

impl Trouble {
    pub fn of(case: Case<'_>, waits: &Waits<'_>) -> Self {
        Self::but_for(case, waits, |_| false)
    }

    fn but_for(case: Case<'_>, waits: &Waits<'_>, is_excused: impl Fn(MatchedOp<'_>) -> bool) -> Self {
        let is_for_good = |blocked: &Blocked| {
            (blocked.absent.is_empty() && !blocked.reason.matched().is_some_and(|id| is_excused(case.plan.matched(id))))
                || blocked.absent.iter().any(|it| case.evidence.has_left(it.rank, waits.group(blocked)))
        };
        let differing =
            case.plan.matched_ops.iter().filter(|it| it.difference.is_some() && !it.skipped && !is_excused(*it));
        let is_stuck = !waits.knots.is_empty() || waits.all_blocked.iter().any(is_for_good);
        Self { is_stuck, differences: differing.map(|it| it.repeats).sum() }
    }

    /// With the stories' lapses undone.
    pub fn after(texts: &Texts<'_>, stories: &[&Story<'_>]) -> Self {
        let lapses = stories.iter().flat_map(|story| story.lapses.iter().map(|&it| (it, story.reading(it))));
        let mut splices = Vec::from_iter(lapses.map(|(lapse, reading)| lapse.splice(texts, reading)));
        splices.sort_by_key(|splice| splice.removed.start);
        let job = texts.case.job.spliced(&splices);
        // A copy from an earlier round has that round's sizes, which says nothing where they vary.
        let (mut copies, mut grown) =
            (FxHashMap::<Rank, Vec<Range<usize>>>::default(), FxHashMap::<Rank, isize>::default());
        for Splice { rank, removed, inserted, .. } in &splices {
            let calls = |stretch: &Range<Cut>| stretch.end.calls - stretch.start.calls;
            let (grown, added) = (grown.entry(*rank).or_default(), inserted.iter().map(calls).sum::<usize>());
            let start = removed.start.calls.saturating_add_signed(*grown);
            copies.entry(*rank).or_default().push(start..start + added);
            *grown += added.cast_signed() - calls(removed).cast_signed();
        }
        let is_stale_copy = |it: Participant| {
            let may_vary = texts.detail == Detail::Lines || job.rank(it.rank).shape(it.op).kind == OpKind::AllToAll;
            may_vary && copies.get(&it.rank).is_some_and(|all| all.iter().any(|calls| calls.contains(&it.call.index())))
        };
        let is_excused =
            |it: MatchedOp<'_>| it.difference == Some(Difference::Size) && it.participants().any(is_stale_copy);
        with_case(&job, Selection::distinct(&job, StepRange::default()), |case| {
            let outcome = simulate_past(case.plan, case.evidence);
            Self::but_for(case, &Waits::new(case, &threads::at_work(case, &outcome.all_blocked)), is_excused)
        })
    }
}
