//! What accounts for a change in time.

use std::collections::BTreeMap;

use commtrace_schemas::{OpKind, PgId, Rank, Site};
use serde::Serialize;

use super::Profile;
use super::pairing::{Edit, OpChange, OpCost};
use super::profile::RankTime;
use crate::why;

/// A cause is named if it comes to this share of the largest, or more.
const LEAST_SHARE: f64 = 0.15;
const MAX_CAUSES: usize = 5;

/// What the mean rank's step is made of, in ms. `transfer` and `waiting` are their exposed parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Parts {
    pub compute: f64,
    pub transfer: f64,
    pub waiting: f64,
    pub graphs: f64,
}

/// How one rank's step changed, in ms.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RankChange {
    pub rank: Rank,
    /// In the last new run.
    pub host: Option<String>,
    pub compute_change_ms: f64,
    /// In the sum of its lags in the collectives to which it came last.
    pub late_change_ms: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cause {
    #[serde(flatten)]
    pub what: What,
    /// What it adds to the mean rank's time.
    pub change_ms: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub enum What {
    /// The transfer of like ops, with the size of those that changed most, or all the time of those that were added or
    /// removed.
    Transfer {
        kind: OpKind,
        name: Option<String>,
        #[serde(flatten, serialize_with = "Site::fields")]
        site: Option<Site>,
        groups: Vec<PgId>,
        edit: Edit,
        base: OpCost,
        new: OpCost,
    },
    /// Waiting for the last rank that no loss accounts for. `site` is where it changed most.
    Waiting {
        #[serde(flatten, serialize_with = "Site::fields")]
        site: Option<Site>,
    },
    /// `ranks` is empty unless the change is on a few.
    Compute { ranks: Vec<RankChange> },
    /// Graph launches, within which compute and communication cannot be told apart.
    Graphs,
    /// A cause of `why`'s that has come or gone, as the run has it that loses most by it.
    #[serde(untagged)]
    Loss {
        cause: why::Kind,
        ranks: Vec<RankChange>,
        #[serde(flatten, serialize_with = "Site::fields")]
        site: Option<Site>,
        /// Empty if it is in all.
        steps: Vec<usize>,
        message: String,
        advice: &'static str,
    },
}

/// The change in time by one property of the ops. The largest comes first.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Share<T> {
    pub of: T,
    pub change_ms: f64,
}

/// A share whose `of` is a call site's line, with the rest of the site beside it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SiteShare {
    pub of: Option<String>,
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    pub change_ms: f64,
}

