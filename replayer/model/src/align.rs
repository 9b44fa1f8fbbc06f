//! Lines up two ranks' streams of ops. One may begin some ops later, which is a [`Shift`], or [`Skip`] some on its way.
//!
//! A skipped op shows only where the ranks first disagree, and if the ops after it look alike, that can be hours later.
//! So each hypothesis "`count` ops were skipped at `at`" is scored by how well the streams then line up, call sites
//! included, and has to beat the hypothesis that nothing was skipped and the ranks disagree on one op.

use std::ops::Range;

use commtrace_schemas::OpKind;

/// The most ops in a row that are tried as skipped, besides the difference in length.
pub const MAX_SKIP: usize = 64;
/// The cost of an op that has no partner and never will.
const ORPHAN: i64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symbol {
    /// With what tells custom ops of different names apart.
    pub kind: (OpKind, Option<u64>),
    /// Equal for ops that can meet.
    pub shape: u64,
    /// Equal for ops from the same lines.
    pub place: Option<u64>,
}

pub struct Stream {
    pub symbols: Vec<Symbol>,
    /// Whether the rank would have issued no more, had it been left to run.
    pub ended: bool,
}

/// Ops of one stream that the other lacks.
#[derive(Clone, Debug, PartialEq)]
pub struct Skip {
    /// Where they may begin. Among ops that look alike, several places fit equally well.
    pub at: Range<usize>,
    pub count: usize,
}

/// How a suspect's stream departs from the reference.
#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Missing(Skip),
    Extra(Skip),
}

/// How many items the first of two sequences has before the second begins. It is negative if it begins later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shift(pub isize);

impl Shift {
    /// Those of at most so many items, the smallest first.
    pub fn up_to(most: usize) -> impl Iterator<Item = Self> {
        (0..=most as isize).flat_map(|by| [by, -by]).skip(1).map(Self)
    }

    /// The items that meet.
    pub fn pairs<'a, T>(self, first: &'a [T], second: &'a [T]) -> impl Iterator<Item = (&'a T, &'a T)> {
        first.iter().skip(self.0.max(0) as usize).zip(second.iter().skip((-self.0).max(0) as usize))
    }
}

impl Symbol {
    fn likeness(self, other: Self) -> i64 {
        let same_place = self.place.is_some() && self.place == other.place;
        i64::from(self.kind == other.kind) * (1 + 2 * i64::from(self.shape == other.shape) + 2 * i64::from(same_place))
    }

    /// Whether the two are surely different calls, and not one call with different arguments.
    pub fn is_other_call(self, other: Self) -> bool {
        self.kind != other.kind || self.place.zip(other.place).is_some_and(|(a, b)| a != b)
    }
}

/// The skip that explains why two streams cannot meet at `clash`, if one does.
pub fn align(reference: &Stream, suspect: &Stream, clash: usize) -> Option<Edit> {
    let pair = reference.symbols.get(clash).zip(suspect.symbols.get(clash));
    let margin = if pair.is_none_or(|(a, b)| a.is_other_call(*b)) { 1 } else { 3 };
    let (unshifted, _) = best_place(reference, suspect, 0, 0);
    let missing = skips(reference, suspect, clash).map(|(score, skip)| (score, skip.count, Edit::Missing(skip)));
    let extra = skips(suspect, reference, clash).map(|(score, skip)| (score, skip.count, Edit::Extra(skip)));
    let best = missing.chain(extra).min_by_key(|&(score, count, _)| (-score, count));
    best.filter(|&(score, ..)| score > unshifted + margin).map(|(.., edit)| edit).or_else(|| {
        let (ours, theirs) = pair.filter(|(a, b)| a.is_other_call(**b))?;
        let cut_off = |stream: &Stream| !stream.ended && stream.symbols.len() == clash + 1;
        // The suspect may make the same op from a line of its own.
        let last_time = reference.symbols[..clash].iter().rposition(|symbol| symbol == ours)?;
        let past = &suspect.symbols[..clash];
        (cut_off(reference) || cut_off(suspect)).then(|| by_habit(past, past[last_time], *theirs))?
    })
}

