//! Under `--timing auto` only some steps have device times. A call without them borrows from the last timed call like it.
//! Every step has its length, so a call passes over those whose steps were clearly longer than its own.

use std::cell::LazyCell;
use std::hash::BuildHasher;
use std::mem::discriminant;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::{Action, Call, CallId, History, Job, Seen, StepMark};

/// Like steps differ by up to one part in so many. That covers what timing adds to a step which the host paces.
const NOISE: u64 = 10;

impl History {
    /// Whether the recorder followed an op on the device, or the graph launch that it is in, and took no times.
    #[inline]
    pub fn is_passed_over(&self, job: &Job, call: Call<'_>) -> bool {
        let done = if call.is_in_graph() { call.launch_done() } else { call.issue().and_then(|_| call.done()) };
        done.is_some_and(|it| it.duration_ns.is_none()) && self.may_be_sampled() && !job.is_on_host(call)
    }

    /// Whether a recorder made it, and kept some device times.
    #[inline]
    pub fn may_be_sampled(&self) -> bool {
        self.process.hook.is_some() && self.calls.has_durations()
    }

    /// The calls of the step that a call is in, and how long its stream and its host took from the first of them on. The
    /// length is the greatest possible if the trace does not show it.
    pub fn step_around(&self, call: CallId) -> (Range<usize>, u64) {
        let next = self.steps.partition_point(|mark| mark.calls <= call.index());
        let (opening, closing) = (next.checked_sub(1).map(|before| &self.steps[before]), self.steps.get(next));
        let calls = opening.map_or(0, |mark| mark.calls)..closing.map_or(self.calls.len(), |mark| mark.calls);
        let start_ns = opening.and_then(|mark| self.passed_ns(mark)).max(self.call(CallId::new(calls.start)).t_ns());
        let length = || self.passed_ns(closing?)?.checked_sub(start_ns?);
        (calls, length().unwrap_or(u64::MAX))
    }

    /// A mark that is found from the pattern of ops has a time only after a host sync.
    fn passed_ns(&self, mark: &StepMark) -> Option<u64> {
        match mark.seen {
            Seen::Reaching(at) | Seen::Past(at) => mark.t_ns.max(Some(at)),
            Seen::Never => mark.t_ns.or_else(|| {
                let last = self.call(CallId::new(mark.calls.checked_sub(1)?));
                last.returned_ns().filter(|_| matches!(last.action(), Action::HostSync { .. }))
            }),
        }
    }

    /// Whether a call was made while device times were taken, if it shows that.
    pub(super) fn shows_timing(&self, job: &Job, call: Call<'_>) -> Option<bool> {
        match call.action() {
            _ if job.is_on_host(call) => None,
            _ if call.is_in_graph() => call.launch_done().map(|it| it.duration_ns.is_some()),
            Action::Issue(_) => call.done().map(|it| it.duration_ns.is_some()),
            Action::EventRecord { .. } => Some(call.seen() != Seen::Never),
            _ => (call.seen() != Seen::Never).then_some(true),
        }
    }
}

/// Where a call stands in its step.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// A hash of what the call and the one before it are, their sizes aside.
    sort: u64,
    /// How many of that sort came before it in the step.
    ordinal: u32,
    /// Of the last op, which the compute around it most likely goes with.
    bytes: u64,
    /// See [`History::step_around`].
    pub step_ns: u64,
}

impl Place {
    /// What a call has in common with those whose op took as long, the most alike first.
    pub fn keys_of_op(self) -> [u64; 3] {
        let (Self { sort, ordinal, bytes, .. }, class) = (self, self.bytes.checked_ilog2());
        [hash((0, sort, ordinal, bytes)), hash((1, sort, ordinal, class)), hash((2, sort, class))]
    }

    /// The same for the compute before it.
    pub fn keys_of_gap(self) -> [u64; 4] {
        let [same, near, _] = self.keys_of_op();
        [same, near, hash((3, self.sort, self.ordinal)), hash((4, self.sort))]
    }
}

