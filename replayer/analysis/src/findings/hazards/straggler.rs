//! `straggler`: a rank that the others wait for in nearly every step.
//!
//! Only ranks with equal programs are compared, since a pipeline's stages differ by design. At each collective, every
//! rank has waited from its own arrival to the last one's. The straggler is the rank that waits least: counting that,
//! and not who is last, clears the ranks that are late only because they waited for it elsewhere.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::OnceLock;

use commtrace_model::{Call, Clocks, Issue, Job, Options, Plan, Segment, Selection, Spans, StepRange};
use commtrace_schemas::{Origin, Rank};
use rayon::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::findings::case::{Case, Spot};
use crate::findings::{Finding, Kind, imported, words};
use crate::quantile::median;
use crate::steps::times_ms;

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

/// Ranks with equal programs.
struct Peers<'a> {
    ranks: &'a [Rank],
    /// How many steps all of them have.
    steps: usize,
    step_ns: OnceLock<Option<f64>>,
}

impl Peers<'_> {
    /// It takes a pass over all of a rank's calls.
    fn step_ns(&self, job: &Job) -> Option<f64> {
        let all = || Vec::from_iter(times_ms(job, job.rank(self.ranks[0])).iter().map(|&(_, ms)| ms * 1e6));
        *self.step_ns.get_or_init(|| median(&mut all()))
    }
}

/// A step in which one rank waited far less than any other.
struct Delay {
    rank: Rank,
    ns: f64,
    latest: Option<(i64, Spot)>,
}

pub(super) fn find(case: Case<'_>) -> Vec<Finding> {
    let job = case.job;
    let mut ranks = Vec::from_iter(
        job.ranks.iter().filter(|it| it.calls.has_times() && it.steps.len() >= MIN_STEPS).map(|it| it.rank),
    );
    let classes = classes(job, &ranks);
    ranks.sort_by_key(|rank| classes[rank]);
    let classes = ranks.chunk_by(|a, b| classes[a] == classes[b]).filter(|ranks| ranks.len() > 1).filter_map(|ranks| {
        let steps = ranks.iter().map(|&rank| job.rank(rank).steps.len()).min()?;
        Some(Peers { ranks, steps, step_ns: OnceLock::new() })
    });
    let mut classes: Vec<_> = classes.collect();
    // The first step has the start-up in it. A straggler is on time in few, so one of the next few gives it away.
    let first_few = |peers: &Peers<'_>| 1..peers.steps.min(2 + ((1.0 - SHARE_OF_STEPS) * peers.steps as f64) as usize);
    classes.retain(|peers| !delays(case, case.clocks(), peers, first_few(peers)).is_empty());
    let Some(clocks) = (!classes.is_empty()).then(|| clocks(job)) else { return Vec::new() };
    classes.iter().filter_map(|peers| judge(case, peers, delays(case, &clocks, peers, 1..peers.steps))).collect()
}

/// As all ops give them, so that they follow the hosts' drift.
fn clocks(job: &Job) -> Clocks {
    let has_one_host = job.ranks.iter().all(|history| history.process.host == job.ranks[0].process.host);
    let selection = if has_one_host {
        Selection::none(job)
    } else {
        Selection::without_repeats(job, StepRange::default(), |_, segment| !segment.is_opaque())
    };
    Clocks::new(job, &Plan::of_matched_ops_in(job, &Options::default(), selection).matched_ops, &Spans::new(job))
}

/// The ops of a segment that say when the rank came. Those of one launch come together.
fn arrivals<'a>(segment: Segment<'a>) -> impl Iterator<Item = (Call<'a>, &'a Issue)> {
    let issues = segment.calls().filter_map(|call| Some((call, call.issue()?)));
    issues.take(if !segment.has_issues() {
        0
    } else if segment.is_opaque() {
        1
    } else {
        usize::MAX
    })
}

/// For each rank, a number that it shares with the ranks whose programs equal its own as far as all have got.
fn classes(job: &Job, ranks: &[Rank]) -> FxHashMap<Rank, u64> {
    let steps = ranks.iter().map(|&rank| job.rank(rank).steps.len()).min().unwrap_or(0);
    let class = |&rank: &Rank| {
        let history = job.rank(rank);
        let of_block = |(segment, _): (Segment<'_>, usize)| {
            arrivals(segment).fold(None, |hashes: Option<[u64; 2]>, (_, issue)| {
                let (role, kind) = (job.role(issue.pg_id, rank), history.shape(issue.ops[0]).kind);
                let ([plain, staged], stage) =
                    (hashes.unwrap_or_default(), kind.is_p2p().then(|| job.position(issue.pg_id, rank)));
                Some([FxBuildHasher.hash_one((plain, role, kind)), FxBuildHasher.hash_one((staged, role, kind, stage))])
            })
        };
        let (blocks, mut step) = (Vec::from_iter(history.calls.blocks().map(of_block)), 0);
        let segments = history.calls.segments_in(0..history.steps[steps - 1].calls).filter_map(|segment| {
            step += history.steps[step..].iter().take_while(|it| it.calls <= segment.range().start).count();
            Some((step, blocks[segment.block_id()]?))
        });
        segments.fold([0; 2], |all, (step, own)| [0, 1].map(|at| FxBuildHasher.hash_one((all[at], step, own[at]))))
    };
    let classes: Vec<_> = ranks.par_iter().map(class).collect();
    // The middle stages of a pipeline issue the same ops, and still come one after another.
    let by_stage = classes.iter().any(|class| class[0] != classes[0][0]);
    ranks.iter().copied().zip(classes.iter().map(|class| class[usize::from(by_stage)])).collect()
}

