//! Whether a rank that makes no calls still works: whether a thread of its process, or of a child, uses the CPU or does I/O.

use std::fs;
use std::path::Path;

use commtrace_schemas::shard::descendants;
use rustc_hash::FxHashMap;

const SAMPLE_NS: u64 = 1_000_000_000;
/// Of the hundred in a second. A library's watchdog, or a loop that sleeps and polls, takes fewer.
const BUSY_TICKS: u64 = 4;
/// A progress bar or a log line takes less in a second.
const BUSY_BYTES: u64 = 2048;

#[derive(Clone, Copy, Default)]
struct Used {
    ticks: u64,
    bytes: u64,
    /// Whether it is in an uninterruptible wait, as for a disk or a file server.
    is_in_io: bool,
}

#[derive(Default)]
pub(crate) struct Activity {
    /// By thread, as of `sampled_ns`.
    used: FxHashMap<u32, Used>,
    sampled_ns: u64,
    quiet_since_ns: Option<u64>,
}

impl Activity {
    /// Since when a rank has been quiet that last moved at `moved_ns`. It costs nothing while the rank moves.
    pub fn quiet_since(&mut self, moved_ns: u64, now: u64) -> Option<u64> {
        if moved_ns > self.sampled_ns {
            *self = Self { sampled_ns: moved_ns, ..Self::default() };
        }
        if now.saturating_sub(self.sampled_ns) >= SAMPLE_NS {
            let used = sample();
            let is_busy = |(thread, now): (&u32, &Used)| {
                // A thread that is new has been started by one that works.
                self.used.get(thread).is_none_or(|then| {
                    now.is_in_io || now.ticks >= then.ticks + BUSY_TICKS || now.bytes >= then.bytes + BUSY_BYTES
                })
            };
            let is_quiet = !used.is_empty() && !used.iter().any(is_busy);
            self.quiet_since_ns = is_quiet.then(|| self.quiet_since_ns.unwrap_or(self.sampled_ns));
            (self.used, self.sampled_ns) = (used, now);
        }
        self.quiet_since_ns
    }
}

fn sample() -> FxHashMap<u32, Used> {
    let processes = descendants().into_iter().chain([std::process::id()]);
    let threads = processes.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten());
    threads.filter_map(|thread| Some((thread.file_name().to_str()?.parse().ok()?, used_by(&thread.path())?))).collect()
}

/// `None` for a thread of the recorder's.
fn used_by(thread: &Path) -> Option<Used> {
    let stat = fs::read(thread.join("stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, rest) = stat.rsplit_once(')').filter(|(name, _)| !name.contains("(commtrace"))?;
    let fields = Vec::from_iter(rest.split_whitespace());
    let ticks = fields.get(11..13)?.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum();
    // Its first two lines count what was read and written. Not every kernel keeps them.
    let io = fs::read_to_string(thread.join("io")).unwrap_or_default();
    let bytes = io.lines().take(2).filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum();
    Some(Used { ticks, bytes, is_in_io: fields[0] == "D" })
}
