//! The recorder's state, and the calls that define what records name.

use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use commtrace_schemas::shard::spool::Spooling;
use commtrace_schemas::{End, Frame, Note, Process, Rank, Run, Stack, StackId, Unseen};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::backward::Pass;
use crate::brief::{BriefGuard, BriefLock};
use crate::device::{Driver, Exchange, Markers};
use crate::direct::Tunings;
use crate::graphs::Graphs;
use crate::groups::GroupState;
use crate::hang::Sentinels;
use crate::log::{Log, Switches, WorldId};
use crate::monitor::{self, StackSource};
use crate::progress::Flights;
use crate::shard::Shard;
use crate::signals::Statuses;
use crate::start_up::Connecting;
use crate::steps::Rounds;
use crate::streams::Streams;
use crate::threads::{OsThread, Threads};
use crate::timing::Schedule;
use crate::{Steps, Timing, destination, sampler};

pub struct Settings {
    /// Where shards go.
    pub folder: PathBuf,
    /// How large each may grow.
    pub max_bytes: u64,
    pub spooling: Spooling,
    pub steps: Steps,
    /// With one, a supervisor must learn of a hang outside those steps too.
    pub hang_timeout: Option<Duration>,
    /// How long the rank may stand still before its stacks are saved.
    pub stall_after: Duration,
    /// The thread that gets id 0.
    pub main_thread: OsThread,
    /// The GPU's driver. Without one, nothing is known of what happens on the device.
    pub driver: Option<Box<dyn Driver>>,
    /// For which calls to keep when things happen on the device, and not only that ops have completed.
    pub timing: Timing,
}

impl Settings {
    /// How long a rank may stand still before it saves its stacks: well before a supervisor ends it.
    pub fn stall_after(hang_timeout: Option<Duration>) -> Duration {
        const LONGEST: Duration = Duration::from_secs(10);
        hang_timeout.map_or(LONGEST, |timeout| LONGEST.min(timeout / 3))
    }
}

/// Records one process. A forked child must not use its parent's.
pub struct Recorder {
    pub(crate) settings: Settings,
    switches: Arc<Switches>,
    pub(crate) statuses: Statuses,
    pub(crate) markers: Markers,
    pub(crate) sentinels: Sentinels,
    /// Completed once it has a use for the kernel of `--data`.
    pub(crate) has_device_data: Once,
    /// The length of `State::passes`, so that a call outside a backward pass need not lock to learn that it is.
    pub(crate) open_passes: AtomicUsize,
    /// Likewise, how many graphs are being captured.
    pub(crate) open_captures: AtomicUsize,
    pub(crate) state: BriefLock<State>,
}

pub(crate) struct State {
    pub log: Log,
    /// Indexed by `PgId`, which is thus unique in the process, whatever the world.
    pub groups: Vec<GroupState>,
    pub threads: Threads,
    pub passes: Vec<Pass>,
    pub streams: Streams,
    pub graphs: Graphs,
    pub flights: Flights,
    pub markers: Exchange,
    pub schedule: Schedule,
    pub connecting: Vec<Connecting>,
    pub tunings: Tunings,
    pub rounds: Rounds,
    /// What to blame if the process goes on to exit with a failing status.
    pub cause: Option<End>,
    stacks: FxHashMap<Vec<Frame>, StackId>,
    notes: FxHashSet<String>,
}

