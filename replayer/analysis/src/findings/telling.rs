//! The words of an exception or a remark that a diagnosis goes by. A redacted trace keeps these.

/// Why an imported rank's end is unknown, if there was no file for it.
pub const NO_FILE: &str = "its file is missing";
pub const UNREADABLE_FILE: &str = "a rank's file could not be read";
/// What marks a note as one of records that were lost, and not as one of a source's limits.
const OF_A_LOSS: [&str; 7] = [
    UNREADABLE_FILE,
    "its records are cut off",
    "some or all ops are not seen",
    "its last calls may be missing",
    "that may be ops were left out",
    "are missing: their arguments were not understood",
    "disagree on a collective from before the first point",
];
pub(super) const OF_A_STOP: [&str; 2] = ["SystemExit", "SignalException"];
pub(super) const OF_A_CASUALTY: [&str; 4] = ["DistBackendError", "DistNetworkError", "NCCL", "/gloo/"];

fn timeout_words(exception: &str) -> impl Iterator<Item = &'static str> {
    let text = exception.to_lowercase();
    ["timed out", "timeout"].into_iter().filter(move |words| text.contains(words))
}

pub(super) fn speaks_of_timeout(exception: &str) -> bool {
    timeout_words(exception).next().is_some()
}

pub fn telling_words(exception: &str) -> Vec<&'static str> {
    let known = OF_A_STOP.into_iter().chain(OF_A_CASUALTY).filter(|words| exception.contains(words));
    known.chain(timeout_words(exception)).collect()
}

pub fn loss_words(note: &str) -> Option<&'static str> {
    OF_A_LOSS.into_iter().find(|words| note.contains(words))
}
