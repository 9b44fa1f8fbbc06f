//! Under which name each of a job's traces is written. Other commands may have used the name since this one began.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use commtrace_schemas::Trace;

use crate::output::Destination;

/// What tells a file from the one that replaces it.
#[derive(PartialEq)]
struct Version {
    inode: u64,
    modified: Option<SystemTime>,
}

impl Version {
    fn of(path: &Path) -> Option<Self> {
        // NFS may answer a `stat` from its cache, but not after an `open`.
        let opened = path.is_file().then(|| File::open(path)?.metadata()).and_then(Result::ok);
        let found = opened.or_else(|| path.symlink_metadata().ok())?;
        Some(Self { inode: found.ino(), modified: found.modified().ok() })
    }
}

pub(super) struct Places {
    pub asked: Destination,
    /// The files that `--force` gives up: those that were there at the start.
    given_up: BTreeMap<PathBuf, Version>,
}

impl Places {
    pub fn new(asked: Destination, force: bool) -> Self {
        let mut this = Self { asked, given_up: BTreeMap::new() };
        if force {
            let (name, folder) = (this.name(), this.asked.file().map_or(Path::new("."), |_| this.asked.folder()));
            let start = format!("{}.world", name.file_stem().unwrap_or_default().to_string_lossy());
            let beside = folder.read_dir().into_iter().flatten().flatten().map(|item| item.file_name());
            let worlds = beside.filter(|it| it.to_string_lossy().starts_with(&start)).map(|it| name.with_file_name(it));
            let paths = worlds.chain([name.to_owned()]);
            this.given_up = paths.filter_map(|path| Version::of(&path).map(|version| (path, version))).collect();
        }
        this
    }

    fn name(&self) -> &Path {
        self.asked.file().unwrap_or(Path::new("trace.msgpack"))
    }

    /// The name for the world with this number, or else for the main one, if no other job has taken it.
    pub fn wanted(&self, number: Option<usize>) -> PathBuf {
        number.map_or(self.asked.path.clone(), |number| self.name().with_extension(format!("world{number}.msgpack")))
    }

    /// Where that world goes, of a job that has these traces. It is `wanted`, or that with a number.
    pub fn choose(&self, number: Option<usize>, job: &[Trace]) -> anyhow::Result<Destination> {
        let wanted = self.wanted(number);
        if number.is_none() && self.asked.is_stream() {
            return Destination::new(&wanted, false);
        }
        let numbered = (2..).map(|number| {
            let mut name = wanted.file_stem().unwrap_or_default().to_owned();
            name.push(format!("-{number}"));
            name.extend(wanted.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
            wanted.with_file_name(name)
        });
        let mut free = std::iter::once(wanted.clone()).chain(numbered).filter_map(|path| match Version::of(&path) {
            None => Some((path, false)),
            Some(_) if path.is_dir() => None,
            Some(version) => {
                (self.given_up.get(&path) == Some(&version) || is_superseded(&path, job)).then_some((path, true))
            }
        });
        let (path, replaces) = free.next().expect("the numbers have no end");
        Ok(Destination::new(&path, replaces)?.with_permissions_of(&self.asked.path))
    }

    /// Whether another command has written the file since this one began, or it was not given up.
    pub fn is_taken(&self) -> bool {
        self.asked.file().and_then(Version::of).is_some_and(|it| self.given_up.get(&self.asked.path) != Some(&it))
    }
}

/// Whether the file is a trace that holds nothing, or an earlier state of one of the job's.
fn is_superseded(path: &Path, job: &[Trace]) -> bool {
    let mut head = [0; 64];
    let read = path.is_file().then(|| std::io::Read::read(&mut File::open(path)?, &mut head));
    let is_trace = read.is_some_and(|read| read.is_ok()) && Trace::is_signed(&head);
    let Some(old) = is_trace.then(|| Trace::open(path, None).ok()).flatten() else { return false };
    let has_all = |new: &Trace| old.ranks().all(|rank| !new.is_silent(rank) || old.is_silent(rank));
    let is_same = |new: &&Trace| (&new.run.world, new.run.started_ns <= old.run.started_ns) == (&old.run.world, true);
    (old.run.world_size == 0 && old.warnings.is_empty()) || job.iter().filter(is_same).any(has_all)
}