fn delays(case: Case<'_>, clocks: &Clocks, peers: &Peers<'_>, steps: Range<usize>) -> Vec<Delay> {
    let is_measured = matches!(case.job.run.origin, Origin::Recorded | Origin::Replayed) || imported::is_imported(case);
    // Processes that share a GPU take turns on it.
    let gpu = |rank: &Rank| case.job.rank(*rank).device.as_ref().and_then(|device| device.uuid.as_ref());
    let sharing = peers.ranks.iter().filter(|&rank| gpu(rank).is_some() && gpu(rank) == gpu(&peers.ranks[0])).count();
    let noise_ns = if is_measured { NOISE_NS * sharing.max(1) as f64 } else { 0.0 };
    let delay = |step| {
        let total = |(waited, &rank): (Waited, &Rank)| (waited.blocked_ns.max(waited.longest_ns), rank, waited.latest);
        let mut totals =
            Vec::from_iter(waits(case.job, clocks, peers.ranks, step).into_iter().zip(peers.ranks).map(total));
        let (&mut [(least, rank, latest)], &mut (second, ..), _) = totals.select_nth_unstable(1) else { return None };
        let ns = (second - least) as f64;
        let step_ns = (ns > noise_ns).then(|| peers.step_ns(case.job))??;
        (ns > SHARE_OF_A_STEP * step_ns && ns < MAX_DELAY_IN_STEPS * step_ns).then_some(Delay { rank, ns, latest })
    };
    steps.into_par_iter().filter_map(delay).collect()
}

/// When one rank was ready for an op, on its device and on its host.
struct Arrival {
    peer: usize,
    spot: Spot,
    /// Its op's place among those of all the peers.
    op: usize,
    times: [Option<i64>; 2],
    blocks: bool,
}

/// By peer. The n-th ops of peers meet if they are on one group.
fn waits(job: &Job, clocks: &Clocks, peers: &[Rank], step: usize) -> Vec<Waited> {
    // For each op: its first rank, and by each of the two times its first and last arrival, if all ranks have that.
    let (mut ops, mut places, mut all) =
        (Vec::<(Rank, [Option<[i64; 2]>; 2])>::new(), FxHashMap::default(), Vec::new());
    for (peer, history) in peers.iter().map(|&rank| job.rank(rank)).enumerate() {
        let segments = history.calls.segments_in(history.steps[step - 1].calls..history.steps[step].calls);
        let mut aligned = clocks.cursor(history.rank);
        for (index, (call, issue)) in segments.flat_map(arrivals).enumerate().filter(|(_, (_, it))| !it.is_p2p) {
            let times = [call.done().and_then(|done| done.ready_ns()), call.t_ns()].map(|t_ns| t_ns.map(&mut aligned));
            let op = *places.entry((index, issue.pg_id)).or_insert(ops.len());
            ops.resize(ops.len().max(op + 1), (history.rank, [Some([i64::MAX, i64::MIN]); 2]));
            let (first_rank, ranges) = &mut ops[op];
            let is_comparable = clocks.are_comparable(*first_rank, history.rank);
            for (range, t_ns) in ranges.iter_mut().zip(times) {
                *range = range
                    .zip(t_ns)
                    .filter(|_| is_comparable)
                    .map(|([first, last], t_ns)| [first.min(t_ns), last.max(t_ns)]);
            }
            let blocks = !issue.is_async && (times[0].is_some() || job.runs_on_host(issue.pg_id));
            all.push(Arrival { peer, spot: (history.rank, call.id), op, times, blocks });
        }
    }
    let mut waited = vec![Waited::default(); peers.len()];
    for Arrival { peer, spot, op, times, blocks } in all {
        let Some(([first, last], own)) = ops[op].1.into_iter().zip(times).find_map(|(range, own)| range.zip(own))
        else {
            continue;
        };
        let (waited, ns) = (&mut waited[peer], last.saturating_sub(own));
        waited.blocked_ns = waited.blocked_ns.saturating_add(if blocks { ns } else { 0 });
        waited.longest_ns = waited.longest_ns.max(ns);
        waited.latest = waited.latest.max(Some((own.saturating_sub(first), spot)));
    }
    waited
}

fn judge(case: Case<'_>, peers: &Peers<'_>, mut delays: Vec<Delay>) -> Option<Finding> {
    delays.sort_by_key(|delay| delay.rank);
    let mut by_rank = delays.chunk_by(|a, b| a.rank == b.rank);
    let delays = by_rank.find(|delays| delays.len() as f64 >= SHARE_OF_STEPS * (peers.steps - 1) as f64)?;
    let delay_ns = median(&mut Vec::from_iter(delays.iter().map(|delay| delay.ns)))?;
    let (rank, (_, call)) = (delays[0].rank, delays.iter().filter_map(|delay| delay.latest).max()?);
    let message = format!(
        "Rank {rank} was last in {} of {} steps, by {} in a step of {}. The others wait longest for it in {}.",
        delays.len(),
        peers.steps - 1,
        words::duration(delay_ns as u64),
        words::duration(peers.step_ns(case.job)? as u64),
        case.what_and_where(call),
    );
    Some(case.about(call, Finding::new(Kind::Straggler, [rank], message)))
}
