//! The words of an exception or a remark that a diagnosis goes by. A redacted trace keeps these.

use commtrace_schemas::End;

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

/// Of a peer that has gone.
pub(super) const OF_A_LOST_PEER: [&str; 6] = [
    "DistNetworkError",
    "Connection closed",
    "Connection reset",
    "Connection refused",
    "Broken pipe",
    "remote process",
];
pub(super) const OF_HARDWARE: [&str; 8] = [
    "ECC error",
    "uncorrectable",
    "Xid",
    "fallen off the bus",
    "GPU is lost",
    "NVLink",
    "Input/output error",
    "CUDA-capable device",
];
/// Of what a bug and a bad machine can both cause.
pub(super) const OF_EITHER: [&str; 10] = [
    "CUDA error",
    "CUDA driver",
    "AcceleratorError",
    "CUBLAS",
    "cuDNN",
    "HIP error",
    "No space left",
    "Stale file handle",
    "Cannot allocate memory",
    "killed by signal",
];

pub(super) fn mentions(exception: Option<&str>, words: &[&str]) -> bool {
    exception.is_some_and(|text| words.iter().any(|words| text.contains(words)))
}

pub fn telling_words(exception: &str) -> Vec<&'static str> {
    let lost_peer = OF_A_LOST_PEER.into_iter().filter(|words| !OF_A_CASUALTY.contains(words));
    let known = OF_A_STOP.into_iter().chain(OF_A_CASUALTY).chain(lost_peer).chain(OF_HARDWARE).chain(OF_EITHER);
    known.filter(|words| exception.contains(words)).chain(End::timeout_words(exception)).collect()
}

pub fn loss_words(note: &str) -> Option<&'static str> {
    OF_A_LOSS.into_iter().find(|words| note.contains(words))
}
