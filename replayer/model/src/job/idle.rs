//! When a rank waited for work, as a server's does on its message queue.

mod late_peers;

use std::ops::Range;

use commtrace_schemas::{HostSpan, HostSpanKind, OpKind, Rank, ThreadId};

use super::{Call, History, Job, Moment, Return};
use crate::LaneId;

/// A signal whose handler raises an exception ends a wait, and the process within this time.
const SHUTDOWN_NS: u64 = 10_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Idle {
    /// The thread that waits, and on what.
    pub on: Option<(ThreadId, String)>,
    /// In order, and no two overlap. One that the rank was still in at its end goes on for ever.
    pub waits: Vec<Range<u64>>,
    pub lane: LaneId,
    pub for_peers: late_peers::ForPeers,
}

impl Idle {
    /// Whether the rank says when it waits for work, so that a standstill is no such wait.
    pub fn is_marked(&self) -> bool {
        self.on.is_some() || !self.waits.is_empty()
    }

    /// When the wait began that the rank was in at its end.
    pub fn since_ns(&self) -> Option<u64> {
        self.waits.last().filter(|wait| wait.end == u64::MAX).map(|wait| wait.start)
    }

    /// Whether a call is part of a wait, as a broadcast of requests is.
    #[inline]
    pub fn covers(&self, call: Call<'_>) -> bool {
        !self.waits.is_empty()
            && call.lane() == self.lane
            && !call.is_in_graph()
            && call.t_ns().is_some_and(|t_ns| self.overlaps(&(t_ns..t_ns.saturating_add(1))))
    }

    pub(super) fn overlaps(&self, span: &Range<u64>) -> bool {
        let next = self.waits.get(self.waits.partition_point(|wait| wait.end <= span.start));
        next.is_some_and(|wait| wait.start < span.end)
    }
}

impl History {
    /// For how long it had been waiting for work at its end.
    pub fn idle_ns(&self) -> Option<u64> {
        Some(self.last_seen_ns()?.saturating_sub(self.idle.since_ns()?))
    }

    fn last_seen_ns(&self) -> Option<u64> {
        self.end.heartbeat_ns.or(self.end_ns)
    }
}

pub(super) fn settle(job: &mut Job) {
    job.ranks.iter_mut().for_each(read_waits);
    if !job.ranks.iter().any(|history| history.idle.is_marked()) {
        return;
    }
    let unmarked = job.ranks.iter().filter(|history| !history.idle.is_marked());
    for (rank, waits) in Vec::from_iter(unmarked.map(|history| (history.rank, waits_for_idle_roots(job, history)))) {
        let history = &mut job.ranks[rank.index()];
        let (thread, last_ns) = (history.head_of(history.work_lane()), history.last_seen_ns());
        for Range { start: start_ns, end } in waits {
            let (data, kind) = (history.data_mut(), HostSpanKind::Idle);
            match end {
                u64::MAX => data.end.idle_ns = last_ns.map(|last_ns| last_ns.saturating_sub(start_ns)),
                _ => data.host_spans.push(HostSpan {
                    kind,
                    start_ns,
                    duration_ns: end - start_ns,
                    thread,
                    frames: vec![],
                }),
            }
        }
        read_waits(history);
    }
    for (rank, waits) in late_peers::find(job) {
        job.ranks[rank.index()].data_mut().idle.for_peers = waits;
    }
}

fn read_waits(history: &mut History) {
    let spans = history.host_spans.rows.iter().filter(|span| span.kind == HostSpanKind::Idle);
    let end_of = |start_ns: u64, duration_ns| start_ns.saturating_add(duration_ns).min(u64::MAX - 1);
    let mut waits = Vec::from_iter(spans.clone().map(|span| span.start_ns..end_of(span.start_ns, span.duration_ns)));
    let open = history.last_seen_ns().zip(history.end.idle_ns);
    waits.extend(open.map(|(last_ns, idle_ns)| last_ns.saturating_sub(idle_ns)..u64::MAX));
    waits.sort_by_key(|wait| wait.start);
    waits.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        kept.end = if joins { kept.end.max(next.end) } else { kept.end };
        joins
    });
    let Some(last) = waits.last_mut() else { return };
    let worked_ns = || history.last_issue().and_then(Call::t_ns).max(history.steps.last().and_then(|mark| mark.t_ns));
    let is_recent = history.end_ns.is_some_and(|end_ns| end_ns.saturating_sub(last.end) < SHUTDOWN_NS);
    if history.end.signal.is_some() && is_recent && worked_ns() < Some(last.end) {
        last.end = u64::MAX;
    }
    let thread = spans.map(|span| span.thread).next_back().or(history.idle.on.as_ref().map(|(thread, _)| *thread));
    let lane = history.lane_heads.iter().position(|&head| Some(head) == thread);
    let lane = lane.map_or_else(|| history.work_lane(), LaneId::new);
    let idle = &mut history.data_mut().idle;
    (idle.waits, idle.lane) = (waits, lane);
}

/// A rank that gets its requests by a broadcast on the host need not say so: it waits for work while the root does.
/// Such a broadcast comes before a step's other ops. Hosts' clocks are taken to agree, as they do within such a wait.
fn waits_for_idle_roots(job: &Job, history: &History) -> Vec<Range<u64>> {
    let root_of = |call: Call<'_>| -> Option<Rank> {
        let op = history.shape(call.issue()?.ops[0]);
        op.root.filter(|_| op.kind == OpKind::Broadcast && job.is_on_host(call))
    };
    let (mut waits, mut is_in_step, mut is_polling) = (Vec::<Range<u64>>::new(), false, false);
    for moment in history.moments() {
        let call = match moment {
            Moment::Call(call) if call.issue().is_some() && !history.is_in_background(call) => call,
            Moment::Call(_) => continue,
            Moment::Step(_) => {
                (is_in_step, is_polling) = (false, false);
                continue;
            }
        };
        let root = root_of(call).and_then(|root| job.ranks.get(root.index()));
        is_in_step |= root.is_none();
        let wait = call.next().filter(|next| next.target_id() == Some(call.id)).unwrap_or(call);
        let end_ns = if wait.returned() == Return::Open { Some(u64::MAX) } else { wait.returned_ns() };
        let span = call.t_ns().zip(end_ns).map(|(start, end)| start..end.max(start));
        let span = span.filter(|span| !is_in_step && root.is_some_and(|root| root.idle.overlaps(span)));
        match (span, waits.last_mut().filter(|_| is_polling)) {
            (Some(span), Some(last)) => last.end = last.end.max(span.end),
            (Some(span), None) => {
                waits.push(span);
                is_polling = true;
            }
            (None, _) => {}
        }
    }
    waits
}
