//! A recorder for rank 0 of four, with a GPU that completes work only when it is told to.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use commtrace_recorder::device::{Driver, Event, GraphCopy, Stream};
use commtrace_recorder::{
    BatchKind, Caller, OsThread, Recorder, Settings, StackSource, Steps, SyncTarget, Ticket, Timing, WorldId, lock,
};
use commtrace_schemas::shard::spool::Spooling;
use commtrace_schemas::shard::{Header, StatusView, now_ns};
use commtrace_schemas::{Frame, Group, Op, OpKind, PgId, Process, Rank, Record, Run, ThreadId, Trace, folder};
use tempfile::TempDir;

/// Streams.
pub const DEFAULT: usize = 0;
pub const SIDE: usize = 10;
pub const LIBRARY: usize = 20;
/// The handle of a graph's copy.
pub const TWIN: usize = 100;

const STALL_AFTER: Duration = Duration::from_millis(50);
const SKEW_NS: i64 = 123_456_789_000;

#[derive(Default)]
pub struct GpuState {
    /// The stream on which each event was last recorded, or `None` once it has been reached.
    pub events: Vec<Option<usize>>,
    /// When each event was last reached, on a clock that is `SKEW_NS` ahead of the host's.
    times: HashMap<usize, i64>,
    pub captures: HashMap<usize, u64>,
    pub used_memory: u64,
    /// How many nodes the graph has that is being captured. Each follows the one before.
    pub nodes: usize,
    /// The events of the last copy of a graph, by point, and whether it can be launched.
    pub copied: Vec<Option<Event>>,
    pub is_instantiated: bool,
    /// Events that must not be asked about.
    pub forbidden: Vec<usize>,
}

#[derive(Clone, Default)]
pub struct Gpu(pub Arc<Mutex<GpuState>>);

impl Gpu {
    pub fn complete(&self, stream: usize) {
        self.complete_at(stream, now_ns());
    }

    /// Lets a stream reach all the events that it holds, at a time of the host's.
    pub fn complete_at(&self, stream: usize, t_ns: u64) {
        let GpuState { events, times, .. } = &mut *lock(&self.0);
        for (event, on) in events.iter_mut().enumerate().filter(|(_, on)| **on == Some(stream)) {
            *on = None;
            times.insert(event, t_ns as i64 + SKEW_NS);
        }
    }
}

impl Driver for Gpu {
    fn identify(&self, _: u32) -> Option<(String, String)> {
        None
    }

    fn priority(&self, _: usize) -> Option<i32> {
        None
    }

    fn capture(&self, stream: usize) -> Option<u64> {
        lock(&self.0).captures.get(&stream).copied()
    }

    fn frontier(&self, stream: usize) -> Option<(usize, Vec<usize>)> {
        self.capture(stream).map(|_| (1, Vec::from_iter(lock(&self.0).nodes.checked_sub(1))))
    }

    fn copy_graph(&self, _: u32, _: usize, points: &[&[usize]]) -> Option<Box<dyn GraphCopy>> {
        let gpu = &mut *lock(&self.0);
        let mut new = |_: &usize| {
            gpu.events.push(None);
            Event(gpu.events.len() - 1)
        };
        gpu.copied = points.iter().map(|nodes| nodes.first().map(&mut new)).collect();
        Some(Box::new(self.clone()))
    }

    fn mark(&self, stream: Stream, spare: Option<Event>, _: bool) -> Option<Event> {
        assert_eq!(self.capture(stream.handle), None, "a marker would become part of the job's graph");
        let events = &mut lock(&self.0).events;
        let event = spare.unwrap_or(Event(events.len()));
        events.resize(events.len().max(event.0 + 1), None);
        events[event.0] = Some(stream.handle);
        Some(event)
    }

    fn reached(&self, _: u32, event: Event) -> Option<bool> {
        let gpu = lock(&self.0);
        (!gpu.forbidden.contains(&event.0)).then(|| gpu.events[event.0].is_none())
    }

    fn elapsed_ns(&self, _: u32, from: Event, to: Event) -> Option<i64> {
        let gpu = lock(&self.0);
        assert_eq!([gpu.events[from.0], gpu.events[to.0]], [None; 2], "only an event that was reached has a time");
        Some(gpu.times[&to.0] - gpu.times[&from.0])
    }

    fn used_memory(&self, _: u32) -> Option<u64> {
        Some(lock(&self.0).used_memory)
    }

    fn synchronize(&self, _: SyncTarget) -> bool {
        until(|| lock(&self.0).events.iter().all(Option::is_none));
        true
    }
}

impl GraphCopy for Gpu {
    fn nodes(&self) -> usize {
        lock(&self.0).nodes
    }

