//! The thread that shows that the rank is alive, says whether it is stuck, and saves its stacks when it stands still.

use std::time::Duration;

use commtrace_schemas::shard::now_ns;
use commtrace_schemas::{End, EndState, Frame, Stall, ThreadStack};

use crate::{OsThread, Recorder};

const BEAT: Duration = Duration::from_millis(100);
/// An op that has been outstanding for less than this is just an op that is running.
const GRACE: Duration = Duration::from_secs(1);
/// How often one standstill is saved again at the first pace. After that, each pause is twice the one before.
const PROMPT_SAVES: u32 = 4;

/// Reads the stacks of all of the job's threads, innermost frame first.
pub trait StackSource: Send {
    /// It is called on the monitor thread, and must neither wait long for the job nor disturb it.
    fn all_threads(&self) -> Vec<(OsThread, Vec<Frame>)>;
}

pub(crate) fn run(recorder: &Recorder, stacks: &dyn StackSource) {
    let mut standstill = Standstill::default();
    while recorder.is_active() {
        if let Some(since_ns) = update_statuses(recorder) {
            standstill.save_if_due(since_ns, recorder, stacks);
        }
        // The pause is for the last step mark's marker, which is set just after the mark.
        let was_past_range = !recorder.settings.watches_hangs && recorder.state().log.is_past_range();
        std::thread::sleep(BEAT);
        if was_past_range && recorder.markers.all_read() && recorder.state().log.is_past_range() {
            recorder.finish(End::new(EndState::Finished));
        }
    }
}

/// Returns the time since which the rank, or one of its groups, has stood still.
fn update_statuses(recorder: &Recorder) -> Option<u64> {
    let grace_ns = GRACE.min(recorder.settings.stall_after).as_nanos() as u64;
    let (state, now) = (recorder.state(), now_ns());
    let mut still_ns = state.log.moved_ns;
    for (world, shard) in state.log.worlds().filter_map(|world| Some((world, state.log.shard(world)?))) {
        let stuck_ns = state.stuck_since(world).filter(|since| now.saturating_sub(*since) >= grace_ns);
        shard.writer.status().beat();
        shard.writer.status().set_stuck_since(stuck_ns);
        still_ns = still_ns.min(stuck_ns.unwrap_or(u64::MAX));
    }
    (!state.is_idling()).then_some(still_ns)
}

/// What has been saved of the present standstill.
#[derive(Default)]
struct Standstill {
    since_ns: u64,
    due_ns: u64,
    saves: u32,
    /// The stacks that were saved last, and when the job had last moved by then.
    saved: (Vec<ThreadStack>, u64),
}

impl Standstill {
    fn save_if_due(&mut self, since_ns: u64, recorder: &Recorder, stacks: &dyn StackSource) {
        let pause_ns = recorder.settings.stall_after.as_nanos() as u64;
        if since_ns != self.since_ns {
            *self = Self { since_ns, due_ns: since_ns.saturating_add(pause_ns), ..Self::default() };
        }
        if now_ns() < self.due_ns {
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
        let current = (threads, state.log.moved_ns);
        if current != self.saved {
            state.log.write_everywhere(Some(now_ns()), &Stall { since_ns, threads: current.0.clone().into() }.into());
            (self.saved, self.saves) = (current, self.saves + 1);
            recorder.statuses.copiers().for_each(|copier| _ = copier.hurry());
        }
        let slowdown = 2u64.saturating_pow(self.saves.saturating_sub(PROMPT_SAVES));
        self.due_ns = now_ns().saturating_add(pause_ns.saturating_mul(slowdown));
    }
}
