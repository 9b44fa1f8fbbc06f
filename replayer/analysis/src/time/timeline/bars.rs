//! One rank's bars.

use commtrace_model::{Action, Call, CallId, History, Issue, LaneId, Moment, Return, StreamTiming, stream_timings};
use commtrace_schemas::{EndState, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Bar, Timeline, Track, What};
use crate::steps;

/// A stop that is shorter than this is only what the call itself costs.
const BRIEF_NS: u64 = 5_000;
/// What an op takes in a trace without times.
const TURN_NS: u64 = 1_000;

fn bar(what: What, track: Track, start_ns: u64, end_ns: u64) -> Bar {
    Bar { what, track, row: 0, start_ns, end_ns: end_ns.max(start_ns), is_open: false, wait: None }
}

/// `ops` has calls in their order, each with the place of its bar. The wanted one is near the end as a rule.
fn find_recent(ops: &[(CallId, u32)], call: CallId) -> Option<usize> {
    let ops = &ops[ops.len().saturating_sub(ops.last()?.0.index().checked_sub(call.index())? + 1)..];
    ops.binary_search_by_key(&call, |&(id, _)| id).ok().map(|at| ops[at].1 as usize)
}

impl Timeline<'_> {
    /// In the order in which they start.
    pub fn bars(&self, rank: Rank) -> Vec<Bar> {
        let history = self.times.job.rank(rank);
        let mut bars = match self.origin_ns {
            None => self.in_turn(history),
            Some(origin_ns) => {
                let mut bars = self.timed(history);
                let mut aligned = self.times.matched.clocks.cursor(rank);
                let mut shift = |t_ns| (i128::from(aligned(t_ns)) - origin_ns).clamp(0, i64::MAX.into()) as u64;
                for bar in &mut bars {
                    bar.start_ns = shift(bar.start_ns);
                    bar.end_ns = shift(bar.end_ns).max(bar.start_ns);
                }
                bars
            }
        };
        bars.sort_by_cached_key(|bar| bar.start_ns);
        let mut ends = FxHashMap::<_, Vec<u64>>::default();
        for bar in bars.iter_mut().filter(|bar| bar.end_ns > bar.start_ns) {
            let ends = ends.entry(bar.track).or_default();
            let row = ends.iter().position(|&end| end <= bar.start_ns).unwrap_or(ends.len());
            ends.resize(ends.len().max(row + 1), 0);
            (ends[row], bar.row) = (bar.end_ns, row as u32);
        }
        bars
    }

    /// The calls that a moment stands for, as far as they can have bars. A launch that only repeats others has none.
    fn shown<'h>(&self, history: &History, call: Call<'h>) -> impl Iterator<Item = Call<'h>> + use<'h> {
        let is_whole = call.segment.is_opaque() && self.times.plan.selection.contains(history, call.id);
        call.with_hidden().take(if is_whole { usize::MAX } else { 1 })
    }

    fn track(&self, issue: &Issue) -> Track {
        let has_own = issue.is_async || self.times.job.runs_on_host(issue.pg_id);
        if has_own { Track::Group(issue.pg_id) } else { Track::Stream(issue.stream) }
    }

    fn is_unfinished(&self, history: &History, call: CallId) -> bool {
        self.unfinished[history.rank.index()].binary_search(&call).is_ok()
    }

    fn in_turn(&self, history: &History) -> Vec<Bar> {
        let (mut bars, mut now, mut step_start) = (Vec::new(), 0, 0);
        for moment in history.moments() {
            match moment {
                Moment::Call(first) => {
                    for (call, issue) in self.shown(history, first).filter_map(|call| Some((call.id, call.issue()?))) {
                        let op = bar(What::Op(call), self.track(issue), now, now + TURN_NS * 9 / 10);
                        bars.push(Bar { is_open: self.is_unfinished(history, call), ..op });
                        now += TURN_NS;
                    }
                }
                Moment::Step(index) => {
                    let number = index.checked_sub(history.first_step()).map(|it| it + history.steps_before());
                    bars.extend(number.map(|number| bar(What::Step(number), Track::Steps, step_start, now)));
                    step_start = now;
                }
            }
        }
        let is_cut = history.end.state != EndState::Finished;
        bars.extend(is_cut.then(|| bar(What::End, Track::Host(LaneId(0)), now, now)));
        bars
    }

    /// On the rank's own clock.
    fn timed(&self, history: &History) -> Vec<Bar> {
        let (job, host) = (self.times.job, Track::Host(LaneId(0)));
        let is_cut = history.end.state != EndState::Finished;
        let last_call_ns = history.calls.iter().rev().find_map(|call| call.t_ns());
        let last_ns = history.end_ns.or(history.end.heartbeat_ns).max(last_call_ns);
        let (mut bars, mut ops, mut blocked) = (Vec::<Bar>::new(), Vec::new(), FxHashSet::default());
        let mut ends = steps::StepEnds::default();
        let mut add = |call: Call<'_>, timing| {
            let id = call.id;
            if let Some(run) = call.graph_run().filter(|_| !call.continues_graph()) {
                let done = call.launch_done().unwrap_or_default();
                let span = done.ready_ns().zip(done.done_ns).or(call.t_ns().map(|at| (at, at)));
                bars.extend(span.map(|(from, to)| bar(What::Graph(id), Track::Stream(run.stream), from, to)));
            }
            if let Some(issue) = call.issue() {
                let (span, track) = (self.times.measures.spans.get(history, call), self.track(issue));
                let is_open = self.is_unfinished(history, id);
                let is_stuck = is_open && blocked.insert(track);
                let called_ns = call.t_ns().filter(|_| is_stuck || !call.is_in_graph());
                let Some(start_ns) = span.map(|span| span.ready_ns).or(called_ns) else { return };
                let end_ns = if is_stuck { last_ns } else { span.and_then(|span| span.done_ns) };
                ops.push((id, bars.len() as u32));
                bars.push(Bar { is_open, ..bar(What::Op(id), track, start_ns, end_ns.unwrap_or(0)) });
            } else if !call.is_in_graph() {
                let held = self.held(history, call, timing, last_ns.filter(|_| is_cut));
                if let Some(op) = call.wait().and_then(|_| find_recent(&ops, call.target_id()?)) {
                    bars[op].wait.get_or_insert((id, held.map(|held| held.end_ns - held.start_ns)));
                }
                bars.extend(held.filter(|held| held.is_open || held.end_ns - held.start_ns >= BRIEF_NS));
            }
        };
        stream_timings(job, history).for_each(|(moment, timing)| {
            ends.add(history, moment, timing);
            if let Moment::Call(first) = moment {
                self.shown(history, first).for_each(|call| add(call, timing));
            }
        });
        for step in ends.spans(history) {
            bars.push(bar(What::Step(step.number), Track::Steps, step.ns.start, step.ns.end));
        }
        for wait in ends.own_idle(history).iter() {
            let (is_open, lane) = (wait.end == u64::MAX, Track::Host(history.idle.lane));
            bars.push(bar(What::Idle, lane, wait.start, if is_open { last_ns.unwrap_or(0) } else { wait.end }));
        }
        for (end_ns, made) in &history.communicators {
            let span = end_ns.zip(made.duration_ns);
            bars.extend(span.map(|(end, took)| bar(What::StartUp(made.pg_id), host, end.saturating_sub(took), end)));
        }
        if let Some(last_ns) = last_ns.filter(|_| is_cut) {
            let is_in_call = bars.iter().any(|bar| bar.is_open);
            let stall = history.stall.as_ref().filter(|_| !is_in_call && history.idle.since_ns().is_none());
            bars.extend(stall.map(|it| Bar { is_open: true, ..bar(What::Stall, host, it.since_ns, last_ns) }));
            bars.push(bar(What::End, host, last_ns, last_ns));
        }
        bars
    }

    /// How long a call that is no op held up the host or its stream. `cut_ns` is the end of a rank that did not finish.
    fn held(
        &self,
        history: &History,
        call: Call<'_>,
        timing: Option<StreamTiming>,
        cut_ns: Option<u64>,
    ) -> Option<Bar> {
        let id = call.id;
        let is_stuck = match call.action() {
            Action::Wait(wait) if !self.times.job.blocks_on_ops(history, call) => {
                let timing = timing?;
                return Some(bar(What::Held(id), Track::Stream(wait.stream), timing.reached_ns?, timing.passed_ns?));
            }
            Action::Wait(_) => call.target_id().is_some_and(|target| self.is_unfinished(history, target)),
            Action::HostSync { .. } | Action::DestroyGroup => id.index() + 1 == history.calls.len(),
            Action::NewGroup => self.is_unfinished(history, id),
            _ => return None,
        };
        let is_open = is_stuck && call.returned() == Return::Open;
        let end_ns = if is_open { cut_ns } else { call.returned_ns() };
        Some(Bar { is_open, ..bar(What::Held(id), Track::Host(call.lane()), call.t_ns()?, end_ns?) })
    }
}
