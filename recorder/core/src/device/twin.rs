//! Times the ops inside a graph, on a twin: a copy with an event before and after each, which now and then runs in the
//! graph's place. An event node costs a launch 2 µs, so the job's own graph gets none.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Done, OpKey};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::markers::Marker;
use super::{Driver, Event, GraphCopy, Purpose, Stream};
use crate::progress::Subject;
use crate::timing::{is_affordable, is_chosen, ramp};
use crate::{Recorder, lock};

/// Launches are chosen in runs of so many, which gives the polling thread time to read the last twin. The first of a
/// chosen run is timed as a whole, which shows what the events cost, and the second is the twin's.
const RUN: u64 = 8;
const FIRST_RUNS: u64 = 4;
const SPARSEST: u32 = 3;
/// A node takes a few KiB on the device. Beyond so many, a twin is given up once it has been read.
const MOST_NODES: usize = 1 << 14;
/// A launch is read within this long of its end, unless the host is very busy.
const READ_NS: u64 = 25_000_000;
const OVERDUE_NS: u64 = 500_000_000;

/// Those of all twins that can be launched.
static NODES: AtomicUsize = AtomicUsize::new(0);

/// The points of a capture at which its twin gets events.
#[derive(Default)]
pub(crate) struct Probes {
    /// Each is the nodes that a stream had come to. There are none at the graph's start.
    points: IndexSet<Vec<usize>, FxBuildHasher>,
    ops: Vec<ProbedOp>,
    /// Whether the driver could not tell a point.
    is_incomplete: bool,
}

/// An op or a batch, with places in [`Probes::points`].
pub(crate) struct ProbedOp {
    pub key: OpKey,
    /// Where the caller's stream was at the call.
    pub reached: usize,
    pub done: Option<usize>,
    /// Where the waiting stream was at its first wait.
    pub awaited: Option<usize>,
    /// The last launch in which it was found complete ahead of the whole.
    told_in: AtomicU64,
}

/// What a probe is about.
#[derive(Clone, Copy)]
pub(crate) enum Probe {
    Reached,
    Done,
    Awaited,
}

impl Probes {
    pub fn add(&mut self, key: OpKey, probe: Probe, nodes: Option<Vec<usize>>) {
        let Some(mut nodes) = nodes else { return self.is_incomplete = true };
        nodes.sort_unstable();
        let point = self.points.insert_full(nodes).0;
        // An op's own probes come soon after it, and a new one has a number beyond all of its counter's.
        let of_counter = |op: &&mut ProbedOp| (op.key.pg_id, op.key.is_p2p) == (key.pg_id, key.is_p2p);
        let found = self.ops.iter_mut().rev().filter(of_counter).find(|op| op.key.seq <= key.seq);
        match (probe, found.filter(|op| op.key == key)) {
            (Probe::Reached, None) => {
                self.ops.push(ProbedOp { key, reached: point, done: None, awaited: None, told_in: 0.into() })
            }
            (Probe::Done, Some(op)) => op.done = Some(point),
            (Probe::Awaited, Some(op)) => op.awaited = op.awaited.or(Some(point)),
            _ => {}
        }
    }
}

pub struct Twin {
    copy: Box<dyn GraphCopy>,
    pub(super) ops: Vec<ProbedOp>,
    points: usize,
    /// Whether its events are those of a launch that has not been read.
    is_busy: AtomicBool,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    /// The handle by which it is launched.
    launchable: Option<usize>,
    is_retired: bool,
    /// The graph's launches so far, and the last one's time and stream.
    launches: u64,
    last: Option<(u64, Stream)>,
    has_run: bool,
}

/// How one launch of a graph is timed, apart from how its step is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Turn {
    Plain,
    Whole,
    /// With the handle to launch.
    Twin(usize),
}

impl Twin {
    /// Of the graph that `stream` is being captured into, which must be whole.
    pub(crate) fn new(
        driver: &dyn Driver,
        stream: Stream,
        Probes { points, ops, is_incomplete }: Probes,
    ) -> Option<Self> {
        let (graph, _) = driver.frontier(stream.handle).filter(|_| !is_incomplete && !ops.is_empty())?;
        let copy = driver.copy_graph(stream.device, graph, &Vec::from_iter(points.iter().map(Vec::as_slice)))?;
        Some(Self { copy, ops, points: points.len(), is_busy: AtomicBool::new(false), usage: Mutex::default() })
    }

