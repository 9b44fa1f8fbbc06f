//! Where a job's time went.

mod clocks;
mod costs;
mod shares;
pub mod timeline;

pub use costs::{Costs, Lateness, OpTime, SiteCost};
pub use shares::StepShares;

use std::sync::OnceLock;

use commtrace_plan::{Action, CallId, History, Job, Meeting, Plan, Seat, Time};
use commtrace_schemas::Rank;
use rayon::prelude::*;

use clocks::Clocks;
use shares::Occupancy;

/// A wait on the host that is over sooner than this found its op complete already.
const PROMPT_NS: u64 = 50_000;
/// How many seats' results are held at a time.
const BATCH_SEATS: usize = 1 << 16;

/// When an op became ready on its rank, and when it completed.
#[derive(Clone, Copy, Debug)]
struct Span {
    ready_ns: u64,
    done_ns: Option<u64>,
}

/// The times of all ranks' ops.
pub struct Times<'a> {
    job: &'a Job,
    plan: &'a Plan,
    /// By rank and call, each on its rank's own clock.
    spans: Vec<Spans>,
    clocks: Clocks,
    /// By rank, worked out when first asked for.
    occupancies: Vec<OnceLock<Option<Occupancy>>>,
}

/// One rank's time in an op, in two parts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub seat: Seat,
    /// On rank 0's clock.
    pub ready_ns: i128,
    /// Until the last rank was ready.
    pub waiting_ns: u64,
    /// From then until it completed here, if that is known.
    pub transfer_ns: Option<u64>,
}

impl<'a> Times<'a> {
    pub fn new(job: &'a Job, plan: &'a Plan) -> Self {
        let spans: Vec<_> = job.ranks.par_iter().map(|history| Spans::of(job, history)).collect();
        let occupancies = job.ranks.iter().map(|_| OnceLock::new()).collect();
        Self { job, plan, clocks: Clocks::new(job, plan, &spans), spans, occupancies }
    }

    /// Each step of a rank, if its ops have times.
    pub fn shares(&self, rank: Rank) -> Vec<StepShares> {
        self.occupancy(rank).map_or_else(Vec::new, |occupancy| occupancy.by_step(self.job, self.job.rank(rank)))
    }

    /// What turns a rank's times into rank 0's at the end of the job, if their hosts differ and anything links them.
    pub fn clock_offset_ns(&self, rank: Rank) -> Option<i64> {
        self.clocks.last_offset(rank)
    }

    /// Nothing, unless it is known when each rank was ready.
    pub(crate) fn splits(&self, meeting: &Meeting) -> Option<Vec<Split>> {
        let timed = |seat: &Option<Seat>| {
            let (seat, span) = seat.and_then(|seat| Some((seat, self.spans[seat.rank.index()].get(seat.call)?)))?;
            Some((seat, span, i128::from(span.ready_ns) + i128::from(self.clocks.offset(seat.rank, span.ready_ns))))
        };
        let seats = meeting.seats.iter().map(timed).collect::<Option<Vec<_>>>()?;
        let last_ns = seats.iter().map(|&(.., ready_ns)| ready_ns).max()?;
        let split = |(seat, span, ready_ns): (Seat, Span, i128)| {
            let whole_ns = span.done_ns.map(|done| done.saturating_sub(span.ready_ns));
            // A root or a sender may be done before the last rank comes.
            let waiting_ns = u64::try_from(last_ns - ready_ns).unwrap_or(u64::MAX).min(whole_ns.unwrap_or(u64::MAX));
            Split { seat, ready_ns, waiting_ns, transfer_ns: whole_ns.map(|whole| whole - waiting_ns) }
        };
        Some(seats.into_iter().map(split).collect())
    }

    /// What `work` makes of the meetings in the plan's steps, in their order. It runs on all cores, a batch at a time.
    pub(crate) fn map_chosen<T: Send>(&self, work: impl Fn(&Meeting) -> Option<T> + Sync) -> impl Iterator<Item = T> {
        let mut rest = &self.plan.meetings[..];
        let batches = std::iter::from_fn(move || {
            let mut seats = 0;
            let fits = |meeting: &&Meeting| {
                let has_room = seats < BATCH_SEATS;
                seats += meeting.seats.len();
                has_room
            };
            rest.split_off(..rest.iter().take_while(fits).count()).filter(|batch| !batch.is_empty())
        });
        batches.flat_map(move |batch| batch.par_iter().filter(|it| it.is_chosen).filter_map(&work).collect::<Vec<_>>())
    }

    fn occupancy(&self, rank: Rank) -> Option<&Occupancy> {
        let work_out = || Occupancy::of(self.job, self.job.rank(rank), &self.spans[rank.index()]);
        self.occupancies[rank.index()].get_or_init(work_out).as_ref()
    }
}

/// A rank's spans, by call.
struct Spans(Vec<[Time; 2]>);

impl Spans {
    fn of(job: &Job, history: &History) -> Self {
        let pack = |span: &Option<Span>| [span.map(|it| it.ready_ns), span.and_then(|it| it.done_ns)].map(Time::from);
        Self(spans(job, history).iter().map(pack).collect())
    }

    fn get(&self, call: CallId) -> Option<Span> {
        let [ready, done] = self.0[call.index()];
        Some(Span { ready_ns: ready.get()?, done_ns: done.get() })
    }

    fn iter(&self) -> impl Iterator<Item = Span> {
        (0..self.0.len()).filter_map(|call| self.get(CallId::new(call)))
    }
}

/// On a device an op's times are measured. On the host, its end shows only where that held the caller up.
fn spans(job: &Job, history: &History) -> Vec<Option<Span>> {
    let mut spans = vec![None::<Span>; history.calls.len()];
    for (index, call) in history.calls.iter().enumerate() {
        let left_ns = call.returned.t_ns().filter(|_| job.blocks_on_ops(history, CallId::new(index)));
        match &call.action {
            Action::Issue(issue) => {
                let measured =
                    history.done(issue).and_then(|it| Some(Span { ready_ns: it.ready_ns()?, done_ns: it.done_ns }));
                let on_host = call.t_ns().filter(|_| job.is_on_host(call));
                spans[index] = measured.or(on_host.map(|ready_ns| Span { ready_ns, done_ns: left_ns }));
            }
            Action::Wait(wait) => {
                let at_once = wait.target.is_some_and(|target| target.index() + 1 == index);
                let was_held = |left: u64| call.t_ns().is_some_and(|entered| left.saturating_sub(entered) > PROMPT_NS);
                let held_until = left_ns.filter(|&left| at_once || was_held(left));
                if let Some(span) = wait.target.and_then(|target| spans[target.index()].as_mut()) {
                    span.done_ns = span.done_ns.or(held_until);
                }
            }
            _ => {}
        }
    }
    spans
}