/// Locks a mutex whether or not a thread has panicked in it. After a panic the recorder has stopped anyway.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Recorder {
    /// Starts the recorder's threads, which run until it has finished or stopped.
    pub fn start(settings: Settings, stacks: Box<dyn StackSource>) -> Arc<Self> {
        let switches = Arc::new(Switches { active: true.into(), in_range: (settings.steps.start == 0).into() });
        let mut log = Log::new(switches.clone());
        let state = State {
            threads: Threads::new(settings.main_thread, &mut log),
            log,
            groups: Vec::new(),
            passes: Vec::new(),
            streams: Streams::default(),
            graphs: Graphs::default(),
            flights: Flights::default(),
            markers: Exchange::default(),
            schedule: Schedule::default(),
            connecting: Vec::new(),
            tunings: Tunings::default(),
            rounds: Rounds::default(),
            cause: None,
            stacks: FxHashMap::default(),
            notes: FxHashSet::default(),
        };
        let (statuses, markers, sentinels, open_passes, open_captures) = Default::default();
        let state = BriefLock::new(state);
        let recorder = Arc::new(Self {
            settings,
            switches,
            statuses,
            markers,
            sentinels,
            has_device_data: Once::new(),
            open_passes,
            open_captures,
            state,
        });
        let stacks = Arc::<dyn StackSource>::from(stacks);
        let sampled = stacks.clone();
        recorder.spawn("commtrace-stack", move |recorder| sampler::run(recorder, &*sampled));
        recorder.spawn("commtrace", move |recorder| monitor::run(recorder, &*stacks));
        recorder.spawn("commtrace-disk", Self::tend_shards);
        recorder.spawn("commtrace-net", Self::watch_network);
        if recorder.settings.driver.is_some() {
            recorder.spawn("commtrace-gpu", Self::poll_markers);
            recorder.spawn("commtrace-nvml", |recorder| _ = recorder.watch_gpu_clocks());
        }
        recorder
    }

    pub(crate) fn spawn(self: &Arc<Self>, name: &str, body: impl FnOnce(&Self) + Send + 'static) {
        let recorder = self.clone();
        let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            crate::signals::leave_to_other_threads();
            recorder.contain(|| body(&recorder));
        });
        if let Err(error) = spawned {
            self.abandon(&format!("cannot start a thread: {error}"));
        }
    }

    /// Runs `body`, and turns a panic in it into the end of the recording.
    #[inline]
    pub fn contain<T>(&self, body: impl FnOnce() -> T) -> Option<T> {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        result.map_err(|_| self.abandon("the recorder hit a bug of its own")).ok()
    }

    /// Whether it has neither finished nor stopped.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.switches.active.load(Relaxed)
    }

    pub(crate) fn deactivate(&self) {
        self.switches.active.store(false, Relaxed);
    }

    /// Whether the job is in the range of steps that are recorded.
    #[inline]
    pub(crate) fn is_in_range(&self) -> bool {
        self.switches.in_range.load(Relaxed)
    }

    /// Whether a call that is made now may be written, so that its stack is worth finding.
    #[inline]
    pub fn writes_calls(&self) -> bool {
        self.is_in_range() || self.is_capturing()
    }

    /// Whether any graph is being captured.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.open_captures.load(Relaxed) > 0
    }

    /// Warns, once, and lets the job go on unrecorded.
    pub fn abandon(&self, reason: &str) {
        self.state().log.stop(reason, libc::ECANCELED);
    }

    #[inline]
    pub(crate) fn state(&self) -> BriefGuard<'_, State> {
        self.state.lock()
    }

    /// Creates this process's shard in a world.
    pub fn open_world(&self, run: &Run, rank: Rank, process: Process) -> Option<WorldId> {
        let created = self.is_active().then(|| destination::create(&self.settings, run, rank))?;
        let shard =
            created.and_then(|(writer, copier)| Shard::new(writer, copier, run.world_size, self.settings.steps));
        let hang_timeout_ns = self.settings.hang_timeout.map(|it| u64::try_from(it.as_nanos()).unwrap_or(u64::MAX));
        let (process, log) = (Process { hang_timeout_ns, ..process }, &mut self.state().log);
        let shard = shard.map_err(|error| log.fail(&self.settings.folder, &error)).ok()?;
        self.statuses.push(shard.writer.status().clone(), shard.copier.clone());
        Some(log.open(shard, rank, process))
    }

    /// The id of a stack, which is written if it is new.
    pub fn stack(&self, frames: Vec<Frame>) -> StackId {
        let State { stacks, log, .. } = &mut *self.state();
        let id = StackId(stacks.len() as u32);
        *stacks.entry(frames).or_insert_with_key(|frames| {
            log.define(Stack { id, frames: frames.clone() });
            id
        })
    }

    /// Tells the trace's readers something, once.
    pub fn note(&self, text: &str) {
        self.state().note(text);
    }

    /// Says that some such calls may be missing, so that no finding rests on the absence of one.
    pub fn mark_unseen(&self, calls: Unseen) {
        self.state().log.mark_unseen(calls);
    }
}

impl State {
    pub fn note(&mut self, text: &str) {
        if self.notes.insert(text.to_owned()) {
            self.log.define(Note { text: text.to_owned() });
        }
    }
}
