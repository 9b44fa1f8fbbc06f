//! Local spools for the shards of a folder that is slow: when there is one, where it lies, and who tidies it.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use super::{Bound, ShardCopy, seal_if_gone};

/// How many bytes of records a spool holds. They bridge a stall of the folder for some 400,000 ops.
const RING_BYTES: u64 = 16 << 20;
/// A place that has less room is not chosen unasked. It may be a container's small /dev/shm, which NCCL needs.
const LEAST_FREE_BYTES: u64 = 16 * RING_BYTES;
/// How long a spool that nobody has copied is kept.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// The magic numbers of ext, XFS, Btrfs, ZFS, F2FS, bcachefs, overlayfs, tmpfs and ramfs. Network file systems are too
/// many to list, and to take one for local is the worse mistake.
const LOCAL: [u32; 9] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0xca45_1a4e, 0x794c_7630, 0x0102_1994, 0x8584_58f6];

/// Whether shards go through a spool.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Spooling {
    /// Unless the folder is on a local file system.
    #[default]
    Auto,
    On,
    Off,
    /// Always, and in this folder.
    In(PathBuf),
}

impl FromStr for Spooling {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" | "1" | "true" | "yes" => Ok(Self::On),
            "off" | "0" | "false" | "no" => Ok(Self::Off),
            _ if text.trim().starts_with('/') => Ok(Self::In(text.trim().into())),
            _ => Err("needed auto, on, off or the absolute path of a local folder".to_owned()),
        }
    }
}

impl fmt::Display for Spooling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::On => f.write_str("on"),
            Self::Off => f.write_str("off"),
            Self::In(parent) => parent.display().fmt(f),
        }
    }
}

impl Spooling {
    /// Where the spools of `folder` may be, the best place first.
    pub fn places(&self, folder: &Path) -> Vec<Spools> {
        let named = if let Self::In(parent) = self { Some(parent.clone()) } else { None };
        let usual = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
        let prefix = format!("{:08x}-", crc32fast::hash(PathBuf::from_iter(folder).as_os_str().as_bytes()));
        let own = format!("commtrace-spool-{}", rustix::process::geteuid().as_raw());
        let spools = |(parent, was_named): (PathBuf, bool)| Spools {
            home: parent.join(&own),
            was_named,
            prefix: prefix.clone(),
            folder: folder.to_owned(),
        };
        named.map(|parent| (parent, true)).into_iter().chain(usual.map(|parent| (parent, false))).map(spools).collect()
    }
}

/// Whether `folder` is, or would be made, on a local file system. It may block for as long as that does not answer.
pub fn is_local(folder: &Path) -> bool {
    let found = folder.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    found.is_some_and(|found| LOCAL.contains(&(found.f_type as u32)))
}

/// This user's spools, in one place on this host, for one folder.
#[derive(Clone, Debug)]
pub struct Spools {
    pub home: PathBuf,
    /// Whether the user chose the place.
    pub was_named: bool,
    /// What tells them from the spools of other folders.
    prefix: String,
    pub folder: PathBuf,
}

impl Spools {
    /// Makes the place ready, unless it is no good one.
    pub fn prepare(&self) -> io::Result<()> {
        let free = |parent| rustix::fs::statvfs(parent).map(|found| found.f_bavail.saturating_mul(found.f_frsize));
        let parent = self.home.parent().unwrap_or(&self.home);
        if !self.was_named && (!is_local(parent) || free(parent)? < LEAST_FREE_BYTES) {
            return Err(io::Error::other("it is not local, or nearly full"));
        }
        fs::create_dir_all(parent)?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.home)?;
        self.check_owner()
    }

    fn check_owner(&self) -> io::Result<()> {
        let is_ours = fs::symlink_metadata(&self.home)?.uid() == rustix::process::geteuid().as_raw();
        if is_ours { Ok(()) } else { Err(io::Error::other("it belongs to another user")) }
    }

    /// The spool of the shard with this name.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.join(format!("{}{name}", self.prefix))
    }

    /// The bound of a spool whose copy may take `max_bytes`.
    pub fn bound(max_bytes: u64) -> Bound {
        Bound { file: max_bytes, records: RING_BYTES }
    }

    /// Finishes the copy of each spool whose writer is gone, and removes the spool. Returns those that are left so.
    pub fn rescue(&self, max_bytes: u64) -> Vec<(PathBuf, io::Error)> {
        let mut failures = Vec::new();
        for item in self.check_owner().and_then(|()| self.home.read_dir()).into_iter().flatten().flatten() {
            let (spool, name) = (item.path(), item.file_name());
            let is_old = || item.metadata().ok()?.modified().ok()?.elapsed().ok().filter(|&age| age > KEPT_FOR);
            match name.to_str().and_then(|name| name.strip_prefix(&self.prefix)) {
                Some(name) if seal_if_gone(&spool).unwrap_or(false) => {
                    let finished = finish(&spool, &self.folder.join(name), max_bytes);
                    failures.extend(finished.err().filter(|_| spool.exists()).map(|error| (spool, error)));
                }
                None if is_old().is_some() && seal_if_gone(&spool).unwrap_or(false) => drop(fs::remove_file(spool)),
                _ => {}
            }
        }
        failures
    }
}

fn finish(spool: &Path, copy: &Path, max_bytes: u64) -> io::Result<()> {
    // Every rank of the host may have noticed.
    let claim = File::open(spool)?;
    if claim.try_lock().is_ok() {
        ShardCopy::open(spool, copy, max_bytes)?.update(true)?;
        fs::remove_file(spool)?;
    }
    Ok(())
}