impl From<Share<Option<Site>>> for SiteShare {
    fn from(Share { of: site, change_ms }: Share<Option<Site>>) -> Self {
        Self { of: site.as_ref().map(|site| site.line.clone()), site, change_ms }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Breakdown {
    /// Of the base and of the new side, if their ops have times.
    pub parts: Option<[Parts; 2]>,
    pub by_kind: Vec<Share<OpKind>>,
    pub by_group: Vec<Share<PgId>>,
    /// In bytes, on the new side.
    pub by_size: Vec<Share<u64>>,
    pub by_site: Vec<SiteShare>,
    /// The rank whose lateness changed most comes first.
    pub by_rank: Vec<RankChange>,
}

impl Breakdown {
    /// `by_step` is false where runs are compared op by op, or their ops have no times.
    pub(super) fn of(sides: [&[Profile]; 2], ops: &[OpChange], by_step: bool) -> Self {
        let parts = |runs: &[Profile], side: fn(&OpChange) -> Option<OpCost>| {
            let of_run = |run: &Profile, part: fn(&RankTime) -> f64| mean(run.ranks.iter().map(part));
            let of_ranks = |part| mean(runs.iter().map(|run| of_run(run, part)));
            let of_ops = |part: fn(OpCost) -> f64| ops.iter().filter_map(side).map(part).sum();
            let (transfer, waiting) = (of_ops(|it| it.exposed_transfer_ms), of_ops(|it| it.exposed_waiting_ms));
            Parts { compute: of_ranks(|it| it.compute), transfer, waiting, graphs: of_ranks(|it| it.graphs) }
        };
        let has_parts = by_step && sides.into_iter().flatten().all(|run| !run.ranks.is_empty());
        Self {
            parts: has_parts.then(|| [parts(sides[0], |op| op.base), parts(sides[1], |op| op.new)]),
            by_kind: shares(ops, |op| op.kind, |op| op.change_ms),
            by_group: shares(ops, |op| op.pg_id, |op| op.change_ms),
            by_size: shares(ops, size, |op| op.change_ms),
            by_site: shares(ops, |op| op.site.clone(), |op| op.change_ms).into_iter().map(SiteShare::from).collect(),
            by_rank: if has_parts { rank_changes(sides) } else { Vec::new() },
        }
    }

    /// The largest first, of those that go the way of the whole change.
    pub(super) fn causes(&self, sides: [&[Profile]; 2], ops: &[OpChange], whole_ms: f64) -> Vec<Cause> {
        let is_paired = |op: &OpChange| op.base.is_some() && op.new.is_some();
        let waiting = |op: &OpChange| if is_paired(op) { op.growth(|it| it.exposed_waiting_ms) } else { 0.0 };
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        ops.iter().for_each(|op| alike.entry((op.kind, &op.name, &op.site, op.edit)).or_default().push(op));
        let mut causes = Vec::from_iter(alike.into_iter().map(|((kind, name, site, edit), ops)| {
            let (mut base, mut new, mut groups) = (OpCost::default(), OpCost::default(), Vec::new());
            let transfer = |op: &OpChange| op.change_ms - waiting(op);
            for op in &ops {
                base.add(&op.base.unwrap_or_default(), 1.0);
                new.add(&op.new.unwrap_or_default(), 1.0);
            }
            // One call site can have several sizes, and their mean is none of them.
            let main = ops.iter().max_by(|a, b| transfer(a).abs().total_cmp(&transfer(b).abs()));
            if let Some((before, after)) = main.and_then(|op| op.base.zip(op.new)) {
                (base.bytes, new.bytes) = (before.bytes, after.bytes);
            }
            let by_group = shares(ops.iter().copied(), |op| op.pg_id, transfer);
            groups.extend(leading(by_group, |it| it.change_ms * whole_ms.signum()).iter().map(|it| it.of));
            groups.sort_unstable();
            let change_ms = ops.into_iter().map(transfer).sum();
            Cause {
                what: What::Transfer { kind, name: name.clone(), site: site.clone(), groups, edit, base, new },
                change_ms,
            }
        }));
        let toward = |ms: f64| ms * whole_ms.signum();
        let sites = leading(shares(ops, |op| op.site.clone(), waiting), |it| toward(it.change_ms));
        let site = sites.first().and_then(|it| it.of.clone());
        let mut waiting_ms: f64 = ops.iter().map(waiting).sum();
        if let Some([base, new]) = self.parts {
            let (mut compute_ms, mut rest_ms) = (new.compute - base.compute, whole_ms);
            let is_unchanged = |it: &&Cause| matches!(it.what, What::Transfer { edit: Edit::Unchanged, .. });
            let transfer_ms: f64 = causes.iter().filter(is_unchanged).map(|it| toward(it.change_ms).max(0.0)).sum();
            // A loss shows as waiting on the other ranks, and as compute on its own.
            for mut loss in self.losses(sides, whole_ms) {
                if matches!(loss.what, What::Loss { cause: why::Kind::SlowTransfers, .. }) {
                    loss.change_ms = toward((toward(loss.change_ms) - transfer_ms).max(0.0));
                }
                let as_waiting = toward(toward(loss.change_ms).min(toward(waiting_ms).max(0.0)));
                (waiting_ms, compute_ms) = (waiting_ms - as_waiting, compute_ms - loss.change_ms + as_waiting);
                rest_ms -= loss.change_ms;
                waiting_ms = toward(toward(waiting_ms).min(toward(rest_ms)));
                causes.push(loss);
            }
            let mut ranks = leading(self.by_rank.clone(), |it| toward(it.compute_change_ms));
            if 2 * ranks.len() > self.by_rank.len() {
                ranks.clear();
            }
            causes.push(Cause { what: What::Compute { ranks }, change_ms: compute_ms });
            causes.push(Cause { what: What::Graphs, change_ms: new.graphs - base.graphs });
        }
        causes.push(Cause { what: What::Waiting { site }, change_ms: waiting_ms });
        causes.sort_by(|a, b| toward(b.change_ms).total_cmp(&toward(a.change_ms)));
        let least = toward(causes[0].change_ms) * LEAST_SHARE;
        causes.into_iter().take(MAX_CAUSES).filter(|it| toward(it.change_ms) > least.max(0.0)).collect()
    }

    /// By kind, how the gains of `why`'s causes have changed, if that goes the way of the whole change.
    fn losses(&self, sides: [&[Profile]; 2], whole_ms: f64) -> Vec<Cause> {
        let (mut changes, worse) = (BTreeMap::<_, f64>::new(), sides[usize::from(whole_ms > 0.0)]);
        for (runs, sign) in sides.into_iter().zip([-1.0, 1.0]) {
            let losses = runs.iter().flat_map(|run| run.losses.iter().flatten());
            losses.for_each(|loss| *changes.entry(loss.kind).or_default() += sign * loss.gain_ms / runs.len() as f64);
        }
        let cause = |(kind, change_ms): (why::Kind, f64)| {
            let losses = worse.iter().flat_map(|run| run.losses.iter().flatten()).filter(|loss| loss.kind == kind);
            let loss = losses.max_by(|a, b| a.gain_ms.total_cmp(&b.gain_ms))?;
            let why::Cause { ranks, site, mut steps, message, advice, .. } = loss.clone();
            let ranks = self.by_rank.iter().filter(|it| ranks.binary_search(&it.rank).is_ok()).cloned().collect();
            steps.retain(|_| loss.is_partial);
            Some(Cause { what: What::Loss { cause: kind, ranks, site, steps, message, advice }, change_ms })
        };
        changes.into_iter().filter(|(_, ms)| ms * whole_ms > 0.0).filter_map(cause).collect()
    }
}

fn size(op: &OpChange) -> u64 {
    op.new.or(op.base).map_or(0, |cost| cost.bytes.round() as u64)
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// Those that come to half of the largest, or more, with that one first.
fn leading<T>(mut items: Vec<T>, size: impl Fn(&T) -> f64) -> Vec<T> {
    items.sort_by(|a, b| size(b).total_cmp(&size(a)));
    let least = items.first().map_or(0.0, |first| size(first) / 2.0);
    items.retain(|item| size(item) > 0.0 && size(item) >= least);
    items
}

fn shares<'a, T: Ord>(
    ops: impl IntoIterator<Item = &'a OpChange>,
    property: impl Fn(&OpChange) -> T,
    ms: impl Fn(&OpChange) -> f64,
) -> Vec<Share<T>> {
    let mut sums = BTreeMap::<_, f64>::new();
    ops.into_iter().for_each(|op| *sums.entry(property(op)).or_default() += ms(op));
    let mut shares = Vec::from_iter(sums.into_iter().map(|(of, change_ms)| Share { of, change_ms }));
    shares.sort_by(|a, b| b.change_ms.abs().total_cmp(&a.change_ms.abs()));
    shares
}

/// For the ranks that all runs have.
fn rank_changes(sides: [&[Profile]; 2]) -> Vec<RankChange> {
    let mut ranks = BTreeMap::new();
    for (runs, sign) in sides.into_iter().zip([-1.0, 1.0]) {
        for RankTime { rank, host, compute, late, .. } in runs.iter().flat_map(|run| &run.ranks) {
            let none = RankChange { rank: *rank, host: None, compute_change_ms: 0.0, late_change_ms: 0.0 };
            let (seen, change) = ranks.entry(rank).or_insert((0, none));
            *seen += 1;
            change.host.clone_from(host);
            change.compute_change_ms += sign * compute / runs.len() as f64;
            change.late_change_ms += sign * late / runs.len() as f64;
        }
    }
    let in_all = ranks.into_values().filter(|(seen, _)| *seen == sides[0].len() + sides[1].len());
    let mut changes = Vec::from_iter(in_all.map(|(_, change)| change));
    changes.sort_by(|a, b| b.late_change_ms.abs().total_cmp(&a.late_change_ms.abs()));
    changes
}
