//! The thread that samples where the job is between its calls.
//!
//! It samples at a low steady rate, and at every tick while a gap overruns its usual length. The job's thread does
//! nothing for it. Samples in a row that find the same line in one gap are one record.

use std::collections::VecDeque;
use std::time::Duration;

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{Frame, HostSpan, HostSpanKind, ThreadId};

use crate::recorder::State;
use crate::{OsThread, Recorder, StackSource};

const MS: u64 = 1_000_000;
/// A tick lasts from half of this to one and a half, so that samples do not fall in step with the job.
const TICK_NS: u64 = 20 * MS;
/// The steady period, for a job's first samples and afterwards. A short job needs enough of them too.
const FIRST_PERIOD_NS: u64 = 30 * MS;
const FIRST_SAMPLES: u64 = 1_000;
const PERIOD_NS: u64 = 500 * MS;
/// Samples of overruns come no more often than this in the long run, and so many at once.
const OVERRUN_PERIOD_NS: u64 = 200 * MS;
const OVERRUN_BURST: u64 = 250;
/// A gap is sampled no more finely than this share of its age, so that a long one takes few records.
const FINEST_SHARE: u64 = 16;
/// How many gaps the usual length is the median of.
const GAPS: usize = 15;

/// The gap that the job is in.
#[derive(Clone, Copy, PartialEq)]
struct Gap {
    since_ns: u64,
    thread: ThreadId,
    os_thread: OsThread,
}

/// When to take a sample, and how much time it stands for.
#[derive(Default)]
struct Schedule {
    /// The start of the gap that the last tick fell in, and that tick's time.
    gap_ns: Option<u64>,
    tick_ns: u64,
    lengths_ns: VecDeque<u64>,
    /// The time in gaps that no sample stands for yet.
    owed_ns: u64,
    samples: u64,
    /// It moves on by [`OVERRUN_PERIOD_NS`] with each sample of an overrun.
    overrun_clock_ns: u64,
}

impl Schedule {
    /// `since_ns` is when the present gap began, unless the job is in a call.
    fn tick(&mut self, now: u64, since_ns: Option<u64>) -> Option<u64> {
        let passed_ns = now.saturating_sub(std::mem::replace(&mut self.tick_ns, now));
        if let Some(ended) = std::mem::replace(&mut self.gap_ns, since_ns).filter(|&gap| Some(gap) != since_ns) {
            self.lengths_ns.push_front(now.saturating_sub(ended + passed_ns / 2));
            self.lengths_ns.truncate(GAPS);
        }
        let age_ns = now.saturating_sub(since_ns?);
        self.owed_ns += passed_ns.min(age_ns + 2 * TICK_NS);
        let mut lengths = Vec::from(self.lengths_ns.clone());
        lengths.sort_unstable();
        let is_overrun = lengths.get(lengths.len() / 2).is_some_and(|&usual| age_ns > usual + usual / 4)
            && self.overrun_clock_ns < now + OVERRUN_BURST * OVERRUN_PERIOD_NS;
        let steady_ns = if self.samples < FIRST_SAMPLES { FIRST_PERIOD_NS } else { PERIOD_NS };
        if self.owed_ns < (age_ns / FINEST_SHARE).max(if is_overrun { 0 } else { steady_ns }) {
            return None;
        }
        if is_overrun {
            self.overrun_clock_ns = self.overrun_clock_ns.max(now) + OVERRUN_PERIOD_NS;
        }
        self.samples += 1;
        let owed_ns = std::mem::take(&mut self.owed_ns);
        // What is owed from before the overrun is not the overrun's.
        Some(if is_overrun { owed_ns.min(passed_ns.max(age_ns / FINEST_SHARE + TICK_NS)) } else { owed_ns })
    }
}

impl State {
    /// That of the thread which does the job's work, unless it is in a call.
    fn gap(&self) -> Option<Gap> {
        let workers = self.threads.states.iter().filter(|it| !it.record.background && it.record.caller.is_none());
        let thread = workers.max_by_key(|it| (it.trains, it.moved_ns)).filter(|it| it.calls.is_empty())?;
        let (since_ns, thread) = (self.worked_ns(), thread.record.id);
        Some(Gap { since_ns, thread, os_thread: self.threads.os_thread(thread)? })
    }
}

