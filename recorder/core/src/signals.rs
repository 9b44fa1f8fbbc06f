//! Notes in the shards which signal ends the process, and then lets the signal do what it would have done.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use commtrace_schemas::shard::Status;
use libc::{SA_ONSTACK, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, siginfo_t};

use crate::Recorder;

/// Signals that mean the end, whether or not the job has a handler that tidies up first.
const FATAL: [c_int; 10] = {
    use libc::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGTERM, SIGXCPU]
};
/// Signals that mean the end only if the job has no handler for them.
const FATAL_BY_DEFAULT: [c_int; 4] = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM, libc::SIGPIPE];

static LISTENER: OnceLock<fn(c_int)> = OnceLock::new();
/// By signal: the action that the handler replaced. Each is leaked, since a handler may be reading it.
static REPLACED: [AtomicPtr<sigaction>; 32] = [const { AtomicPtr::new(null_mut()) }; 32];

/// A list that a signal handler can walk while it grows.
#[derive(Default)]
pub(crate) struct Statuses(OnceLock<Box<(Status, Statuses)>>);

impl Statuses {
    pub fn push(&self, status: Status) {
        if let Err(node) = self.0.set(Box::new((status, Self::default()))) {
            self.0.wait().1.push(node.0);
        }
    }
}

impl Recorder {
    /// Notes a signal in every shard. It is safe in a signal handler.
    pub fn note_signal(&self, signal: c_int) {
        for node in std::iter::successors(self.statuses.0.get(), |node| node.1.0.get()) {
            node.0.set_signal(signal);
        }
    }
}

/// Calls `listener`, which must be safe in a signal handler, ahead of each fatal signal's own action. Only the first
/// call in a process has any effect: by the second, another library's handler may be chaining to this one.
pub fn listen(listener: fn(c_int)) {
    if LISTENER.set(listener).is_ok() {
        FATAL.into_iter().chain(FATAL_BY_DEFAULT).for_each(intercept);
    }
}

/// Gets ahead of a signal's action again, after the job has set one that does not chain.
pub fn intercept(signal: c_int) {
    let handler = handle as *const () as usize;
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only fills it in.
    let current = unsafe {
        let mut current: sigaction = std::mem::zeroed();
        sigaction(signal, null(), &mut current);
        current
    };
    let is_fatal = FATAL.contains(&signal) || (FATAL_BY_DEFAULT.contains(&signal) && current.sa_sigaction == SIG_DFL);
    if is_fatal && LISTENER.get().is_some() && ![SIG_IGN, handler].contains(&current.sa_sigaction) {
        REPLACED[signal as usize].store(Box::into_raw(Box::new(current)), Release);
        let ours = sigaction { sa_sigaction: handler, sa_flags: current.sa_flags | SA_SIGINFO | SA_ONSTACK, ..current };
        // SAFETY: `handle` has the signature that SA_SIGINFO calls for, and does only what a handler may.
        unsafe { sigaction(signal, &ours, null_mut()) };
    }
}

extern "C" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    if let Some(listener) = LISTENER.get() {
        listener(signal);
    }
    // SAFETY: `intercept` stored this signal's action before it installed the handler, and never frees it. Its
    // function has the signature that its flags say.
    unsafe {
        let replaced = &*REPLACED[signal as usize].load(Acquire);
        if replaced.sa_sigaction == SIG_DFL {
            sigaction(signal, replaced, null_mut());
            libc::raise(signal); // blocked until this handler returns
        } else if replaced.sa_flags & SA_SIGINFO != 0 {
            type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
            std::mem::transmute::<usize, Handler>(replaced.sa_sigaction)(signal, info, context);
        } else {
            std::mem::transmute::<usize, extern "C" fn(c_int)>(replaced.sa_sigaction)(signal);
        }
    }
}

/// Keeps the process's signals away from this thread, so that they still interrupt the job's own.
pub(crate) fn leave_to_other_threads() {
    // SAFETY: the set is a local that `sigfillset` initializes.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, null_mut());
    }
}
