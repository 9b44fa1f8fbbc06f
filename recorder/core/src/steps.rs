//! Step marks, and which of an optimizer's begin a new step.
//!
//! A step is over when an optimizer that has stepped in it steps again after a backward pass or a stretch of compute. So
//! parameter groups, and a GAN's two optimizers, share a step. The recorder must decide at once, since a range of steps and
//! each checkpoint's counts depend on it. Each mark says what was decided, so that readers number the steps alike.

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{OpKind, Step, StepSource, ThreadId};
use rustc_hash::FxHashSet;

use crate::calls::Caller;
use crate::device::Purpose;
use crate::recorder::Recorder;

/// Going from one parameter group to the next takes less than this.
const LEAST_STRETCH_NS: u64 = 1_000_000;
/// What counts as a stretch of compute until two steps have been measured. The first, with its start-up, is not.
const FIRST_STRETCH_NS: u64 = 5_000_000;

/// An optimizer, or a framework's engine, that has just stepped.
#[derive(Clone, Copy, Debug)]
pub struct Stepper {
    pub source: StepSource,
    /// Tells it from the others that are alive.
    pub id: u32,
    /// How long its step took.
    pub duration_ns: u64,
}

impl Recorder {
    /// Marks the end of a step.
    pub fn step(&self, source: StepSource, caller: Caller) {
        self.mark(Step { source, ..Step::default() }, caller);
    }

    /// Marks the end of a step, or of a further part of one.
    pub fn stepped(&self, stepper: Stepper, caller: Caller) {
        let is_optimizer = stepper.source == StepSource::Optimizer;
        let is_timed = is_optimizer && self.state().rounds.goes_by_time();
        let read_clock = || Clock::read(now_ns, || is_timed.then(preempted_ns).flatten());
        let clock = read_clock();
        let same_step = self.state().rounds.is_same_step(stepper, caller.thread, clock);
        self.mark(Step { source: stepper.source, same_step, ..Step::default() }, caller);
        if is_optimizer {
            let clock = read_clock();
            self.state().rounds.resume(clock);
        }
    }

    /// Writes a mark, with the caller's thread and stream.
    pub fn mark(&self, step: Step, Caller { thread, stream, .. }: Caller) {
        let place = self.place(stream);
        let (was_timed, mut state) = (self.has_times(), self.state());
        self.end_waits(&mut state);
        let call_ns = state.log.write_call(&Step { thread, stream: place.stream, ..step }.into());
        state.threads.moved(thread, call_ns).trains = true;
        state.log.follow_range();
        let (state_now, first) = (&mut *state, self.settings.steps.start);
        let number = state_now.log.shards().next().map_or(0, |shard| shard.writer.tally().steps());
        let progress = state_now.log.progress();
        self.switch_timing(Some(state_now.schedule.begin_step(number, number.saturating_sub(first), progress)));
        drop(state);
        if let Some(stream) = stream.filter(|_| place.graph.is_none() && (was_timed || self.has_times())) {
            self.put_marker(stream, Purpose::Call { call_ns, passed: false });
        }
    }
}

/// How long this thread has waited for a core, which on a busy host would pass for a stretch of compute.
fn preempted_ns() -> Option<u64> {
    std::fs::read_to_string("/proc/thread-self/schedstat").ok()?.split(' ').nth(1)?.parse().ok()
}

#[derive(Clone, Copy)]
struct Clock {
    now_ns: u64,
    preempted_ns: Option<u64>,
}

impl Clock {
    /// Both times at one moment. A thread that loses its core between the two would have that wait in only one.
    fn read(now_ns: impl Fn() -> u64, preempted_ns: impl Fn() -> Option<u64>) -> Self {
        let read = || Self { now_ns: now_ns(), preempted_ns: preempted_ns() };
        let is_whole = |it: &Self| it.preempted_ns.is_none() || now_ns() - it.now_ns < LEAST_STRETCH_NS / 4;
        std::iter::repeat_with(read).take(2).find(is_whole).unwrap_or_else(read)
    }
}

#[derive(Default)]
pub(crate) struct Rounds {
    /// The thread that stepped last, and when.
    thread: ThreadId,
    marked: Option<Clock>,
    since_mark: Work,
    /// What came before this step's first mark, and the compute before the last step's.
    lead: Work,
    last_lead_ns: Option<u64>,
    /// The compute since this step's first mark.
    within_ns: u64,
    burst: Burst,
    optimizers: Members,
    engines: Members,
}