    fn event(&self, point: usize) -> Option<Event> {
        lock(&self.0).copied[point]
    }

    fn instantiate(&self, _: Stream) -> Option<usize> {
        lock(&self.0).is_instantiated = true;
        Some(TWIN)
    }

    /// Each event of the launch is pending on a stream of its own, so that a test can let them be reached in turn.
    fn mark_end(&self, _: Stream) {
        let GpuState { events, copied, .. } = &mut *lock(&self.0);
        copied.iter().enumerate().for_each(|(point, it)| it.iter().for_each(|it| events[it.0] = Some(TWIN + point)));
    }

    fn hold(&self, _: Stream) {}

    fn destroy(&self) {
        lock(&self.0).is_instantiated = false;
    }
}

struct NoStacks;

impl StackSource for NoStacks {
    fn all_threads(&self) -> Vec<(OsThread, Vec<Frame>)> {
        Vec::new()
    }
}

pub struct Rig {
    pub recorder: Arc<Recorder>,
    pub gpu: Gpu,
    world: WorldId,
    folder: TempDir,
}

impl Rig {
    /// As under `--timing off`.
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn timed() -> Self {
        Self::with(|settings| settings.timing = Timing::On)
    }

    pub fn with(adjust: impl FnOnce(&mut Settings)) -> Self {
        let (folder, gpu) = (TempDir::new().unwrap(), Gpu::default());
        let driver: Option<Box<dyn Driver>> = Some(Box::new(gpu.clone()));
        let mut settings = Settings {
            folder: folder.path().into(),
            stall_after: STALL_AFTER,
            main_thread: OsThread(1),
            driver,
            timing: Timing::Off,
            max_bytes: u64::MAX,
            spooling: Spooling::Off,
            steps: Steps::default(),
            hang_timeout: None,
        };
        adjust(&mut settings);
        let recorder = Recorder::start(settings, Box::new(NoStacks));
        let run = Run { world_size: 4, world: "test".into(), ..Run::default() };
        let world = recorder.open_world(&run, Rank(0), Process::default()).unwrap();
        recorder.use_device("cuda", 0, true);
        Self { recorder, gpu, world, folder }
    }

    pub fn group(&self, backend: &str, ranks: &[u32]) -> PgId {
        let ranks = ranks.iter().copied().map(Rank).collect();
        self.recorder.define_group(self.world, Group { ranks, backend: Some(backend.into()), ..Group::default() })
    }

    /// Issues an op, which is async if it runs on another stream than the caller's, or on none.
    pub fn issue(&self, pg_id: PgId, kind: OpKind, caller: Caller, ran_on: Option<usize>) -> Ticket {
        let is_async = ran_on.is_none() || ran_on != caller.stream.map(|stream| stream.handle);
        let op = Op { kind, is_async, peer: kind.is_p2p().then_some(Rank(1)), ..Op::default() };
        let mut ticket = self.recorder.enter_op(pg_id, caller, &mut vec![op]).unwrap();
        self.recorder.leave_op(caller.thread, &mut ticket, ran_on, false);
        ticket
    }

    /// Issues a send and a receive as one coalescing block.
    pub fn issue_block(&self, pg_id: PgId) {
        self.recorder.open_batch(pg_id, ThreadId(0), BatchKind::Block);
        self.issue(pg_id, OpKind::Send, on(DEFAULT), None);
        self.issue(pg_id, OpKind::Recv, on(DEFAULT), None);
        let mut block = self.recorder.close_block(pg_id, ThreadId(0)).unwrap();
        self.recorder.leave_op(ThreadId(0), &mut block, Some(LIBRARY), false);
    }

    pub fn records<T>(&self, pick: impl Fn(Record) -> Option<T>) -> Vec<T> {
        let entries = Trace::open(self.folder.path(), None).unwrap().read_rank(Rank(0));
        entries.into_iter().filter_map(|entry| pick(entry.record)).collect()
    }

    pub fn status(&self) -> StatusView {
        Header::read(&folder::shard_paths(self.folder.path()).unwrap()[0]).unwrap().status
    }

    /// What the monitor says once it has had time to see how things stand.
    pub fn is_stuck(&self) -> bool {
        let settled_ns = now_ns() + 4 * STALL_AFTER.as_nanos() as u64;
        until(|| self.status().heartbeat_ns > settled_ns);
        self.status().stuck_since_ns.is_some()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.recorder.exit(0);
    }
}

pub fn on(handle: usize) -> Caller {
    Caller { stream: Some(Stream { device: 0, handle }), ..Caller::default() }
}

pub fn until(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_millis(2));
    }
}
