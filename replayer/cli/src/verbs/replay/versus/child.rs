//! One run of one arm. It is this program again, since NCCL and CUDA read their settings once in a process.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use super::arm::Arm;
use crate::output::tell;

const POLL: Duration = Duration::from_millis(10);
/// How the lines begin that each run would say again.
const REMARKS: [&str; 3] = ["note: ", "warning: ", "assumed: "];

pub struct Runner<'a> {
    /// Flags for both arms, after the user's.
    shared: &'a [&'a str],
    cancelled: &'a AtomicBool,
    said: BTreeSet<Vec<u8>>,
}

impl<'a> Runner<'a> {
    pub fn new(shared: &'a [&'a str], cancelled: &'a AtomicBool) -> Self {
        Self { shared, cancelled, said: BTreeSet::new() }
    }

    /// Has the run saved as `trace`, and returns its exit code. Its report is shown only if that is not 0.
    pub fn run(&mut self, arm: &Arm, trace: &Path) -> anyhow::Result<u8> {
        let mut words = Vec::from_iter(env::args_os().skip(1));
        let end_of_flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
        let added = self.shared.iter().map(OsString::from).chain(arm.flags.iter().map(OsString::from));
        words.splice(end_of_flags..end_of_flags, added.chain(["--arm".into(), trace.into()]));

        let mut command = Command::new(env::current_exe().context("cannot find this program's file")?);
        command.args(words).envs(arm.settings.iter().cloned()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let mut child = command.spawn().context("cannot start a run")?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let (said, cancelled) = (&mut self.said, self.cancelled);
        thread::scope(|scope| {
            let report = scope.spawn(|| io::read_to_string(stdout).unwrap_or_default());
            scope.spawn(|| pass_on(stderr, said));
            let status = wait(&mut child, cancelled).context("cannot wait for a run")?;
            let report = report.join().unwrap_or_default();
            if status != 0 && !report.is_empty() && !cancelled.load(Relaxed) {
                tell(report);
            }
            Ok(status)
        })
    }
}

fn wait(child: &mut Child, cancelled: &AtomicBool) -> io::Result<u8> {
    while child.try_wait()?.is_none() {
        if cancelled.load(Relaxed) {
            kill_process(Pid::from_child(child), Signal::TERM)?;
            break;
        }
        thread::sleep(POLL);
    }
    let status = child.wait()?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

fn pass_on(stderr: impl Read, said: &mut BTreeSet<Vec<u8>>) {
    for mut line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
        line.push(b'\n');
        if !REMARKS.iter().any(|start| line.starts_with(start.as_bytes())) || said.insert(line.clone()) {
            let _ = io::stderr().write_all(&line);
        }
    }
}