/// Where a stream stops at the clash, what would have followed is taken from the last time that the job came this way.
pub fn by_habit<T: Copy + PartialEq>(past: &[T], reference: T, suspect: T) -> Option<Edit> {
    let previous = *past.last()?;
    let distance = |first: T, later: T| {
        let start = past.windows(2).rposition(|pair| pair == [previous, first])? + 1;
        past[start..].iter().take(MAX_SKIP + 1).position(|&symbol| symbol == later)
    };
    let skip = |count| Skip { at: past.len()..past.len() + 1, count };
    match (distance(reference, suspect), distance(suspect, reference)) {
        (Some(missing), extra) if extra.is_none_or(|extra| missing <= extra) => Some(Edit::Missing(skip(missing))),
        (_, extra) => extra.map(|count| Edit::Extra(skip(count))),
    }
}

/// Each number of ops that `short` may have skipped, with its score and its best places.
fn skips<'a>(long: &'a Stream, short: &'a Stream, clash: usize) -> impl Iterator<Item = (i64, Skip)> + 'a {
    let surplus = long.symbols.len().checked_sub(short.symbols.len()).filter(|&surplus| surplus > MAX_SKIP);
    (1..=MAX_SKIP.min(long.symbols.len())).chain(surplus).map(move |count| {
        let (score, at) = best_place(long, short, count, clash);
        (score, Skip { at, count })
    })
}

/// The best score with `count` ops of `long` left out at or before `clash`, and the last run of places that reach it.
fn best_place(long: &Stream, short: &Stream, count: usize, clash: usize) -> (i64, Range<usize>) {
    let (rest, others) = (&long.symbols[count..], &short.symbols);
    let orphans =
        |length: usize, other: usize, other_ended: bool| length.saturating_sub(other) * usize::from(other_ended);
    let orphans = orphans(rest.len(), others.len(), short.ended) + orphans(others.len(), rest.len(), long.ended);
    let mut score = rest.iter().zip(others).map(|(a, b)| a.likeness(*b)).sum::<i64>() - ORPHAN * orphans as i64;
    let mut best = (score, 0..1);
    for at in 0..clash.min(rest.len()).min(others.len()) {
        score += long.symbols[at].likeness(others[at]) - rest[at].likeness(others[at]);
        if score >= best.0 {
            let goes_on = score == best.0 && best.1.end == at + 1;
            best = (score, if goes_on { best.1.start } else { at + 1 }..at + 2);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small letters are one all-reduce from different lines, capitals are other ops, and `.` ends the stream.
    fn stream(text: &str) -> Stream {
        let symbol = |letter: u8| {
            let (kind, shape) = if letter.is_ascii_lowercase() { (OpKind::AllReduce, 0) } else { (OpKind::Barrier, 1) };
            Symbol { kind: (kind, None), shape, place: Some(letter.into()) }
        };
        Stream { symbols: text.trim_end_matches('.').bytes().map(symbol).collect(), ended: text.ends_with('.') }
    }

    #[test]
    fn shifts_go_both_ways_from_none() {
        let first_pair = |shift: Shift| shift.pairs(b"abc", b"xyz").next().map(|(&a, &b)| [a, b]);
        assert_eq!(Vec::from_iter(Shift::up_to(2).flat_map(first_pair)), [*b"ax", *b"bx", *b"ay", *b"cx", *b"az"]);
    }

    #[test]
    fn finds_a_skip_long_before_the_clash() {
        let edit = align(&stream("abababab"), &stream("abaababZ"), 7);
        assert_eq!(edit, Some(Edit::Missing(Skip { at: 3..4, count: 1 })));
    }

    #[test]
    fn finds_an_op_too_many() {
        assert_eq!(align(&stream("abab"), &stream("abZab"), 2), Some(Edit::Extra(Skip { at: 2..3, count: 1 })));
    }

    #[test]
    fn gives_every_place_that_fits_among_equal_ops() {
        assert_eq!(align(&stream("baaa."), &stream("baa."), 3), Some(Edit::Missing(Skip { at: 1..4, count: 1 })));
    }

    #[test]
    fn goes_by_habit_where_the_streams_stop_at_the_clash() {
        assert_eq!(align(&stream("aZbaZ"), &stream("aZbab"), 4), Some(Edit::Missing(Skip { at: 4..5, count: 1 })));
    }

    #[test]
    fn one_other_op_in_the_same_place_is_no_skip() {
        assert_eq!(align(&stream("abcd."), &stream("aZcd."), 1), None);
        assert_eq!(align(&stream("ab"), &stream("aZ"), 1), None);
    }
}
