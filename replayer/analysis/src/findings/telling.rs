//! The words of an exception that findings go by. A redacted trace keeps these, and no others.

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