pub(crate) fn run(recorder: &Recorder, stacks: &dyn StackSource) {
    let (mut schedule, mut open) = (Schedule { tick_ns: now_ns(), ..Schedule::default() }, None::<(Gap, HostSpan)>);
    let (longest_ns, mut dice) = (recorder.settings.stall_after.as_nanos() as u64 / 4 * 3, now_ns());
    while recorder.is_active() {
        dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        std::thread::sleep(Duration::from_nanos(TICK_NS / 2 + (dice >> 33) % TICK_NS));
        let (gap, now) = (recorder.is_in_range().then(|| recorder.state().gap()).flatten(), now_ns());
        // Soon after that it is a stall, whose stacks the monitor saves.
        let gap = gap.filter(|gap| now.saturating_sub(gap.since_ns) < longest_ns);
        let sample = schedule.tick(now, gap.map(|gap| gap.since_ns)).zip(gap).and_then(|(duration_ns, gap)| {
            let (kind, frames) = (HostSpanKind::Sample, stacks.place(gap.os_thread));
            (!frames.is_empty())
                .then_some((gap, HostSpan { kind, start_ns: now, duration_ns, thread: gap.thread, frames }))
        });
        let is_over = |(of, span): &mut (Gap, HostSpan)| {
            Some(*of) != gap || sample.as_ref().is_some_and(|(_, next)| next.frames != span.frames)
        };
        if let Some((_, span)) = open.take_if(is_over) {
            recorder.state().log.write_everywhere(Some(now), &span.into());
        }
        match (&mut open, sample) {
            (Some((_, span)), Some((_, next))) => span.duration_ns += next.duration_ns,
            (None, sample) => open = sample,
            (_, None) => {}
        }
    }
}

impl Recorder {
    /// Writes what the calling thread has just done. Only a garbage collection holds up other threads too, so all else
    /// is left out on a thread that makes no calls.
    pub fn host_span(&self, kind: HostSpanKind, start_ns: u64, frames: impl FnOnce(u64) -> Vec<Frame>) {
        /// A shorter one is lost in the noise of a step.
        const LEAST_NS: u64 = 200_000;
        let duration_ns = now_ns().saturating_sub(start_ns);
        if duration_ns < LEAST_NS || !self.is_in_range() {
            return;
        }
        let (thread, _) = self.state().threads.describe(OsThread::current());
        if let Some(thread) = thread.or((kind == HostSpanKind::Gc).then_some(ThreadId(0))) {
            let span = HostSpan { kind, start_ns, duration_ns, thread, frames: frames(duration_ns) };
            self.state().log.write_everywhere(Some(now_ns()), &span.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For gaps of these lengths, one after another: each sample's gap, and the time that it stands for.
    fn samples(lengths_ms: &[u64]) -> Vec<(usize, u64)> {
        let (mut schedule, mut start, mut all) =
            (Schedule { samples: FIRST_SAMPLES, ..Schedule::default() }, 0, vec![]);
        for (gap, length) in lengths_ms.iter().map(|ms| ms * MS).enumerate() {
            let ticks = (start..start + length).step_by(TICK_NS as usize);
            all.extend(ticks.filter_map(|now| schedule.tick(now, Some(start))).map(|ns| (gap, ns)));
            start += length;
        }
        all
    }

    #[test]
    fn steady_samples_are_few_and_stand_for_all_the_time() {
        let all = samples(&[100; 100]);
        assert_eq!((all.len(), all.iter().map(|it| it.1).sum::<u64>()), (19, 19 * PERIOD_NS));
    }

    #[test]
    fn an_overrun_is_sampled_faster_and_a_long_one_ever_more_slowly() {
        let of_last = |ms| samples(&[100, 100, 100, ms]).iter().filter(|it| it.0 == 3).count();
        assert!(of_last(300) >= 7, "{}", of_last(300));
        assert!(of_last(30_000) < 100, "{}", of_last(30_000));
    }
}
