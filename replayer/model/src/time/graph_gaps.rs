//! The compute inside graphs.
//!
//! A few launches of a graph have times for their ops, which the recorder took on a twin of it. What lies between those
//! is compute, less what the twin's events cost. Every other launch [borrows](super::samples) the gaps of such a one.

use commtrace_schemas::{GraphId, StreamId};
use rustc_hash::FxHashMap;

use super::samples::Lenders;
use crate::{Action, Call, CallId, History, Job, Seen, Segment};

/// An event takes a launch no longer than this. If a twin's launches are slower yet, they waited for other ranks.
const MOST_EVENT_NS: u64 = 5_000;
/// Less than this is the error of that estimate.
const LEAST_NS: u64 = 1_000;

/// Those of one rank, by graph and its number of calls.
#[derive(Default)]
pub struct GraphGaps(FxHashMap<(GraphId, usize), Vec<TimedLaunch>>);

struct TimedLaunch {
    first_call: usize,
    /// On the stream of each call, before it, and last on the graph's own at its end. The launches of one graph have 0 at
    /// the same places.
    gaps_ns: Vec<u64>,
    whole_ns: u64,
    events: u64,
    /// Which of its graph's timed launches those after it borrow from, up to the next.
    lenders: Lenders<usize>,
}

fn graph_of(launch: Segment<'_>) -> Option<(GraphId, usize)> {
    Some((launch.graph_run()?.graph, launch.range().len()))
}

impl GraphGaps {
    pub fn of(history: &History) -> Self {
        let mut graphs = FxHashMap::<_, (Vec<TimedLaunch>, Vec<u64>)>::default();
        let has_any = history.calls.blocks().any(|(it, _)| it.graph_run().is_some() && !it.is_opaque());
        for launch in history.calls.segments().take_while(|_| has_any) {
            let Some((timed, plain_ns)) = graph_of(launch).map(|graph| graphs.entry(graph).or_default()) else {
                continue;
            };
            match launch.is_opaque() {
                true => plain_ns.extend(launch.calls().next().and_then(|call| call.launch_done()?.duration_ns)),
                false => timed.extend(TimedLaunch::of(launch)),
            }
        }
        graphs.retain(|_, (timed, _)| !timed.is_empty());
        for (timed, _) in graphs.values_mut() {
            let mut lenders = Lenders::default();
            for (index, launch) in timed.iter_mut().enumerate() {
                lenders.set(history.step_around(CallId::new(launch.first_call)).1, index);
                launch.lenders = lenders.clone();
            }
        }
        Self(graphs.into_iter().map(|(graph, (timed, plain_ns))| (graph, without_events(timed, plain_ns))).collect())
    }

    /// Whether an op has no times of its own, where others like it may have.
    pub fn borrows(&self, job: &Job, history: &History, call: Call<'_>) -> bool {
        history.is_passed_over(job, call) || (call.segment.is_opaque() && self.knows(call.segment))
    }

    /// Whether any launch of its graph has times for its ops.
    pub fn knows(&self, launch: Segment<'_>) -> bool {
        graph_of(launch).is_some_and(|graph| self.0.contains_key(&graph))
    }

    /// The gap before each of a launch's calls, and then that at its end.
    pub fn of_launch(&self, history: &History, launch: Segment<'_>) -> Option<&[u64]> {
        Some(&self.timed_like(history, launch)?.gaps_ns)
    }

    /// The first call of the launch that those gaps are from, which may be this one.
    pub fn lender(&self, history: &History, launch: Segment<'_>) -> Option<usize> {
        Some(self.timed_like(history, launch)?.first_call)
    }

    fn timed_like(&self, history: &History, launch: Segment<'_>) -> Option<&TimedLaunch> {
        let (timed, first_call) = (self.0.get(&graph_of(launch)?)?, launch.range().start);
        let last = &timed[timed.partition_point(|it| it.first_call <= first_call).saturating_sub(1)];
        Some(&timed[last.lenders.get(|| history.step_around(CallId::new(first_call)).1)?])
    }
}

/// `plain_ns` has how long the graph's own launches took, of which the first also loads it.
fn without_events(mut timed: Vec<TimedLaunch>, plain_ns: Vec<u64>) -> Vec<TimedLaunch> {
    let median = |mut values: Vec<u64>| {
        let middle = values.len().checked_sub(1)? / 2;
        Some(*values.select_nth_unstable(middle).1)
    };
    let twin_ns = median(timed.iter().map(|it| it.whole_ns).collect());
    let added_ns = twin_ns.zip(median(plain_ns.into_iter().skip(1).collect())).map_or(0, |(a, b)| a.saturating_sub(b));
    let event_ns = (added_ns / timed[0].events).min(MOST_EVENT_NS);
    for place in 0..timed[0].gaps_ns.len() {
        let usual_ns = median(timed.iter().map(|it| it.gaps_ns[place]).collect());
        let is_gap = usual_ns >= Some(event_ns + LEAST_NS);
        for ns in timed.iter_mut().map(|it| &mut it.gaps_ns[place]) {
            *ns = if is_gap { ns.saturating_sub(event_ns).max(1) } else { 0 };
        }
    }
    timed
}

impl TimedLaunch {
    fn of(launch: Segment<'_>) -> Option<Self> {
        let (whole, origin) = (launch.calls().next()?.launch_done()?, launch.graph_run()?.stream);
        let (began_ns, first_call) = (whole.ready_ns()?, launch.range().start);
        // When each stream was past its last call, and each call was over.
        let (mut free, mut over_ns) = (FxHashMap::<StreamId, u64>::default(), Vec::new());
        let (mut gaps_ns, mut events) = (Vec::new(), 0);
        for call in launch.calls() {
            let free_ns = free.entry(call.action().stream().unwrap_or(origin)).or_insert(began_ns);
            let target_ns = |call: Call<'_>| over_ns.get(call.target_id()?.index().checked_sub(first_call)?).copied();
            let (reached_ns, end_ns, holds) = match (call.action(), call.seen()) {
                (Action::Issue(issue), _) => {
                    let done = call.done()?;
                    events += 1 + u64::from(done.duration_ns > Some(0));
                    (done.ready_ns()?.saturating_sub(done.queued_ns.unwrap_or(0)), done.done_ns, !issue.is_async)
                }
                (_, Seen::Reaching(at)) => {
                    events += u64::from(at > *free_ns);
                    (at, target_ns(call), true)
                }
                _ => (*free_ns, target_ns(call), true),
            };
            gaps_ns.push(reached_ns.saturating_sub(*free_ns));
            *free_ns = reached_ns.max(*free_ns).max(end_ns.filter(|_| holds).unwrap_or(0));
            over_ns.push(end_ns.unwrap_or(*free_ns));
        }
        let last_ns = over_ns.into_iter().chain(free.into_values()).max()?;
        gaps_ns.push(whole.done_ns?.saturating_sub(last_ns));
        Some(Self {
            first_call,
            gaps_ns,
            whole_ns: whole.duration_ns?,
            events: events.max(1),
            lenders: Lenders::default(),
        })
    }
}
