//! Which of a job's environment variables a replay may set again.
//!
//! A trace can come from anyone, and NCCL has variables that load a library, write a file or name a host. So only the
//! names that only tune it count, and only with a value that is a number or a few plain words.

use std::collections::BTreeMap;

use commtrace_schemas::variables::is_nccl_tuning;

pub const MAX_CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
/// What a replay sets that to by itself, since it has a stream for each of the job's that communicates.
pub const DEFAULT_CONNECTIONS: &str = "32";

pub fn is_tuning(name: &str) -> bool {
    name == MAX_CONNECTIONS || is_nccl_tuning(name)
}

/// Those of a process's settings that only tune the library.
pub fn of(settings: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let plain =
        |value: &str| value.len() < 256 && value.bytes().all(|c| c.is_ascii_alphanumeric() || b" _-^,;:".contains(&c));
    let tuning = settings.iter().filter(|(name, value)| is_tuning(name) && plain(value));
    tuning.map(|(name, value)| (name.clone(), value.clone())).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_that_was_withheld_is_never_applied() {
        let settings = [("NCCL_ALGO", commtrace_schemas::credentials::WITHHELD), ("NCCL_PROTO", "LL")];
        let applied = super::of(&settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into());
        assert_eq!(Vec::from_iter(applied.keys()), ["NCCL_PROTO"]);
    }
}
