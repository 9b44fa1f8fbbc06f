//! A child process that prints what it finds as JSON objects, one a line, so that what it said outlasts a crash.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::marker::PhantomData;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const POLL: Duration = Duration::from_millis(10);
const MOST_BYTES: u64 = 1 << 20;

pub struct Probe<T> {
    /// With its output, which is a file, since a pipe's reader would wait for all of the child's descendants.
    running: io::Result<(Child, File)>,
    began: Instant,
    says: PhantomData<T>,
}

pub struct Answer<T> {
    pub said: T,
    /// Why it may not have said all. It goes after the name of what was looked at.
    pub failure: Option<String>,
}

impl<T> Answer<T> {
    /// Why something that the child should have said is not there.
    pub fn silence(&self) -> &str {
        self.failure.as_deref().unwrap_or("gave no answer")
    }
}

impl<T: Default + DeserializeOwned> Probe<T> {
    pub fn start(command: io::Result<Command>) -> Self {
        Self { running: command.and_then(spawn), began: Instant::now(), says: PhantomData }
    }

    /// `limit` counts from its start.
    pub fn finish(self, limit: Duration) -> Answer<T> {
        let (mut child, mut output) = match self.running {
            Ok(running) => running,
            Err(error) => return Answer { said: T::default(), failure: Some(format!("cannot be run: {error}")) },
        };
        let status = loop {
            match child.try_wait() {
                Ok(None) if self.began.elapsed() < limit => sleep(POLL),
                Ok(None) | Err(_) => {
                    // It is not waited for, since a process that is stuck in a driver outlasts SIGKILL.
                    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                    break None;
                }
                Ok(status) => break status,
            }
        };
        let mut bytes = Vec::new();
        let _ = output.rewind().and_then(|()| output.take(MOST_BYTES).read_to_end(&mut bytes));
        let (text, mut fields, mut last_words) = (String::from_utf8_lossy(&bytes), Map::new(), String::new());
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            match serde_json::from_str::<Map<_, _>>(line) {
                Ok(found) => fields.extend(found),
                Err(_) => last_words = format!(", after \"{:.200}\"", line.trim()),
            }
        }
        let failure = match status {
            None => Some(format!("gave no answer within {limit:?}")),
            Some(status) => (!status.success()).then(|| format!("ended with {status}{last_words}")),
        };
        Answer { said: serde_json::from_value(Value::Object(fields)).unwrap_or_default(), failure }
    }
}

fn spawn(mut command: Command) -> io::Result<(Child, File)> {
    let output = File::from(memfd_create("probe", MemfdFlags::CLOEXEC)?);
    fcntl_setfl(&output, OFlags::APPEND)?;
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).process_group(0);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let named = |error: io::Error, program: &OsStr| io::Error::other(format!("{}: {error}", program.display()));
    Ok((command.spawn().map_err(|error| named(error, command.get_program()))?, output))
}
