//! Text for people. Nothing here computes a result, and nothing prints one.

pub mod bandwidth;
pub mod compare;
mod crowds;
pub mod dashboard;
pub mod findings;
pub mod replay;
pub mod soak;
mod start_up;
pub mod summary;
mod table;
pub mod time;
pub mod units;

pub use commtrace_analysis::fold_ranks as ranks;

/// Text from a trace, with whatever would steer a terminal written out as an escape.
pub fn plain(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn terminal_escapes_become_text() {
        assert_eq!(super::plain("a\u{1b}[2Jb\nü"), "a\\u{1b}[2Jb\\nü");
    }
}
