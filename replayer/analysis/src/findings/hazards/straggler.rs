//! `straggler`: a rank that the others wait for in nearly every step.
//!
//! Only ranks with equal programs are compared, since a pipeline's stages differ by design. At each collective, every
//! rank has waited from its own arrival to the last one's. The straggler is the rank that waits least: counting that,
//! and not who is last, clears the ranks that are late only because they waited for it elsewhere.

use std::hash::{DefaultHasher, Hash, Hasher};

use commtrace_plan::{History, Job, Seat};
use commtrace_schemas::{Origin, Rank};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::findings::case::{Case, Spot, spot};
use crate::findings::{Finding, Kind, imported, words};
use crate::quantile::median;
use crate::steps::step_ends_ns;

const MIN_STEPS: usize = 4;
const SHARE_OF_STEPS: f64 = 0.9;
const SHARE_OF_A_STEP: f64 = 0.2;
/// Nobody waits for much longer than a step lasts. Such a lead is between hosts that run ahead of their devices.
const MAX_DELAY_IN_STEPS: f64 = 1.5;
/// On a real host, less than this is the operating system's scheduling.
const NOISE_NS: f64 = 5e6;

/// How long one rank waited for the others in one step.
#[derive(Clone, Copy, Default)]
struct Waited {
    /// Over the ops that hold the rank up, whose waits add up.
    blocked_ns: i64,
    /// The longest of all, which is what counts where ops overlap.
    longest_ns: i64,
    /// The op at which the rank was last by most.
    latest: Option<(i64, Spot)>,
}

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    let classes = classes(case.job);
    let mut waited: Vec<_> =
        case.job.ranks.iter().map(|history| vec![Waited::default(); history.steps.len()]).collect();
    for meeting in case.plan.meetings.iter().filter(|meeting| meeting.message.is_none()) {
        let mut seats: Vec<_> = meeting.seats.iter().flatten().copied().collect();
        seats.sort_by_key(|seat| classes[seat.rank.index()]);
        for peers in seats.chunk_by(|a, b| classes[a.rank.index()] == classes[b.rank.index()]) {
            tally(case, peers, &mut waited);
        }
    }
    let mut ranks: Vec<_> = case.job.ranks.iter().map(|history| history.rank).collect();
    ranks.sort_by_key(|rank| classes[rank.index()]);
    let peers = ranks.chunk_by(|a, b| classes[a.index()] == classes[b.index()]).filter(|peers| peers.len() > 1);
    peers.filter_map(|peers| judge(case, peers, &waited)).collect()
}

/// For each rank, a number that it shares with the ranks whose programs equal its own as far as all have got.
fn classes(job: &Job) -> Vec<u64> {
    let steps = job.ranks.iter().map(|history| history.steps.len()).filter(|&steps| steps > 0).min().unwrap_or(0);
    let class = |history: &History, by_stage: bool| {
        let mut hasher = DefaultHasher::new();
        let calls = history.steps.get(steps.wrapping_sub(1)).map_or(0, |step| step.calls);
        for (_, issue) in history.issues().take_while(|(call, _)| call.index() < calls) {
            let (pg_id, kind) = (issue.key.pg_id, history.form(issue.ops[0]).kind);
            let stage = job.position(pg_id, history.rank).filter(|_| by_stage && kind.is_p2p());
            (job.role(pg_id, history.rank), kind, stage).hash(&mut hasher);
        }
        hasher.finish()
    };
    // The middle stages of a pipeline issue the same ops, and still come one after another.
    let plain: Vec<_> = job.ranks.par_iter().map(|history| class(history, false)).collect();
    if plain.iter().all(|&class| class == plain[0]) {
        plain
    } else {
        job.ranks.par_iter().map(|h| class(h, true)).collect()
    }
}

fn tally(case: Case<'_>, peers: &[Seat], waited: &mut [Vec<Waited>]) {
    let Some(arrivals) = arrivals(case, peers) else { return };
    let (first, last) = arrivals.iter().fold((i64::MAX, i64::MIN), |(first, last), &t| (first.min(t), last.max(t)));
    for (&seat, arrival) in peers.iter().zip(arrivals) {
        let step = case.job.rank(seat.rank).steps.partition_point(|step| step.calls <= seat.call.index());
        let Some(waited) = waited[seat.rank.index()].get_mut(step) else { continue };
        let timed_on_device = case.done(spot(seat)).and_then(|done| done.duration_ns).is_some();
        if !case.op(seat).is_async && (timed_on_device || case.job.runs_on_host(case.op(seat).key.pg_id)) {
            waited.blocked_ns = waited.blocked_ns.saturating_add(last.saturating_sub(arrival));
        }
        waited.longest_ns = waited.longest_ns.max(last.saturating_sub(arrival));
        waited.latest = waited.latest.max(Some((arrival.saturating_sub(first), spot(seat))));
    }
}

