//! When each launch of a plan was ready in the recorded run, and when it completed.
//!
//! A device's ops are measured. An op on the host shows its end only where that held the caller up. The ops before it
//! on its communicator then ran one after another at one rate, which is the lowest that lets them all end in time.

use rustc_hash::FxHashMap;

use super::gaps::host_times;
use super::spans::host_end;
use crate::{Action, CallId, Clocks, CommId, History, Job, Launch, Plan, Program, Return};

/// What an op on the host costs whatever its size, as bytes.
const LATENCY_BYTES: u64 = 4096;

/// On rank 0's clock.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LaunchTime {
    pub ready_ns: Option<i64>,
    pub done_ns: Option<i64>,
    /// For an op on the host without a `done_ns`, when it was seen to be over.
    over_ns: Option<i64>,
    pub is_on_host: bool,
    /// Whether the trace shows that it was over at all.
    pub has_ended: bool,
}

/// By launch.
pub(super) fn seen(job: &Job, program: &Program, clocks: &Clocks) -> Vec<LaunchTime> {
    let history = job.rank(program.rank);
    let (mut aligned, mut cursor, mut last_graph) = (clocks.cursor(program.rank), history.calls.cursor(), None);
    let ends = host_ends(job, history, program);
    let time = |launch: &Launch| {
        let (call, mut over_ns) = (cursor(launch.call), None);
        let is_first_of_graph =
            call.segment.is_opaque() && last_graph.replace(call.segment.range()) != Some(call.segment.range());
        let done = if is_first_of_graph { call.launch_done() } else { call.done() };
        let (mut ready_ns, mut done_ns) = done.and_then(|it| it.ready_ns().zip(it.done_ns)).unzip();
        let is_on_host = ready_ns.is_none() && job.is_on_host(call);
        if is_on_host {
            let member = history.shape(launch.parts[0].op).member;
            ready_ns = host_times(job, history, call, None).0;
            match ends.get(&(call.id, member)).or_else(|| ends.get(&(call.id, None))) {
                Some(&(end_ns, true)) => done_ns = Some(end_ns),
                end => over_ns = end.map(|&(end_ns, _)| end_ns),
            }
        }
        let ready_ns = ready_ns.map(|ready_ns| after_start_up(history, ready_ns, done_ns.unwrap_or(ready_ns)));
        let [ready_ns, done_ns, over_ns] = [ready_ns, done_ns, over_ns].map(|t_ns| t_ns.map(&mut aligned));
        LaunchTime {
            ready_ns,
            done_ns,
            over_ns,
            is_on_host,
            has_ended: call.is_done() || done_ns.or(over_ns).is_some(),
        }
    };
    let mut times = Vec::from_iter(program.launches.iter().map(time));
    // A library may run two of a communicator's ops at once, which the model does one after the other.
    for (index, launch) in program.launches.iter().enumerate() {
        let previous = launch.previous.map(|previous| times[previous.index()]).filter(|_| !times[index].is_on_host);
        let free_ns = previous.and_then(|previous| previous.done_ns.max(previous.ready_ns));
        times[index].ready_ns = times[index].ready_ns.map(|ready_ns| ready_ns.max(free_ns.unwrap_or(ready_ns)));
    }
    times
}

/// Connecting a communicator is no transfer.
fn after_start_up(history: &History, ready_ns: u64, done_ns: u64) -> u64 {
    let made = &history.communicators[..history.communicators.partition_point(|(end, _)| *end <= Some(done_ns))];
    made.last().and_then(|(end, _)| *end).map_or(ready_ns, |end| end.max(ready_ns))
}

/// By call and member: when the first wait for it returned, and whether the op ended only then.
fn host_ends(job: &Job, history: &History, program: &Program) -> FxHashMap<(CallId, Option<u32>), (u64, bool)> {
    let (mut ends, mut cursor) = (FxHashMap::default(), history.calls.cursor());
    if history.ops.shapes().any(|op| job.runs_on_host(op.key.pg_id)) {
        for call in program.lanes.iter().flatten().filter_map(|line| line.call).map(&mut cursor) {
            let member = if let Action::Wait(wait) = call.action() { wait.member } else { None };
            if let Some((op, end_ns, was_held)) =
                host_end(job, history, call).filter(|_| call.returned() != Return::Failed)
            {
                ends.entry((op, member)).or_insert((end_ns, was_held));
            }
        }
    }
    ends
}

/// Gives each of a rank's launches on the host an end, and makes it ready only after the one before it.
/// `arrivals_ns` has, by matched op, when its last rank issued it.
pub(super) fn settle_on_host(job: &Job, plan: &Plan, program: &Program, arrivals_ns: &[i64], times: &mut [LaunchTime]) {
    let mut by_comm = FxHashMap::<CommId, Vec<usize>>::default();
    for (index, launch) in program.launches.iter().enumerate().filter(|&(at, _)| times[at].is_on_host) {
        by_comm.entry(launch.comm).or_default().push(index);
    }
    let parts = |index: usize| program.launches[index].parts.iter();
    let start = |index| parts(index).map(|part| arrivals_ns[part.matched.index()]).max().unwrap_or(i64::MIN);
    let bytes = |index| {
        let sizes = parts(index).map(|part| job.rank(program.rank).ops.size(part.op));
        sizes.fold(LATENCY_BYTES, u64::saturating_add) as f64
    };
    let is_shared = |index| parts(index).all(|part| plan.matched(part.matched).is_full());
    // Each run ends with an op whose end was seen, but for a communicator's last. With it comes its time for a byte.
    let mut runs = Vec::new();
    for launches in by_comm.values() {
        for pair in launches.windows(2) {
            // One wait for several ops shows only the last one's end.
            if times[pair[0]].done_ns.is_some() && times[pair[0]].done_ns == times[pair[1]].done_ns {
                times[pair[0]].over_ns = times[pair[0]].done_ns.take();
            }
        }
        let mut free_ns = i64::MIN;
        for run in launches.split_inclusive(|&index| times[index].done_ns.is_some()) {
            let (end_ns, mut sum) = (times[run[run.len() - 1]].done_ns, 0.0);
            let costs = run.iter().rev().filter(|&&index| is_shared(index)).filter_map(|&index| {
                sum += bytes(index);
                Some(end_ns?.saturating_sub(start(index).max(free_ns)).max(0) as f64 / sum)
            });
            runs.push((run, free_ns, costs.reduce(f64::min)));
            free_ns = end_ns.unwrap_or(free_ns);
        }
    }
    let largest = runs.iter().filter_map(|&(run, _, cost)| Some((bytes(run[run.len() - 1]), cost?)));
    let least = largest.clone().map(|(bytes, _)| bytes).fold(0.0, f64::max) / 4.0;
    let mut costs = Vec::from_iter(largest.filter(|&(bytes, _)| bytes >= least).map(|(_, cost)| cost));
    costs.sort_by(f64::total_cmp);
    for (run, mut free_ns, cost) in runs {
        let usual = costs.get(costs.len() / 2).copied();
        for &index in run {
            let time = &mut times[index];
            time.ready_ns = time.ready_ns.map(|ready_ns| ready_ns.max(free_ns));
            if let Some((ready_ns, cost)) = time.ready_ns.zip(cost.or(usual)).filter(|_| time.done_ns.is_none()) {
                let end_ns = start(index).max(ready_ns).saturating_add((cost * bytes(index)) as i64);
                time.done_ns = Some(end_ns.min(time.over_ns.unwrap_or(i64::MAX)));
            }
            free_ns = time.done_ns.unwrap_or(free_ns).max(free_ns);
        }
    }
}
