//! The ways in which a text may have got from a departure back to its pattern.

use rustc_hash::FxHashSet;

use super::Departure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Swapped,
    Replaced,
    Skipped,
    Added,
}

/// So many symbols of the text stand in the place of so many of the pattern.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub change: Change,
    pub expected: usize,
    pub actual: usize,
    /// For how many symbols it followed the pattern after that, up to [`Departure::enough`].
    pub resumed: usize,
}

impl Departure {
    /// So many symbols show that the pattern has been taken up again.
    pub fn enough(&self) -> usize {
        (2 * self.period).max(4)
    }
}

struct Search<'a> {
    departure: &'a Departure,
    /// From the departure on.
    rest: &'a [u32],
    pattern: &'a [u32],
    known: FxHashSet<u32>,
    work: &'a mut usize,
}

pub(super) fn of(text: &[u32], departure: &Departure, work: &mut usize) -> Vec<Reading> {
    let (pattern, rest) = text[departure.at - departure.period..].split_at(departure.period);
    *work += pattern.len();
    let mut search = Search { departure, rest, pattern, known: pattern.iter().copied().collect(), work };
    let (skipped, added, in_place) = (search.skipped(), search.added(), search.in_place());
    let mut readings = Vec::from_iter([skipped, Some(added), in_place].into_iter().flatten());
    // A line that the job has used before is far more often come to by a skip than run twice, unless it runs in a loop.
    let is_looping = pattern.ends_with(&[rest[0]; 2]);
    readings.sort_by_key(|it| match it.change {
        Change::Skipped if is_looping && added.resumed > 0 && added.actual < it.expected => 12,
        change if it.resumed >= departure.period.max(2) => change as u8,
        Change::Skipped if is_looping && it.expected <= 2 && rest.len() == 1 => 12,
        Change::Skipped if it.actual == 0 => 4,
        Change::Swapped => 5,
        Change::Replaced if it.resumed >= added.resumed.max(1) => 6,
        Change::Added if it.resumed > 0 => 7,
        Change::Replaced if it.resumed > 0 => 8,
        Change::Skipped => 9,
        Change::Replaced => 10,
        Change::Added => 11,
    });
    readings
}

impl Search<'_> {
    fn expected(&self, offset: usize) -> u32 {
        self.pattern[offset % self.pattern.len()]
    }

    fn reading(&mut self, change: Change, expected: usize, actual: usize) -> Reading {
        let next = self.rest[actual..].iter().take(self.departure.enough()).zip(expected..);
        let resumed = next.take_while(|&(&symbol, offset)| symbol == self.expected(offset)).count();
        *self.work += resumed + 1;
        Reading { change, expected, actual, resumed }
    }

    /// Whether there is no more to explain: the pattern holds for a round, or the text ends or comes to something new.
    fn is_settled(&self, Reading { actual, resumed, .. }: Reading) -> bool {
        resumed >= self.pattern.len() || self.rest.get(actual + resumed).is_none_or(|next| !self.known.contains(next))
    }

    /// One cause may skip in several places, as a layer's ops in the forward and the backward pass.
    fn skipped(&mut self) -> Option<Reading> {
        let (mut expected, mut actual) = (0, 0);
        while self.known.contains(&self.rest[actual]) {
            let skip = (1..self.pattern.len()).find(|by| self.expected(expected + by) == self.rest[actual])?;
            *self.work += skip;
            let reading = self.reading(Change::Skipped, expected + skip, actual);
            if self.is_settled(reading) {
                return Some(reading);
            }
            (expected, actual) = (reading.expected + reading.resumed, actual + reading.resumed);
            if expected > MOST_ROUNDS * self.pattern.len() {
                return Some(reading);
            }
        }
        None
    }

    /// If the pattern never comes back, all the rest is added.
    fn added(&mut self) -> Reading {
        let most = self.rest.len().min(MOST_ROUNDS * self.pattern.len() + MOST_NEW);
        let mut all = (1..most)
            .filter(|&at| self.rest[at] == self.pattern[0])
            .take(MOST_ROUNDS * 4)
            .collect::<Vec<_>>()
            .into_iter();
        *self.work += all.clone().last().unwrap_or(most);
        let settled = all.find_map(|at| Some(self.reading(Change::Added, 0, at)).filter(|&it| self.is_settled(it)));
        settled.unwrap_or(Reading { change: Change::Added, expected: 0, actual: self.rest.len(), resumed: 0 })
    }

    fn in_place(&mut self) -> Option<Reading> {
        let mut reading = self.reading(Change::Replaced, 1, 1);
        while !self.is_settled(reading) {
            let length = Some(reading.actual + reading.resumed + 1).filter(|&it| it <= 2 * self.pattern.len())?;
            reading = self.reading(Change::Replaced, length, length);
        }
        let mut actual = self.rest[..reading.actual].to_vec();
        let mut expected = Vec::from_iter((0..reading.actual).map(|offset| self.expected(offset)));
        actual.sort_unstable();
        expected.sort_unstable();
        Some(if actual == expected { Reading { change: Change::Swapped, ..reading } } else { reading })
    }
}

/// A change is followed for so many rounds of the pattern, and so many symbols more if they are added.
const MOST_ROUNDS: usize = 16;
const MOST_NEW: usize = 4096;
