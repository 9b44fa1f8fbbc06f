//! What ops cost: one by one, by their call sites, and by the rank that kept the others waiting.

use std::cell::LazyCell;
use std::ops::Range;

use commtrace_model::custom::own_name;
use commtrace_model::{CallId, GraphGaps, History, Lenders, MatchedOp, MatchedOpId, Participant, Segment};
use commtrace_schemas::{OpKey, OpKind, Rank, Site, StackId};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::{Split, Times};
use crate::intervals::Intervals;

#[derive(Debug, Default, Serialize)]
pub struct Costs {
    /// The costliest first.
    pub sites: Vec<SiteCost>,
    /// The rank that cost the others most comes first.
    pub late_ranks: Vec<Lateness>,
}

/// Times are sums over the job, for the mean rank of those that issue ops there.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SiteCost {
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    pub kind: OpKind,
    /// Of a custom op, whose `kind` is the one that it is like.
    pub name: Option<String>,
    pub ranks: usize,
    /// Over all ranks.
    pub ops: u64,
    pub transfer_ms: f64,
    pub waiting_ms: f64,
    /// The part of both in which the rank stood still.
    pub exposed_ms: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Lateness {
    pub rank: Rank,
    /// The collectives for which it was the last to be ready, and all that it took part in.
    pub last_in: u64,
    pub of: u64,
    /// The sum of its lags behind the rank before it.
    pub delay_ms: f64,
}

/// One op on one rank.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct OpTime {
    pub rank: Rank,
    pub key: OpKey,
    pub kind: OpKind,
    /// Of a custom op, whose `kind` is the one that it is like.
    pub name: Option<String>,
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    pub last_rank: Rank,
    pub waiting_us: f64,
    pub transfer_us: Option<f64>,
}

/// One rank's ops of one sort.
#[derive(Clone, Copy, Default)]
struct Sums {
    stack: Option<StackId>,
    ops: f64,
    transfer_ns: f64,
    waiting_ns: f64,
    exposed_ns: f64,
    /// As in [`Lateness`].
    last_in: f64,
    of: f64,
    delay_ns: f64,
}

impl Sums {
    fn add(&mut self, other: &Self, times: f64) {
        self.ops += other.ops * times;
        self.transfer_ns += other.transfer_ns * times;
        self.waiting_ns += other.waiting_ns * times;
        self.exposed_ns += other.exposed_ns * times;
        self.last_in += other.last_in * times;
        self.of += other.of * times;
        self.delay_ns += other.delay_ns * times;
    }
}

/// Timed ops in a row in one step, from one line and of about one size. An untimed op counts as the mean of such a run.
#[derive(Default)]
struct Run {
    sums: Sums,
    /// The calls of that step.
    step: Range<usize>,
    step_ns: u64,
    earlier: Lenders<Sums>,
}

