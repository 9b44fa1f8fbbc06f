//! What ops cost: one by one, by their call sites, and by the rank that kept the others waiting.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_plan::Meeting;
use commtrace_plan::custom::own_name;
use commtrace_schemas::{Frame, OpKey, OpKind, Rank};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Split, Times};
use crate::start_up;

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
    pub site: Option<String>,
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
    pub site: Option<String>,
    pub last_rank: Rank,
    pub waiting_us: f64,
    pub transfer_us: Option<f64>,
}

impl Times<'_> {
    /// In the order in which they became ready.
    pub fn ops(&self) -> Vec<OpTime> {
        let of_meeting = |meeting: &Meeting| {
            let splits = self.splits(meeting)?;
            let last_rank = splits.iter().max_by_key(|split| split.ready_ns)?.seat.rank;
            let ops = splits.iter().map(|split| {
                let (rank, history) = (split.seat.rank, self.job.rank(split.seat.rank));
                let (waiting_us, transfer_us) =
                    (split.waiting_ns as f64 / 1e3, split.transfer_ns.map(|ns| ns as f64 / 1e3));
                let (key, op) = (history.op(split.seat.op).key, history.form(split.seat.op));
                let (kind, name) = (op.kind, own_name(op).map(str::to_owned));
                let site = history.site(history.call(split.seat.call).stack).map(Frame::site);
                (split.ready_ns, OpTime { rank, key, kind, name, site, last_rank, waiting_us, transfer_us })
            });
            Some(Vec::from_iter(ops))
        };
        let mut ops: Vec<_> = self.map_chosen(of_meeting).flatten().collect();
        ops.sort_by_key(|&(ready_ns, _)| ready_ns);
        ops.into_iter().map(|(_, op)| op).collect()
    }

    /// Ops that met start-up are left out.
    pub fn costs(&self) -> Costs {
        let start_up: Vec<_> = self.job.ranks.iter().map(|history| start_up::spans([history])).collect();
        let span_of = |split: &Split| {
            let span = self.spans[split.seat.rank.index()].get(split.seat.call)?;
            Some(span.ready_ns..span.done_ns?)
        };
        let starts_up =
            |it: &Split| span_of(it).is_some_and(|span| start_up[it.seat.rank.index()].length_within(&span) > 0);
        let share = |split: &Split| {
            let (rank, history) = (split.seat.rank, self.job.rank(split.seat.rank));
            let stood_ns = span_of(split).zip(self.occupancy(rank)).map(|(span, it)| it.exposed.length_within(&span));
            // The members of a batch share its time.
            let call = history.call(split.seat.call);
            let members = call.issue().map_or(1, |issue| issue.ops.len()) as f64;
            let times = [split.transfer_ns.unwrap_or(0), split.waiting_ns, stood_ns.unwrap_or(0)];
            let op = history.form(split.seat.op);
            ((rank, call.stack, (op.kind, own_name(op))), times.map(|ns| ns as f64 / 1e6 / members))
        };
        let of_meeting = |meeting: &Meeting| {
            let mut splits = self.splits(meeting).filter(|splits| !splits.iter().any(starts_up))?;
            let shares = Vec::from_iter(splits.iter().map(share));
            splits.sort_by_key(|split| split.ready_ns);
            let last = splits.last_chunk().filter(|_| meeting.message.is_none());
            Some((shares, last.map(|[before, last]| (last.seat.rank, last.ready_ns - before.ready_ns))))
        };
        // For each site and kind its row, and for each row its ranks, its ops and its sums.
        let (mut sites, mut rows) = (BTreeMap::new(), Vec::<(BTreeSet<Rank>, u64, [f64; 3])>::new());
        let (mut known, mut late) = (FxHashMap::default(), vec![(0, 0, 0.0); self.job.ranks.len()]);
        for (shares, last) in self.map_chosen(of_meeting) {
            for ((rank, stack, kind), times) in shares {
                let row = *known.entry((rank, stack, kind)).or_insert_with(|| {
                    let row =
                        *sites.entry((self.job.rank(rank).site(stack).map(Frame::site), kind)).or_insert(rows.len());
                    rows.resize_with(sites.len(), Default::default);
                    rows[row].0.insert(rank);
                    row
                });
                let (_, ops, sums) = &mut rows[row];
                sums.iter_mut().zip(times).for_each(|(sum, ms)| *sum += ms);
                *ops += 1;
                late[rank.index()].1 += u64::from(last.is_some());
            }
            if let Some((rank, lag_ns)) = last {
                let (last_in, _, delay_ms) = &mut late[rank.index()];
                *last_in += u64::from(lag_ns > 0);
                *delay_ms += lag_ns as f64 / 1e6;
            }
        }
        let sites = sites.into_iter().map(|((site, (kind, name)), row)| {
            let (ranks, ops, sums) = &rows[row];
            let [transfer_ms, waiting_ms, exposed_ms] = sums.map(|sum| sum / ranks.len() as f64);
            SiteCost {
                site,
                kind,
                name: name.map(str::to_owned),
                ranks: ranks.len(),
                ops: *ops,
                transfer_ms,
                waiting_ms,
                exposed_ms,
            }
        });
        let late =
            (0..).map(Rank).zip(late).map(|(rank, (last_in, of, delay_ms))| Lateness { rank, last_in, of, delay_ms });
        let mut costs = Costs { sites: sites.collect(), late_ranks: late.filter(|it| it.last_in > 0).collect() };
        let whole = |cost: &SiteCost| cost.transfer_ms + cost.waiting_ms;
        costs.sites.sort_by(|a, b| b.exposed_ms.total_cmp(&a.exposed_ms).then(whole(b).total_cmp(&whole(a))));
        costs.late_ranks.sort_by(|a, b| b.delay_ms.total_cmp(&a.delay_ms));
        costs
    }
}
