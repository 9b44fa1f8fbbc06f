//! Free text, of which only what a reader of the trace goes by is kept.

use commtrace_analysis::findings::telling::{NO_FILE, loss_words, telling_words};

use super::aliases::Aliases;
use super::public;

/// How commtrace's own remarks begin. What follows may hold anything.
const OPENINGS: &[&str] = &[
    "its source ends here",
    "recording was limited to steps",
    "its shard is missing",
    "its shard is stale",
    NO_FILE,
    "its recording stopped",
    "the end of its records is missing",
    "the portable hook was used",
    "a patch of the recorder's failed",
    "the waits for some ops are not seen",
    "events, stream waits and host syncs are missing",
    "NCCL does not tell the reduce op or the buffers of a direct call",
    "one NCCL group held calls that the trace has as separate batches",
    "without torch, host syncs, waits between streams and steps are not in the trace",
    "a graph was captured by other means than torch.cuda.CUDAGraph, so its launches are missing",
    "a graph was captured before the recording began, so any ops in it are missing",
    "the job has too many different call stacks, so later ones are missing",
];
/// Whatever else says that traffic is missing has one of these, among names that may be the job's own.
const OF_MISSING_TRAFFIC: [&str; 3] = ["not in the trace", "are missing", "are not seen"];

/// A note or a reason.
pub(super) fn remark(aliases: &Aliases, text: String) -> String {
    match OPENINGS.iter().copied().find(|opening| text.starts_with(opening)).or_else(|| loss_words(&text)) {
        Some(opening) if opening == text => text,
        Some(opening) => format!("{opening} (redacted {})", aliases.of("text", &text)),
        None if OF_MISSING_TRAFFIC.iter().any(|words| text.contains(words)) => {
            format!("some of the job's traffic is not in the trace (redacted {})", aliases.of("text", &text))
        }
        None => format!("redacted {}", aliases.of("text", &text)),
    }
}

/// Its type if that is Python's or torch's, and the telling words of its message.
pub(super) fn exception(aliases: &Aliases, text: String) -> String {
    let path = text.split([':', '\n']).next().unwrap_or_default();
    let kind = aliases.unless(public::is_exception, "Error", path.rsplit('.').next().unwrap_or_default().to_owned());
    let told = telling_words(&text);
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
