//! The exact repetition in a sequence, in linear time and four bytes a symbol.

use std::ops::Range;

/// The longest stretch through the middle of `text` that repeats at least twice, and its shortest period.
pub(super) fn longest_repeat(text: &[u32]) -> Option<(Range<usize>, usize)> {
    let length = text.len();
    let forwards = with_a_round_from(length / 2, length, |at| text.get(at));
    // Only a stretch of under three rounds, or one that ends near the middle, can lack a whole round after it.
    if forwards.as_ref().is_some_and(|(run, _)| 4 * run.len() >= 3 * length) {
        return forwards;
    }
    let backwards = with_a_round_from(length - length / 2, length, |at| text.get(length.wrapping_sub(at + 1)));
    best(forwards.into_iter().chain(backwards.map(|(run, period)| (length - run.end..length - run.start, period))))
}

/// The best of the stretches in which a whole round begins at `middle`.
fn with_a_round_from<'a>(
    middle: usize,
    length: usize,
    text: impl Fn(usize) -> Option<&'a u32> + Copy,
) -> Option<(Range<usize>, usize)> {
    // `behind[length - middle - period]` is how far back from the middle the text equals itself a period later.
    let backwards = |end: usize| move |at: usize| text(end.checked_sub(at + 1)?);
    let own = prefixes_of_itself(middle, backwards(middle));
    let behind = common_prefixes(length - middle, backwards(length), backwards(middle), Some(&own));
    drop(own);
    let ahead = prefixes_of_itself(length - middle, |at| text(middle + at));
    best((1..=length - middle).map(|period| {
        let start = middle - behind[length - middle - period] as usize;
        (start..middle + period + ahead.get(period).map_or(0, |&it| it as usize), period)
    }))
}

fn best(runs: impl Iterator<Item = (Range<usize>, usize)>) -> Option<(Range<usize>, usize)> {
    runs.filter(|(run, period)| run.len() >= 2 * period).min_by_key(|(run, period)| (usize::MAX - run.len(), *period))
}

fn prefixes_of_itself<'a>(places: usize, text: impl Fn(usize) -> Option<&'a u32> + Copy) -> Vec<u32> {
    common_prefixes(places, text, text, None)
}

/// For each of the first places in `text`, how far it goes on as `pattern` begins. This is the Z algorithm. `own` is the
/// same for the pattern itself. Without it the text is the pattern, and its first place is left out.
fn common_prefixes<'a>(
    places: usize,
    text: impl Fn(usize) -> Option<&'a u32>,
    pattern: impl Fn(usize) -> Option<&'a u32>,
    own: Option<&[u32]>,
) -> Vec<u32> {
    let (mut lengths, mut left, mut right) = (vec![0; places], 0, 0);
    for at in usize::from(own.is_none())..places {
        let mut length = if at < right { (own.unwrap_or(&lengths)[at - left] as usize).min(right - at) } else { 0 };
        while text(at + length).is_some_and(|symbol| pattern(length) == Some(symbol)) {
            length += 1;
        }
        lengths[at] = length as u32;
        if at + length > right {
            (left, right) = (at, at + length);
        }
    }
    lengths
}

#[cfg(test)]
mod tests {
    use super::{longest_repeat, with_a_round_from};

    #[test]
    fn finds_two_rounds_on_either_side_of_the_middle() {
        assert_eq!(longest_repeat(&[1, 2, 3, 1, 2, 3, 8, 9]), Some((0..6, 3)));
        assert_eq!(longest_repeat(&[8, 9, 1, 2, 3, 1, 2, 3]), Some((2..8, 3)));
    }

    #[test]
    fn agrees_with_trying_each_period_on_every_short_text() {
        for (length, bits) in (0..12).flat_map(|length| (0..1u32 << length).map(move |bits| (length, bits))) {
            let (text, middle) = (Vec::from_iter((0..length).map(|at| bits >> at & 1)), length / 2);
            let runs = (1..=length - middle).map(|period| {
                let recurs = |at: &usize| text[*at] == text[at + period];
                let start = middle - (0..middle).rev().take_while(recurs).count();
                (start..middle + period + (middle..length - period).take_while(recurs).count(), period)
            });
            let longest = runs.filter(|(run, period)| run.len() >= 2 * period).rev().max_by_key(|(run, _)| run.len());
            assert_eq!(with_a_round_from(middle, length, |at| text.get(at)), longest, "{text:?}");
        }
    }
}
