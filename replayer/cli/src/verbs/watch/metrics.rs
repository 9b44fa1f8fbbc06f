//! How the worlds stand, as Prometheus metrics. No label has a value for each rank, so their number is bounded.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use commtrace_report::plain;
use commtrace_report::watch::{Event, State, Status};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::world::Told;

/// Those that are hung come first, then those that are slow.
const MOST_WORLDS: usize = 16;
/// Of the ranks that are blamed in one world.
const MOST_RANKS: usize = 8;
const MOST_LABEL_CHARS: usize = 128;

type Labels = Vec<(&'static str, String)>;
type Reading<T> = (&'static str, &'static str, fn(&Status) -> Option<T>);

const GAUGES: [Reading<f64>; 10] = [
    ("world_size", "The ranks that the world should have", |it| Some(it.world_size.into())),
    ("ranks", "The ranks that have a shard", |it| Some(it.progress.ranks as f64)),
    ("stuck_ranks", "The ranks that stand in an op", |it| Some(it.progress.stuck_ranks as f64)),
    ("silent_ranks", "The ranks without a heartbeat", |it| Some(it.progress.silent_ranks as f64)),
    ("wait_seconds", "The longest wait that goes on", |it| Some(it.progress.waited_s)),
    ("hung", "1 if it hangs, or has ended in a hang or a crash", |it| Some(is_hung(it).into())),
    ("slow", "1 during a slowdown", |it| Some(is_slow(it).into())),
    ("step_rate", "Steps a second", |it| Some(it.progress.pace.as_ref()?.steps_per_s)),
    ("step_seconds", "The median of the last steps", |it| Some(it.progress.pace.as_ref()?.step_ms / 1e3)),
    ("usual_step_seconds", "The usual step", |it| Some(it.progress.pace.as_ref()?.usual_step_ms / 1e3)),
];
const COUNTERS: [Reading<u64>; 2] = [
    ("steps", "The steps that have ended", |it| Some(it.progress.pace.as_ref()?.steps as u64)),
    ("ops", "The ops that have completed, over all ranks", |it| Some(it.progress.ops)),
];
type Tally = (&'static str, &'static str, fn(&Event) -> bool);
const TALLIES: [Tally; 4] = [
    ("starts", "The worlds that have started", |it| matches!(it, Event::Started { .. })),
    ("hangs", "The hangs and crashes", |it| matches!(it, Event::Hang { .. })),
    ("slowdowns", "The slowdowns", |it| matches!(it, Event::Slowdown { .. })),
    (
        "errors",
        "The errors with which a job ran on",
        |it| matches!(it, Event::Finding { finding } if finding.is_error()),
    ),
];

fn is_hung(status: &Status) -> bool {
    matches!(status.progress.state, State::Hung | State::Failed)
}

fn is_slow(status: &Status) -> bool {
    status.slowdown.is_some() && !status.progress.state.is_over()
}

pub(super) struct Metrics(Mutex<Snapshot>);

struct Snapshot {
    taken: Instant,
    worlds: Vec<Status>,
    live_worlds: usize,
    tallies: [u64; TALLIES.len()],
}

impl Metrics {
    pub fn new() -> Self {
        Self(Mutex::new(Snapshot {
            taken: Instant::now(),
            worlds: Vec::new(),
            live_worlds: 0,
            tallies: <_>::default(),
        }))
    }

    fn snapshot(&self) -> MutexGuard<'_, Snapshot> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn update(&self, worlds: &[Status], events: &[Told]) {
        let (mut shown, mut snapshot) = (Vec::from_iter(worlds), self.snapshot());
        shown.sort_by_key(|it| (!is_hung(it), !is_slow(it)));
        snapshot.worlds = shown.into_iter().take(MOST_WORLDS).cloned().collect();
        snapshot.live_worlds = worlds.iter().filter(|it| !it.progress.state.is_over()).count();
        snapshot.taken = Instant::now();
        for (tally, (_, _, counts)) in snapshot.tallies.iter_mut().zip(TALLIES) {
            *tally += events.iter().filter(|told| counts(&told.event)).count() as u64;
        }
    }

    /// The time since the last round of the folder.
    pub fn age(&self) -> Duration {
        self.snapshot().taken.elapsed()
    }

    pub fn text(&self) -> Result<String, fmt::Error> {
        let (mut registry, snapshot, mut text) =
            (Registry::with_prefix("commtrace_watch"), self.snapshot(), String::new());
        let (worlds, age_s) = (&snapshot.worlds, snapshot.taken.elapsed().as_secs_f64());
        registry.register("poll_age_seconds", "The time since the folder was last read", ConstGauge::new(age_s));
        registry.register("worlds", "The worlds that have not ended", ConstGauge::new(snapshot.live_worlds as i64));
        for ((name, help, _), tally) in TALLIES.into_iter().zip(snapshot.tallies) {
            registry.register(name, help, ConstCounter::new(tally));
        }
        for (name, help, read) in COUNTERS {
            let family = Family::<Labels, Counter>::default();
            worlds.iter().for_each(|it| _ = read(it).map(|value| family.get_or_create(&labels(it, [])).inc_by(value)));
            registry.register(name, help, family);
        }
        let mut gauge = |name, help, samples: &dyn Fn(&Status) -> Vec<(Labels, f64)>| {
            let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
            worlds.iter().flat_map(samples).for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
            registry.register(name, help, family);
        };
        for (name, help, read) in GAUGES {
            gauge(name, help, &|it| Vec::from_iter(read(it).map(|value| (labels(it, []), value))));
        }
        gauge("state", "1 for the state that the world is in", &|it| {
            State::ALL.map(|(state, name)| (labels(it, [("state", name)]), (state == it.progress.state).into())).into()
        });
        gauge("world_info", "The job and the attempt that the world is of", &|it| {
            let (job_id, attempt) = (it.job_id.as_deref().unwrap_or_default(), &it.attempt.to_string());
            vec![(labels(it, [("job_id", job_id), ("attempt", attempt)]), 1.0)]
        });
        gauge("culprit", "1 for the first few ranks that are blamed for a hang, a wait or a slowdown", &culprits);
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

fn labels<const N: usize>(status: &Status, more: [(&'static str, &str); N]) -> Labels {
    let value = |text: &str| plain(text).chars().take(MOST_LABEL_CHARS).collect();
    [("world", status.world.as_str())].into_iter().chain(more).map(|(name, text)| (name, value(text))).collect()
}

fn culprits(status: &Status) -> Vec<(Labels, f64)> {
    let sample = |kind, rank: String, host: Option<&String>| {
        (labels(status, [("kind", kind), ("rank", &rank), ("host", host.map_or("", String::as_str))]), 1.0)
    };
    let held_up = status.holdup.iter().flat_map(|finding| {
        finding.processes.iter().map(|it| sample(finding.kind.name(), it.rank.to_string(), it.host.as_ref()))
    });
    let slow = status.slowdown.iter().filter(|_| is_slow(status)).flatten().flat_map(|cause| {
        let host = cause.hosts.first().filter(|_| cause.hosts.len() == 1);
        cause.ranks.iter().map(move |rank| sample(cause.kind.name(), rank.to_string(), host))
    });
    held_up.chain(slow).take(MOST_RANKS).collect()
}
