//! Runs the recorded command: passes signals on to it, and watches its shards for a hang.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::process_tree;
use super::quiet::{Idlers, Quiet};
use super::shards::Shards;
use super::store::hang_receipt;

const POLL: Duration = Duration::from_millis(20);
const SHARD_POLL: Duration = Duration::from_millis(250);
/// How long a job has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// As a shell would report it.
    Exited(u8),
    Hung,
}

/// Watches the folder for as long as the flag is kept, and sets that once the job has hung: a rank has been stuck for
/// `timeout`, here or under another command. It takes a thread, since signals must be passed on while the folder does
/// not answer.
fn watch(shards: Arc<Shards>, timeout: Option<Duration>) -> Arc<AtomicBool> {
    let is_hung = Arc::new(AtomicBool::new(false));
    let flag = is_hung.clone();
    std::thread::spawn(move || {
        let (mut quiet, mut idlers) = (Quiet::default(), Idlers::default());
        while Arc::strong_count(&flag) > 1 {
            shards.notice_vanishing();
            if let Some(timeout) = timeout {
                let headers = Vec::from_iter(shards.headers());
                let stands =
                    headers.iter().filter_map(|it| it.status.stuck_ns()).any(|ns| Duration::from_nanos(ns) > timeout)
                        || quiet.has_lasted(timeout, &headers, &shards);
                if !stands {
                    idlers = Idlers::default();
                }
                let is_hung = (stands && !idlers.explain(timeout, &shards)) || hang_receipt(&shards).is_some();
                flag.fetch_or(is_hung, Relaxed);
            }
            sleep(SHARD_POLL);
        }
    });
    is_hung
}

pub(super) struct Job {
    pid: Pid,
    signals: SignalsInfo<WithRawSiginfo>,
}

impl Job {
    pub fn start(mut command: Command) -> anyhow::Result<Self> {
        // A signal that is ignored, as under nohup, stays so for the job.
        let wanted =
            [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2].into_iter().filter(|&signal| !is_ignored(signal));
        let signals = SignalsInfo::new(wanted)?;
        // Ranks whose launcher dies then become this process's children, and can still be found.
        let _ = set_child_subreaper(Some(getpid()));
        let child = command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Self { pid: Pid::from_child(&child), signals })
    }

    pub fn wait(&mut self, shards: &Arc<Shards>, hang_timeout: Option<Duration>) -> Outcome {
        let (is_hung, mut told_to_stop) = (watch(shards.clone(), hang_timeout), false);
        let outcome = loop {
            for signal in self.signals.pending() {
                told_to_stop |= !matches!(signal.si_signo, SIGUSR1 | SIGUSR2);
                // What the terminal sends has reached the job already.
                if let Some(signal) =
                    Signal::from_named_raw(signal.si_signo).filter(|_| signal.si_code != libc::SI_KERNEL)
                {
                    let _ = kill_process(self.pid, signal);
                }
            }
            if let Some(status) = self.reap() {
                break Outcome::Exited(status);
            }
            if is_hung.load(Relaxed) {
                break Outcome::Hung;
            }
            sleep(POLL);
        };
        if told_to_stop && outcome != Outcome::Hung {
            self.end();
        }
        // The job's other commands end their ranks once it has hung, and these may have failed for that first.
        if hang_timeout.is_some() && hang_receipt(shards).is_some() { Outcome::Hung } else { outcome }
    }

    /// Whether a signal has asked for the end since the job's own.
    pub fn is_told_to_stop(&mut self) -> bool {
        self.signals.pending().any(|signal| !matches!(signal.si_signo, SIGUSR1 | SIGUSR2))
    }

    /// Ends every process that the command started. SIGTERM comes first, so that a launcher can end its remote ranks.
    pub fn end(&mut self) {
        process_tree::signal_descendants(Signal::TERM);
        let start = Instant::now();
        // A process in an uninterruptible wait, as on a dead GPU, may outlast even SIGKILL.
        while !process_tree::descendants().is_empty() && start.elapsed() < 10 * GRACE {
            if start.elapsed() > GRACE {
                process_tree::signal_descendants(Signal::KILL);
            }
            sleep(POLL);
            self.reap();
        }
    }

    /// Collects the children that have ended, and returns the command's status if it is among them.
    fn reap(&self) -> Option<u8> {
        let mut command = None;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == self.pid {
                command = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            }
        }
        command.map(|status| status as u8)
    }
}

fn is_ignored(signal: i32) -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action it only fills in the old one, for which zeros are valid too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