#[derive(Clone, Copy, Default)]
struct Work {
    /// A backward pass, or the launch of a graph, which may hold one.
    has_pass: bool,
    /// An op that does not hand out parameters.
    has_reduction: bool,
    in_calls_ns: u64,
    compute_ns: Option<u64>,
}

/// How many marks this step has, and the two before it had.
#[derive(Default)]
struct Burst {
    marks: usize,
    earlier: [usize; 2],
    has_pause: bool,
}

impl Burst {
    /// Takes a long time without ops for a pause, as when a virtual machine stalls, if the step still lacks marks.
    fn takes_pause(&mut self) -> bool {
        let is_short = self.earlier.iter().all(|&marks| self.marks < marks);
        self.has_pause |= is_short;
        is_short
    }

    /// A step with a pause sets no example, or a job that goes on with fewer marks would have its steps joined for good.
    fn begin(&mut self) {
        let marks = if self.has_pause { 0 } else { self.marks };
        *self = Self { marks: 1, earlier: [self.earlier[1], marks], has_pause: false };
    }
}

/// Who has stepped in this step: before the last pass or stretch of compute, and since.
#[derive(Default)]
struct Members {
    earlier: FxHashSet<u32>,
    latest: Vec<u32>,
}

impl Members {
    fn begins_step(&mut self, id: u32, has_worked: bool) -> bool {
        let is_first = self.latest.is_empty();
        if has_worked {
            self.earlier.extend(self.latest.drain(..));
        }
        let is_back = self.earlier.contains(&id);
        if is_back {
            *self = Self::default();
        }
        if !self.latest.contains(&id) {
            self.latest.push(id);
        }
        is_first || is_back
    }
}

impl Rounds {
    pub fn see_pass(&mut self) {
        self.since_mark.has_pass = true;
    }

    #[inline]
    pub fn see_op(&mut self, thread: ThreadId, kind: OpKind) {
        self.since_mark.has_reduction |= thread == self.thread && !kind.hands_out();
    }

    #[inline]
    pub fn see_call(&mut self, thread: ThreadId, duration_ns: u64) {
        self.since_mark.in_calls_ns += if thread == self.thread { duration_ns } else { 0 };
    }

    /// The job goes on after a mark. Writing it, which may wait for a lock or the disk, was no compute of the job's.
    fn resume(&mut self, clock: Clock) {
        self.marked = Some(clock);
    }

    /// Whether no pass tells where this step begins.
    fn goes_by_time(&self) -> bool {
        !self.since_mark.has_pass && !self.lead.has_pass
    }

    /// A mark's `same_step`. Where no pass shows that a step has begun, a reader, who sees all the marks, may know better.
    fn is_same_step(&mut self, stepper: Stepper, thread: ThreadId, clock: Clock) -> Option<bool> {
        if stepper.source == StepSource::Framework {
            return Some(!self.engines.begins_step(stepper.id, true));
        }
        let mut work = std::mem::take(&mut self.since_mark);
        work.compute_ns = self.marked.replace(clock).map(|marked| {
            let preempted = clock.preempted_ns.zip(marked.preempted_ns).map(|(now, then)| now.saturating_sub(then));
            clock.now_ns.saturating_sub(marked.now_ns + work.in_calls_ns + stepper.duration_ns + preempted.unwrap_or(0))
        });
        (self.thread, self.within_ns) = (thread, self.within_ns + work.compute_ns.unwrap_or(0));
        let has_worked = work.has_pass || self.is_stretch(work);
        if !self.optimizers.begins_step(stepper.id, has_worked) {
            self.burst.marks += 1;
            return Some(true);
        }
        self.burst.begin();
        (self.last_lead_ns, self.lead, self.within_ns) = (self.lead.compute_ns, work, 0);
        work.has_pass.then_some(false)
    }

