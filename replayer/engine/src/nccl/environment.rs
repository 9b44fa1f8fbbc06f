//! The variables that a rank's process runs under.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use commtrace_plan::tuning::{DEFAULT_CONNECTIONS, MAX_CONNECTIONS, is_tuning};

/// The user's own variables come first, then `tuning`, which is the job's, and then the replayer's defaults. One that
/// the user has set to nothing is taken away.
pub(super) fn set(command: &mut Command, rank: usize, shared: bool, tuning: BTreeMap<String, String>) {
    let mut defaults = vec![("NCCL_SOCKET_IFNAME", "lo"), (MAX_CONNECTIONS, DEFAULT_CONNECTIONS)];
    defaults.extend(tuning.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    if shared {
        // NCCL takes two ranks on one GPU only if it believes that they are on different hosts.
        command.env("NCCL_HOSTID", format!("commtrace-rank{rank}"));
        defaults.push(("NCCL_IB_DISABLE", "1"));
    }
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    for (name, _) in env::vars_os().filter(|(name, value)| value.is_empty() && name.to_str().is_some_and(is_tuning)) {
        command.env_remove(name);
    }
}

/// This process's tuning variables, for its trace.
pub(super) fn in_effect() -> BTreeMap<String, String> {
    let variables = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    variables.filter(|(name, _)| is_tuning(name)).collect()
}