/// When each rank became ready for an op. Hosts' clocks differ, so across hosts this counts back from the op's end.
fn arrivals(case: Case<'_>, peers: &[Seat]) -> Option<Vec<i64>> {
    let host = |seat: &Seat| &case.job.rank(seat.rank).process.host;
    let one_clock = peers.iter().all(|seat| host(seat) == host(&peers[0]));
    let on_device = |&seat: &Seat| {
        let done = case.done(spot(seat))?;
        Some((if one_clock { done.done_ns? as i64 } else { 0 }).wrapping_sub(done.duration_ns? as i64))
    };
    let on_host = |&seat: &Seat| {
        let calls = &case.job.rank(seat.rank).calls[seat.call.index()..];
        let wait = || calls.iter().take(64).find(|call| call.wait().is_some_and(|wait| wait.target == Some(seat.call)));
        let blocking = case.job.runs_on_host(case.op(seat).key.pg_id);
        let end_ns = if one_clock { 0 } else { wait().filter(|_| blocking)?.returned.t_ns()? };
        Some(calls[0].t_ns()?.wrapping_sub(end_ns) as i64)
    };
    peers.iter().map(on_device).collect::<Option<_>>().or_else(|| peers.iter().map(on_host).collect())
}

fn judge(case: Case<'_>, peers: &[Rank], waited: &[Vec<Waited>]) -> Option<Finding> {
    let steps = peers.iter().map(|rank| waited[rank.index()].len()).min().filter(|&steps| steps >= MIN_STEPS)?;
    let step_ns = step_ns(case.job, case.job.rank(peers[0]))?;
    let is_measured = matches!(case.job.run.origin, Origin::Recorded | Origin::Replayed) || imported::is_imported(case);
    let noise_ns = if is_measured { NOISE_NS } else { 0.0 };
    let mut delays = FxHashMap::<Rank, Vec<f64>>::default();
    // The first step has the start-up in it.
    for step in 1..steps {
        let total = |rank: &Rank| waited[rank.index()].get(step).map_or(0, |w| w.blocked_ns.max(w.longest_ns));
        let mut totals: Vec<_> = peers.iter().map(|rank| (total(rank), *rank)).collect();
        totals.sort_unstable();
        let delay_ns = (totals[1].0 - totals[0].0) as f64;
        if delay_ns > noise_ns.max(SHARE_OF_A_STEP * step_ns) && delay_ns < MAX_DELAY_IN_STEPS * step_ns {
            delays.entry(totals[0].1).or_default().push(delay_ns);
        }
    }
    let often = |delays: &[f64]| delays.len() as f64 >= SHARE_OF_STEPS * (steps - 1) as f64;
    let (rank, mut delays) = delays.into_iter().find(|(_, delays)| often(delays))?;
    let (delay_ns, (_, call)) =
        (median(&mut delays)?, waited[rank.index()][1..].iter().filter_map(|w| w.latest).max()?);
    let message = format!(
        "Rank {rank} was last in {} of {} steps, by {} in a step of {}. The others wait longest for it in {}.",
        delays.len(),
        steps - 1,
        words::duration(delay_ns as u64),
        words::duration(step_ns as u64),
        case.what_and_where(call),
    );
    Some(case.about(call, Finding::new(Kind::Straggler, [rank], message)))
}

/// The median length of a step, by its marks, or by its last calls where the marks have no times.
fn step_ns(job: &Job, history: &History) -> Option<f64> {
    let last_call = |calls: usize| history.calls[..calls].iter().rev().take(64).find_map(|call| call.t_ns());
    let ends = step_ends_ns(job, history).into_iter().zip(&history.steps);
    let ends: Vec<_> = ends.map(|(end, step)| end.or_else(|| last_call(step.calls))).collect();
    median(&mut ends.windows(2).filter_map(|pair| Some(pair[1]?.checked_sub(pair[0]?)? as f64)).collect::<Vec<_>>())
}
