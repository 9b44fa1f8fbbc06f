//! NCCL loads one profiler plugin. Commtrace's takes its place, and then loads that one itself.

pub const VARIABLE: &str = "NCCL_PROFILER_PLUGIN";
/// Keeps what [`VARIABLE`] held before it was given commtrace's plugin.
pub const DISPLACED: &str = "COMMTRACE_OTHER_PROFILER_PLUGIN";

/// The value for [`DISPLACED`], unless the environment names no plugin or one whose file is called `own`.
pub fn other_plugin(own: &str) -> Option<String> {
    std::env::var(VARIABLE).ok().filter(|plugin| !plugin.ends_with(own))
}
