//! The thread that copies a spool to the shards' folder. It alone touches that folder, and may be stuck there for good.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use commtrace_schemas::shard::spool::Spools;
use commtrace_schemas::shard::{ShardCopy, now_ns};

use crate::log::warn;
use crate::vanished::{by_descriptor, has_vanished, warn_of};

/// The pause between two copies that nobody has asked for.
const PAUSE_NS: u64 = 1_000_000_000;
/// A signal handler can neither wake a thread nor be woken, so both sides poll.
const POLL: Duration = Duration::from_millis(20);

/// The job's handle on the thread. Its methods are safe in a signal handler.
pub(crate) struct Copier {
    pub spool: PathBuf,
    pub copy: PathBuf,
    /// How many copies have been asked for, and how many of those requests the thread has dealt with.
    asked: AtomicU64,
    served: AtomicU64,
    /// Whether the spool gains nothing more.
    is_closed: AtomicBool,
    is_copied: AtomicBool,
}

impl Copier {
    pub fn start(spools: Spools, name: &str, max_bytes: u64) -> std::io::Result<Arc<Self>> {
        Self::spawn(spools.path(name), spools.folder.join(name), Some(spools), max_bytes)
    }

    /// Without `spools`, `spool` is a shard that has been removed from the place of its `copy`.
    pub fn spawn(spool: PathBuf, copy: PathBuf, spools: Option<Spools>, max_bytes: u64) -> std::io::Result<Arc<Self>> {
        let (asked, served, is_closed, is_copied) = Default::default();
        let copier = Arc::new(Self { spool, copy, asked, served, is_closed, is_copied });
        let own = copier.clone();
        std::thread::Builder::new().name("commtrace-copy".to_owned()).spawn(move || {
            crate::signals::leave_to_other_threads();
            keep_files_private();
            own.run(spools.as_ref(), max_bytes);
        })?;
        Ok(copier)
    }

    /// Asks for a copy now, and returns the request's number.
    pub fn hurry(&self) -> u64 {
        self.asked.fetch_add(1, SeqCst) + 1
    }

    /// Asks for the last copy, after which the spool is removed.
    pub fn close(&self) -> u64 {
        self.is_closed.store(true, SeqCst);
        self.hurry()
    }

    /// Waits until a request has been dealt with, or it is too late. Returns whether the last copy has been made.
    pub fn wait(&self, request: u64, deadline_ns: u64) -> bool {
        while self.served.load(SeqCst) < request && now_ns() < deadline_ns {
            std::thread::sleep(POLL / 4);
        }
        self.is_copied.load(SeqCst)
    }

    fn run(&self, spools: Option<&Spools>, max_bytes: u64) {
        let (mut open, mut has_warned) = (None, false);
        let (mut held, mut has_vanished_before) = (None, spools.is_none());
        loop {
            let (request, is_last) = (self.asked.load(SeqCst), self.is_closed.load(SeqCst));
            if let Some(removed) = held.take_if(|_| has_vanished(&self.copy)) {
                if !std::mem::replace(&mut has_vanished_before, true) {
                    warn_of(&self.copy);
                }
                // The removed copy may have records that the spool has dropped.
                let _ = ShardCopy::open(&by_descriptor("thread-self", &removed), &self.copy, max_bytes);
                open = None;
            }
            let copy = open.take().map_or_else(|| ShardCopy::open(&self.spool, &self.copy, max_bytes), Ok);
            held = held.or_else(|| copy.as_ref().ok()?.file().try_clone().ok());
            match copy.and_then(|mut copy| copy.update(is_last).map(|()| copy)) {
                Ok(copy) => open = Some(copy),
                Err(error) if error.kind() == ErrorKind::Interrupted => {
                    std::thread::sleep(POLL);
                    continue;
                }
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    let (copy, spool) = (self.copy.display(), self.spool.display());
                    warn(&format!("cannot write to {copy}: {error}; until it can, the newest ops are in {spool}"));
                }
                Err(_) => {}
            }
            if is_last && open.is_some() {
                spools.map(|_| std::fs::remove_file(&self.spool));
                self.is_copied.store(true, SeqCst);
            }
            // Before the process may exit, since a rank often ends because another was killed.
            spools.map(|spools| spools.rescue(max_bytes));
            self.served.store(if is_last { u64::MAX } else { request }, SeqCst);
            if is_last {
                return;
            }
            let due_ns = now_ns() + PAUSE_NS;
            while self.asked.load(SeqCst) == request && now_ns() < due_ns {
                std::thread::sleep(POLL);
            }
        }
    }
}

/// Gives this thread a table of open files of its own. Closing a file on a network file system waits for its server, so
/// a child that inherited the copy would hang in `exec`. A kernel before 5.9 refuses.
fn keep_files_private() {
    // SAFETY: the files are closed only in the new table, and nothing that this thread can reach owns one of them.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
}
