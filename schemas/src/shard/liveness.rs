//! Whether the process that writes a shard still exists. A pid alone cannot say: pids are reused and differ by host.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

/// A process and the very file that it writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Writer {
    pub pid: u64,
    start_ticks: u64,
    /// The first 64 bits of the kernel's boot id.
    boot: u64,
    pid_namespace: u64,
    device: u64,
    inode: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Liveness {
    Alive,
    Gone,
    /// It ran on another host or in another container, or this file is a copy that may be out of date.
    OutOfSight,
}

impl Writer {
    /// How many of its words name the process. The rest name the file.
    pub const PROCESS_WORDS: usize = 4;

    /// This process, as the writer of `file`. What the system does not tell is 0.
    pub fn this(file: &File) -> io::Result<Self> {
        let (metadata, pid) = (file.metadata()?, std::process::id().into());
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
        Ok(Self {
            pid,
            start_ticks: start_ticks(pid).ok().flatten().unwrap_or(0),
            boot: boot_id.get(..16).and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0),
            pid_namespace: fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()),
            device: metadata.dev(),
            inode: metadata.ino(),
        })
    }

    pub fn to_words(self) -> [u64; 6] {
        [self.pid, self.start_ticks, self.boot, self.pid_namespace, self.device, self.inode]
    }

    pub fn from_words([pid, start_ticks, boot, pid_namespace, device, inode]: [u64; 6]) -> Self {
        Self { pid, start_ticks, boot, pid_namespace, device, inode }
    }

    /// How this writer stands, given the shard in which it was found.
    pub fn liveness(&self, file: &File) -> Liveness {
        let in_sight = Self::this(file)
            .is_ok_and(|here| here.boot != 0 && Self { pid: self.pid, start_ticks: self.start_ticks, ..here } == *self);
        match in_sight.then(|| start_ticks(self.pid)) {
            Some(Ok(ticks)) if ticks == Some(self.start_ticks) => Liveness::Alive,
            Some(Ok(_)) => Liveness::Gone,
            // /proc may be mounted so as to hide other users' processes.
            Some(Err(_)) if !exists(self.pid) => Liveness::Gone,
            _ => Liveness::OutOfSight,
        }
    }
}

/// The processes that descend from this one, parents before their children.
pub fn descendants() -> Vec<u32> {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let family = entry.file_name().to_string_lossy().parse().ok().and_then(|child: u32| {
            let stat = fs::read(entry.path().join("stat")).ok()?;
            Some((String::from_utf8_lossy(&stat).rsplit(')').next()?.split_whitespace().nth(1)?.parse().ok()?, child))
        });
        if let Some((parent, child)) = family {
            children.entry(parent).or_default().push(child);
        }
    }
    let (mut found, mut next) = (children.remove(&std::process::id()).unwrap_or_default(), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

/// When a process started, or `None` for one that has ended and not yet been reaped.
fn start_ticks(pid: u64) -> io::Result<Option<u64>> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    let stat = String::from_utf8_lossy(&stat);
    let mut after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ended = matches!(after_name.next(), Some("Z" | "X"));
    Ok(after_name.nth(18).and_then(|ticks| ticks.parse().ok()).filter(|_| !ended))
}

fn exists(pid: u64) -> bool {
    let pid = i32::try_from(pid).ok().and_then(rustix::process::Pid::from_raw);
    pid.is_some_and(|pid| rustix::process::test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
}
