//! The folder beside the trace, in which all `record` commands with the same `-o` meet.
//!
//! It holds the shards, unless `--dir` names another place, and a few small files through which the commands agree on
//! who writes the trace. They may be on many hosts, so those files lean only on what NFS and Lustre keep coherent: an
//! exclusive creation, a rename, and what is read after an `open`. No file is locked, and a time is compared only with
//! another that the file system gave.
//!
//! | In `commands/` | Says |
//! |---|---|
//! | `ID.running`, `ID.ended` | That a command is there, and whether its job is. It is rewritten every second |
//! | `writer` | Which command is writing the trace |
//! | `ID.written` | A [`Receipt`] |
//!
//! A command that leaves removes its file, and the last one removes the rest. One that is killed stops beating.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use commtrace_schemas::folder::shard_paths;
use commtrace_schemas::shard::Header;
use serde::{Deserialize, Serialize};

use crate::output::Destination;

pub(super) const BEAT: Duration = Duration::from_secs(1);
/// A command whose last beat is so much older than this one's counts as killed.
pub(super) const SILENCE: Duration = Duration::from_secs(10);
const PREFIX: &str = "commtrace-shards-";
const COMMANDS: &str = "commands";
/// How much of the trace's name fits in the folder's.
const LONGEST_NAME: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Running,
    Ended,
}

impl State {
    fn extension(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Ended => "ended",
        }
    }
}

/// What a command that has written a trace tells the others of its job.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    pub trace: String,
    /// The commands whose shards are in it.
    pub members: BTreeSet<String>,
    /// Those whose jobs had ended before, so that they have nothing to add.
    pub served: BTreeSet<String>,
    /// If it shows a hang, its worlds, as shards' names give them. All that these do later is teardown.
    pub hung_worlds: BTreeSet<String>,
    /// The names of the shards in the folder that are not needed any more.
    pub spent: BTreeSet<String>,
}

pub(super) struct Meeting {
    pub folder: PathBuf,
    /// This command's id, with which the names of its job's shards begin.
    pub id: String,
    mode: u32,
    /// `None` once it has left.
    state: Mutex<Option<State>>,
}

impl Meeting {
    /// Whether a command that lives is recording to this file. It leaves no sign that another could take for one.
    pub fn is_under_way(destination: &Destination) -> bool {
        folders(destination, "").iter().map(|folder| folder.join(COMMANDS)).any(|commands| {
            let now = tempfile::tempfile_in(&commands).and_then(|file| file.metadata()?.modified());
            now.is_ok_and(|now| files(&commands, State::Running.extension()).any(|path| is_fresh(&path, Some(now))))
        })
    }

    pub fn join(destination: &Destination) -> anyhow::Result<Arc<Self>> {
        let id = format!("{:016x}", RandomState::new().hash_one(()));
        let is_private = destination.path.metadata().is_ok_and(|old| old.mode() & 0o044 != 0o044);
        let (mode, folders) = (if is_private { 0o700 } else { 0o777 }, folders(destination, &id));
        for folder in &folders {
            let (folder, state) = (std::path::absolute(folder)?, Mutex::new(Some(State::Running)));
            let meeting = Arc::new(Self { folder, id: id.clone(), mode, state });
            let failure = || format!("cannot create the folder {} for the shards", meeting.folder.display());
            if meeting.enter().inspect_err(|_| _ = meeting.leave()).with_context(failure)? {
                let weak = Arc::downgrade(&meeting);
                std::thread::spawn(move || {
                    while weak.upgrade().map(|meeting| meeting.beat()).is_some() {
                        std::thread::sleep(BEAT);
                    }
                });
                return Ok(meeting);
            }
        }
        bail!("the shards need the folder {}, which is not this user's; pass another -o", folders[1].display())
    }

