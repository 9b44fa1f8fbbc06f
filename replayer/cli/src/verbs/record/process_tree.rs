//! The processes that descend from this one. A process group would not do: launchers give each rank a session.

use std::collections::HashMap;
use std::fs;

use rustix::process::{Pid, Signal, getpid, kill_process};

/// Parents before their children.
pub(super) fn descendants() -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let family = pid(&entry.file_name().to_string_lossy()).and_then(|child| {
            let stat = fs::read(entry.path().join("stat")).ok()?;
            Some((pid(String::from_utf8_lossy(&stat).rsplit(')').next()?.split_whitespace().nth(1)?)?, child))
        });
        if let Some((parent, child)) = family {
            children.entry(parent).or_default().push(child);
        }
    }
    let (mut found, mut next) = (children.remove(&getpid()).unwrap_or_default(), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

pub(super) fn signal_descendants(signal: Signal) {
    for pid in descendants() {
        let _ = kill_process(pid, signal); // it may have ended by itself
    }
}
