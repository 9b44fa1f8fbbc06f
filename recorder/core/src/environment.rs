//! What a trace keeps of the process's environment, so that it is enough on another machine.

use std::collections::BTreeMap;
use std::env;

use commtrace_schemas::variables;

const JOB_IDS: [&str; 5] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "RAY_JOB_ID", "TORCHELASTIC_RUN_ID"];
/// The names of all variables that begin so are worth keeping.
const PREFIXES: [&str; 8] =
    ["NCCL_", "RCCL_", "HCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DISTRIBUTED_", "TORCH_FR_"];

/// The scheduler's or launcher's id for the job. torchrun's is `none` unless it was given one.
pub fn job_id() -> Option<String> {
    JOB_IDS.iter().filter_map(env::var_os).find(|id| id != "none").map(|id| id.to_string_lossy().into_owned())
}

/// The variables that bear on communication. The recorder's own plugin is no setting of the job's.
///
/// A shard keeps the values of the known ones alone.
pub fn settings() -> BTreeMap<String, String> {
    let is_kept = |(name, value): &(String, String)| {
        (variables::is_known(name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
            && !value.ends_with(commtrace_schemas::NCCL_PLUGIN_FILE)
    };
    let texts = env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    texts.filter(is_kept).collect()
}
