//! The variables that this process's libraries read: its environment, and under that NCCL's configuration files.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Far more than all of NCCL's variables take.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Those that bear on communication. commtrace's own plugin is no setting of the job's.
///
/// A shard keeps the values of the known ones alone.
pub fn in_effect() -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    let own = env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    // NCCL takes the first value that it meets.
    for (name, value) in own.chain(files().flat_map(|path| assignments(&path))) {
        found.entry(name).or_insert(value);
    }
    found.retain(|name, value| super::is_recorded(name) && !value.ends_with(crate::NCCL_PLUGIN_FILE));
    found
}

fn files() -> impl Iterator<Item = PathBuf> {
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let users = named.or_else(|| env::home_dir().map(|home| home.join(".nccl.conf")));
    users.into_iter().chain([PathBuf::from("/etc/nccl.conf")])
}

/// As NCCL reads a file: it strips no spaces, quotes or `export`, so a line that has those before its `=` sets nothing.
fn assignments(path: &Path) -> Vec<(String, String)> {
    let mut bytes = Vec::new();
    // Reading a pipe would block, or take its text from NCCL.
    if !path.is_file() || File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)).is_err() {
        return Vec::new();
    }
    let is_name = |name: &str| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    let text = String::from_utf8_lossy(&bytes);
    let assignments = text.lines().filter_map(|line| line.split_once('=')).filter(|(name, _)| is_name(name));
    assignments.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
