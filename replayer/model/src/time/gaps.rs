//! What a rank's host and streams spend before each call.

use std::cell::LazyCell;
use std::collections::VecDeque;

use commtrace_schemas::StreamId;
use rustc_hash::FxHashMap;

use super::stream_timings::{StreamTiming, WAKE_UP_NS, stream_timings_after};
use super::timing_cost::TimingCost;
use crate::{Action, Call, CallId, Clocks, History, Job, LaneId, MatchedOp, MatchedOps, Moment, Return};

/// A launch that takes longer than this has stopped the host, as it does to create a communicator.
const LONGEST_LAUNCH_NS: u64 = 5_000_000;
/// So often torch's watchdog goes through the ops since its last round, for up to so long each. No op is launched meanwhile.
const WATCHDOG_PERIOD_NS: u64 = 100_000_000;
const WATCHDOG_OP_NS: u64 = 15_000;
/// A driver stops a host that is about a thousand launches ahead, and those take at least this long.
const FULL_QUEUE_NS: u64 = 4_000_000;
/// Less than this on a stream is the cost of timing it, or of starting an idle one.
const LEAST_COMPUTE_NS: u64 = 5_000;

/// In the order in which it is spent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Gap {
    /// Whether this thread was waiting its turn, so that its time counts from where the main one has got to.
    pub follows_main: bool,
    /// Work that the stream had been given by the time that it came free.
    pub queued: Option<(StreamId, u64)>,
    /// The host's time up to a stop that no record shows, and the call whose op or event ended that stop.
    pub stop: Option<(u64, CallId)>,
    pub host_ns: u64,
    /// The part of that which the recorder's timing events took.
    pub timing_ns: u64,
    /// Work that was left when the host made the call, on a stream that had kept up until shortly before.
    pub left: Option<(StreamId, u64)>,
}

#[derive(Default)]
struct Lane {
    /// From when the host has been running the job's own code.
    running_ns: Option<u64>,
    /// Whether it is known to have come out of its last call.
    is_out: bool,
    /// When its streams stood still, and at which calls.
    stalls: VecDeque<(u64, u64, CallId)>,
    /// A call that may have stopped the host unseen, and the earliest that it can have let it go.
    suspect: Option<(u64, CallId)>,
    /// How many steps had ended at its last call.
    steps: Option<usize>,
    timing_cost: TimingCost,
}

/// For each rank and op whose source shows no stops of the host, when the last of its partners issued it.
pub(crate) fn last_arrivals(job: &Job, matched_ops: &MatchedOps) -> Vec<FxHashMap<CallId, u64>> {
    let mut arrivals = vec![FxHashMap::default(); job.ranks.len()];
    let clocks = LazyCell::new(|| Clocks::new(job, matched_ops));
    for matched in matched_ops.iter() {
        let last = LazyCell::new(|| last_issued(job, matched, &clocks));
        for participant in matched.participants() {
            let (rank, history) = (participant.rank, job.rank(participant.rank));
            let call = history.call(participant.call);
            let freed = || call.done().and_then(|done| done.done_ns).or_else(|| Some(clocks.local(rank, (*last)?)));
            if let Some(at) = is_blind(job, history, call).then(freed).flatten() {
                let known = arrivals[rank.index()].entry(call.id).or_insert(at);
                *known = at.max(*known);
            }
        }
    }
    arrivals
}

/// On rank 0's clock, if its ranks' times can be compared.
fn last_issued(job: &Job, matched: MatchedOp<'_>, clocks: &Clocks) -> Option<i64> {
    let all = matched.participants();
    let are_comparable = all.clone().zip(all.clone().skip(1)).all(|(a, b)| clocks.are_comparable(a.rank, b.rank));
    let times = all.filter_map(|it| Some(clocks.aligned(it.rank, job.rank(it.rank).call(it.call).t_ns()?)));
    are_comparable.then(|| times.max())?
}

fn is_blind(job: &Job, history: &History, call: Call<'_>) -> bool {
    let sees_syncs = history.device.as_ref().is_some_and(|device| device.tracks_completion);
    call.returned() == Return::Open || !(sees_syncs || job.is_on_host(call))
}

