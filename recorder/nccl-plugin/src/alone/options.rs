//! The `COMMTRACE_*` variables, for a process in which no Python reads them.

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use commtrace_recorder::device::{Cuda, Driver};
use commtrace_recorder::{OsThread, Settings, Steps, warn};
use commtrace_schemas::shard::{DEFAULT_MAX_SIZE, max_size};
use serde_json::Value;

/// Stands for the thread that calls first. No `pthread_t` is 0.
pub(super) const MAIN_THREAD: OsThread = OsThread(0);

pub(super) struct Options {
    pub settings: Settings,
    pub labels: BTreeMap<String, String>,
}

impl Options {
    /// `None` if the process is not to be recorded.
    pub fn from_environment() -> Option<Self> {
        // A `commtrace.record` block sets the variables for its children. Its own process is recorded by the block.
        if env::var("COMMTRACE_BLOCK").is_ok_and(|pid| pid == std::process::id().to_string()) {
            return None;
        }
        let folder = std::path::absolute(env::var_os("COMMTRACE_DIR")?).ok()?;
        let hang_timeout = variable("HANG_TIMEOUT", seconds);
        variable("STEPS", |_| Err::<(), _>("a job without torch has no steps".to_owned()));
        let settings = Settings {
            folder,
            max_bytes: variable("MAX_SIZE", max_size).or(max_size(DEFAULT_MAX_SIZE).ok())?,
            spooling: variable("SPOOL", str::parse).unwrap_or_default(),
            steps: Steps::default(),
            hang_timeout,
            stall_after: Settings::stall_after(hang_timeout),
            main_thread: MAIN_THREAD,
            // SAFETY: the only streams that it is given are those that NCCL is about to use or has just used.
            driver: unsafe { Cuda::load() }.map(|cuda| Box::new(cuda) as Box<dyn Driver>),
            timing: variable("TIMING", str::parse).unwrap_or_default(),
        };
        Some(Self { settings, labels: variable("LABELS", labels).unwrap_or_default() })
    }
}

/// One that makes no sense is ignored with a warning, since a typo must not cost the job.
fn variable<T>(name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
    let text = env::var_os(format!("COMMTRACE_{name}")).filter(|text| !text.is_empty())?;
    parse(&text.to_string_lossy()).map_err(|why| warn(&format!("COMMTRACE_{name} is ignored: {why}"))).ok()
}

fn seconds(text: &str) -> Result<Duration, String> {
    let time = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or_else(|| format!("needed a positive number of seconds, not {text:?}"))
}

fn labels(text: &str) -> Result<BTreeMap<String, String>, String> {
    let labels = if text.trim_start().starts_with('{') {
        let as_text = |(key, value): (String, Value)| (key, value.as_str().map_or(value.to_string(), str::to_owned));
        serde_json::from_str::<BTreeMap<_, _>>(text).ok().map(|object| object.into_iter().map(as_text).collect())
    } else {
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        items.map(|item| item.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()))).collect()
    };
    labels.ok_or_else(|| format!("needed KEY=VALUE,KEY=VALUE or a JSON object, not {text:?}"))
}
