//! Numbers and lists of things as people read them.

use std::borrow::Borrow;

/// `1 rank`, `8 ranks`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `ranks, waits and times`.
pub fn list<T: Borrow<str>>(items: &[T]) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} and {}", most.join(", "), last.borrow()),
        _ => items.concat(),
    }
}