impl Times<'_> {
    /// In the order in which they became ready.
    pub fn ops(&self) -> Vec<OpTime> {
        let of_matched_op = |matched: MatchedOp<'_>| {
            let time = self.of(matched).filter(|_| matched.is_chosen)?;
            let ops = matched.participants().filter_map(|Participant { rank, call, op }| {
                let history = self.job.rank(rank);
                let (call, op) = (history.call(call), history.shape(op));
                let split = self.split(history, call, &time)?;
                let (waiting_us, transfer_us) =
                    (split.waiting_ns as f64 / 1e3, split.transfer_ns.map(|ns| ns as f64 / 1e3));
                let (key, kind, name, last_rank) =
                    (call.key()?, op.kind, own_name(op).map(str::to_owned), time.last_rank);
                let site = self.job.site(rank, call.stack()).cloned();
                Some((split.ready_ns, OpTime { rank, key, kind, name, site, last_rank, waiting_us, transfer_us }))
            });
            Some(Vec::from_iter(ops))
        };
        let mut ops: Vec<_> = self.plan.matched_ops.par_iter().filter_map(of_matched_op).flatten_iter().collect();
        ops.sort_by_key(|&(ready_ns, _)| ready_ns);
        ops.into_iter().map(|(_, op)| op).collect()
    }

    /// Ops that met start-up, or are part of a wait for work, are left out.
    pub fn costs(&self) -> Costs {
        // Once for each matched op, and not for each of its ranks.
        let all = self.plan.matched_ops.par_iter().filter(|_| self.has_idle || self.kind.is_some());
        let left_out = FxHashSet::from_par_iter(all.filter(|&it| !self.is_work(it)).map(|it| it.id));
        let (mut late_ranks, mut rows, mut known) =
            (Vec::new(), Vec::<(Rank, usize, Sums)>::new(), FxHashMap::default());
        let mut sites = FxHashMap::default();
        for ranks in self.job.ranks.chunks(64 * rayon::current_num_threads()) {
            let of_ranks: Vec<_> = ranks.par_iter().map(|history| self.costs_of(history, &left_out)).collect();
            for (history, (by_op, lateness)) in ranks.iter().zip(of_ranks) {
                late_ranks.extend(Some(lateness).filter(|it| it.last_in > 0));
                for (id, sums) in history.ops.ids().zip(by_op).filter(|(_, sums)| sums.ops > 0.0) {
                    let what = (history.shape(id).kind, own_name(history.shape(id)));
                    // Ranks share their stacks.
                    let row = *known.entry((history.frames(sums.stack).as_ptr(), what)).or_insert_with(|| {
                        *sites.entry((self.job.site(history.rank, sums.stack), what)).or_insert(rows.len())
                    });
                    rows.resize(sites.len(), (history.rank, 1, Sums::default()));
                    let (last_rank, ranks, total) = &mut rows[row];
                    *ranks += usize::from(std::mem::replace(last_rank, history.rank) != history.rank);
                    total.add(&sums, 1.0);
                }
            }
        }
        let mut sites = Vec::from_iter(sites);
        sites.par_sort_unstable();
        let sites = sites.into_iter().map(|((site, (kind, name)), row)| {
            let (_, ranks, Sums { ops, transfer_ns, waiting_ns, exposed_ns, .. }) = rows[row];
            let [transfer_ms, waiting_ms, exposed_ms] =
                [transfer_ns, waiting_ns, exposed_ns].map(|ns| ns / 1e6 / ranks as f64);
            let (site, name) = (site.cloned(), name.map(str::to_owned));
            SiteCost { site, kind, name, ranks, ops: ops.round() as u64, transfer_ms, waiting_ms, exposed_ms }
        });
        let mut costs = Costs { sites: sites.collect(), late_ranks };
        let whole = |cost: &SiteCost| cost.transfer_ms + cost.waiting_ms;
        costs.sites.sort_by(|a, b| b.exposed_ms.total_cmp(&a.exposed_ms).then(whole(b).total_cmp(&whole(a))));
        costs.late_ranks.sort_by(|a, b| b.delay_ms.total_cmp(&a.delay_ms));
        costs
    }

    /// The sums are by op.
    fn costs_of(&self, history: &History, left_out: &FxHashSet<MatchedOpId>) -> (Vec<Sums>, Lateness) {
        let mut by_op = vec![Sums::default(); history.ops.len()];
        if let Some(occupancy) = self.measures.occupancy(history).filter(|it| it.has_op_times) {
            self.sum_up(history, &occupancy.exposed(), left_out, &mut by_op);
            self.count_every_launch(history, &mut by_op);
        }
        let mut all = Sums::default();
        by_op.iter().for_each(|sums| all.add(sums, 1.0));
        let [last_in, of] = [all.last_in, all.of].map(|ops| ops.round() as u64);
        (by_op, Lateness { rank: history.rank, last_in, of, delay_ms: all.delay_ns / 1e6 })
    }

    fn sum_up(&self, history: &History, exposed: &Intervals, left_out: &FxHashSet<MatchedOpId>, by_op: &mut [Sums]) {
        let (rank, is_sampled, borrowers) = (history.rank, history.may_be_sampled(), self.borrowers(history));
        for (index, position) in self.plan.sequences_of(rank) {
            let (sequence, times) = (&self.plan.matched_ops.sequences[index], &self.matched.sequences[index]);
            let (mut call, mut aligned, mut stood) =
                (history.calls.cursor(), self.matched.clocks.cursor(rank), exposed.cursor());
            let mut runs = FxHashMap::<_, Run>::default();
            for (matched, &(id, op)) in self.plan.matched_ops.of(sequence).zip(sequence.ops(position)) {
                let is_chosen = matched.is_chosen && (left_out.is_empty() || !left_out.contains(&matched.id));
                let time = times.get(matched.ordinal);
                if time.is_some_and(|it| it.meets_start_up) || !(is_sampled || is_chosen && time.is_some()) {
                    continue;
                }
                let call = call(id);
                let own = time.zip(self.measures.spans.get(history, call)).map(|(time, span)| {
                    let split = Split::new(span, aligned(span.ready_ns), time.last_ready_ns);
                    let stood_ns = span.done_ns.map_or(0, |done_ns| stood(span.ready_ns..done_ns));
                    // The members of a batch share its time.
                    let share = 1.0 / call.issue().map_or(1, |issue| issue.ops.len()) as f64;
                    let [transfer_ns, waiting_ns, exposed_ns] =
                        [split.transfer_ns.unwrap_or(0), split.waiting_ns, stood_ns].map(|ns| ns as f64 * share);
                    let is_shared = sequence.message.is_none() && sequence.size > 1;
                    let is_last = is_shared && split.ready_ns == time.last_ready_ns && time.last_rank == rank;
                    let delay_ns = if is_last { time.lag_ns as f64 } else { 0.0 };
                    let [last_in, of] = [delay_ns > 0.0, is_shared].map(f64::from);
                    Sums { stack: None, ops: 1.0, transfer_ns, waiting_ns, exposed_ns, last_in, of, delay_ns }
                });
                let run = (is_sampled && !call.is_in_graph() && (own.is_some() || self.is_passed_over(matched)))
                    .then(|| runs.entry((call.stack(), history.ops.size(op).checked_ilog2())).or_default());
                let sums = run.map_or(own, |run| run.follow(history, id, own));
                if let Some(sums) = sums.filter(|_| is_chosen) {
                    by_op[op.index()].stack = call.stack();
                    let launches = call.is_in_graph().then(|| borrowers.get(&call.segment.range().start)).flatten();
                    by_op[op.index()].add(&sums, launches.unwrap_or(&1.0) / sums.ops);
                }
            }
        }
    }

    fn is_passed_over(&self, matched: MatchedOp<'_>) -> bool {
        let mut calls = matched.participants().map(|it| (self.job.rank(it.rank), it.call));
        calls.any(|(history, call)| history.is_passed_over(self.job, history.call(call)))
    }

    /// The graph launches in the chosen steps, if only a few of them have times for their ops.
    fn sampled_launches<'a>(&self, history: &'a History) -> impl Iterator<Item = Segment<'a>> + use<'a> {
        let is_sampled = history.may_be_sampled() && history.calls.has_launches();
        let segments = is_sampled.then(|| history.calls.segments_in(history.window(self.plan.steps).0));
        segments.into_iter().flatten().filter(|it| it.graph_run().is_some())
    }

    /// By the first call of each of those few, how many launches it stands for.
    fn borrowers(&self, history: &History) -> FxHashMap<usize, f64> {
        let (graphs, mut counts) = (LazyCell::new(|| GraphGaps::of(history)), FxHashMap::default());
        let lenders = self.sampled_launches(history).filter_map(|launch| graphs.lender(history, launch));
        lenders.for_each(|lender| *counts.entry(lender).or_default() += 1.0);
        counts
    }

    /// Makes up for the launches whose lender was left out of the sums.
    fn count_every_launch(&self, history: &History, by_op: &mut [Sums]) {
        let mut launches = FxHashMap::default();
        for launch in self.sampled_launches(history) {
            launches.entry(launch.block_id()).or_insert((launch, 0.0)).1 += 1.0;
        }
        let mut counts = FxHashMap::<_, f64>::default();
        for (launch, count) in launches.into_values() {
            let ops = launch.calls().filter_map(|call| call.issue()).flat_map(|issue| &issue.ops);
            ops.for_each(|op| *counts.entry(op.index()).or_default() += count);
        }
        for (op, count) in counts {
            let timed = by_op[op];
            by_op[op].add(&timed, if timed.ops > 0.0 { count / timed.ops - 1.0 } else { 0.0 });
        }
    }
}

impl Run {
    /// Takes an op's own sums, if it has any, and gives those whose mean it counts as.
    fn follow(&mut self, history: &History, call: CallId, own: Option<Sums>) -> Option<Sums> {
        let is_new_step = !self.step.contains(&call.index());
        if (is_new_step || own.is_none()) && self.sums.ops > 0.0 {
            self.earlier.set(self.step_ns, std::mem::take(&mut self.sums));
        }
        if is_new_step {
            (self.step, self.step_ns) = history.step_around(call);
        }
        own.inspect(|own| self.sums.add(own, 1.0)).or_else(|| self.earlier.get(|| self.step_ns))
    }
}