fn hash(value: impl std::hash::Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// Gives the places of one rank's calls, or of some of them, in their order.
#[derive(Default)]
pub(super) struct Places {
    counts: FxHashMap<u64, u32>,
    /// The first call after the step of the last one.
    step_end: usize,
    step_ns: u64,
    last: u64,
    bytes: u64,
}

impl Places {
    pub fn of_call(&mut self, history: &History, call: Call<'_>) -> Place {
        if call.id.index() >= self.step_end {
            (Range { end: self.step_end, .. }, self.step_ns) = history.step_around(call.id);
            self.counts.clear();
            self.last = 0;
        }
        let op = call.issue().map(|issue| issue.ops[0]);
        self.bytes = op.map_or(self.bytes, |op| history.ops.size(op));
        let (action, what) = (call.action(), op.map(|op| history.shape(op)).map(|op| (op.kind, op.peer)));
        let graph = call.graph_run().map(|run| run.graph);
        self.next(hash((
            history.rank,
            discriminant(action),
            action.pg_id(),
            action.stream(),
            call.stack(),
            what,
            graph,
        )))
    }

    pub fn of_mark(&mut self) -> Place {
        self.next(0)
    }

    fn next(&mut self, own: u64) -> Place {
        let sort = hash((own, std::mem::replace(&mut self.last, own)));
        Place {
            sort,
            ordinal: *self.counts.entry(sort).and_modify(|count| *count += 1).or_default(),
            bytes: self.bytes,
            step_ns: self.step_ns,
        }
    }
}

/// Samples of one thing, the preferred one last. Each is from a clearly longer step than the one before it, so an outlier
/// lies on top of what is usual, and only steps that are as long borrow it.
#[derive(Clone)]
pub struct Lenders<T>(SmallVec<[(u64, T); 1]>);

impl<T> Default for Lenders<T> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

pub(super) fn is_clearly_longer(step_ns: u64, other_ns: u64) -> bool {
    step_ns > other_ns.saturating_add(other_ns / NOISE)
}

impl<T: Copy> Lenders<T> {
    /// It is preferred to those before it.
    pub fn set(&mut self, step_ns: u64, sample: T) {
        self.0.retain(|it| is_clearly_longer(step_ns, it.0));
        self.0.push((step_ns, sample));
    }

    /// Those before it are preferred.
    fn fill(&mut self, step_ns: u64, sample: T) {
        if self.0.first().is_none_or(|it| is_clearly_longer(it.0, step_ns)) {
            self.0.insert(0, (step_ns, sample));
        }
    }

    /// The preferred one of those that fit into a step, or else the shortest.
    pub fn get(&self, step_ns: impl FnOnce() -> u64) -> Option<T> {
        let ((shortest, others), step_ns) = (self.0.split_first()?, LazyCell::new(step_ns));
        Some(others.iter().rfind(|it| !is_clearly_longer(it.0, *step_ns)).unwrap_or(shortest).1)
    }
}

/// What timed calls have shown, by keys that tell what is like them. `step_ns` is the length of a call's step.
pub struct Samples<T>(FxHashMap<u64, Lenders<T>>);

impl<T> Default for Samples<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Copy> Samples<T> {
    /// It is preferred to those before it.
    pub fn set(&mut self, keys: &[u64], step_ns: u64, sample: T) {
        keys.iter().for_each(|&key| self.0.entry(key).or_default().set(step_ns, sample));
    }

    /// Those before it are preferred.
    pub fn fill(&mut self, keys: &[u64], step_ns: u64, sample: T) {
        keys.iter().for_each(|&key| self.0.entry(key).or_default().fill(step_ns, sample));
    }

    pub fn get(&self, keys: &[u64], step_ns: u64) -> Option<T> {
        keys.iter().find_map(|key| self.0.get(key))?.get(|| step_ns)
    }
}