    /// Whether work without a pass is a step's worth.
    fn is_stretch(&mut self, work: Work) -> bool {
        // The lesser of two, since one may hold a pause.
        let step_ns = self.lead.compute_ns.zip(self.last_lead_ns).map(|(lead, last)| lead.min(last));
        let stretch_ns = step_ns.map_or(FIRST_STRETCH_NS, |step_ns| (step_ns / 4).max(LEAST_STRETCH_NS));
        let is_long = self.within_ns >= stretch_ns;
        // A job that runs backward passes needs the next one, however slowly it copies an offloaded group.
        if self.lead.has_pass {
            is_long && work.has_reduction
        } else {
            work.has_reduction || (is_long && !self.burst.takes_pause())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// For three rounds of `events`, the capital letters of the marks that begin steps and the small ones of the others.
    /// A letter is an optimizer's step of 300 ms, `<` a backward pass, `+` a reduction, `=` a gather that takes 300 ms,
    /// `.` 50 ms of compute, `~` as long a wait for a core, and `!` as long a time to write the mark before it.
    fn marks(start: &str, events: &str) -> String {
        const MS: u64 = 1_000_000;
        let (mut rounds, mut now, thread, mut marks) = (Rounds::default(), 0, ThreadId(0), String::new());
        let mut preempted = 0;
        for event in start.chars().chain(events.repeat(3).chars()) {
            now += MS / 10;
            match event {
                '<' => rounds.see_pass(),
                '+' => rounds.see_op(thread, OpKind::AllReduce),
                '.' => now += 50 * MS,
                '~' => (now, preempted) = (now + 50 * MS, preempted + 50 * MS),
                '!' => {
                    now += 50 * MS;
                    rounds.resume(Clock { now_ns: now, preempted_ns: Some(preempted) });
                }
                '=' => {
                    now += 300 * MS;
                    rounds.see_op(thread, OpKind::AllGather);
                    rounds.see_call(thread, 300 * MS);
                }
                id => {
                    now += 300 * MS;
                    let stepper = Stepper { source: StepSource::Optimizer, id: id.into(), duration_ns: 300 * MS };
                    let is_same =
                        rounds.is_same_step(stepper, thread, Clock { now_ns: now, preempted_ns: Some(preempted) })
                            == Some(true);
                    marks.push(if is_same { id } else { id.to_ascii_uppercase() });
                }
            }
        }
        marks
    }

    #[test]
    fn parameter_groups_share_a_step() {
        for events in [".<+aa", ".+aa", ".+a~a", ".+a!a", ".+a=a=", ".<+a+a", ".<+a....a", ".<.<+aa"] {
            assert_eq!(marks("", events), "AaAaAa", "{events}");
        }
    }

    #[test]
    fn a_wait_for_a_core_while_the_clock_is_read_is_in_both_of_its_times() {
        for interrupted in 0..4 {
            let (reads, waited_ns) = (Cell::new(0), Cell::new(0));
            let read = || {
                if reads.replace(reads.get() + 1) == interrupted {
                    waited_ns.set(FIRST_STRETCH_NS);
                }
                waited_ns.get()
            };
            let clock = Clock::read(read, || Some(read()));
            assert_eq!(clock.preempted_ns, Some(clock.now_ns), "before read {interrupted}");
        }
    }

    #[test]
    fn a_pause_among_the_usual_parameter_groups_begins_no_step() {
        assert_eq!(marks(".+aaa.+aaa.+a.aa", ".+aaa"), "Aaa".repeat(6));
        assert_eq!(marks(".aaa.aaa.aa.a", ".aaa"), "Aaa".repeat(6));
    }

    #[test]
    fn a_job_that_goes_on_with_fewer_groups_keeps_its_steps() {
        assert_eq!(marks(".+aa.+aa", ".+a"), "AaAaAAA");
        // Without ops, the first such step looks like a pause.
        assert_eq!(marks(".aa.aa", ".a.a"), "AaAaAaAAAA");
        assert_eq!(marks(".aaa.aaa", ".a.a"), "AaaAaaAaaAAA");
    }

    #[test]
    fn several_optimizers_share_a_step() {
        for events in ["<+ab", "<+a<+b", ".+a.+b", "+ab"] {
            assert_eq!(marks("", events), "AbAbAb", "{events}");
        }
    }

    #[test]
    fn each_real_step_counts() {
        for events in ["<a<+a", ".a.+a", "+a+a", ".a.........a", ".=a.=a"] {
            assert_eq!(marks("........", events), "AAAAAA", "{events}");
        }
        assert_eq!(marks("<", ".+a"), "AAA");
    }
}
