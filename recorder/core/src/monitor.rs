//! The thread that shows that the rank is alive, says whether it is stuck, and saves its stacks when it stands still.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState, Frame, Stall, ThreadStack};

use crate::activity::Activity;
use crate::{OsThread, Recorder};

const BEAT: Duration = Duration::from_millis(100);
/// An op that has been outstanding for less than this is just an op that is running.
const GRACE: Duration = Duration::from_secs(1);
/// How often one standstill is saved again at the first pace. After that, each pause is twice the one before.
const PROMPT_SAVES: u32 = 4;
/// After this long, the stacks are saved early, for whoever asks where a busy rank is. A job whose every step has such a
/// pause gets that for its first few, and then once in a while.
const EARLY_NS: u64 = 2_000_000_000;
const EARLY_SAVES: u64 = 8;
const EARLY_PERIOD_NS: u64 = 60_000_000_000;

/// Reads the stacks of all of the job's threads, innermost frame first.
pub trait StackSource: Send + Sync {
    /// It is called on the monitor thread, and must neither wait long for the job nor disturb it.
    fn all_threads(&self) -> Vec<(OsThread, Vec<Frame>)>;

    /// The frames of a `host_span` record, if they can be read without disturbing the thread.
    fn place(&self, _thread: OsThread) -> Vec<Frame> {
        Vec::new()
    }
}

pub(crate) fn run(recorder: &Recorder, stacks: &dyn StackSource) {
    let (mut standstill, mut activity) = (Standstill::default(), Activity::default());
    while recorder.is_active() {
        recorder.update_idle();
        let still = update_statuses(recorder);
        still.into_iter().for_each(|still| standstill.save_if_due(still, recorder, stacks));
        update_quiet(recorder, &mut activity);
        // The pause is for the last step mark's marker, which is set just after the mark.
        let was_past_range = recorder.settings.hang_timeout.is_none() && recorder.state().log.is_past_range();
        std::thread::sleep(BEAT);
        if was_past_range && recorder.is_device_read() && recorder.state().log.is_past_range() {
            recorder.finish(End::new(EndState::Finished));
        }
    }
}

/// The time since which the rank, or one of its groups, has stood still.
#[derive(Clone, Copy, Default, PartialEq)]
struct Still {
    since_ns: u64,
    /// Whether it only waits for work, which never becomes a stall.
    is_idle: bool,
}

fn update_statuses(recorder: &Recorder) -> Option<Still> {
    let grace_ns = GRACE.min(recorder.settings.stall_after).as_nanos() as u64;
    let (mut state, now) = (recorder.state(), now_ns());
    state.sort_threads();
    let mut first_stuck_ns = None::<u64>;
    for (world, shard) in state.log.worlds().filter_map(|world| Some((world, state.log.shard(world)?))) {
        let stuck_ns = state.stuck_since(world).filter(|since| now.saturating_sub(*since) >= grace_ns);
        shard.writer.status().beat();
        shard.writer.status().set_stuck_since(stuck_ns);
        first_stuck_ns = first_stuck_ns.into_iter().chain(stuck_ns).min();
    }
    let idle_ns = state.threads.idle.since_ns().filter(|_| first_stuck_ns.is_none());
    let since_ns = idle_ns.unwrap_or(state.worked_ns().min(first_stuck_ns.unwrap_or(u64::MAX)));
    (!state.is_idling()).then_some(Still { since_ns, is_idle: idle_ns.is_some() })
}

/// A rank that idles as it is meant to, or that is done with its groups, may be as quiet as it likes.
fn update_quiet(recorder: &Recorder, activity: &mut Activity) {
    let state = recorder.state();
    let is_at_work = !state.is_idling()
        && state.threads.idle.since_ns().is_none()
        && state.groups.iter().any(|group| !group.is_destroyed && state.is_member(group));
    let moved_ns = if is_at_work { state.worked_ns() } else { now_ns() };
    drop(state);
    let since_ns = activity.quiet_since(moved_ns, now_ns());
    recorder.sentinels.quiet_since_ns.store(since_ns.unwrap_or(0), Relaxed);
    recorder.state().log.shards().for_each(|shard| shard.writer.status().set_quiet_since(since_ns));
}

/// What has been saved of the present standstill.
#[derive(Default)]
struct Standstill {
    still: Still,
    due_ns: u64,
    saves: u32,
    /// The stacks that were saved last, and when the job had last moved by then.
    saved: (Vec<ThreadStack>, u64),
    is_saved_early: bool,
    /// It moves on by [`EARLY_PERIOD_NS`] with each early save, which is left out if that is far ahead.
    early_clock_ns: u64,
}

impl Standstill {
    fn save_if_due(
        &mut self,
        still @ Still { since_ns, is_idle }: Still,
        recorder: &Recorder,
        stacks: &dyn StackSource,
    ) {
        let pause_ns = recorder.settings.stall_after.as_nanos() as u64;
        if still != self.still {
            let (due_ns, early_clock_ns) = (since_ns.saturating_add(pause_ns), self.early_clock_ns);
            *self = Self { still, due_ns, early_clock_ns, ..Self::default() };
        }
        let now = now_ns();
        let early = is_idle || now < self.due_ns;
        let has_credit = self.early_clock_ns < now + EARLY_SAVES * EARLY_PERIOD_NS;
        if early && (self.is_saved_early || self.saves > 0 || now < since_ns + EARLY_NS || !has_credit) {
            return;
        }
        let found = stacks.all_threads();
        let mut state = recorder.state();
        let describe = |(os_thread, frames)| {
            let (thread, name) = state.threads.describe(os_thread);
            ThreadStack { frames, thread, name }
        };
        let mut threads: Vec<_> = found.into_iter().map(describe).collect();
        threads.sort_by_key(|stack| (stack.thread.is_none(), stack.thread));
        let current = (threads, state.worked_ns());
        let stall = || Stall { since_ns, threads: current.0.clone().into(), early }.into();
        if early {
            state.log.write_everywhere(Some(now_ns()), &stall());
            (self.is_saved_early, self.early_clock_ns) = (true, self.early_clock_ns.max(now) + EARLY_PERIOD_NS);
            return;
        } else if current != self.saved {
            state.log.write_everywhere(Some(now_ns()), &stall());
            (self.saved, self.saves) = (current, self.saves + 1);
            recorder.statuses.copiers().for_each(|copier| _ = copier.hurry());
        }
        let slowdown = 2u64.saturating_pow(self.saves.saturating_sub(PROMPT_SAVES));
        self.due_ns = now_ns().saturating_add(pause_ns.saturating_mul(slowdown));
    }
}
