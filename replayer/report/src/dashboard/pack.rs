//! Data as the page holds it: short JSON, compressed, in base64. Nothing in that can end an element or begin one.

use std::io::{self, BufWriter, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;
use serde_json::ser::{CharEscape, CompactFormatter, Formatter, Serializer};

use crate::plain;

/// Of a longer text, the rest is left out.
const MAX_CHARS: usize = 1000;

pub(super) fn pack(value: &impl Serialize) -> String {
    let mut out = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(4)));
    write_json(value, &mut out);
    let packed = out.into_inner().map_err(|error| error.into_error()).and_then(GzEncoder::finish);
    BASE64_STANDARD.encode(packed.expect("a Vec takes any bytes"))
}

fn write_json(value: &impl Serialize, out: &mut impl Write) {
    let mut serializer = Serializer::with_formatter(out, Short { chars: 0 });
    value.serialize(&mut serializer).expect("its maps have texts as keys, and a Vec takes any bytes");
}

/// Gives numbers five digits, and texts a limit.
struct Short {
    /// How many the current text has had.
    chars: usize,
}

impl Formatter for Short {
    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        write!(out, "{}", format!("{value:.4e}").parse().unwrap_or(value))
    }

    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        let cut = fragment.char_indices().nth(MAX_CHARS.saturating_sub(self.chars));
        let kept = &fragment[..cut.map_or(fragment.len(), |(at, _)| at)];
        self.chars += fragment.chars().count();
        // A fragment has no backslash of its own, so each is from an escape of a character that would reorder text.
        out.write_all(plain(kept).replace('\\', "\\\\").as_bytes())
    }

    fn write_char_escape<W: ?Sized + Write>(&mut self, out: &mut W, escape: CharEscape) -> io::Result<()> {
        self.chars += 1;
        if self.chars > MAX_CHARS { Ok(()) } else { CompactFormatter.write_char_escape(out, escape) }
    }

    fn end_string<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(if std::mem::take(&mut self.chars) > MAX_CHARS { "…\"" } else { "\"" }.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(value: &impl Serialize) -> String {
        let mut bytes = Vec::new();
        write_json(value, &mut bytes);
        String::from_utf8(bytes).unwrap()
    }

    fn there_and_back(text: &str) -> String {
        serde_json::from_str(&json(&text)).unwrap()
    }

    #[test]
    fn text_comes_back_as_it_was() {
        let text = "</script><!-- \\u003c \"ü\"\n";
        assert_eq!(there_and_back(text), text);
    }

    #[test]
    fn text_that_would_reorder_or_flood_the_page_does_not() {
        assert_eq!(there_and_back("a\u{202e}b"), "a\\u{202e}b");
        assert_eq!(there_and_back(&"é\n".repeat(MAX_CHARS)), "é\n".repeat(MAX_CHARS / 2) + "…");
    }

    #[test]
    fn numbers_are_short() {
        assert_eq!(json(&[1.0 / 3.0, 2.0, 123456.0, f64::NAN]), "[0.33333,2,123460,null]");
    }
}
