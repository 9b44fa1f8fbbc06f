//! What a trace keeps of the process's environment, so that it is enough on another machine.

use std::env;

pub use commtrace_schemas::variables::in_effect as settings;

const JOB_IDS: [&str; 5] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "RAY_JOB_ID", "TORCHELASTIC_RUN_ID"];

/// The scheduler's or launcher's id for the job. torchrun's is `none` unless it was given one.
pub fn job_id() -> Option<String> {
    JOB_IDS.iter().filter_map(env::var_os).find(|id| id != "none").map(|id| id.to_string_lossy().into_owned())
}
