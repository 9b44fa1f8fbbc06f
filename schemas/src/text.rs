//! Text from a trace, made so that it cannot steer a terminal.

use std::borrow::Cow;
use std::fmt::Write;

/// Whether it is a control character, ends a line, or changes the direction in which text is shown.
fn steers(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line, with whatever would steer a terminal written out as an escape.
pub fn plain(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    text.chars().for_each(|c| if steers(c) { line.extend(c.escape_default()) } else { line.push(c) });
    line
}

/// A whole output, whose lines stay lines. The escapes are JSON's, so JSON keeps its meaning.
pub fn harmless(output: &str) -> Cow<'_, str> {
    let is_escaped = |c: char| c != '\n' && steers(c);
    if output.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~' | b'\n')) {
        return output.into();
    }
    let mut escaped = String::with_capacity(output.len());
    for c in output.chars() {
        if is_escaped(c) { _ = write!(escaped, "\\u{:04x}", u32::from(c)) } else { escaped.push(c) }
    }
    escaped.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_escapes_become_text() {
        assert_eq!(plain("a\u{1b}[2Jb\nü\u{200f}"), "a\\u{1b}[2Jb\\nü\\u{200f}");
    }

    #[test]
    fn json_keeps_its_meaning() {
        let value = serde_json::json!({"\u{9b}2J": ["\\\u{202e}ü\n\u{7f}\u{2028}"]});
        let text = harmless(&format!("{value:#}")).into_owned();
        assert_eq!(String::from_iter(text.chars().filter(|&c| steers(c))), "\n\n\n\n");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&text).unwrap(), value);
    }
}
