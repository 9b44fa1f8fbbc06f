//! Which of a job's environment variables a replay may set again.
//!
//! A trace can come from anyone, and NCCL has variables that load a library, write a file or name a host. So only the
//! names that only tune it count, and only with a value that is a number or a few plain words.

use std::collections::BTreeMap;

use commtrace_schemas::variables::{NCCL_PREFIXES, is_nccl_tuning};
use commtrace_schemas::{Group, Process, Registration};

pub const MAX_CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
/// What a replay sets that to by itself, since it has a stream for each of the job's that communicates.
pub const DEFAULT_CONNECTIONS: &str = "32";

/// Parts of the names of the variables that only log, watch or identify, or that say where the others came from.
const ASIDE: &str = "DEBUG _LOG_ _DUMP_ _RAS_ NVTX PROFILER INSPECTOR HOSTID COMM_ID CONF_FILE VERSION SET_STACK_SIZE \
    SET_THREAD_NAME ASYNC_ERROR_HANDLING BLOCKING_WAIT ENABLE_TIMING NCCL_HOME NCCL_ROOT _DIR";

/// Whether a variable bears on how a library moves data, be it one that a replay may set or not.
pub fn bears_on(library: &str, name: &str) -> bool {
    let is_its = match library {
        nccl if nccl.starts_with("nccl") => {
            name == MAX_CONNECTIONS || NCCL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        }
        other => name.split_once('_').is_some_and(|(prefix, _)| prefix.eq_ignore_ascii_case(other)),
    };
    is_its && (name.ends_with("ROCE_VERSION_NUM") || !ASIDE.split(' ').any(|part| name.contains(part)))
}

/// Whether a group's stream has high priority in a process. torch has a switch that gives it to all.
pub fn has_high_priority(group: &Group, process: &Process) -> bool {
    group.high_priority || is_on(group, process, "TORCH_NCCL_HIGH_PRIORITY")
}

/// How a process registers memory with a group's communicator. torch has a switch that registers all its tensors.
pub fn registration(group: &Group, process: &Process) -> Option<Registration> {
    let name = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK";
    group.registered.or_else(|| is_on(group, process, name).then_some(Registration::Buffers))
}

/// Whether a switch of torch's NCCL backend is on, and reaches the group.
fn is_on(group: &Group, process: &Process, name: &str) -> bool {
    let is_true = |value: &String| ["1", "y", "yes", "t", "true"].iter().any(|word| value.eq_ignore_ascii_case(word));
    !group.runs_on_host() && group.comm_id.is_none() && process.settings.get(name).is_some_and(is_true)
}

pub fn is_tuning(name: &str) -> bool {
    name == MAX_CONNECTIONS || is_nccl_tuning(name)
}

/// Those of a process's settings that only tune the library.
pub fn of(settings: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let plain =
        |value: &str| value.len() < 256 && value.bytes().all(|c| c.is_ascii_alphanumeric() || b" _-^,;:|".contains(&c));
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
