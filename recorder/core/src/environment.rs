//! What a trace keeps of the process's environment, so that it is enough on another machine.

use std::collections::BTreeMap;
use std::env;

const JOB_IDS: [&str; 5] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "RAY_JOB_ID", "TORCHELASTIC_RUN_ID"];
const PREFIXES: [&str; 8] =
    ["NCCL_", "RCCL_", "HCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_GLOO_", "TORCH_DISTRIBUTED_", "TORCH_FR_"];
const NAMES: [&str; 9] = [
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCH_DIST_INIT_BARRIER",
];
const SECRETS: [&str; 8] = ["TOKEN", "KEY", "SECRET", "PASSW", "PSK", "AUTH", "CRED", "CERT"];

/// The scheduler's or launcher's id for the job. torchrun's is `none` unless it was given one.
pub fn job_id() -> Option<String> {
    JOB_IDS.iter().filter_map(env::var_os).find(|id| id != "none").map(|id| id.to_string_lossy().into_owned())
}

/// The variables that bear on communication. The recorder's own plugin is no setting of the job's.
pub fn settings() -> BTreeMap<String, String> {
    let is_kept = |(name, value): &(String, String)| {
        (NAMES.contains(&name.as_str()) || PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
            && !SECRETS.iter().any(|word| name.to_ascii_uppercase().contains(word))
            && !value.ends_with(commtrace_schemas::NCCL_PLUGIN_FILE)
    };
    let texts = env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    texts.filter(is_kept).collect()
}
