//! The tables of a comparison, as cells that the text and the Markdown both lay out.

use commtrace_analysis::compare::{
    Breakdown, Comparison, Edit, Measure, OpChange, OpCost, Parts, Quantity, Share, Verdict,
};
use commtrace_schemas::Site;

use super::words::{amount, interval, limit, ms, percent, signed_ms, size, times};
use crate::table::or_dash;
use crate::units;

pub(crate) const MAX_ROWS: usize = 8;
/// How many kinds, groups or sizes the change is split by.
const MAX_SHARES: usize = 3;

pub(crate) struct Table {
    pub title: &'static str,
    pub header: &'static [&'static str],
    /// The columns after these are numbers.
    pub text_columns: usize,
    pub rows: Vec<Vec<String>>,
}

/// Those that have rows. The measures come first.
pub(crate) fn all(comparison: &Comparison) -> Vec<Table> {
    let Comparison { breakdown, .. } = comparison;
    let ops = ops(comparison);
    // A few ops say all that their sums would, and noise has no parts.
    let shares = (ops.rows.len() > MAX_SHARES).then(|| shares(breakdown));
    let parts = (!comparison.causes.is_empty()).then(|| parts(breakdown));
    let tables = [Some(measures(comparison)), parts, Some(ops), shares, Some(differences(comparison))];
    tables.into_iter().flatten().filter(|table| !table.rows.is_empty()).collect()
}

fn differences(comparison: &Comparison) -> Table {
    let rows = comparison.differences.iter().map(|it| {
        let [base, new] = [&it.base, &it.new].map(|value| value.as_deref().unwrap_or("not set").to_owned());
        vec![it.what.clone(), base, new]
    });
    Table { title: "What differs", header: &["differs", "base", "new"], text_columns: 3, rows: rows.collect() }
}

/// Ops that were edited. If a time or a bandwidth has moved, then also those whose own time changed by a hundredth of
/// the whole or more.
fn ops(comparison: &Comparison) -> Table {
    let is_lost = |it: &Measure| it.quantity == Quantity::Bandwidth && it.verdict == Some(Verdict::Regression);
    let needs_a_reason = !comparison.causes.is_empty() || comparison.measures.iter().any(is_lost);
    let least = comparison.time().change.filter(|_| needs_a_reason).map_or(f64::INFINITY, |time| time.base / 100.0);
    let has_moved = |op: &OpChange| op.change_ms.abs().max(op.growth(|it| it.transfer_ms).abs()) >= least;
    let mut ops = Vec::from_iter(comparison.ops.iter().filter(|op| op.edit != Edit::Unchanged || has_moved(op)));
    ops.sort_by_key(|op| op.edit == Edit::Unchanged);
    let rows = ops.into_iter().map(|op| {
        let both = |cell: fn(OpCost) -> String| match (op.base.map(cell), op.new.map(cell)) {
            (Some(base), Some(new)) if base != new => format!("{base} → {new}"),
            (base, new) => or_dash(new.or(base)),
        };
        let edit = match op.edit {
            Edit::Unchanged => "",
            Edit::Resized => "resized",
            Edit::Added => "added",
            Edit::Removed => "removed",
        };
        let (bytes, count) = (both(|it| size(it.bytes)), both(|it| times(it.count)));
        let has_times = op.base.iter().chain(&op.new).any(|it| it.transfer_ms + it.waiting_ms > 0.0);
        let spent = [both(|it| ms(it.transfer_ms)), both(|it| ms(it.waiting_ms)), signed_ms(op.change_ms)];
        let [transfer, waiting, change] = spent.map(|cell| or_dash(has_times.then_some(cell)));
        let (site, kind, group) =
            (or_dash(op.site.as_ref().map(Site::to_string)), units::op(op.kind, &op.name), op.pg_id.to_string());
        vec![site, kind, edit.to_owned(), group, bytes, count, transfer, waiting, change]
    });
    let header: &[_] = match comparison.time().quantity {
        Quantity::StepTime => &["call site", "op", "", "group", "size", "a step", "transfer", "waiting", "exposed"],
        _ => &["call site", "op", "", "group", "size", "ops", "transfer", "waiting", "change"],
    };
    Table { title: "Ops that changed", header, text_columns: 3, rows: rows.collect() }
}

fn shares(breakdown: &Breakdown) -> Table {
    fn row<T>(by: &str, shares: &[Share<T>], name: impl Fn(&T) -> String) -> Option<Vec<String>> {
        let moved = shares.iter().take(MAX_SHARES).filter(|it| it.change_ms != 0.0);
        let cells = Vec::from_iter(moved.map(|it| format!("{}: {}", name(&it.of), signed_ms(it.change_ms))));
        (shares.len() > 1 && !cells.is_empty()).then(|| vec![by.to_owned(), cells.join(", ")])
    }
    let rows = [
        row("op", &breakdown.by_kind, |kind| kind.to_string()),
        row("group", &breakdown.by_group, |pg_id| format!("group {pg_id}")),
        row("size", &breakdown.by_size, |&bytes| size(bytes as f64)),
    ];
    let (header, rows) = (&["by", "largest changes in exposed time"], rows.into_iter().flatten().collect());
    Table { title: "By op, group and size", header, text_columns: 2, rows }
}

fn parts(breakdown: &Breakdown) -> Table {
    let values = |it: Parts| [it.compute, it.transfer, it.waiting, it.graphs];
    let [base, new] = breakdown.parts.unwrap_or_default().map(values);
    let rows =
        ["compute", "exposed transfer", "exposed waiting", "in graphs"].into_iter().zip(base.into_iter().zip(new));
    let rows = rows.filter(|(_, (base, new))| base + new > 0.0);
    let rows = rows.map(|(name, (base, new))| vec![name.to_owned(), ms(base), ms(new), signed_ms(new - base)]);
    let header = &["part of a step", "base", "new", "change"];
    Table { title: "The mean rank's step", header, text_columns: 1, rows: rows.collect() }
}

fn measures(comparison: &Comparison) -> Table {
    // Of a mesh's many groups, only those that lost most have room.
    let is_rate = |measure: &&Measure| measure.quantity == Quantity::Bandwidth;
    let mut measures = Vec::from_iter(&comparison.measures);
    if measures.len() > MAX_ROWS {
        measures.sort_by_key(is_rate);
    }
    let rows = measures.into_iter().map(|measure| {
        let figures = measure.change.map_or([const { None }; 4], |it| {
            let [base, new] = [it.base, it.new].map(|value| Some(amount(measure.quantity, value)));
            [base, new, Some(percent(it.change)), interval(&it)]
        });
        let sign = if is_rate(&measure) { "-" } else { "+" };
        let threshold = measure.threshold.map(|it| format!("{sign}{}", limit(it)));
        let gate = [threshold, measure.verdict.map(|it| it.name().to_owned())].map(Option::unwrap_or_default);
        [measure.name()].into_iter().chain(figures.map(or_dash)).chain(gate).collect()
    });
    let header = &["measure", "base", "new", "change", "95% interval", "threshold", "verdict"];
    Table { title: "Measures", header, text_columns: 1, rows: rows.collect() }
}
