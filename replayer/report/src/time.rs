//! The tables of `show` that say where the time went.

use commtrace_analysis::summary::{RankSummary, Summary};
use commtrace_analysis::time::{Costs, OpTime, StepShares};
use commtrace_schemas::Site;

use crate::table::{or_dash, short_table, table};
use crate::units::{self, ms};

const MAX_ROWS: usize = 8;

/// The columns that say how a step was spent. One is for graphs, if the job has any.
struct Columns(usize);

impl Columns {
    fn of(summary: &Summary) -> Self {
        let mut steps = summary.ranks.iter().flat_map(|rank| &rank.step_times);
        Self(4 + usize::from(steps.any(|step| step.graphs_ms > 0.0)))
    }

    fn header<'a>(&self, first: &[&'a str]) -> Vec<&'a str> {
        [first, &["compute", "hidden comm", "exposed comm", "in graphs"][..self.0 - 1]].concat()
    }

    fn row(&self, first: impl IntoIterator<Item = String>, values: [f64; 5]) -> Vec<String> {
        first.into_iter().chain(values.into_iter().take(self.0).map(ms)).collect()
    }
}

fn values(step: &StepShares) -> [f64; 5] {
    [step.step_ms, step.compute_ms, step.hidden_ms, step.exposed_ms, step.graphs_ms]
}

/// Each rank's mean step. Of many ranks, those that compute longest come first, since the others wait for them.
pub(crate) fn by_rank(summary: &Summary) -> Option<String> {
    let typical = |rank: &RankSummary| Some((rank.rank, rank.mean_step()?));
    let (mut ranks, columns) = (Vec::from_iter(summary.ranks.iter().filter_map(typical)), Columns::of(summary));
    if ranks.len() > MAX_ROWS {
        ranks.sort_by(|(_, a), (_, b)| b.compute_ms.total_cmp(&a.compute_ms));
    }
    let rows = ranks.iter().map(|(rank, step)| columns.row([rank.to_string()], values(step)));
    (!ranks.is_empty()).then(|| short_table(&columns.header(&["rank", "mean step"]), 1, rows, MAX_ROWS, "more"))
}

/// Every step of every rank.
pub fn by_step(summary: &Summary) -> String {
    let steps = summary.ranks.iter().flat_map(|rank| rank.step_times.iter().map(|step| (rank.rank, step)));
    let (mut steps, columns) = (Vec::from_iter(steps), Columns::of(summary));
    steps.sort_by_key(|(_, step)| step.step);
    let has_kinds = steps.iter().any(|(_, step)| step.work.is_some() || step.idle_ms > 0.0);
    let first = if has_kinds { 5 } else { 2 };
    let rows = steps.iter().map(|(rank, step)| {
        let (kind, tokens) = (step.work.map(|work| work.kind.to_string()), step.work.and_then(|work| work.tokens));
        let tokens = or_dash(tokens.map(|tokens| tokens.to_string()));
        let cells = [step.step.to_string(), rank.to_string(), or_dash(kind), tokens, ms(step.idle_ms)];
        columns.row(cells.into_iter().take(first), values(step))
    });
    let header = [&["step", "rank", "kind", "tokens", "idle before"][..first], &["step time"]].concat();
    table(&columns.header(&header), first.min(3), rows)
}

pub fn by_op(ops: &[OpTime]) -> String {
    let row = |op: &OpTime| {
        let words = [
            op.rank.to_string(),
            op.key.to_string(),
            units::op(op.kind, &op.name),
            or_dash(op.site.as_ref().map(Site::to_string)),
        ];
        let times = [op.last_rank.to_string(), ms(op.waiting_us / 1e3), or_dash(op.transfer_us.map(|us| ms(us / 1e3)))];
        words.into_iter().chain(times).collect()
    };
    table(&["rank", "key", "op", "call site", "last rank", "waiting", "transfer"], 4, ops.iter().map(row))
}

pub(crate) fn costs(Costs { sites, late_ranks }: &Costs) -> impl Iterator<Item = String> {
    let site_rows = sites.iter().map(|cost| {
        let words =
            [or_dash(cost.site.as_ref().map(Site::to_string)), units::op(cost.kind, &cost.name), cost.ops.to_string()];
        words.into_iter().chain([cost.transfer_ms, cost.waiting_ms, cost.exposed_ms].map(ms)).collect()
    });
    let late_rows = late_ranks.iter();
    let late_rows =
        late_rows.map(|it| vec![it.rank.to_string(), format!("{} of {}", it.last_in, it.of), ms(it.delay_ms)]);
    let site_header = ["call site", "op", "ops", "transfer", "waiting", "exposed"];
    let sites = (!sites.is_empty()).then(|| short_table(&site_header, 2, site_rows, MAX_ROWS, "more"));
    let late =
        (!late_ranks.is_empty()).then(|| short_table(&["rank", "arrived last", "by"], 1, late_rows, MAX_ROWS, "more"));
    sites.into_iter().chain(late)
}
