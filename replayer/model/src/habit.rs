//! Where a sequence departs from its own past, and what it did there.
//!
//! A rank is expected to go on as it did the last time that it had come the same way, by the longest such way that there
//! is. That needs no steps, follows loops within loops, and learns an evaluation that comes now and then. Most departures
//! are by design, as the end of a loop is. Whether one is a fault is for the other ranks to tell.

mod readings;
mod repeats;

pub use readings::{Change, Reading};
use repeats::Repeats;

/// A text of any length gets this many comparisons for each of its symbols, so that one without habits stays cheap.
const WORK_A_SYMBOL: usize = 64;

#[derive(Clone, Debug)]
pub struct Departure {
    /// The first symbol that was not expected.
    pub at: usize,
    /// The pattern is the `period` symbols before it, over and over.
    pub period: usize,
    /// How many whole rounds of the pattern came before it without a break.
    pub rounds: usize,
    /// The likeliest first. There is at least one.
    pub readings: Vec<Reading>,
}

impl Departure {
    /// The place in the past of the symbol that was expected so far after `at`.
    pub fn expected(&self, offset: usize) -> usize {
        self.at - self.period + offset % self.period
    }

    pub fn is_established(&self) -> bool {
        self.rounds >= 2
    }
}

/// In order. The end of the text is none.
pub fn departures(text: &[u32]) -> Vec<Departure> {
    let (mut repeats, mut found, mut work) = (Repeats::new(text), Vec::new(), 0usize);
    for at in 0..text.len() {
        let (length, end) = repeats.longest();
        repeats.extend();
        if length > 0 && text[end] != text[at] && work <= WORK_A_SYMBOL * (at + text.len() / 8) {
            let (period, rounds) = pattern(text, at, length, end, &mut work);
            let mut departure = Departure { at, period, rounds, readings: Vec::new() };
            departure.readings = readings::of(text, &departure, &mut work);
            found.push(departure);
        }
    }
    found
}

/// The period and the rounds before `at`, whose last `length` symbols had come before, up to `end`.
fn pattern(text: &[u32], at: usize, length: usize, end: usize, work: &mut usize) -> (usize, usize) {
    let distance = at - end;
    if distance <= length {
        return (distance, 1 + length / distance);
    }
    // Something else came between, as an evaluation does. The pattern may have been taken up again since.
    *work += length;
    let period = shortest_period(&text[at - length..at]);
    match 2 * period <= length && text[at - period] == text[end] {
        true => (period, length / period),
        false => (distance, 1),
    }
}

/// By the longest start of the text that is its end too.
fn shortest_period(text: &[u32]) -> usize {
    let mut borders = vec![0; text.len()];
    for at in 1..text.len() {
        let mut border = borders[at - 1];
        while border > 0 && text[border] != text[at] {
            border = borders[border - 1];
        }
        borders[at] = border + usize::from(text[border] == text[at]);
    }
    text.len() - borders[text.len() - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The departure at the `|`: its period, its rounds, and its likeliest reading with what that expected and found.
    fn at_bar(text: &str) -> (usize, usize, Change, usize, usize) {
        let symbols = Vec::from_iter(text.bytes().filter(|&it| it != b'|').map(u32::from));
        let found =
            departures(&symbols).into_iter().find(|it| Some(it.at) == text.find('|')).expect("it departs there");
        let Reading { change, expected, actual, .. } = found.readings[0];
        (found.period, found.rounds, change, expected, actual)
    }

    #[test]
    fn a_loop_has_no_departure() {
        assert!(departures(&[1, 2, 3].repeat(9)).is_empty());
    }

    #[test]
    fn each_change_is_told_from_the_others() {
        assert_eq!(at_bar("abcabcabca|cabcabc"), (3, 3, Change::Skipped, 1, 0));
        assert_eq!(at_bar("abcabcabca|XYbcabcabc"), (3, 3, Change::Added, 0, 2));
        assert_eq!(at_bar("abcabcabca|cbabcabc"), (3, 3, Change::Swapped, 2, 2));
        assert_eq!(at_bar("abcabcabca|Xcabcabc"), (3, 3, Change::Replaced, 1, 1));
    }

    #[test]
    fn a_loop_that_goes_round_once_more_has_added_a_round() {
        assert_eq!(at_bar("aggaggagg|gaggagg"), (3, 3, Change::Added, 0, 1));
    }

    #[test]
    fn a_layer_is_counted_within_its_step() {
        assert_eq!(at_bar("ggggrrrrSggggrrrrSggg|rrrSggggrrrrS"), (9, 2, Change::Skipped, 5, 3));
    }

    #[test]
    fn a_text_that_stops_at_a_known_symbol_has_skipped_to_it() {
        assert_eq!(at_bar("abcdabcdabcd|d"), (4, 3, Change::Skipped, 3, 0));
    }

    #[test]
    fn the_pattern_holds_after_an_evaluation() {
        assert_eq!(at_bar("abcabcabcabcEEabcabca|cabcabc"), (3, 2, Change::Skipped, 1, 0));
    }

    #[test]
    fn the_longest_repeat_is_that_of_a_plain_search() {
        let mut random = 1u32;
        let text = Vec::from_iter((0..400).map(|_| {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (random >> 20) % 3
        }));
        let mut repeats = Repeats::new(&text);
        for at in 1..=text.len() {
            repeats.extend();
            let first_end = |length: usize| (length..at).find(|&end| text[end - length..end] == text[at - length..at]);
            let expected = (1..at).rev().find_map(|length| Some((length, first_end(length)?)));
            assert_eq!(repeats.longest(), expected.unwrap_or((0, 0)), "{at}");
        }
    }
}
