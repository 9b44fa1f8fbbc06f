//! What the recorder's timing events cost the host. The job does not pay that unrecorded, so a replay leaves it out.

use crate::{Action, Call, History, Job};

/// In an eager decode loop an event takes a sixth of a timed op's launch. As a share, it follows the host's speed.
const SHARE_OF_LAUNCH: u64 = 6;
const MOST_EVENT_NS: u64 = 5_000;

/// Follows the calls of one thread.
#[derive(Default)]
pub(super) struct TimingCost {
    /// Going by the last timed op.
    event_ns: u64,
    /// That of the last call, which lies in the gap after it.
    pending_ns: u64,
}

impl TimingCost {
    /// The cost in the gap before `call`, or before a step mark.
    pub fn before(&mut self, job: &Job, history: &History, call: Option<Call<'_>>) -> u64 {
        let timed =
            call.filter(|&call| history.process.hook.is_some() && history.shows_timing(job, call) == Some(true));
        let cost_ns = timed.map_or(0, |call| self.of_timed(call));
        std::mem::replace(&mut self.pending_ns, cost_ns)
    }

    fn of_timed(&mut self, call: Call<'_>) -> u64 {
        match call.action() {
            Action::HostSync { .. } | Action::Compute { .. } => 0,
            _ if call.issue().is_none() && !call.is_in_graph() => self.event_ns,
            _ => {
                let launch_ns = call.returned_ns().zip(call.t_ns()).map_or(0, |(left, at)| left.saturating_sub(at));
                self.event_ns = (launch_ns / SHARE_OF_LAUNCH).min(MOST_EVENT_NS);
                2 * self.event_ns
            }
        }
    }
}