    /// Returns false if the folder's name is taken by what is not this user's folder.
    fn enter(&self) -> io::Result<bool> {
        let before = self.folder.symlink_metadata().ok();
        if before.as_ref().is_some_and(|found| !found.is_dir()) {
            return Ok(false);
        }
        // Another command may be leaving, and remove the folder while it is still empty.
        let beat = (0..5).map(|_| self.beat()).find(Result::is_ok).unwrap_or_else(|| self.beat());
        if before.is_some() && beat.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            return Ok(false);
        }
        beat?;
        // A file system may give this user's files another owner.
        let (own, folder) = (self.marker(State::Running), self.folder.symlink_metadata()?);
        let is_ours = folder.uid() == own.metadata()?.uid();
        if !is_ours {
            fs::remove_file(own)?;
        } else if folder.mode() & 0o777 & !self.mode != 0 {
            let _ = fs::set_permissions(&self.folder, Permissions::from_mode(self.mode));
        }
        Ok(is_ours)
    }

    fn commands(&self) -> PathBuf {
        self.folder.join(COMMANDS)
    }

    fn marker(&self, state: State) -> PathBuf {
        self.commands().join(&self.id).with_extension(state.extension())
    }

    /// Shows that this command lives, and returns the time by the file system's clock. The file stays empty, so that a
    /// full disk does not silence it.
    fn beat(&self) -> io::Result<SystemTime> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let marker = self.marker(state.ok_or(ErrorKind::NotFound)?);
        let file = File::create(&marker).or_else(|_| {
            let made = DirBuilder::new().mode(self.mode).create(&self.folder);
            made.or_else(|error| if self.folder.is_dir() { Ok(()) } else { Err(error) })?;
            fs::create_dir_all(self.commands())?;
            File::create(&marker)
        })?;
        file.metadata()?.modified()
    }

    /// Says that this command's job has ended, and that its shards are complete.
    pub fn end(&self) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = fs::rename(self.marker(State::Running), self.marker(State::Ended));
        *state = Some(State::Ended);
    }

    fn files(&self, extension: &'static str) -> impl Iterator<Item = PathBuf> {
        files(&self.commands(), extension)
    }

    /// The other commands that live and are in this state. The files are read as they are asked for.
    pub fn others(&self, state: State) -> impl Iterator<Item = String> {
        let now = self.beat().ok();
        let alive = self.files(state.extension()).filter(move |path| is_fresh(path, now));
        alive.filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned())).filter(|id| *id != self.id)
    }

    /// All other commands that live. One that ends meanwhile is found, since the ended ones are listed last.
    pub fn present(&self) -> BTreeMap<String, State> {
        let with = |state| self.others(state).map(move |id| (id, state));
        [State::Running, State::Ended].into_iter().flat_map(with).collect()
    }

    /// Takes the turn to write, unless a command that lives has it.
    pub fn try_turn(self: &Arc<Self>) -> Option<Turn> {
        let (path, now) = (self.commands().join("writer"), self.beat().ok());
        match File::create_new(&path).and_then(|mut file| file.write_all(self.id.as_bytes())) {
            Ok(()) => Some(Turn { meeting: self.clone(), path: Some(path) }),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let holder = fs::read_to_string(&path).unwrap_or_default();
                let marker = |state: State| self.commands().join(&holder).with_extension(state.extension());
                let signs = [marker(State::Running), marker(State::Ended), path.clone()];
                let is_abandoned = !signs.iter().any(|sign| is_fresh(sign, now));
                let is_stuck = is_abandoned && fs::remove_file(&path).is_err() && path.exists();
                is_stuck.then(|| Turn { meeting: self.clone(), path: None })
            }
            // Where nothing can be written no turn can be taken, and the trace's own error is the one to tell.
            Err(_) => {
                let _ = path.metadata().map(|found| (found.len() == 0).then(|| fs::remove_file(&path)));
                Some(Turn { meeting: self.clone(), path: None })
            }
        }
    }

    pub fn post(&self, receipt: &Receipt) -> io::Result<()> {
        let draft = self.commands().join(&self.id).with_extension("part");
        let written = fs::write(&draft, serde_json::to_vec(receipt)?);
        let posted = written.and_then(|()| fs::rename(&draft, draft.with_extension("written")));
        posted.inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    pub fn receipts(&self) -> impl Iterator<Item = Receipt> {
        self.files("written").filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok())
    }

    /// Removes what no command needs any more, and the folder if that empties it. A shard goes only by a receipt.
    /// Returns whether no other command is there.
    pub fn leave(&self) -> bool {
        let (now, mut state) = (self.beat().ok(), self.state.lock().unwrap_or_else(PoisonError::into_inner));
        state.take().map(|state| fs::remove_file(self.marker(state)));
        drop(state);
        let markers = || self.files("running").chain(self.files("ended"));
        let lives = |id: &String| {
            let marker = |state: State| self.commands().join(id).with_extension(state.extension());
            is_fresh(&marker(State::Running), now) || is_fresh(&marker(State::Ended), now)
        };
        for path in self.files("written") {
            let receipt = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Receipt>(&bytes).ok());
            if let Some(receipt) = receipt.filter(|receipt| !receipt.members.iter().any(lives)) {
                self.remove_shards(&receipt.spent);
                let _ = fs::remove_file(path);
            }
        }
        let is_last = !markers().any(|path| is_fresh(&path, now));
        if is_last {
            let abandoned = markers().chain(self.files("part")).filter(|path| !is_fresh(path, now));
            abandoned.for_each(|path| drop(fs::remove_file(path)));
            let _ = fs::remove_dir(self.commands()).and_then(|()| fs::remove_dir(&self.folder));
        }
        is_last
    }

    fn remove_shards(&self, names: &BTreeSet<String>) {
        let is_named =
            |path: &PathBuf| path.file_name().and_then(|it| it.to_str()).is_some_and(|it| names.contains(it));
        for path in shard_paths(&self.folder).into_iter().flatten().filter(is_named) {
            if Header::read(&path).is_ok_and(|header| header.live_pid().is_none()) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

/// The folder's name, and the one for when that is another user's.
///
/// It is beside the trace rather than in /tmp: that is where there is room for it, and where other nodes may see it.
fn folders(destination: &Destination, id: &str) -> [PathBuf; 2] {
    let (parent, name) = match destination.file().and_then(Path::file_name) {
        Some(name) => (destination.folder().to_owned(), name.as_bytes()),
        None => (std::env::temp_dir(), id.as_bytes()),
    };
    [String::new(), format!("-{}", rustix::process::geteuid().as_raw())].map(|suffix| {
        let name = [PREFIX.as_bytes(), &name[..name.len().min(LONGEST_NAME)], suffix.as_bytes()];
        parent.join(OsString::from_vec(name.concat()))
    })
}

fn files(folder: &Path, extension: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|item| item.path());
    paths.filter(move |path| path.extension().is_some_and(|found| found == extension))
}

/// It is opened, since NFS may answer a `stat` from its cache.
fn is_fresh(path: &Path, now: Option<SystemTime>) -> bool {
    let modified = File::open(path).and_then(|file| file.metadata()?.modified());
    modified.is_ok_and(|then| now.and_then(|now| now.duration_since(then).ok()).is_none_or(|age| age < SILENCE))
}

/// The right to write the trace.
pub(super) struct Turn {
    meeting: Arc<Meeting>,
    path: Option<PathBuf>,
}

impl Turn {
    /// It is lost by a command that has stood still for so long that another took it for killed.
    pub fn is_held(&self) -> bool {
        self.path.as_ref().is_none_or(|path| fs::read_to_string(path).is_ok_and(|holder| holder == self.meeting.id))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.path.as_ref().filter(|_| self.is_held()).map(fs::remove_file);
    }
}
