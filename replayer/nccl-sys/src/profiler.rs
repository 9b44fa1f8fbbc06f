//! Finds the profiler plugin that NCCL would load. It loads only one, so commtrace's would replace it.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSymbol, ReadCache};

pub const VARIABLE: &str = "NCCL_PROFILER_PLUGIN";
const DEFAULT_FILE: &str = "libnccl-profiler.so";
const NET_VARIABLE: &str = "NCCL_NET_PLUGIN";
const DEFAULT_NET_FILE: &str = "libnccl-net.so";
/// How the name of a profiler's table begins. The interface's version follows.
const TABLE: &str = "ncclProfiler_v";
const SYSTEM_FOLDERS: [&str; 5] =
    ["/usr/local/lib", "/usr/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"];
/// Where a package, such as a cloud's net plugin, adds its folder to the loader's.
const LOADER_CONFIGURATION: &str = "/etc/ld.so.conf.d";

/// A sentence on the plugin that is in use and how to give it up, unless there is none or its file is called `own`.
pub fn other_plugin(own: &str) -> Option<String> {
    let (plugin, by) = setting(VARIABLE)
        .filter(|(plugin, _)| !plugin.is_empty())
        .or_else(|| Some((find_library(DEFAULT_FILE)?.display().to_string(), "NCCL's default".to_owned())))
        .or_else(|| Some((in_net_plugin()?.display().to_string(), "the net plugin's library".to_owned())))?;
    (!plugin.eq_ignore_ascii_case("none") && !plugin.ends_with(own)).then(|| {
        format!(
            "NCCL loads one profiler plugin, and {by} already gives it {plugin:?}; \
             to use commtrace's instead, set {VARIABLE}=none"
        )
    })
}

/// The library of a net plugin that has a profiler too, which NCCL takes if it is given no other.
fn in_net_plugin() -> Option<PathBuf> {
    let names = setting(NET_VARIABLE).map_or(DEFAULT_NET_FILE.to_owned(), |(names, _)| names);
    // Which of several NCCL settles on depends on the hardware, so any of them counts.
    let names = names.split(',').filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("none"));
    let mut libraries =
        names.filter_map(|name| find_library(name).or_else(|| find_library(&format!("libnccl-net-{name}.so"))));
    libraries.find(|library| has_profiler(library).unwrap_or(false))
}

/// The library is read and not loaded, which would run its code.
fn has_profiler(library: &Path) -> Option<bool> {
    let bytes = ReadCache::new(File::open(library).ok()?);
    let file = object::File::parse(&bytes).ok()?;
    Some(file.dynamic_symbols().any(|it| !it.is_undefined() && it.name().is_ok_and(|name| name.starts_with(TABLE))))
}

/// The file that `dlopen` would take for `name`.
fn find_library(name: &str) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(PathBuf::from(name)).filter(|path| path.is_file());
    }
    let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let files = std::fs::read_dir(LOADER_CONFIGURATION).into_iter().flatten().flatten();
    let texts = Vec::from_iter(files.filter_map(|file| std::fs::read_to_string(file.path()).ok()));
    let configured = texts.iter().flat_map(|text| text.lines()).map(str::trim).filter(|line| line.starts_with('/'));
    let folders = env::split_paths(&listed).chain(configured.chain(SYSTEM_FOLDERS).map(PathBuf::from));
    folders.map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// The value of one of NCCL's variables, and the variable or file that gives it.
fn setting(variable: &str) -> Option<(String, String)> {
    let in_environment = env::var_os(variable).map(|it| (it.to_string_lossy().into_owned(), variable.to_owned()));
    let user = env::var_os("NCCL_CONF_FILE").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    let mut files = user.into_iter().chain([PathBuf::from("/etc/nccl.conf")]);
    in_environment.or_else(|| files.find_map(|file| Some((set_in(&file, variable)?, file.display().to_string()))))
}

fn set_in(file: &Path, variable: &str) -> Option<String> {
    let bytes = std::fs::read(file).ok()?;
    let value = |line: &str| Some(line.strip_prefix(variable)?.strip_prefix('=')?.trim().to_owned());
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines().find_map(value)
}
