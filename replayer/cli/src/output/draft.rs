//! A file that gets its name only once it is whole, and of which nothing is left if the process is killed before.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use commtrace_engine::Scratch;
use rustix::fs::{AtFlags, CWD, XattrFlags, fremovexattr, fsetxattr, getxattr, linkat};
use tempfile::TempPath;

/// How the names of all that is unfinished begin.
pub(super) const HIDDEN: &str = ".commtrace";
const ACL: &str = "system.posix_acl_access";
/// The most that Linux allows an attribute.
const LARGEST_ACL: usize = 64 << 10;

pub(super) struct Draft {
    pub file: File,
    folder: PathBuf,
    /// Holds the file where there are no unnamed ones, as on NFS.
    scratch: Option<Scratch>,
}

impl Draft {
    /// Nobody else can open it. Its errors do not name it, since the user never chose it.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let unnamed = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder);
        let (file, scratch) = match unnamed.ok().filter(|file| by_descriptor(file).exists()) {
            Some(file) => (file, None),
            None => {
                let scratch = Scratch::new(folder, HIDDEN).map_err(|error| error.kind())?;
                (File::create_new(scratch.path().join("draft"))?, Some(scratch))
            }
        };
        Ok(Self { file, folder: folder.to_owned(), scratch })
    }

    /// Gives it its name, and the permissions of `model` if that is a file.
    pub fn publish(self, path: &Path, model: &Path, replaces: bool) -> io::Result<()> {
        copy_permissions(model, &self.file)?;
        self.file.sync_all()?;
        let link = |to: &Path| Ok(linkat(CWD, by_descriptor(&self.file), CWD, to, AtFlags::SYMLINK_FOLLOW)?);
        let named = match &self.scratch {
            Some(scratch) => TempPath::try_from_path(scratch.path().join("draft"))?,
            None if !replaces => return link(path),
            None => tempfile::Builder::new().prefix(HIDDEN).make_in(&self.folder, link)?.into_temp_path(),
        };
        Ok(if replaces { named.persist(path) } else { named.persist_noclobber(path) }?)
    }
}

fn by_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Lets those read and write `file` who may do so with `model`, and never more.
pub(super) fn copy_permissions(model: &Path, file: &File) -> io::Result<()> {
    let Some(old) = fs::metadata(model).ok().filter(|old| old.is_file()) else { return Ok(()) };
    // Only root can give a file away.
    let _ = fchown(file, Some(old.uid()), None);
    let mut acl = vec![0; LARGEST_ACL];
    let has_acl = match getxattr(model, ACL, &mut acl[..]) {
        Ok(length) => fsetxattr(file, ACL, &acl[..length], XattrFlags::empty()).is_ok(),
        Err(_) => {
            let _ = fremovexattr(file, ACL); // one that the folder handed down
            true
        }
    };
    let has_group = file.metadata()?.gid() == old.gid() || fchown(file, None, Some(old.gid())).is_ok();
    let mode = old.mode() & if has_group && has_acl { 0o777 } else { 0o707 };
    match file.set_permissions(Permissions::from_mode(mode)) {
        // A file system without modes refuses, and gives all files the same.
        Err(error) if file.metadata()?.mode() & 0o777 & !old.mode() != 0 => Err(error),
        _ => Ok(()),
    }
}
