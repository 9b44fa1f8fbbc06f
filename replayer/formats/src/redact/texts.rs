//! Free text, of which only what a reader of the trace goes by is kept.

use super::aliases::Aliases;
use super::public;

/// How commtrace's own remarks begin. What follows may hold anything.
const OPENINGS: [&str; 9] = [
    "its source ends here",
    "recording was limited to steps",
    "its shard is missing",
    "its shard is stale",
    "its file is missing",
    "its recording stopped",
    "the end of its records is missing",
    "the portable hook was used",
    "events, stream waits and host syncs are missing",
];
/// By these `check` tells a rank that was taken down from the one that failed.
const TELLING: [&str; 6] = ["SystemExit", "SignalException", "DistBackendError", "DistNetworkError", "NCCL", "/gloo/"];

/// A note or a reason.
pub(super) fn remark(aliases: &Aliases, text: String) -> String {
    match OPENINGS.into_iter().find(|opening| text.starts_with(opening)) {
        Some(opening) if opening == text => text,
        Some(opening) => format!("{opening} (redacted {})", aliases.of("text", &text)),
        None => format!("redacted {}", aliases.of("text", &text)),
    }
}

/// Its type if that is Python's or torch's, and the telling words of its message.
pub(super) fn exception(aliases: &Aliases, text: String) -> String {
    let path = text.split([':', '\n']).next().unwrap_or_default();
    let kind = aliases.unless(public::is_exception, "Error", path.rsplit('.').next().unwrap_or_default().to_owned());
    let timeout = ["timed out", "timeout"].into_iter().filter(|words| text.to_lowercase().contains(words));
    let told = Vec::from_iter(TELLING.into_iter().filter(|words| text.contains(words)).chain(timeout));
    let told = if told.is_empty() { String::new() } else { format!(", but for \"{}\"", told.join("\", \"")) };
    format!("{kind}: redacted{told}")
}

/// A group's description, which keeps the words that tell its role.
pub(super) fn description(aliases: &Aliases, text: String) -> String {
    if public::is_group(&text) {
        return text;
    }
    public::group_words(&text).map(|word| word + "_").collect::<String>() + &aliases.of("name", &text)
}
