//! The ranks' ops side by side, around the point that a finding is about.

use std::collections::BTreeSet;

use commtrace_model::{Action, Call};
use commtrace_schemas::Rank;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::case::{Case, Spot};
use super::{Cell, Column, Finding, words};

const BEFORE: usize = 2;
const AFTER: usize = 3;
/// So many ranks' ops are put into words at a time.
const BATCH: usize = 1024;

/// One column for each set of ranks that did the same. Culprits come first, and are never folded with other ranks.
pub(super) fn of(case: Case<'_>, finding: &Finding) -> Vec<Column> {
    let mut anchors = finding.anchors.clone();
    anchors.sort_unstable();
    anchors.dedup_by_key(|&mut (rank, _)| rank);
    let mut alike = FxHashMap::<_, Vec<Rank>>::default();
    for anchors in anchors.chunks(BATCH) {
        for (&(rank, _), window) in
            anchors.iter().zip(Vec::from_par_iter(anchors.par_iter().map(|&it| around(case, it))))
        {
            alike.entry((finding.culprits.binary_search(&rank).is_err(), window)).or_default().push(rank);
        }
    }
    let mut alike: Vec<_> = alike.into_iter().collect();
    alike.sort_by_key(|((innocent, _), ranks)| (*innocent, usize::MAX - ranks.len(), ranks[0]));
    let column = |((_, (before, after, goes_on)), ranks): ((bool, Window), Vec<Rank>)| {
        let endings: BTreeSet<_> = ranks.iter().map(|&rank| words::ending(case.job.rank(rank))).collect();
        let ending = if endings.len() > 1 && endings.iter().all(|ending| ending.starts_with("died")) {
            "died".to_owned()
        } else {
            Vec::from_iter(endings).join(" or ")
        };
        Column { ranks, before, after, then: if goes_on { format!("more, then {ending}") } else { ending } }
    };
    alike.into_iter().map(column).collect()
}

/// The calls before a point, those from it on, and whether more follow.
type Window = (Vec<Cell>, Vec<Cell>, bool);

fn around(case: Case<'_>, (rank, anchor): Spot) -> Window {
    let history = case.job.rank(rank);
    let is_aside = history.calls.get(anchor).is_some_and(|call| history.is_in_background(call));
    let shown = |call: &Call<'_>| {
        matches!(call.action(), Action::Issue(_) | Action::NewGroup) && (is_aside || !history.is_in_background(*call))
    };
    let cell = |call: Call<'_>| {
        let spot = (rank, call.id);
        Cell { call: case.ops(spot).unwrap_or_else(|| case.what(spot)), key: call.key(), site: case.site(spot) }
    };
    let mut before: Vec<_> =
        history.calls.range(0..anchor.index()).rev().filter(shown).take(BEFORE).map(cell).collect();
    before.reverse();
    let mut later = history.calls.range(anchor.index()..usize::MAX).filter(shown);
    let after = later.by_ref().take(AFTER).map(cell).collect();
    (before, after, later.next().is_some())
}