    /// Makes it ready to be launched, which takes about as long as that did for the job's graph.
    pub fn prepare(&self, stream: Stream) {
        let usage = &mut *lock(&self.usage);
        if usage.launchable.is_none() && !usage.is_retired && NODES.load(Relaxed) < 2 * MOST_NODES {
            usage.launchable = self.copy.instantiate(stream);
            usage.is_retired = usage.launchable.is_none();
            NODES.fetch_add(usage.launchable.map_or(0, |_| self.copy.nodes()), Relaxed);
        }
    }

    /// Lets go of all that it shares with the job's graph, such as communicators. A launch under way is not disturbed.
    pub fn retire(&self) {
        let usage = &mut *lock(&self.usage);
        NODES.fetch_sub(usage.launchable.take().map_or(0, |_| self.copy.nodes()), Relaxed);
        usage.is_retired = true;
        self.copy.destroy();
    }

    /// For a launch that is about to be made. If it is the twin's turn, [`Self::launched`] must follow.
    pub(crate) fn take_turn(&self, stream: Stream, may_time: bool) -> Turn {
        let (mut usage, now, is_busy) = (lock(&self.usage), now_ns(), self.is_busy.load(Acquire));
        let (number, last) = (usage.launches, usage.last.replace((now, stream)));
        usage.launches += 1;
        // The driver runs a graph's launches one after another on any streams, and does not know that these are two.
        let last = last.map(|(last_ns, on)| (now - last_ns, on == stream));
        if is_busy && last.is_some_and(|(_, is_same)| !is_same) {
            self.copy.hold(stream);
        }
        if usage.has_run && !is_busy && usage.launchable.is_some() && NODES.load(Relaxed) > MOST_NODES {
            drop(usage);
            self.retire();
            return Turn::Plain;
        }
        let run = number / RUN;
        let place = is_chosen(run, ramp(run, FIRST_RUNS).min(SPARSEST)).then_some(number % RUN);
        let is_due = |(since_ns, is_same)| is_same && (place == Some(1) || self.is_extra(number, since_ns));
        match usage.launchable.filter(|_| may_time) {
            Some(handle) if !is_busy && last.is_some_and(is_due) => {
                usage.has_run = true;
                self.is_busy.store(true, Relaxed);
                Turn::Twin(handle)
            }
            Some(_) if place == Some(0) => Turn::Whole,
            _ => Turn::Plain,
        }
    }

    /// Whether a launch that comes so long after the last is timed although its run may not be chosen. Such launches go by
    /// their number, and are far enough apart to be read: ranks that each took the next one free would have none in common.
    fn is_extra(&self, number: u64, since_ns: u64) -> bool {
        let period = (1 + READ_NS.div_ceil(since_ns.max(1))).next_power_of_two();
        period <= RUN && number % period == 1 && is_affordable(self.points as u64, since_ns)
    }

    pub(crate) fn launched(&self, stream: Stream) {
        self.copy.mark_end(stream);
    }

    /// By point, how long after `start` its launch came there. It can then be launched again.
    pub(super) fn read(&self, driver: &dyn Driver, device: u32, start: Event) -> Vec<Option<i64>> {
        let since_start = |point| self.copy.event(point).map_or(Some(0), |it| driver.elapsed_ns(device, start, it));
        let times = (0..self.points).map(since_start).collect();
        self.is_busy.store(false, Release);
        times
    }
}

impl Recorder {
    /// If a twin's launch is long overdue, writes which of its ops have completed. The next is the one that hangs.
    pub(super) fn follow_stuck_twin(&self, driver: &dyn Driver, device: u32, marker: &Marker) {
        let (Some(twin), Purpose::End(Subject::Launch { world, number, .. }, Some(start))) =
            (&marker.twin, marker.purpose)
        else {
            return;
        };
        if marker.pending_ns < start.host_ns + OVERDUE_NS || driver.reached(device, start.event) != Some(true) {
            return;
        }
        let is_done = |op: &&ProbedOp| {
            let event = op.done.and_then(|point| twin.copy.event(point));
            op.told_in.load(Relaxed) != number && event.is_some_and(|it| driver.reached(device, it) == Some(true))
        };
        for op in twin.ops.iter().filter(is_done) {
            op.told_in.store(number, Relaxed);
            let done = Done { key: Some(op.key), launch: Some(number), ..Done::default() };
            self.state().log.write(world, Some(now_ns()), &done.into());
        }
    }
}
