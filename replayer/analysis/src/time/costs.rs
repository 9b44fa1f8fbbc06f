//! What ops cost: one by one, by their call sites, and by the rank that kept the others waiting.

use std::collections::{BTreeMap, BTreeSet};

use commtrace_schemas::{OpKey, OpKind, Rank};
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
    pub site: Option<String>,
    pub last_rank: Rank,
    pub waiting_us: f64,
    pub transfer_us: Option<f64>,
}

impl Times<'_> {
    /// In the order in which they became ready.
    pub fn ops(&self) -> Vec<OpTime> {
        let mut ops = Vec::new();
        for splits in self.chosen().filter_map(|meeting| self.splits(meeting)) {
            let last = splits.iter().max_by_key(|split| split.ready_ns).map(|split| split.seat.rank);
            ops.extend(splits.iter().map(|split| {
                let (rank, op) = (split.seat.rank, self.job.rank(split.seat.rank).op(split.seat.op));
                let (waiting_us, transfer_us) =
                    (split.waiting_ns as f64 / 1e3, split.transfer_ns.map(|ns| ns as f64 / 1e3));
                let (site, last_rank) = (self.site(split), last.unwrap_or(rank));
                (split.ready_ns, OpTime { rank, key: op.key, kind: op.kind, site, last_rank, waiting_us, transfer_us })
            }));
        }
        ops.sort_by_key(|&(ready_ns, _)| ready_ns);
        ops.into_iter().map(|(_, op)| op).collect()
    }

    /// Ops that met start-up are left out.
    pub fn costs(&self) -> Costs {
        let start_up: Vec<_> = self.job.ranks.iter().map(|history| start_up::spans([history])).collect();
        let span_of = |split: &Split| {
            let span = self.spans[split.seat.rank.index()][split.seat.call.index()]?;
            Some(span.ready_ns..span.done_ns?)
        };
        let starts_up =
            |it: &Split| span_of(it).is_some_and(|span| start_up[it.seat.rank.index()].length_within(&span) > 0);
        let (mut sites, mut late) =
            (BTreeMap::<_, (BTreeSet<_>, u64, [f64; 3])>::new(), BTreeMap::<_, (u64, u64, f64)>::new());
        for meeting in self.chosen() {
            let Some(mut splits) = self.splits(meeting).filter(|splits| !splits.iter().any(starts_up)) else {
                continue;
            };
            for split in &splits {
                let (rank, history) = (split.seat.rank, self.job.rank(split.seat.rank));
                let stood_ns =
                    span_of(split).zip(self.occupancy(rank)).map(|(span, it)| it.exposed.length_within(&span));
                // The members of a batch share its time.
                let members = history.call(split.seat.call).issue().map_or(1, |issue| issue.ops.len()) as f64;
                let (ranks, ops, sums) = sites.entry((self.site(split), history.op(split.seat.op).kind)).or_default();
                let times = [split.transfer_ns.unwrap_or(0), split.waiting_ns, stood_ns.unwrap_or(0)];
                sums.iter_mut().zip(times).for_each(|(sum, ns)| *sum += ns as f64 / 1e6 / members);
                ranks.insert(rank);
                *ops += 1;
            }
            splits.sort_by_key(|split| split.ready_ns);
            if let (None, [.., before, last]) = (meeting.message, &splits[..]) {
                splits.iter().for_each(|split| late.entry(split.seat.rank).or_default().1 += 1);
                let (last_in, _, delay_ms) = late.entry(last.seat.rank).or_default();
                *last_in += u64::from(last.ready_ns > before.ready_ns);
                *delay_ms += (last.ready_ns - before.ready_ns) as f64 / 1e6;
            }
        }
        let sites = sites.into_iter().map(|((site, kind), (ranks, ops, sums))| {
            let [transfer_ms, waiting_ms, exposed_ms] = sums.map(|sum| sum / ranks.len() as f64);
            SiteCost { site, kind, ranks: ranks.len(), ops, transfer_ms, waiting_ms, exposed_ms }
        });
        let late = late.into_iter().map(|(rank, (last_in, of, delay_ms))| Lateness { rank, last_in, of, delay_ms });
        let mut costs = Costs { sites: sites.collect(), late_ranks: late.filter(|it| it.last_in > 0).collect() };
        let whole = |cost: &SiteCost| cost.transfer_ms + cost.waiting_ms;
        costs.sites.sort_by(|a, b| b.exposed_ms.total_cmp(&a.exposed_ms).then(whole(b).total_cmp(&whole(a))));
        costs.late_ranks.sort_by(|a, b| b.delay_ms.total_cmp(&a.delay_ms));
        costs
    }

    fn site(&self, split: &Split) -> Option<String> {
        let history = self.job.rank(split.seat.rank);
        history.site(history.call(split.seat.call).stack).map(|frame| frame.site())
    }
}
