//! Finds the credentials in a text. Each search is one pass over it.

use std::ops::Range;

use super::names::{self, Secrecy};
use super::{WITHHELD, tokens};

const QUOTES: [char; 3] = ['"', '\'', '`'];
/// The ways of authorizing that HTTP names before a credential.
const SCHEMES: [&str; 3] = ["Bearer ", "Basic ", "Token "];

type Spans = Vec<Range<usize>>;

pub(super) fn strip_message(text: &mut String) {
    strip(text, None);
}

/// For a label's or a variable's value. A hash there is a commit's, unless the name says otherwise.
pub(super) fn strip_value(name: &str, value: &mut String) {
    if is_secret(names::secrecy(name), value) {
        WITHHELD.clone_into(value);
    } else {
        strip(value, Some(name));
    }
}

fn strip(text: &mut String, name: Option<&str>) {
    let mut spans = Spans::new();
    find_logins(text, &mut spans);
    find_assigned(text, &mut spans);
    find_tokens(text, name, &mut spans);
    find_private_keys(text, &mut spans);
    if spans.is_empty() {
        return;
    }
    spans.sort_by_key(|span| span.start);
    let (mut kept, mut end) = (String::new(), 0);
    for span in spans {
        if span.start > end || kept.is_empty() {
            kept.extend([&text[end..span.start], WITHHELD]);
        }
        end = end.max(span.end);
    }
    *text = kept + &text[end..];
}

/// The longest runs of such characters, each with its place.
fn runs(text: &str, is_part: fn(char) -> bool) -> impl Iterator<Item = (usize, &str)> {
    let place = |run: &str| run.as_ptr().addr() - text.as_ptr().addr();
    text.split(move |c| !is_part(c)).filter(|run| !run.is_empty()).map(move |run| (place(run), run))
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-".contains(c)
}

/// What stands before the host in a URL, and `user:password` before an `@` anywhere.
fn find_logins(text: &str, spans: &mut Spans) {
    for (mut at, word) in runs(text, |c| !c.is_whitespace() && !QUOTES.contains(&c) && !"<>".contains(c)) {
        for (index, part) in word.split("://").enumerate() {
            let login = if index == 0 { bare_login(part) } else { login_of_url(part) };
            spans.extend(login.map(|login| at + login.start..at + login.end));
            at += part.len() + "://".len();
        }
    }
}

fn login_of_url(rest: &str) -> Option<Range<usize>> {
    let authority = rest.split(['/', '?', '#']).next()?;
    // A password may have those marks too, and then what follows the colon is no port.
    let is_cut =
        authority.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err() && !port.contains(']'));
    let end = authority.rfind('@').or_else(|| rest.find('@').filter(|_| is_cut))?;
    (end > 0).then_some(0..end)
}

fn bare_login(word: &str) -> Option<Range<usize>> {
    let (login, host) = word.rsplit_once('@')?;
    let is_in_user = |c: char| is_in_name(c) || ".%+".contains(c);
    let (colon, _) = login.match_indices(':').find(|&(at, _)| login[..at].ends_with(is_in_user))?;
    // `cuda:0@node` and `image:tag@sha256:…` are no logins.
    let is_index = login[colon + 1..].parse::<u8>().is_ok();
    let has_host = host.starts_with(|c: char| c.is_alphanumeric() || c == '[') && !host.starts_with("sha256:");
    (has_host && !is_index && colon + 1 < login.len() && !login[colon + 1..].starts_with(':'))
        .then(|| login[..colon].trim_end_matches(is_in_user).len()..login.len())
}

fn is_secret(secrecy: Secrecy, value: &str) -> bool {
    let is_absent = ["", "none", "null", "true", "false", WITHHELD].iter().any(|it| it.eq_ignore_ascii_case(value));
    match secrecy {
        _ if is_absent => false,
        Secrecy::Certain => true,
        Secrecy::Likely => {
            value.len() >= 4 && value.parse::<i16>().is_err() && !value.starts_with(['/', '<', '[', '('])
        }
        Secrecy::Perhaps => tokens::may_be_random(value),
        Secrecy::No => false,
    }
}

