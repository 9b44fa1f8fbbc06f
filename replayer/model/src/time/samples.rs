//! Under `--timing auto` only some steps have device times. A call without them borrows from the last timed call like it.

use std::hash::BuildHasher;
use std::mem::discriminant;

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{Action, Call, History, Job, Seen};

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
}

impl Place {
    /// What a call has in common with those whose op took as long, the most alike first.
    pub fn keys_of_op(self) -> [u64; 3] {
        let (Self { sort, ordinal, bytes }, class) = (self, self.bytes.checked_ilog2());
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
    last: u64,
    bytes: u64,
}

impl Places {
    pub fn of_call(&mut self, history: &History, call: Call<'_>) -> Place {
        if call.id.index() >= self.step_end {
            let next = history.steps.partition_point(|mark| mark.calls <= call.id.index());
            self.step_end = history.steps.get(next).map_or(usize::MAX, |mark| mark.calls);
            self.counts.clear();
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
        }
    }
}

/// What timed calls have shown, by keys that tell what is like them.
pub struct Samples<T>(FxHashMap<u64, T>);

impl<T> Default for Samples<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Copy> Samples<T> {
    /// It replaces those before it.
    pub fn set(&mut self, keys: &[u64], sample: T) {
        self.0.extend(keys.iter().map(|&key| (key, sample)));
    }

    /// It counts only where there is none yet.
    pub fn fill(&mut self, keys: &[u64], sample: T) {
        keys.iter().for_each(|&key| _ = self.0.entry(key).or_insert(sample));
    }

    pub fn get(&self, keys: &[u64]) -> Option<T> {
        keys.iter().find_map(|key| self.0.get(key)).copied()
    }
}
