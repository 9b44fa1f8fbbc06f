//! Temporary folders that do not outlive their process, however it ends.
//!
//! A process that is killed removes nothing itself. So each folder has a janitor: a shell that waits on a pipe, and
//! removes the folder once the process and its children have all gone. Where the janitor is killed with them, as by a
//! scheduler, the next folder that is made in the same place sweeps up. The owners hold a lock on their folder, so one
//! whose lock is free is abandoned. A lock may not be seen from another host, so the name says whose kernel holds it.

use std::fs::{self, File, Permissions};
use std::io::{self, PipeWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::io::{FdFlags, fcntl_setfd};
use tempfile::TempDir;

const RANDOM_CHARACTERS: usize = 6;
/// A line on the pipe dismisses it. It runs in the background, so that it is no descendant of what may be killed.
const JANITOR: &str = r#"trap '' HUP INT TERM; exec 3<&0; { read -r line <&3 || command -p rm -rf -- "$1"; } &"#;

/// A private folder that is removed when this is dropped.
pub struct Scratch {
    // In the order in which they must be dropped.
    folder: TempDir,
    _janitor: Option<Janitor>,
    _lock: File,
}

impl Scratch {
    /// Makes one in `parent`, with a name that begins with `prefix`, and removes the abandoned ones there.
    pub fn new(parent: &Path, prefix: &str) -> io::Result<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let mark = boot.get(..8).map(|boot| format!("-scratch-{boot}-"));
        mark.iter().for_each(|mark| sweep(parent, mark));
        let prefix = format!("{prefix}{}", mark.as_deref().unwrap_or("-"));
        let mut builder = tempfile::Builder::new();
        builder.prefix(&prefix).rand_bytes(RANDOM_CHARACTERS).permissions(Permissions::from_mode(0o700));
        let folder = builder.tempdir_in(parent)?;
        let (janitor, lock) = (Janitor::start(folder.path()).ok(), File::open(folder.path())?);
        // A file system that has no locks gives none to a sweep either.
        let _ = lock.lock();
        fcntl_setfd(&lock, FdFlags::empty())?;
        Ok(Self { folder, _janitor: janitor, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// The pipe on which a janitor waits. Children inherit it.
struct Janitor(PipeWriter);

impl Janitor {
    fn start(folder: &Path) -> io::Result<Self> {
        let (theirs, ours) = io::pipe()?;
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", JANITOR, "commtrace-janitor"]).arg(folder).env_clear().current_dir("/").process_group(0);
        let janitor = Self(ours);
        shell.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        fcntl_setfd(&janitor.0, FdFlags::empty())?;
        Ok(janitor)
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = self.0.write_all(b"\n");
    }
}

fn sweep(parent: &Path, mark: &str) {
    let is_scratch = |name: &str| {
        let random = name.rsplit_once(mark).map_or("", |(_, random)| random);
        let is_random = random.len() == RANDOM_CHARACTERS && random.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_random && name.trim_start_matches('.').starts_with("commtrace")
    };
    let found = parent.read_dir().into_iter().flatten().flatten();
    for item in found.filter(|item| item.file_name().to_str().is_some_and(is_scratch)) {
        let _ = remove_if_abandoned(item.path());
    }
}

fn remove_if_abandoned(folder: PathBuf) -> io::Result<()> {
    let found = folder.symlink_metadata()?;
    if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let lock = File::open(&folder)?;
    // An empty one may be so new that its owner has yet to lock it.
    if lock.try_lock().is_ok() && folder.read_dir()?.next().is_some() {
        fs::remove_dir_all(folder)?;
    }
    Ok(())
}