/// The values in `name=value`, `"name": "value"`, `name: value`, `--name value` and `Bearer value`.
fn find_assigned(text: &str, spans: &mut Spans) {
    let mut end = 0;
    for (at, name) in runs(text, is_in_name) {
        let is_bearer = name.eq_ignore_ascii_case("bearer");
        let after = text[at + name.len()..].trim_start_matches(['"', '\'', '\\']);
        let (rest, is_assigned) = match after.trim_start_matches(' ').split_at_checked(1) {
            Some(("=", rest)) => (rest, true),
            Some((":", rest)) if !rest.starts_with(':') => (rest, at + name.len() + after.len() < text.len()),
            _ if after.starts_with(' ') && (is_bearer || name.starts_with("--")) => (after, !is_bearer),
            _ => continue,
        };
        let secrecy = if is_bearer { Secrecy::Certain } else { names::secrecy(name) };
        if at < end || secrecy == Secrecy::No {
            continue;
        }
        let (value, is_quoted) = value_at(text, text.len() - rest.len());
        // As in "bad password: try again", or "needs a bearer token".
        let goes_on = text[value.end..].strip_prefix(' ').is_some_and(|rest| rest.starts_with(char::is_alphabetic));
        let is_prose = !is_assigned && !is_quoted && (goes_on || is_bearer) && is_plain_word(&text[value.clone()]);
        let secrecy = if is_assigned || secrecy == Secrecy::Certain { secrecy } else { Secrecy::Perhaps };
        if !is_prose && is_secret(secrecy, &text[value.clone()]) {
            end = value.end;
            spans.push(value);
        }
    }
}

/// The value that begins at a place, without its quotes or its scheme, and whether it has quotes.
fn value_at(text: &str, at: usize) -> (Range<usize>, bool) {
    /// It bounds the search for a value's end, where names follow each other closely.
    const LONGEST: usize = 4096;
    let rest = text[at..].trim_start_matches([' ', '\\']);
    let rest = rest.strip_prefix('b').filter(|rest| rest.starts_with(QUOTES)).unwrap_or(rest);
    let quote = rest.chars().next().filter(|c| QUOTES.contains(c));
    let rest = &rest[quote.map_or(0, char::len_utf8)..];
    let rest = SCHEMES.iter().find_map(|scheme| rest.strip_prefix(scheme)).unwrap_or(rest);
    let ends = |c: char| quote.map_or(c.is_whitespace() || "&,;)}\"'".contains(c), |quote| c == quote || c == '\n');
    let len = rest.char_indices().find(|&(at, c)| ends(c) || at >= LONGEST).map_or(rest.len(), |(at, _)| at);
    let start = text.len() - rest.len();
    (start..start + rest[..len].trim_end_matches('\\').len(), quote.is_some())
}

fn is_plain_word(word: &str) -> bool {
    let is_plain = |(at, byte): (usize, u8)| byte.is_ascii_lowercase() || (at == 0 && byte.is_ascii_uppercase());
    word.len() <= 14 && word.trim_end_matches('.').bytes().enumerate().all(is_plain)
}

/// Words that are tokens by their shape. `name` is that of the label or the variable whose value the text is.
fn find_tokens(text: &str, name: Option<&str>, spans: &mut Spans) {
    let has_ids_name = name.is_some_and(names::is_of_an_id);
    // The last two words, and whether the text has spoken of an id since it last did of a secret.
    let (mut before, mut is_about_hashes) = (["", ""], name.is_some());
    for (start, phrase) in runs(text, |c| is_in_name(c) || "./+".contains(c)) {
        let (phrase, is_path) = (phrase.trim_end_matches('.'), phrase.contains('/') && !phrase.starts_with("//"));
        let padding = text[start + phrase.len()..].bytes().take(2).take_while(|&byte| byte == b'=').count();
        let padded = start..start + phrase.len() + padding;
        if tokens::is_issued(phrase) && !is_path || !has_ids_name && tokens::is_base64(&text[padded.clone()]) {
            spans.push(padded);
            continue;
        }
        for (at, word) in runs(phrase, is_in_name) {
            let is_announced = || before.iter().any(|word| names::secrecy(word) >= Secrecy::Likely);
            let is_token = match () {
                () if word.len() < tokens::SHORTEST => false,
                () if tokens::is_issued(word) => true,
                () if is_path || has_ids_name || names::is_of_an_id(before[1]) => false,
                () if tokens::may_be_random(word) && is_announced() => true,
                () if tokens::is_hash(word) => !is_about_hashes && word.len() == phrase.len(),
                () => tokens::is_random(word) && !has_hash(word),
            };
            spans.extend(is_token.then_some(start + at..start + at + word.len()));
            is_about_hashes =
                name.is_some() || names::is_of_an_id(word) || (is_about_hashes && names::secrecy(word) == Secrecy::No);
            before = [before[1], word];
        }
    }
}

/// As the name of a build or of a kernel does.
fn has_hash(word: &str) -> bool {
    word.split(['_', '-']).any(|part| tokens::is_hash(part.strip_prefix('g').unwrap_or(part)))
}

fn find_private_keys(text: &str, spans: &mut Spans) {
    const MARK: &str = "PRIVATE KEY-----";
    let mut marks = text.match_indices(MARK).map(|(at, _)| at + MARK.len());
    while let Some(start) = marks.next() {
        let end = marks.next().and_then(|end| text[start..end].rfind("-----END")).map_or(text.len(), |len| start + len);
        spans.extend((start < end).then_some(start..end));
    }
}
