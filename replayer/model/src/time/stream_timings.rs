//! When each stream got to each call, and past it: as measured, or as follows from what was.

use commtrace_schemas::{EventId, StreamId};
use rustc_hash::FxHashMap;

use crate::{Action, Call, Completion, History, Job, Moment, Seen};

/// A stream that gets past a wait within this long of its event may have stood still for it.
const HANDOVER_NS: u64 = 10_000;
/// The same for a host that comes back from a sync.
pub(super) const WAKE_UP_NS: u64 = 100_000;

/// A stream's way through one call. A time is absent where the trace does not settle it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StreamTiming {
    pub stream: StreamId,
    /// When it was past its call before.
    pub free_ns: Option<u64>,
    pub reached_ns: Option<u64>,
    pub passed_ns: Option<u64>,
    /// [`Call::done`], for an op outside graphs.
    pub done: Option<Completion>,
}

/// Each of a rank's moments, with its timing if it has to do with a stream. A graph launch has one, at its first call.
#[inline]
pub fn stream_timings<'a>(
    job: &'a Job,
    history: &'a History,
) -> impl Iterator<Item = (Moment<'a>, Option<StreamTiming>)> + 'a {
    stream_timings_after(job, history, 0)
}

/// The same for [`History::moments_after`]. The streams are taken to be idle at first.
#[inline]
pub fn stream_timings_after<'a>(
    job: &'a Job,
    history: &'a History,
    marks: usize,
) -> impl Iterator<Item = (Moment<'a>, Option<StreamTiming>)> + 'a {
    let mut streams = Streams { free: Free::default(), events: FxHashMap::default(), ops_done: Some(0) };
    let main = history.step_stream();
    history.moments_after(marks).map(
        #[inline(always)]
        move |moment| {
            let timing = match moment {
                Moment::Step(index) => {
                    let step = history.steps[index];
                    Some(streams.reach(step.stream, step.seen, step.t_ns))
                }
                Moment::Call(call) if call.continues_graph() || job.is_on_host(call) => None,
                Moment::Call(call) => streams.pass(call, main),
            };
            if let Some(timing) = timing {
                streams.free.set(timing.stream, timing.passed_ns);
            }
            (moment, timing)
        },
    )
}

/// When each stream was past its last call.
#[derive(Default)]
struct Free {
    /// Most calls are on the same stream as the one before.
    latest: Option<(StreamId, Option<u64>)>,
    others: FxHashMap<StreamId, Option<u64>>,
}

impl Free {
    #[inline(always)]
    fn get(&self, stream: StreamId) -> Option<u64> {
        match self.latest {
            Some((latest, t_ns)) if latest == stream => t_ns,
            _ => self.of_other(stream),
        }
    }

    #[inline(never)]
    fn of_other(&self, stream: StreamId) -> Option<u64> {
        self.others.get(&stream).copied().unwrap_or(Some(0))
    }

    #[inline(always)]
    fn set(&mut self, stream: StreamId, t_ns: Option<u64>) {
        if let Some((earlier, t_ns)) = self.latest.replace((stream, t_ns)).filter(|&(earlier, _)| earlier != stream) {
            self.others.insert(earlier, t_ns);
        }
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Option<u64>> {
        self.others.extend(self.latest.take());
        self.others.values_mut()
    }
}

struct Streams {
    free: Free,
    events: FxHashMap<EventId, Option<u64>>,
    /// When all ops so far had completed.
    ops_done: Option<u64>,
}

/// The later of two times, if both are known.
#[inline(always)]
fn later(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    Some(a?.max(b?))
}

#[inline(always)]
fn seen_at(done: Option<Completion>) -> Seen {
    let reached = || Some(done?.ready_ns()?.saturating_sub(done?.queued_ns?));
    reached().map_or(Seen::Never, Seen::Reaching)
}

#[inline(always)]
fn held_until(timing: StreamTiming, end_ns: Option<u64>) -> StreamTiming {
    StreamTiming { passed_ns: later(timing.reached_ns, end_ns), ..timing }
}

impl Streams {
    /// The timing of a call that holds nothing up. Unless it was seen later, the stream got there at once.
    #[inline(always)]
    fn reach(&self, stream: StreamId, seen: Seen, called_ns: Option<u64>) -> StreamTiming {
        let free_ns = self.free.get(stream);
        let reached_ns = match seen {
            Seen::Reaching(at) | Seen::Past(at) => Some(at).max(free_ns),
            Seen::Never => later(free_ns, called_ns.or(Some(0))),
        };
        StreamTiming { stream, free_ns, reached_ns, passed_ns: reached_ns, done: None }
    }

    #[inline(always)]
    fn pass(&mut self, call: Call<'_>, main: StreamId) -> Option<StreamTiming> {
        if let Some(run) = call.graph_run() {
            let done = call.launch_done();
            return Some(held_until(
                self.reach(run.stream, seen_at(done), call.t_ns()),
                done.and_then(|it| it.done_ns),
            ));
        }
        Some(match *call.action() {
            Action::Issue(ref issue) => {
                let done = call.done();
                let (timing, done_ns) =
                    (self.reach(issue.stream, seen_at(done), call.t_ns()), done.and_then(|it| it.done_ns));
                self.ops_done = later(self.ops_done, done_ns);
                StreamTiming { done, ..if issue.is_async { timing } else { held_until(timing, done_ns) } }
            }
            Action::Wait(ref wait) => {
                let done = if let Some(op) = call.target() { op.done() } else { None };
                held_until(self.reach(wait.stream, call.seen(), call.t_ns()), done.and_then(|it| it.done_ns))
            }
            _ => self.pass_other(call, main)?,
        })
    }

    #[inline(never)]
    fn pass_other(&mut self, call: Call<'_>, main: StreamId) -> Option<StreamTiming> {
        Some(match *call.action() {
            Action::EventRecord { stream } => {
                let timing = self.reach(stream, call.seen(), call.t_ns());
                self.events.insert(call.event()?, timing.reached_ns);
                timing
            }
            Action::StreamWait { stream } => {
                let set_ns = self.events.get(&call.event()?).copied().unwrap_or(Some(0));
                match call.seen() {
                    Seen::Past(at) if set_ns.is_none_or(|set| Some(at) <= Some(set.saturating_add(HANDOVER_NS))) => {
                        let timing = self.reach(stream, Seen::Never, call.t_ns());
                        StreamTiming { passed_ns: timing.reached_ns.max(Some(at)), ..timing }
                    }
                    seen => held_until(self.reach(stream, seen, call.t_ns()), set_ns),
                }
            }
            Action::Compute { stream } => {
                let timing = self.reach(stream, Seen::Never, call.t_ns());
                let end_ns = timing.reached_ns.map(|start| start.saturating_add(call.compute_ns().unwrap_or(0)));
                StreamTiming { reached_ns: end_ns, passed_ns: end_ns, ..timing }
            }
            Action::HostSync { stream, has_event: false } => self.sync(stream, main, call),
            _ => return None,
        })
    }

    /// A host that comes back well after all that it is known to have waited for has waited for compute. In a sync of
    /// the whole device, that is taken to be on the stream on which steps end.
    fn sync(&mut self, stream: Option<StreamId>, main: StreamId, call: Call<'_>) -> StreamTiming {
        let (idle, back_ns) = (self.reach(stream.unwrap_or(main), Seen::Never, call.t_ns()), call.returned_ns());
        let mut known_ns = idle.reached_ns;
        if stream.is_none() {
            known_ns = self.free.all().fold(later(known_ns, self.ops_done), |all, free| later(all, *free));
            self.ops_done = back_ns;
            self.free.all().for_each(|free| *free = back_ns);
        }
        let computed = known_ns.zip(back_ns).is_some_and(|(known, back)| back > known.saturating_add(WAKE_UP_NS));
        StreamTiming { reached_ns: if computed { back_ns } else { idle.reached_ns }, passed_ns: back_ns, ..idle }
    }
}
