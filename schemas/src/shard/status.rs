//! The words of a shard's header that change while the rank runs.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::header;
use super::now_ns;
use super::segment::Mapping;
use super::votes::{has_magic, read_header, store_word};

/// The writer's handle on its status. No method locks or allocates, so a signal handler may call any of them.
#[derive(Clone)]
pub struct Status(pub(super) Arc<Mapping>);

impl Status {
    /// Shows that the process is alive. A writer calls it at least once a second.
    pub fn beat(&self) {
        self.set(header::HEARTBEAT_NS, now_ns());
    }

    /// Says since when an op or a group's creation has been stuck, or that none is.
    pub fn set_stuck_since(&self, t_ns: Option<u64>) {
        self.set(header::STUCK_SINCE_NS, t_ns.unwrap_or(0));
    }

    /// Says since when the process has neither made a call, nor used the CPU or done I/O, or that it does.
    pub fn set_quiet_since(&self, t_ns: Option<u64>) {
        self.set(header::QUIET_SINCE_NS, t_ns.unwrap_or(0));
    }

    /// Says since when the rank has been waiting for work, or that it is not.
    pub fn set_idle_since(&self, t_ns: Option<u64>) {
        self.set(header::IDLE_SINCE_NS, t_ns.unwrap_or(0));
    }

    /// Counts ops that have completed.
    pub fn add_progress(&self, ops: u64) {
        self.0.word(header::PROGRESS).fetch_add(ops, Relaxed);
    }

    /// Notes a signal that may end the process. A later one replaces it.
    pub fn set_signal(&self, signal: i32) {
        self.set(header::SIGNAL_NS, now_ns());
        self.set(header::SIGNAL, signal as u64);
    }

    /// Notes that the rank goes on unrecorded, and the `errno` that says why.
    pub fn set_stopped(&self, errno: i32) {
        self.set(header::STOPPED_ERRNO, errno as u64);
    }

    pub(super) fn set(&self, index: usize, value: u64) {
        store_word(&self.0, index, value);
    }
}

/// A status as a reader found it.
#[derive(Clone, Copy, Debug)]
pub struct StatusView {
    pub heartbeat_ns: u64,
    pub stuck_since_ns: Option<u64>,
    pub quiet_since_ns: Option<u64>,
    pub idle_since_ns: Option<u64>,
    pub progress: u64,
    /// The signal and when it came.
    pub signal: Option<(i32, u64)>,
    pub stopped_errno: Option<i32>,
    /// When another process saw that the writer no longer exists.
    pub gone_ns: Option<u64>,
}

impl StatusView {
    /// A shard's status in one read, for whoever polls thousands. [`super::Header`] also looks for the writer's process.
    pub fn read(path: &Path) -> Option<Self> {
        let (words, _) = read_header(&File::open(path).ok()?).ok()?;
        has_magic(&words).then(|| Self::from_header(&words))
    }

    /// For how long it had been stuck at its last heartbeat, unless it has gone or is no longer recorded.
    pub fn stuck_ns(&self) -> Option<u64> {
        let watched = self.stopped_errno.is_none() && self.gone_ns.is_none();
        self.heartbeat_ns.checked_sub(self.stuck_since_ns.filter(|_| watched)?)
    }

    /// For how long it had been quiet at its last heartbeat.
    pub fn quiet_ns(&self) -> Option<u64> {
        self.heartbeat_ns.checked_sub(self.quiet_since_ns?)
    }

    /// For how long it had been waiting for work at its last heartbeat.
    pub fn idle_ns(&self) -> Option<u64> {
        Some(self.heartbeat_ns.saturating_sub(self.idle_since_ns?))
    }

    pub(super) fn from_header(words: &[u64]) -> Self {
        let if_set = |index: usize| Some(words[index]).filter(|&word| word != 0);
        Self {
            heartbeat_ns: words[header::HEARTBEAT_NS],
            stuck_since_ns: if_set(header::STUCK_SINCE_NS),
            quiet_since_ns: if_set(header::QUIET_SINCE_NS),
            idle_since_ns: if_set(header::IDLE_SINCE_NS),
            progress: words[header::PROGRESS],
            signal: if_set(header::SIGNAL).map(|signal| signal as i32).zip(if_set(header::SIGNAL_NS)),
            stopped_errno: if_set(header::STOPPED_ERRNO).map(|errno| errno as i32),
            gone_ns: if_set(header::GONE_NS),
        }
    }
}
