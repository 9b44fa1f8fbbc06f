//! The job's threads, and the calls that each is in.

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Handling, PgId, Thread, ThreadId};
use rustc_hash::FxHashMap;

use crate::Recorder;
use crate::idle::Idle;
use crate::log::Log;

/// A `pthread_t`. The system reuses these, and so does the recorder, which keeps its memory flat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OsThread(pub u64);

impl OsThread {
    pub fn current() -> Self {
        // SAFETY: it has no preconditions.
        Self(unsafe { libc::pthread_self() })
    }
}

pub(crate) struct Threads {
    ids: FxHashMap<OsThread, ThreadId>,
    names: FxHashMap<OsThread, String>,
    pub states: Vec<ThreadState>,
    pub idle: Idle,
}

#[derive(Default)]
pub(crate) struct ThreadState {
    pub record: Thread,
    /// What it has entered since its last `return` record.
    pub calls: Vec<OpenCall>,
    /// When it last entered or left a call, or marked a step.
    pub moved_ns: u64,
    pub ops: u64,
    /// Whether it has run a backward pass or marked a step.
    pub trains: bool,
    /// Whether its last `handling` record has an exception in it.
    is_handling: bool,
}

pub(crate) struct OpenCall {
    pub since_ns: u64,
    pub on: Blocker,
}

/// What an open call may be held up by.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Blocker {
    /// A group. Leaving the call shows nothing about the group's other members.
    Group(PgId),
    /// A group whose other members have done their part once the call is left.
    Meeting(PgId),
    /// Some of the device's work.
    Stream,
    /// All of the device's work, also ops that nobody has waited for.
    Device,
}

impl Blocker {
    pub fn group(self) -> Option<PgId> {
        match self {
            Self::Group(pg_id) | Self::Meeting(pg_id) => Some(pg_id),
            Self::Stream | Self::Device => None,
        }
    }
}

impl Threads {
    pub fn new(main: OsThread, log: &mut Log) -> Self {
        let (ids, names, states, idle) = Default::default();
        let mut threads = Self { ids, names, states, idle };
        threads.id(main, None, log);
        threads
    }

    fn id(&mut self, thread: OsThread, os_name: Option<String>, log: &mut Log) -> ThreadId {
        *self.ids.entry(thread).or_insert_with(|| {
            let id = ThreadId(self.states.len() as u32);
            let record = Thread { id, name: self.names.get(&thread).cloned().or(os_name), ..Thread::default() };
            log.define(record.clone());
            self.states.push(ThreadState { record, ..ThreadState::default() });
            id
        })
    }

    /// The id and name of a thread, as far as it has them.
    pub fn describe(&self, thread: OsThread) -> (Option<ThreadId>, Option<String>) {
        let id = self.ids.get(&thread).copied();
        (id, self.names.get(&thread).or_else(|| self.states[id?.index()].record.name.as_ref()).cloned())
    }

    /// For sampling its stack, which says nothing while the rank waits for work.
    pub fn os_thread(&self, thread: ThreadId) -> Option<OsThread> {
        self.ids.iter().find(|&(_, &id)| id == thread && !self.idle.is_waiting()).map(|(&os_thread, _)| os_thread)
    }

    pub fn set_caller(&mut self, thread: ThreadId, caller: ThreadId, log: &mut Log) {
        let record = &mut self.states[thread.index()].record;
        if record.caller.replace(caller) != Some(caller) {
            log.define(record.clone());
        }
    }

    /// For a thread that enters or leaves a call now.
    #[inline]
    pub fn moved(&mut self, thread: ThreadId, now: u64) -> &mut ThreadState {
        let state = &mut self.states[thread.index()];
        state.moved_ns = now;
        state
    }

    /// Without those that are part of a wait for work.
    pub fn all_calls(&self) -> impl Iterator<Item = &OpenCall> {
        self.states
            .iter()
            .flat_map(|state| state.calls.iter().filter(|call| !self.idle.covers(state.record.id, call.since_ns)))
    }
}

impl Recorder {
    /// The id of a thread. `os_name` stands in until the job's own name for it is known.
    pub fn thread(&self, thread: OsThread, os_name: Option<String>) -> ThreadId {
        let state = &mut *self.state();
        state.threads.id(thread, os_name, &mut state.log)
    }

    /// Writes which exception a thread handles, if any, ahead of its next call.
    pub fn handling(&self, record: Handling) {
        let state = &mut *self.state();
        let is_handling = &mut state.threads.states[record.thread.index()].is_handling;
        if std::mem::replace(is_handling, record.exception.is_some()) || *is_handling {
            state.log.write_everywhere(Some(now_ns()), &record.into());
        }
    }

    /// The id of a thread that has issued ops.
    pub fn issuer(&self, thread: OsThread) -> Option<ThreadId> {
        let threads = &self.state().threads;
        threads.ids.get(&thread).copied().filter(|id| threads.states[id.index()].ops > 0)
    }

    /// Writes that a thread has come to the end of its work. Its id may be another's next.
    pub fn thread_ended(&self, record: Handling) {
        let state = &mut *self.state();
        let thread = &mut state.threads.states[record.thread.index()];
        (thread.ops, thread.is_handling) = (0, true);
        state.log.write_everywhere(Some(now_ns()), &Handling { ended: true, ..record }.into());
    }

    /// Takes the job's name for a thread, which need never make a recorded call.
    pub fn name_thread(&self, thread: OsThread, name: String) {
        let state = &mut *self.state();
        if let Some(id) = state.threads.ids.get(&thread) {
            let record = &mut state.threads.states[id.index()].record;
            if record.name.replace(name.clone()).as_ref() != Some(&name) {
                state.log.define(record.clone());
            }
        }
        state.threads.names.insert(thread, name);
    }
}
