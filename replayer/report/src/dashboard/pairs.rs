//! What `commtrace compare` says of two runs, worked out beforehand, since the page cannot call it.
//!
//! A verdict is cheap, and all pairs of 200 runs have one. An account, with its causes and tables, is not: those go
//! first to the pairs that the history can show, under any filter, and then to the runs that are closest.

use std::collections::{BTreeMap, BTreeSet};
use std::slice::from_ref;

use commtrace_analysis::compare::{Measure, Options, Quantity, Verdict, compare, compare_time};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};

use super::history::{Line, lines};
use super::run::Head;
use super::{Run, Settings};
use crate::compare::{cause, headline, tables};

const MAX_VERDICTS: usize = 80_000;
const MAX_ACCOUNTS: usize = 1_500;

/// The verdict, then the change and its interval in tenths of a percent.
#[derive(Serialize)]
struct Judgement(Option<Verdict>, Option<i64>, Option<[i64; 2]>);

#[derive(Serialize)]
pub(super) struct Pairs {
    /// By base, the first run that is judged against it, and the judgements from that run on.
    verdicts: Vec<(usize, Vec<Judgement>)>,
    /// Each has its base and its new run. The most wanted is first.
    accounts: Vec<([usize; 2], Value)>,
}

impl Pairs {
    pub fn of(runs: &[Run], series: &[usize], settings: &Settings) -> Self {
        let reach = (MAX_VERDICTS / 2 / runs.len()).max(1);
        let against = |(at, base): (usize, &Run)| {
            let near = at.saturating_sub(reach)..runs.len().min(at + reach + 1);
            let judge = |new: &Run| compare_time(from_ref(&base.profile), from_ref(&new.profile), &settings.compare);
            (near.start, runs[near].iter().map(|new| Judgement::of(&judge(new))).collect())
        };
        let accounts = wanted(runs, series).into_par_iter();
        Self {
            verdicts: runs.par_iter().enumerate().map(against).collect(),
            accounts: accounts.map(|pair| (pair, account(pair.map(|at| &runs[at]), settings))).collect(),
        }
    }

    /// Drops the least wanted accounts, and says whether there were any.
    pub fn shrink(&mut self) -> bool {
        let had = self.accounts.len();
        self.accounts.truncate(had * 2 / 3);
        had > 0
    }
}

impl Judgement {
    fn of(measure: &Measure) -> Self {
        let tenths = |share: f64| (share * 1e3).round() as i64;
        let interval = measure.change.and_then(|it| it.interval).map(|ends| ends.map(tenths));
        Self(measure.verdict, measure.change.map(|it| tenths(it.change)), interval)
    }
}

fn wanted(runs: &[Run], series: &[usize]) -> Vec<[usize; 2]> {
    let shown =
        (0..runs.len()).flat_map(|new| bases(runs, series, new).into_iter().enumerate().zip(std::iter::repeat(new)));
    let mut shown = Vec::from_iter(shown);
    shown.sort_by_key(|&((nearness, _), new)| (nearness, usize::MAX - new));
    let apart = |by| (by..runs.len()).rev().flat_map(move |new| [[new - by, new], [new, new - by]]);
    let ends = apart(runs.len() - 1);
    let all = shown.into_iter().map(|((_, base), new)| [base, new]).chain(ends).chain((1..runs.len()).flat_map(apart));
    let mut seen = BTreeSet::new();
    all.filter(|&[base, new]| base != new && seen.insert([base, new])).take(MAX_ACCOUNTS).collect()
}

/// The sound runs of a run's series that some filter by labels puts just before it, the nearest first. They are those
/// that share with it labels which no nearer one has all of.
fn bases(runs: &[Run], series: &[usize], new: usize) -> Vec<usize> {
    let mut nearer = Vec::<BTreeSet<_>>::new();
    let earlier = (0..new).rev().filter(|&base| series[base] == series[new] && runs[base].error.is_none());
    let reachable = earlier.filter(|&base| {
        let is_shared = |(key, value): &(&String, &String)| runs[base].profile.labels.get(*key) == Some(value);
        let shared = BTreeSet::from_iter(runs[new].profile.labels.iter().filter(is_shared));
        let is_hidden = nearer.iter().any(|labels| shared.is_subset(labels));
        nearer.extend((!is_hidden).then_some(shared));
        !is_hidden
    });
    reachable.collect()
}

fn account([base, new]: [&Run; 2], settings: &Settings) -> Value {
    let judge = |options| compare(from_ref(&base.profile), from_ref(&new.profile), &options);
    let comparison = judge(settings.compare);
    let gated = judge(Options { bandwidth_threshold: Some(settings.bandwidth_threshold), ..settings.compare });
    let table = |table: tables::Table| {
        let rows = Head::of(table.rows.into_iter(), tables::MAX_ROWS);
        json!({"title": table.title, "header": table.header, "text_columns": table.text_columns, "rows": rows})
    };
    let moved = lines(&new.profile).into_iter().filter_map(|line| {
        let measure = worst(&gated.measures, &line)?;
        Some((line.name, (measure.pg_id, Judgement::of(measure))))
    });
    json!({
        "time": Judgement::of(comparison.time()),
        "headline": headline(&comparison),
        "causes": Vec::from_iter(comparison.causes.iter().map(|it| cause(&comparison, it))),
        "warnings": comparison.warnings,
        "tables": Vec::from_iter(tables::all(&comparison).into_iter().map(table)),
        "bandwidth": BTreeMap::from_iter(moved),
    })
}

/// Of a line's groups, the one that lost most beyond noise, or else the one that gained least if all gained.
fn worst<'a>(measures: &'a [Measure], line: &Line) -> Option<&'a Measure> {
    let is_in_line = |pg_id| line.groups.binary_search(&pg_id).is_ok();
    let own = || measures.iter().filter(|it| it.quantity == Quantity::Bandwidth && it.pg_id.is_some_and(is_in_line));
    let have_gained = own().all(|it| it.verdict == Some(Verdict::Improvement));
    own().find(|it| have_gained || it.verdict == Some(Verdict::Regression))
}
