//! The variables that a worker runs under.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use commtrace_model::tuning::{self, DEFAULT_CONNECTIONS, MAX_CONNECTIONS, is_tuning};
use commtrace_schemas::{Rank, variables};

use crate::cluster::rendezvous::address::interface_unless_named;
use crate::protocol::WorkerEnv;

/// NCCL takes two ranks on one GPU only if it believes that they are on different hosts.
pub(crate) const HOST_ID: &str = "NCCL_HOSTID";

/// Loading a kernel or growing its stack waits for the whole GPU, where another thread's op may be spinning. These have
/// all that done at the start, and give the threads every queue that there is.
const FOR_THREADS: [(&str, &str); 4] = [
    ("CUDA_MODULE_LOADING", "EAGER"),
    ("NCCL_SET_STACK_SIZE", "1"),
    ("NCCL_RAS_ENABLE", "0"),
    (MAX_CONNECTIONS, DEFAULT_CONNECTIONS),
];

pub(crate) fn host_id(rank: Rank) -> String {
    format!("commtrace-rank{rank}")
}

/// The user's own variables come first, then the job's, and then the replayer's defaults. One that the user has set to
/// nothing is taken away. What sharing a GPU needs comes before them all.
pub(super) fn set(command: &mut Command, ranks: &[Rank], is_prewired: bool, worker_env: &WorkerEnv) {
    let &WorkerEnv { is_shared, is_local, .. } = worker_env;
    let (tuning, mut defaults) = (tuning::of(&worker_env.tuning), vec![(MAX_CONNECTIONS, DEFAULT_CONNECTIONS)]);
    defaults.extend(is_local.then_some(("NCCL_SOCKET_IFNAME", "lo")));
    // gloo offers its peers the address of its host's name, even if that is loopback.
    let interface = worker_env.first_host.as_deref().filter(|_| !is_local).and_then(interface_unless_named);
    defaults.extend(interface.as_deref().map(|name| ("GLOO_SOCKET_IFNAME", name)));
    defaults.extend(tuning.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    defaults.extend((is_shared && is_local).then_some(("NCCL_IB_DISABLE", "1")));
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    for (name, _) in env::vars_os().filter(|(name, value)| value.is_empty() && name.to_str().is_some_and(is_tuning)) {
        command.env_remove(name);
    }
    command.envs(is_shared.then(|| (HOST_ID, host_id(ranks[0]))));
    command.envs(is_prewired.then_some(("NCCL_RUNTIME_CONNECT", "0")));
    command.envs(FOR_THREADS.into_iter().filter(|_| ranks.len() > 1));
}

/// What a tuning variable will be, if the job had `tuning`.
pub(crate) fn value(name: &str, tuning: &BTreeMap<String, String>) -> Option<String> {
    env::var(name).ok().or_else(|| tuning.get(name).cloned())
}

/// The variables that bear on how this process moves data, for its trace.
pub(crate) fn in_effect() -> BTreeMap<String, String> {
    let mut variables = variables::in_effect();
    variables.retain(|name, _| ["nccl", "gloo", "hccl"].iter().any(|library| tuning::bears_on(library, name)));
    variables
}
