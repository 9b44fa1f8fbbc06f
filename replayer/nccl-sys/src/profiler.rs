//! Finds the profiler plugin that NCCL would load. It loads only one, so commtrace's would replace it.

use std::env;
use std::path::{Path, PathBuf};

pub const VARIABLE: &str = "NCCL_PROFILER_PLUGIN";
const DEFAULT_FILE: &str = "libnccl-profiler.so";
const SYSTEM_FOLDERS: [&str; 5] =
    ["/usr/local/lib", "/usr/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"];

/// A sentence on the plugin that is in use and how to give it up, unless there is none or its file is called `own`.
pub fn other_plugin(own: &str) -> Option<String> {
    let in_environment = env::var_os(VARIABLE).map(|it| (it.to_string_lossy().into_owned(), VARIABLE.to_owned()));
    let user = env::var_os("NCCL_CONF_FILE").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    let mut files = user.into_iter().chain([PathBuf::from("/etc/nccl.conf")]);
    let chosen = in_environment.or_else(|| files.find_map(|file| Some((set_in(&file)?, file.display().to_string()))));
    let (plugin, by) = chosen.filter(|(plugin, _)| !plugin.is_empty()).or_else(|| {
        let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = env::split_paths(&listed).chain(SYSTEM_FOLDERS.map(PathBuf::from));
        let found = folders.map(|folder| folder.join(DEFAULT_FILE)).find(|path| path.exists())?;
        Some((found.display().to_string(), "NCCL's default".to_owned()))
    })?;
    (!plugin.eq_ignore_ascii_case("none") && !plugin.ends_with(own)).then(|| {
        format!(
            "NCCL loads one profiler plugin, and {by} already gives it {plugin:?}; \
             to use commtrace's instead, set {VARIABLE}=none"
        )
    })
}

fn set_in(file: &Path) -> Option<String> {
    let bytes = std::fs::read(file).ok()?;
    let value = |line: &str| Some(line.strip_prefix(VARIABLE)?.strip_prefix('=')?.trim().to_owned());
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines().find_map(value)
}
