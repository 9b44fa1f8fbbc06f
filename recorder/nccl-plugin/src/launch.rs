//! When a call's op is on its stream, so that a marker can follow it.
//!
//! On a blocking communicator that is when `ncclGroupEnd` returns. On a non-blocking one, `ncclGroupEnd` starts a thread
//! that launches later, and a marker that came first would make an op that hangs look complete. NCCL does not tell a
//! plugin which kind it has. Nor does it report every launch: not that of a broadcast in 2.29.2 to 2.30.7, nor that of
//! a kernel on symmetric windows. So an op is taken to be launched at the first of these:
//!
//! 1. NCCL reports a launch on its communicator.
//! 2. Its call returns, on the thread that created the communicator. A non-blocking one is created on a thread of NCCL's.
//! 3. Its call returns, and has left no new thread running.
//! 4. The next call on the communicator begins, which NCCL allows only after the launch. By then the stream may hold
//!    the job's own work too, so the op gets no times.

use std::os::unix::fs::MetadataExt;
use std::thread::{self, ThreadId};

use commtrace_recorder::Ticket;
use commtrace_recorder::device::Stream;

pub(crate) struct Launches {
    /// Until another thread reports a launch: a blocking communicator can have a non-blocking split.
    creator: Option<ThreadId>,
    /// Whether NCCL has reported a launch since the last group was entered.
    is_reported: bool,
    /// As the last group was entered, unless that was on the creator's thread.
    threads_before: Option<u64>,
    /// The ops of the last call, if that returned before their launch.
    pending: Vec<Ticket>,
    /// Those of earlier calls, whose launches were never reported.
    overdue: Vec<Ticket>,
}

impl Launches {
    /// For a communicator that this thread is creating.
    pub fn new() -> Self {
        Self {
            creator: Some(thread::current().id()),
            is_reported: false,
            threads_before: None,
            pending: Vec::new(),
            overdue: Vec::new(),
        }
    }

    pub fn call_begins(&mut self) {
        self.overdue.append(&mut self.pending);
    }

    /// Returns the overdue ops that are on `stream`. Any other stream may be gone by now, or in a capture.
    pub fn group_ends(&mut self, stream: Option<Stream>) -> Vec<Ticket> {
        self.is_reported = false;
        self.threads_before = (!self.is_creator()).then(count_threads).flatten();
        self.overdue.extract_if(.., |ticket| ticket.stream == stream).collect()
    }

    /// Whether the op is launched. If not, it is kept until it is.
    pub fn call_returns(&mut self, ticket: Ticket) -> bool {
        let started_none = || self.threads_before.is_some_and(|before| count_threads() == Some(before));
        let is_launched = self.is_reported || self.is_creator() || started_none();
        self.pending.extend((!is_launched).then_some(ticket));
        is_launched
    }

    /// Returns the ops that it is the launch of.
    pub fn reported(&mut self) -> Vec<Ticket> {
        self.is_reported = true;
        self.creator = self.creator.filter(|_| self.is_creator());
        std::mem::take(&mut self.pending)
    }

    /// A communicator runs its ops in order, so these are complete once a later one is.
    pub fn take_overdue(&mut self) -> Vec<Ticket> {
        std::mem::take(&mut self.overdue)
    }

    pub fn clear(&mut self) {
        self.pending.clear();
        self.overdue.clear();
    }

    fn is_creator(&self) -> bool {
        Some(thread::current().id()) == self.creator
    }
}

fn count_threads() -> Option<u64> {
    // The folder has a link for each thread, beside its own two. Some sandboxes do not count them.
    std::fs::metadata("/proc/self/task").ok()?.nlink().checked_sub(2).filter(|&threads| threads > 0)
}
