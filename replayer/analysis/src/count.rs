//! Numbers of things as people read them.

/// `1 rank`, `8 ranks`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