/// The gap before each of a rank's moments after so many marks, by its own times.
pub(super) fn measured_gaps<'a>(
    job: &'a Job,
    history: &'a History,
    arrivals: &'a FxHashMap<CallId, u64>,
    marks: usize,
) -> impl Iterator<Item = (Moment<'a>, Gap)> + 'a {
    let (mut lanes, mut steps) = (FxHashMap::<LaneId, Lane>::default(), 0);
    stream_timings_after(job, history, marks).map(move |(moment, timing)| {
        let ((id, t_ns), mut gap) = (history.place_of(moment), Gap::default());
        let call = match moment {
            Moment::Call(call) if call.continues_graph() => return (moment, gap),
            Moment::Call(call) => Some(call),
            Moment::Step(_) => None,
        };
        let (made_ns, resumed_ns) = call.map_or((t_ns, t_ns), |call| host_times(job, history, call, timing));
        let main_ns = lanes
            .get(&LaneId(0))
            .and_then(|main| main.running_ns.filter(|_| main.is_out))
            .filter(|&at| Some(at) <= made_ns);
        let lane = lanes.entry(id).or_default();
        if id != LaneId(0) && lane.steps != Some(steps) && main_ns > lane.running_ns {
            (gap.follows_main, lane.running_ns) = (true, main_ns);
        }
        // A future's callback runs when its op is over, on a thread that was idle until then.
        let is_callback = id != LaneId(0) && call.is_some_and(|call| call.wait().is_some_and(|it| it.by_future));
        if let Some((from, to)) = lane.running_ns.zip(made_ns).filter(|_| !is_callback) {
            let lag_ns = timing.and_then(|timing| timing.reached_ns).unwrap_or(0).saturating_sub(to);
            (gap.stop, gap.host_ns) = lane.host_gap(from, to.max(from), lag_ns);
        }
        gap.timing_ns = lane.timing_cost.before(job, history, call).min(gap.host_ns);
        steps += usize::from(call.is_none() && id == LaneId(0));
        (lane.running_ns, lane.steps) = (lane.running_ns.max(resumed_ns), Some(steps));
        lane.is_out = call.is_none_or(|call| call.returned() != Return::Open);
        if let Some(call) = call {
            lane.watch(call, timing, arrivals);
        }
        match (call.map(Call::action), timing) {
            (Some(&Action::Compute { stream }), _) => gap.left = call.and_then(Call::compute_ns).map(|ns| (stream, ns)),
            (_, Some(StreamTiming { stream, free_ns: Some(free), reached_ns: Some(reached), .. })) => {
                let made = made_ns.unwrap_or(0);
                let work = Some((stream, reached.saturating_sub(free.max(made))));
                *if free >= made { &mut gap.queued } else { &mut gap.left } =
                    work.filter(|it| it.1 >= LEAST_COMPUTE_NS);
            }
            _ => {}
        }
        (moment, gap)
    })
}

/// When a call took effect, and from when the host was running the job's own code again.
pub(super) fn host_times(
    job: &Job,
    history: &History,
    call: Call<'_>,
    timing: Option<StreamTiming>,
) -> (Option<u64>, Option<u64>) {
    let Some((entered, left)) = call.t_ns().zip(call.returned_ns()) else { return (call.t_ns(), call.t_ns()) };
    let inside = left.saturating_sub(entered);
    let (made, resumed) = match call.action() {
        // The time that it takes to come back from a sync is the host's own.
        Action::HostSync { .. } => {
            let idle_ns = timing.and_then(|timing| timing.reached_ns).unwrap_or(entered);
            (
                entered,
                if left.saturating_sub(idle_ns) <= WAKE_UP_NS {
                    idle_ns.clamp(entered, entered + inside)
                } else {
                    left
                },
            )
        }
        Action::NewGroup | Action::DestroyGroup => (entered, left),
        _ if job.blocks_on_ops(history, call) => (entered, left),
        _ if call.issue().is_none() && !call.is_in_graph() => (entered, entered),
        _ if inside > LONGEST_LAUNCH_NS && !may_be_watchdog(history, call, entered, inside) => (entered, left),
        // Most of a launch is the framework's own work, on both sides of the library's.
        _ => (entered + inside / 2, entered + inside / 2),
    };
    (Some(made), Some(resumed))
}

/// Whether so many calls came just before a long launch that torch's watchdog explains it. That is the host's own time.
fn may_be_watchdog(history: &History, call: Call<'_>, entered_ns: u64, inside_ns: u64) -> bool {
    let first = call.id.index().checked_sub((inside_ns / WATCHDOG_OP_NS) as usize).filter(|_| !call.is_in_graph());
    let first = first.map(|index| history.call(CallId::new(index))).filter(|first| !first.is_in_graph());
    first.and_then(Call::t_ns).is_some_and(|t_ns| t_ns.saturating_add(WATCHDOG_PERIOD_NS) >= entered_ns)
}

impl Lane {
    /// Splits the host's time at a stop that no record shows, if the trace points to one.
    fn host_gap(&mut self, from: u64, to: u64, lag_ns: u64) -> (Option<(u64, CallId)>, u64) {
        if let Some((freed, call)) = self.suspect.take_if(|&mut (freed, _)| freed <= to).filter(|it| it.0 > from) {
            return (Some((0, call)), to - freed);
        }
        // A host that is far ahead, and is silent while its stream stands still, has been stopped by the driver.
        let (mut stopped_ns, mut last) = (0, None);
        while let Some(&(start, end, call)) = self.stalls.front().filter(|stall| stall.1 <= to) {
            self.stalls.pop_front();
            let overlap = end.saturating_sub(start.max(from));
            if lag_ns >= FULL_QUEUE_NS && overlap > (end - start) / 2 {
                (stopped_ns, last) = (overlap.saturating_add(stopped_ns), Some((end, call)));
            }
        }
        last.map_or((None, to - from), |(end, call)| (Some(((end - from).saturating_sub(stopped_ns), call)), to - end))
    }

    /// Keeps what may stop the host after a call.
    fn watch(&mut self, call: Call<'_>, timing: Option<StreamTiming>, arrivals: &FxHashMap<CallId, u64>) {
        let awaited = match call.action() {
            _ if call.is_in_graph() => return,
            Action::Issue(issue) if !issue.is_async => call.id,
            Action::Wait(_) => call.target_id().unwrap_or(call.id),
            Action::StreamWait { .. } => call.id,
            _ => return,
        };
        self.suspect = self.suspect.max(arrivals.get(&awaited).map(|&freed| (freed, awaited)));
        let stall = timing.and_then(|timing| timing.reached_ns.zip(timing.passed_ns));
        self.stalls
            .extend(stall.filter(|(start, end)| end - start > WAKE_UP_NS).map(|(start, end)| (start, end, awaited)));
    }
}
