//! Sets of ranks as people read them.

use commtrace_schemas::Rank;

/// `0-6, 8-1023`, whatever the order of `ranks`.
pub fn fold_ranks(ranks: &[Rank]) -> String {
    let mut ranks = ranks.to_vec();
    ranks.sort_unstable();
    ranks.dedup();
    fold_numbers(ranks.iter().map(|rank| rank.index()))
}

/// The same for numbers that rise.
pub fn fold_numbers(numbers: impl Iterator<Item = usize>) -> String {
    let numbers = Vec::from_iter(numbers);
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_folded() {
        assert_eq!(fold_ranks(&[8, 0, 1, 2, 5, 9, 1].map(Rank)), "0-2, 5, 8-9");
    }
}
