//! Runs the user's command at a hang. What the trace says reaches it as data only: on standard input and in variables.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use commtrace_analysis::findings::Finding;
use commtrace_report::plain;
use commtrace_report::watch::Event;
use commtrace_schemas::text::harmless;

use super::world::Told;
use crate::output::warn;

/// Linux refuses to start a program with a variable of over 128 KiB.
const MOST_BYTES: usize = 100 << 10;

pub(super) struct OnHang {
    command: String,
    folder: PathBuf,
}

impl OnHang {
    pub fn new(command: String, folder: &Path) -> Self {
        Self { command, folder: folder.to_owned() }
    }

    /// Does nothing unless the event is a hang. Unless it `waits`, the watch goes on beside the command.
    pub fn react(&self, told: &Told, waits: bool) {
        let Event::Hang { finding, hosts, findings, .. } = &told.event else { return };
        let finish = |mut child: Child| match child.wait() {
            Ok(status) if status.success() => {}
            Ok(status) => warn(format_args!("the command of --on-hang ended with {status}")),
            Err(error) => warn(format_args!("cannot wait for the command of --on-hang: {error}")),
        };
        match self.start(told, finding, hosts, findings) {
            Ok(child) if waits => finish(child),
            Ok(child) => drop(std::thread::spawn(move || finish(child))),
            Err(error) => warn(format_args!("cannot run the command of --on-hang: {error}")),
        }
    }

    fn start(&self, told: &Told, finding: &Finding, hosts: &[String], findings: &[Finding]) -> io::Result<Child> {
        // A file, so that a command which reads nothing holds nothing up.
        let mut input = tempfile::tempfile()?;
        writeln!(input, "{}", harmless(&serde_json::to_string(finding)?))?;
        input.rewind()?;
        let mut culprits =
            Vec::from_iter(findings.iter().flat_map(|it| &it.processes).filter_map(|it| it.host.clone()));
        culprits.sort();
        culprits.dedup();
        Command::new("/bin/sh")
            .args(["-c", &self.command])
            .env("COMMTRACE_HOSTS", list(hosts))
            .env("COMMTRACE_CULPRIT_HOSTS", list(&culprits))
            .env("COMMTRACE_WORLD", list([&told.world]))
            .env("COMMTRACE_JOB_ID", list(&told.job_id))
            .env("COMMTRACE_FOLDER", &self.folder)
            .stdin(input)
            // Standard output is for events.
            .stdout(io::stderr())
            .spawn()
    }
}

/// With commas between them, and none within.
fn list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let mut list = String::new();
    for name in names.into_iter().map(|name| plain(name).replace(',', "\\u{2c}")) {
        if list.len() + name.len() > MOST_BYTES {
            warn("a variable of --on-hang is cut short, since it would be too long; its standard input is whole");
            break;
        }
        list.extend([if list.is_empty() { "" } else { "," }, &name]);
    }
    list
}
