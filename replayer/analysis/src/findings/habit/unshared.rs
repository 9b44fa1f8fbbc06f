//! Departures that a partner did not share, although it went on: the ranks are out of step, whether or not that hangs.

use commtrace_model::habit::{Change, Departure, Reading};
use commtrace_schemas::Rank;
use rustc_hash::FxHashMap;

use super::story::Lapse;
use super::texts::{Channel, MARK, Text, Texts};

/// How many different programs among a group's members are asked.
const MOST_PARTNERS: usize = 4;

/// What shows that ops which do not belong together have met.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
    /// They are of different steps.
    Steps,
    /// They are from different lines.
    Lines,
}

/// What a departure does to one channel.
#[derive(Clone, Copy)]
struct Effect {
    channel: Channel,
    /// The ops in a round of the pattern, and those that it covers: from the departure to a round after its end.
    round: usize,
    covered: usize,
    sign: Sign,
}

pub(super) fn find<'a>(texts: &'a Texts<'_>) -> Vec<(Lapse<'a>, Sign)> {
    let (mut search, mut found) =
        (Search { texts, places: FxHashMap::default(), partners: FxHashMap::default() }, Vec::new());
    for text in &texts.all {
        // A change that is read in one way may be read again from a later point within it.
        let mut from = FxHashMap::<Rank, usize>::default();
        for departure in text.departures.iter().filter(|it| it.is_established()) {
            let is_over = |it: &Reading| it.resumed >= departure.enough() || it.change == Change::Swapped;
            let reading = departure.readings[0];
            let effects = if is_over(&reading) { effects(text, departure, reading) } else { Vec::new() };
            let mut verdicts = FxHashMap::default();
            for &rank in text.ranks.iter().filter(|_| !effects.is_empty()) {
                let signs = effects.iter().filter_map(|&effect| search.ask(rank, departure, effect, &mut verdicts));
                if let Some(sign) = signs.max().filter(|_| from.get(&rank).is_none_or(|&from| from < departure.at)) {
                    from.insert(rank, departure.at + reading.actual + departure.period);
                    found.push((Lapse { rank, text, departure }, sign));
                }
            }
        }
    }
    found
}

/// The symbols of a stretch that have ops on a channel, one for each op.
fn on(text: &Text, places: impl Iterator<Item = usize>, channel: Channel) -> Vec<u32> {
    places.flat_map(|at| std::iter::repeat_n(text.letters[at], text.ops_on(at, channel))).collect()
}

fn effects(text: &Text, departure: &Departure, reading: Reading) -> Vec<Effect> {
    const MOST_CHANNELS: usize = 16;
    let (at, round) = (departure.at, departure.at - departure.period..departure.at);
    let (expected, actual) = ((0..reading.expected).map(|offset| departure.expected(offset)), at..at + reading.actual);
    let mut channels =
        Vec::from_iter(expected.clone().chain(actual.clone()).flat_map(|at| &text.symbol(at).channels).map(|it| it.0));
    channels.sort_unstable();
    channels.dedup();
    let effect = |channel| {
        let (usual, expected, actual) =
            (on(text, round.clone(), channel), on(text, expected.clone(), channel), on(text, actual.clone(), channel));
        let (shift, first) = (expected.len().abs_diff(actual.len()), *usual.first()?);
        let is_crossed = match reading.change {
            Change::Swapped => expected != actual,
            Change::Replaced => false,
            _ => {
                usual.iter().any(|&it| it != first)
                    && (0..usual.len()).any(|at| usual[at] != usual[(at + shift) % usual.len()])
            }
        };
        let marks = |places: &mut dyn Iterator<Item = usize>| places.filter(|&at| text.letters[at] == MARK).count();
        let is_late = shift > 0 && reading.change != Change::Replaced && marks(&mut round.clone()) > 0;
        let sign = if is_crossed { Sign::Lines } else { is_late.then_some(Sign::Steps)? };
        let after = if reading.change == Change::Swapped { 0 } else { usual.len() };
        Some(Effect { channel, round: usual.len(), covered: expected.len().max(actual.len()) + after, sign })
    };
    channels.into_iter().take(MOST_CHANNELS).filter_map(effect).collect()
}

struct Search<'a, 'b> {
    texts: &'a Texts<'b>,
    /// By text and channel, the place of each op.
    places: FxHashMap<(usize, Channel), Vec<u32>>,
    /// By group, some members' texts and channels, the longest first.
    partners: FxHashMap<commtrace_schemas::PgId, Vec<(usize, Channel)>>,
}

impl Search<'_, '_> {
    /// `verdicts` has the answers that other ranks with this text have had.
    fn ask(
        &mut self,
        rank: Rank,
        departure: &Departure,
        effect: Effect,
        verdicts: &mut FxHashMap<(Channel, usize, Channel), Option<Sign>>,
    ) -> Option<Sign> {
        let (texts, job, own) = (self.texts, self.texts.case.job, self.texts.place_of(rank));
        let some = || {
            let mut all =
                Vec::from_iter(effect.channel.partners(job, rank).map(|(other, it)| (texts.place_of(other), it)));
            all.extend((!effect.channel.is_of_messages()).then_some((own, effect.channel)));
            all.sort_unstable_by_key(|&(text, channel)| (usize::MAX - texts.all[text].ranks.len(), text, channel));
            all.dedup();
            all.truncate(MOST_PARTNERS);
            all
        };
        let partners = match effect.channel.is_of_messages() {
            true => some(),
            false => self.partners.entry(effect.channel.group(job, rank)).or_insert_with(some).clone(),
        };
        let others = partners.into_iter().filter(|&partner| partner != (own, effect.channel));
        let verdict = |(text, channel)| {
            *verdicts.entry((effect.channel, text, channel)).or_insert_with(|| {
                let ordinal = self.places(own, effect.channel).partition_point(|&at| (at as usize) < departure.at);
                self.kept_pattern((text, channel), ordinal, effect)
            })
        };
        others.filter_map(verdict).max()
    }

    fn places(&mut self, text: usize, channel: Channel) -> &[u32] {
        let of = &self.texts.all[text];
        let each = |at| std::iter::repeat_n(at as u32, of.ops_on(at, channel));
        self.places.entry((text, channel)).or_insert_with(|| (0..of.letters.len()).flat_map(each).collect())
    }

    /// Whether a partner went round and round from before its op with this ordinal, and what of the effect shows in it.
    fn kept_pattern(&mut self, (text, channel): (usize, Channel), ordinal: usize, effect: Effect) -> Option<Sign> {
        let (letters, places) = (&self.texts.all[text].letters, self.places(text, channel));
        let place = |ordinal: usize| places.get(ordinal).map(|&at| at as usize);
        let (start, end) = (place(ordinal.checked_sub(effect.round)?)?, place(ordinal + effect.covered - 1)?);
        let round = start..place(ordinal)?;
        let has_kept = !round.is_empty() && (round.end..=end).all(|at| letters[at] == letters[at - round.len()]);
        let has_lines =
            places[ordinal - effect.round..ordinal].iter().any(|&at| letters[at as usize] != letters[start]);
        match effect.sign {
            _ if !has_kept => None,
            Sign::Lines if has_lines => Some(Sign::Lines),
            _ => (letters[round].contains(&MARK) && effect.covered > effect.round).then_some(Sign::Steps),
        }
    }
}
