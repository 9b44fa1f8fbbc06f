//! `--nccl-direct`: has the job's NCCL load commtrace's profiler plugin.

use std::path::PathBuf;
use std::process::Command;

use commtrace_nccl_sys::{package_folders, profiler};
use commtrace_schemas::NCCL_PLUGIN_FILE;

use crate::output::warn;

/// A Python that has commtrace puts the plugin of its own package in the place of this one.
pub(super) fn add_to(command: &mut Command) {
    command.env("COMMTRACE_NCCL_DIRECT", "1");
    match plugin() {
        Some(path) => {
            let other = profiler::other_plugin(NCCL_PLUGIN_FILE).map(|other| (profiler::DISPLACED, other));
            command.env(profiler::VARIABLE, path).envs(other);
        }
        None => warn(format_args!(
            "found no {NCCL_PLUGIN_FILE} beside this executable or in a commtrace package, so only Python's direct \
             calls are recorded"
        )),
    }
}

/// The plugin's file, for a program without Python.
pub fn plugin() -> Option<PathBuf> {
    let beside = std::env::current_exe().ok().map(|exe| exe.with_file_name(NCCL_PLUGIN_FILE));
    let packaged = package_folders().into_iter().map(|folder| folder.join("commtrace").join(NCCL_PLUGIN_FILE));
    beside.into_iter().chain(packaged).find(|path| path.exists())
}
