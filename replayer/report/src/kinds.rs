//! Step times by kind, and the time in which ranks waited for work.

use std::collections::BTreeMap;

use commtrace_analysis::kinds::KindTime;
use commtrace_analysis::summary::RankSummary;
use commtrace_schemas::Rank;

use crate::table::{or_dash, short_table, table};
use crate::units::{ms, seconds};

const MAX_IDLE_ROWS: usize = 8;

pub(crate) fn times(kinds: &[KindTime]) -> Option<String> {
    let row = |&KindTime { kind, steps, tokens, step_time }: &KindTime| {
        let counts = [kind.to_string(), steps.to_string(), or_dash(tokens.map(|tokens| format!("{tokens:.0}")))];
        let times = [step_time.mean_step_ms, step_time.step_ms, step_time.p99_step_ms].map(|it| or_dash(it.map(ms)));
        counts.into_iter().chain(times).collect()
    };
    let header = ["kind of step", "steps", "median tokens", "mean", "median", "p99"];
    (!kinds.is_empty()).then(|| table(&header, 1, kinds.iter().map(row)))
}

/// Ranks with the same figures share a row. Those that differ from most come first.
pub(crate) fn idle(ranks: &[RankSummary]) -> Option<String> {
    let mut alike = BTreeMap::<_, Vec<Rank>>::new();
    for rank in ranks.iter().filter(|rank| rank.idle_s > 0.0 || rank.idle_at_end_s.is_some()) {
        let cells = [or_dash(rank.idles_on.clone()), ms(rank.idle_s * 1e3), or_dash(rank.idle_at_end_s.map(seconds))];
        alike.entry(cells).or_default().push(rank.rank);
    }
    let mut rows = Vec::from_iter(alike);
    rows.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
    let cells = rows.iter().map(|(cells, ranks)| [crate::ranks(ranks)].into_iter().chain(cells.clone()).collect());
    let header = ["ranks", "waited for work on", "between steps", "at the end"];
    (!rows.is_empty()).then(|| short_table(&header, 2, cells, MAX_IDLE_ROWS, "more"))
}
