//! Notes in the shards which signal ends the process, and then lets the signal do what it would have done.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use commtrace_schemas::shard::{Status, now_ns};
use libc::{SA_ONSTACK, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, siginfo_t};

use crate::Recorder;
use crate::chain::Chain;
use crate::copier::Copier;

/// Signals that mean the end, whether or not the job has a handler that tidies up first.
const FATAL: [c_int; 10] = {
    use libc::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGTERM, SIGXCPU]
};
/// Signals that mean the end only if the job has no handler for them.
const FATAL_BY_DEFAULT: [c_int; 4] = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM, libc::SIGPIPE];
const CRASHES: [c_int; 5] = [libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];
/// How long a process that a signal ends waits for its spools to be copied. A SIGKILL often follows within seconds.
const PATIENCE_NS: u64 = 2_000_000_000;

static LISTENER: OnceLock<fn(c_int, Fate)> = OnceLock::new();
/// By signal: the action that the handler replaced. Each is leaked, since a handler may be reading it.
static REPLACED: [AtomicPtr<sigaction>; 32] = [const { AtomicPtr::new(null_mut()) }; 32];

/// What is to become of the process after a signal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fate {
    /// The signal's default action ends it.
    Ends,
    /// It has crashed, and its handler will most likely end it in a way that the recorder does not see.
    Crashed,
    /// The job has a handler, and may go on or exit in good order.
    Handled,
}

/// Each shard's status and copier.
#[derive(Default)]
pub(crate) struct Statuses(Chain<(Status, Option<Arc<Copier>>)>);

impl Statuses {
    pub fn push(&self, status: Status, copier: Option<Arc<Copier>>) {
        self.0.push((status, copier));
    }

    pub fn copiers(&self) -> impl Iterator<Item = &Copier> {
        self.0.iter().filter_map(|(_, copier)| copier.as_deref())
    }
}

impl Recorder {
    /// Notes a signal in every shard, and has the spools copied. It is safe in a signal handler.
    pub(crate) fn note_signal(&self, signal: c_int, fate: Fate) {
        self.statuses.0.iter().for_each(|(status, _)| status.set_signal(signal));
        let deadline_ns = now_ns() + if fate == Fate::Handled { 0 } else { PATIENCE_NS };
        for copier in self.statuses.copiers() {
            copier.wait(if fate == Fate::Ends { copier.close() } else { copier.hurry() }, deadline_ns);
        }
    }
}

/// Calls `listener`, which must be safe in a signal handler, ahead of each fatal signal's own action. Only the first
/// call in a process has any effect: by the second, another library's handler may be chaining to this one.
pub(crate) fn listen(listener: fn(c_int, Fate)) {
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
    // SAFETY: `intercept` stored this signal's action before it installed the handler, and never frees it.
    let replaced = unsafe { &*REPLACED[signal as usize].load(Acquire) };
    let fate = match replaced.sa_sigaction {
        SIG_DFL => Fate::Ends,
        _ if CRASHES.contains(&signal) => Fate::Crashed,
        _ => Fate::Handled,
    };
    if let Some(listener) = LISTENER.get() {
        listener(signal, fate);
    }
    // SAFETY: the action's function has the signature that its flags say.
    unsafe {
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
